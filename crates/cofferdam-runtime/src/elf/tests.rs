use std::fs::{self, File};
use std::io::{Seek, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::Command;

use object::elf;
use object::read::elf::{ElfFile64, ProgramHeader as _};
use object::{Object, ObjectSection, ObjectSymbol};

use super::testing::{Mutator, compile};
use super::*;
use crate::arch::INTERPRETER as LOADER;

const SOURCE: &str = "
    int zeros[4096];
    int first(int x) { return zeros[x] * 3; }
    int second(int x) { return zeros[x] / 7; }
    int main(void) { return 0; }";
const SHARED: &[&str] = &["-shared", "-fPIC"];

fn build(flags: &[&str]) -> Vec<u8> {
    fs::read(compile(tempfile::tempdir().unwrap().path(), "sample.c", SOURCE, flags)).unwrap()
}

fn check(bytes: &[u8]) -> Result<(), String> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    let result = check_library(file.as_fd());
    assert_eq!(file.stream_position().unwrap(), bytes.len() as u64);
    result
}

fn patched(bytes: &[u8], offset: usize, patch: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    bytes[offset..][..patch.len()].copy_from_slice(patch);
    bytes
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(result: Result<T, String>, expected: &str) {
    let message = result.unwrap_err();
    assert!(message.contains(expected), "{message:?} does not say {expected:?}");
}

#[test]
fn libraries_pass_even_if_they_can_be_run() {
    assert_eq!(check(&build(SHARED)), Ok(()));
    assert_eq!(check(&fs::read(LOADER).unwrap()), Ok(()));
}

#[test]
fn other_files_are_named_for_what_they_are() {
    let library = build(SHARED);
    let script = b"/* INPUT(libdecoy.so) */\nGROUP ( libx.a /lib/libc.so.6 AS_NEEDED ( ld.so ) )";
    let cases: &[(&[u8], &str)] = &[
        (b"", "it is empty"),
        (b"hello", "not an ELF file"),
        (b"!<arch>\nmember.o/", "static archive"),
        (script, "linker script; open /lib/libc.so.6 instead"),
        (b"INPUT(-ltinfo)", "open libtinfo.so instead"),
        (&build(&["-c"]), "object file"),
        (&library[..20], "it has 20 bytes, but its ELF header ends at byte 64"),
        (&library[..100], "it has 100 bytes, but its program header table ends"),
        (&library[..5000], "it has 5000 bytes, but a segment ends"),
        (&patched(&library, 16, &[4]), "core dump"),
        #[cfg(target_arch = "aarch64")]
        (&patched(&library, 18, &[62]), "64-bit x86-64; use its aarch64 build"),
        #[cfg(target_arch = "x86_64")]
        (&patched(&library, 18, &[183]), "64-bit Arm (aarch64)"),
        (&patched(&patched(&library, 4, &[1]), 18, &[3]), "32-bit x86 (i386)"),
        (&patched(&patched(&library, 5, &[2]), 18, &[0, 22]), "big-endian IBM Z"),
        (&patched(&library, 56, &[1, 1]), "257 program headers"),
        (&patched(&library, 56, &[0, 0]), "no loadable segment"),
    ];
    for (bytes, expected) in cases {
        assert_says(check(bytes), expected);
        assert_says(Executable::parse(bytes), expected);
    }
}

#[test]
fn only_regular_files_within_the_limit_pass() {
    let directory = tempfile::tempdir().unwrap();
    assert_says(check_library(File::open(&directory).unwrap().as_fd()), "directory");
    assert_says(check_library(std::io::pipe().unwrap().0.as_fd()), "pipe");

    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&build(SHARED)).unwrap();
    file.set_len((2 << 30) + 1).unwrap();
    assert_says(check_library(file.as_fd()), "the limit is 2 GiB");
}

#[test]
fn programs_of_every_linkage_parse_and_are_not_libraries() {
    for (flag, relocatable, dynamic) in [
        ("-pie", true, true),
        ("-no-pie", false, true),
        ("-static", false, false),
        ("-static-pie", true, false),
    ] {
        let bytes = build(&["-fPIE", flag]);
        assert_says(check(&bytes), "it is an executable");

        let program = Executable::parse(&bytes).unwrap();
        assert_eq!(program.relocatable, relocatable, "{flag}");
        assert_eq!(program.interpreter.as_deref(), dynamic.then_some(Path::new(LOADER)));
        assert_eq!(program.headers_address, program.segments[0].address + 64);
        assert!(!program.executable_stack);
        let code = program.segments.iter().find(|segment| segment.execute).unwrap();
        assert!((code.address..code.address + code.file_size).contains(&program.entry));
        let data = program.segments.last().unwrap();
        assert!(data.write && data.memory_size >= data.file_size + 4 * 4096);
    }
    assert!(Executable::parse(&fs::read(LOADER).unwrap()).unwrap().relocatable);
    assert_says(Executable::parse(&build(SHARED)), "it is a library");

    let odd = Executable::parse(&build(&["-Wl,-z,execstack,-z,max-page-size=0x200000"])).unwrap();
    assert_eq!((odd.executable_stack, odd.align), (true, 2 << 20));
}

#[test]
fn extents_agree_with_the_symbol_table() {
    // In this program, addresses differ from offsets.
    let bytes = build(&["-no-pie", "-fno-toplevel-reorder"]);
    let file = ElfFile64::<LE>::parse(&*bytes).unwrap();
    let text = file.section_by_name(".text").unwrap();
    let bias = text.address() - text.file_range().unwrap().0;
    let [first, second] =
        ["first", "second"].map(|name| file.symbol_by_name(name).unwrap().address() - bias);

    for offset in first..second {
        assert_eq!(function_extent(&bytes, offset), Some(first..second));
    }
    let code = file.elf_program_headers().iter().find(|h| h.p_flags(LE) & elf::PF_X != 0).unwrap();
    let end = code.p_offset(LE) + code.p_filesz(LE);
    assert_eq!(function_extent(&bytes, end - 1).unwrap().end, end);
    assert_eq!(function_extent(&bytes, 0), None);
    assert_eq!(function_extent(&bytes, u64::MAX), None);
}

#[test]
fn the_system_loader_fills_every_slot_of_the_stub() {
    // When preloaded, this library runs after relocation and exits before the entry point.
    let slots = Import::ALL.map(|i| format!("show({}, \"{}\");", i.slot(), i.name())).concat();
    let source = format!(
        r#"#define _GNU_SOURCE
        #include <dlfcn.h>
        #include <stdio.h>
        #include <stdlib.h>
        #include <sys/auxv.h>
        static void show(long slot, const char *name) {{
            void *found = *(void **)(getauxval(AT_PHDR) - 64 + slot);
            if (found && found == dlsym(RTLD_DEFAULT, name)) puts(name);
        }}
        __attribute__((constructor)) static void start(void) {{
            {slots}
            exit(!dlopen("libm.so.6", RTLD_NOW));
        }}"#
    );
    let directory = tempfile::tempdir().unwrap();
    let probe = compile(directory.path(), "probe.c", &source, &["-shared", "-fPIC", "-ldl"]);
    let (data, program) = (directory.path().join("data"), directory.path().join("stub"));

    for libraries in [&[][..], &[&b"libdl.so.2"[..]]] {
        let bytes = stub(libraries, None, &[b"absent".into()]);
        let parsed = Executable::parse(&bytes).unwrap();
        assert!(!parsed.executable_stack && !parsed.segments.iter().any(|s| s.execute));

        // If we wrote the program ourselves, another test's child could hold it open: ETXTBSY.
        fs::write(&data, bytes).unwrap();
        assert!(Command::new("install").args([&data, &program]).status().unwrap().success());
        let output = Command::new(&program).env("LD_PRELOAD", &probe).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
        let filled = String::from_utf8(output.stdout).unwrap();
        assert_eq!(filled.lines().collect::<Vec<_>>(), Import::ALL.map(Import::name));

        let trace = Command::new(&program).env("LD_TRACE_LOADED_OBJECTS", "1").output().unwrap();
        assert_eq!(
            String::from_utf8_lossy(&trace.stdout).contains("libdl.so.2"),
            !libraries.is_empty()
        );
    }
}

#[test]
fn damaged_files_never_break_a_promise() {
    let original = build(&["-pie", "-fPIE", "-Wl,-rpath,/opt/x,-z,noseparate-code,-z,norelro"]);
    let code = ElfFile64::<LE>::parse(&*original).unwrap().entry();
    let mut mutator = Mutator(1);
    let (mut accepted, mut refused) = (0, 0);

    for round in 0..30_000 {
        let mut bytes = original.clone();
        mutator.damage(&mut bytes, 0..[1024, original.len()][round % 2]);
        if round % 16 == 0 {
            bytes.truncate(mutator.below(original.len()));
        }
        if round % 5 == 0 {
            assert!(check(&bytes).err().is_none_or(|message| message.starts_with("it ")));
        }
        if let Some(extent) = function_extent(&bytes, code) {
            assert!(extent.contains(&code) && extent.end <= bytes.len() as u64);
        }
        let Ok(program) = Executable::parse(&bytes) else {
            refused += 1;
            continue;
        };
        accepted += 1;
        let mut end = 0;
        for segment in program.segments {
            assert!(segment.address >= end && segment.file_size <= segment.memory_size);
            assert_eq!(segment.address % PAGE, segment.offset % PAGE);
            assert!(
                segment.file_size == 0 || segment.offset + segment.file_size <= bytes.len() as u64
            );
            end = segment.address + segment.memory_size;
        }
        assert!(end <= 1 << 47 && program.align.is_power_of_two());
    }
    assert!(accepted > 1000 && refused > 1000, "{accepted} accepted, {refused} refused");
}
