//! Real ELF files for tests, and damaged copies of them.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Writes `source` to `directory/file`, builds it, and returns the path of the output.
pub(crate) fn compile(directory: &Path, file: &str, source: &str, flags: &[&str]) -> PathBuf {
    let input = directory.join(file);
    let output = input.with_extension("");
    std::fs::write(&input, source).unwrap();
    let compiler = if file.ends_with(".cc") { "c++" } else { "cc" };
    let status = Command::new(compiler)
        .args(["-O2", "-Wall", "-Wextra", "-Werror", "-o"])
        .args([&output, &input])
        .args(flags)
        .status()
        .unwrap_or_else(|cause| panic!("this test needs `{compiler}`: {cause}"));
    assert!(status.success(), "cannot build {file} with {flags:?}");
    output
}

/// A seeded source of damage, so that a failure can be repeated.
pub(crate) struct Mutator(pub(crate) u64);

impl Mutator {
    pub(crate) fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) as usize % bound
    }

    /// Overwrites a few places in `range`, often with a value at which arithmetic overflows.
    pub(crate) fn damage(&mut self, bytes: &mut [u8], range: Range<usize>) {
        let bytes = &mut bytes[range];
        for _ in 0..=self.below(8) {
            let small = self.below(256) as u64;
            let width = 1 << self.below(4);
            let top = 1u64 << (8 * width - 1);
            let value = [0, small, !small, top, top - 1][self.below(5)];
            let start = self.below(bytes.len() / width) * width;
            bytes[start..][..width].copy_from_slice(&value.to_le_bytes()[..width]);
        }
    }
}
