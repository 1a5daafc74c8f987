//! An address that crashes natively is a fault, although its low 32 bits are good.

use std::process::Command;

use cofferdam::{Domain, Error, ErrorKind, Image};
use testkit::{guest_library, open};

const WRAP: u64 = 1 << 32;

struct Guest {
    image: Image,
    domain: Domain,
}

impl Guest {
    fn new(library: &std::path::Path) -> Self {
        let image = open(library);
        Self { domain: image.spawn().unwrap(), image }
    }

    fn usual() -> Self {
        Self::new(&guest_library("processor/addresses.c", &["-fno-builtin"]))
    }

    fn call(&mut self, name: &str, a: u64, b: u64) -> Result<u64, Error> {
        self.domain.call(&self.image.function::<fn(u64, u64) -> u64>(name).unwrap(), (a, b))
    }

    /// A fault rolls the domain back, so each needs a new block.
    fn block(&mut self) -> u64 {
        self.call("middle_of_block", 0, 0).unwrap()
    }

    #[track_caller]
    fn fault(&mut self, name: &str, a: u64, b: u64, context: &str) -> Error {
        let error = self.call(name, a, b).expect_err(&format!("{name}({a:#x}, {b}) {context}"));
        assert_eq!(error.signal(), Some(libc::SIGSEGV), "{name} {context}: {error}");
        error
    }
}

fn underflows_fault(compiler: &str) {
    use ErrorKind::{BadRead, BadWrite};
    let directory = tempfile::tempdir().unwrap();
    for level in ["-O0", "-O1", "-O2", "-O3", "-Os"] {
        let library = directory.path().join(format!("addresses{level}.so"));
        let source = testkit::guest_source("processor/addresses.c");
        let mut build = Command::new(compiler);
        build.args([level, "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]);
        testkit::succeed(build.arg(source).arg("-o").arg(&library));

        let mut guest = Guest::new(&library);
        for (name, kind, size) in [
            ("read_byte", BadRead, 1),
            ("read_short", BadRead, 2),
            ("read_long", BadRead, 8),
            ("read_record", BadRead, 24),
            ("read_double", BadRead, 8),
            ("read_backwards", BadRead, 1),
            ("read_saved_index", BadRead, 1),
            ("read_in_switch", BadRead, 1),
            ("write_byte", BadWrite, 1),
            ("write_int", BadWrite, 4),
            ("write_record", BadWrite, 24),
            ("write_atomic", BadWrite, 4),
        ] {
            let block = guest.block();
            let error = guest.fault(name, block, 0, level);
            let expected = (kind, Some(block + (WRAP - 1) * size));
            assert_eq!((error.kind(), error.address()), expected, "{name} {level}");
        }
        for name in ["local_array", "global_array"] {
            let block = guest.block();
            assert_eq!(guest.call(name, block, 2).unwrap(), 0, "{name} {level}");
            guest.fault(name, block, 0, level);
        }
        for name in ["store", "store_through_saved_pointer"] {
            let wild = guest.block() + WRAP;
            assert_eq!(guest.fault(name, wild, 0, level).address(), Some(wild));
        }
    }
}

#[test]
fn underflows_fault_in_code_from_gcc() {
    underflows_fault("gcc");
}

#[test]
fn underflows_fault_in_code_from_clang() {
    underflows_fault("clang");
}

#[test]
fn a_pointer_with_wild_upper_bits_faults() {
    let mut guest = Guest::usual();
    let names = "load load_with_live_flags store store_through_saved_pointer repeat_store
        repeat_copy call_strlen call_strcmp call_strchr call_strcpy call_memchr call_memcmp
        call_memcpy_from call_memcpy_to call_memset store_after_comparison store_unless_zero";
    for name in names.split_whitespace() {
        for bits in [WRAP, 1 << 44, 0xdead << 48, !0 << 32] {
            for length in [1, 8, 40, 300, 20_000] {
                let block = guest.block();
                guest.call(name, block, length).unwrap();
                guest.fault(name, block ^ bits, length, "");
            }
        }
    }
}

#[test]
fn what_touches_nothing_may_have_any_address() {
    let mut guest = Guest::usual();
    for name in [
        "prefetch",
        "store_unless_zero",
        "repeat_store",
        "repeat_copy",
        "call_memset",
        "call_memcpy_to",
    ] {
        let wild = guest.block() ^ 1 << 44;
        guest.call(name, wild, 0).expect(name);
    }
}

#[test]
fn wild_parts_may_add_up_to_a_good_address() {
    let mut guest = Guest::usual();
    for name in
        ["exchange_at_sum", "exchange_at_sum_after_comparison", "exchange_at_sum_with_live_flags"]
    {
        for part in [0, !0, WRAP - 1, WRAP, 1 << 44, 1 << 63, !0 << 32] {
            let rest = guest.block().wrapping_sub(part);
            assert_eq!(guest.call(name, part, rest).unwrap(), 0, "{name} {part:#x}");
            assert_eq!(guest.call(name, rest, part).unwrap(), 7, "{name} {part:#x}");
        }
    }
}
