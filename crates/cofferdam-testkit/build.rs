//! Cargo gives `CARGO_TARGET_TMPDIR` only to test programs, so this derives it for the library.

fn main() {
    // TARGET/PROFILE/build/PACKAGE/out
    let out = std::path::PathBuf::from(std::env::var_os("OUT_DIR").unwrap());
    let scratch = out.ancestors().nth(4).unwrap().join("tmp");
    println!("cargo::rustc-env=CARGO_TARGET_TMPDIR={}", scratch.display());
    println!("cargo::rerun-if-changed=build.rs");
}
