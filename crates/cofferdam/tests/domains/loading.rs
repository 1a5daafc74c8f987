//! Finding libraries, and saying what is wrong with those that cannot be loaded.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use cofferdam::ErrorKind::{self, *};
use cofferdam::{Error, Image};
use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSection, elf};
use tempfile::TempDir;
use testkit::child::{is_child, rerun, this_program};
use testkit::{compile, fails, guest_library, open, policy};

use crate::support::{BASIC, Guest, answering};

#[track_caller]
fn refused(library: impl AsRef<OsStr>, kind: ErrorKind, words: &str) -> Error {
    fails(Image::open_with(library, &policy()), kind, words)
}

fn ask(library: impl AsRef<OsStr>, function: &str) -> i32 {
    Guest::of(&open(library)).run::<fn() -> i32>(function, ())
}

/// A directory with a space in its name, from which programs can be run.
fn directory() -> TempDir {
    TempDir::with_prefix_in("my libs ", env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn install(file: impl AsRef<Path>, directory: &TempDir, name: &str) -> PathBuf {
    let path = directory.path().join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::copy(file, &path).unwrap();
    path
}

/// Its `forward` calls `answer` in tiny.so, which it looks for in the directory `deps` beside it.
fn dependent() -> PathBuf {
    let search = format!("-L{}", answering(1).parent().unwrap().display());
    let flags = ["-DNEEDS=answer", &search, "-l:tiny.so", "-Wl,-rpath,$ORIGIN/deps"];
    guest_library("domains/tiny.c", &flags)
}

#[test]
fn a_missing_library() {
    refused("libno-such-thing.so.9", NotFound, "libno-such-thing.so.9: no library has that name");
    refused(directory().path().join("gone.so"), NotFound, "gone.so: there is no such file");
}

#[test]
fn a_name_that_cannot_be_one() {
    for name in ["", "lib\0z.so", &"x".repeat(5000)] {
        refused(name, InvalidInput, "1 to 4,095 bytes");
    }
    assert!(!refused("lib\x1b[2J.so", NotFound, "[2J").to_string().contains('\x1b'));
}

#[test]
fn a_dependency_is_found_through_origin_or_else_named() {
    let directory = directory();
    let library = install(dependent(), &directory, "lib one.so");
    refused(&library, NotFound, "it needs tiny.so, which was not found");

    let dependency = install(answering(1), &directory, "deps/tiny.so");
    assert_eq!(ask(&library, "forward"), 1);
    assert_eq!(ask(&library, "answer"), 1);

    fs::write(&dependency, &fs::read(&dependency).unwrap()[..2000]).unwrap();
    let error = refused(&library, BadFile, "deps/tiny.so: it is truncated");
    assert!(error.to_string().contains("lib one.so"), "{error}");
}

#[test]
fn a_symbol_that_the_library_needs_and_nothing_defines() {
    let library = guest_library("domains/tiny.c", &["-DNEEDS=nowhere"]);
    refused(library, MissingSymbol, "undefined symbol: nowhere");
}

#[test]
fn a_symbol_that_the_host_asks_for_in_vain() {
    fails(BASIC.function::<fn()>("cuont"), MissingSymbol, "`cuont`");
    fails(BASIC.variable::<u8>(""), MissingSymbol, "basic.so");
    fails(BASIC.function::<fn()>("malloc@NO_SUCH_1.0"), MissingSymbol, "malloc@NO_SUCH_1.0");
    fails(BASIC.function::<fn()>("counter"), MissingSymbol, "data, not a function");
    fails(BASIC.function::<fn()>("co\0unt"), InvalidInput, "NUL");
    assert_eq!(Guest::basic().count(), 1);
}

#[test]
fn files_that_are_not_libraries() {
    let (directory, good) = (directory(), fs::read(answering(1)).unwrap());
    let patched =
        |at: usize, bytes: &[u8]| [&good[..at], bytes, &good[at + bytes.len()..]].concat();
    let built = |flags| fs::read(compile("domains/tiny.c", flags)).unwrap();
    let cases = [
        (Vec::new(), "it is empty"),
        (b"just some text\n".repeat(100), "not an ELF file"),
        (good[..20].to_vec(), "truncated"),
        (good[..100].to_vec(), "truncated"),
        (good[..good.len() / 2].to_vec(), "truncated"),
        (patched(18, &elf::EM_RISCV.to_le_bytes()), "another architecture, 64-bit RISC-V"),
        (patched(4, &[elf::ELFCLASS32]), "another architecture, 32-bit"),
        (patched(54, &[1]), "damaged"),
        (b"/* GNU ld script */\nGROUP ( libc.so.6 libc.a )".to_vec(), "open libc.so.6 instead"),
        (b"!<arch>\n".to_vec(), "static archive"),
        (built(&["-DPROGRAM", "-c"]), "object file"),
        (built(&["-DPROGRAM", "-fPIE", "-pie"]), "an executable"),
    ];
    for (number, (contents, words)) in cases.into_iter().enumerate() {
        let path = directory.path().join(format!("{number}.so"));
        fs::write(&path, contents).unwrap();
        let error = refused(&path, BadFile, words);
        assert!(error.to_string().contains(path.to_str().unwrap()), "{error}");
    }
    refused(directory.path(), BadFile, "not a regular file");

    // Not beside the others, since the emulator's shared folders cannot hold one.
    let elsewhere = tempfile::tempdir().unwrap();
    let fifo = elsewhere.path().join("fifo.so");
    assert!(Command::new("mkfifo").arg(&fifo).status().unwrap().success());
    refused(fifo, BadFile, "not a regular file");
}

#[test]
fn the_systems_own_linker_script() {
    refused("libc.so", BadFile, "linker script");
}

#[test]
fn a_constructor_that_dies() {
    let library = guest_library("domains/tiny.c", &["-DCONSTRUCTOR=abort()"]);
    assert_eq!(refused(library, Abort, "while loading").stderr(), b"constructing\n");
}

#[test]
fn an_image_outlives_changes_to_its_file() {
    let directory = directory();
    let path = install(answering(1), &directory, "changing.so");
    let image = open(&path);
    let is_intact = || {
        let mut guest = Guest::of(&image);
        assert_eq!(guest.run::<fn() -> i32>("answer", ()), 1);
        let last = image.variable::<u8>("far_data").unwrap().add((1 << 18) - 1);
        assert_eq!(guest.read(last).unwrap(), 1);
    };
    // The same inode, and very likely the same size and second.
    fs::write(&path, fs::read(answering(2)).unwrap()).unwrap();
    is_intact();
    assert_eq!(ask(&path, "answer"), 2);
    fs::write(&path, b"").unwrap();
    is_intact();
    fs::remove_file(&path).unwrap();
    is_intact();
}

#[test]
fn ld_library_path_and_the_working_directory_are_the_hosts() {
    if is_child() {
        assert_eq!(ask("libfirst.so", "answer"), 1);
        assert_eq!(ask("./second/libfirst.so", "answer"), 2);
        assert_eq!(ask("libsecond.so", "answer"), 2);
        let mut guest = Guest::basic();
        let name = guest.copy_in_c_string("LD_LIBRARY_PATH").unwrap();
        assert_eq!(guest.run::<fn(cofferdam::Ptr<u8>) -> u64>("getenv", (name,)), 0);
        return;
    }
    let directory = directory();
    install(answering(1), &directory, "first/libfirst.so");
    install(answering(2), &directory, "second/libfirst.so");
    install(answering(2), &directory, "second/libsecond.so");
    // As the system's loader does, the search passes over a file for another machine.
    let mut foreign = fs::read(answering(1)).unwrap();
    foreign[18] = elf::EM_PPC64 as u8;
    fs::write(directory.path().join("first/libsecond.so"), foreign).unwrap();

    let path = format!("missing:{}/first:second", directory.path().display());
    rerun(
        "loading::ld_library_path_and_the_working_directory_are_the_hosts",
        this_program().env("LD_LIBRARY_PATH", path).current_dir(&directory),
    );
}

/// Gives a program a run path, in place of a debugger's hook and of the name of a weak symbol.
fn set_run_path(program: &mut [u8], tag: u32, path: &str) {
    const SPARE: &[u8] = b"_ITM_deregisterTMCloneTable\0";
    let file = ElfFile64::<Endianness>::parse(&*program).unwrap();
    let [strings, dynamic] = [".dynstr", ".dynamic"].map(|name| {
        let (start, size) = file.section_by_name(name).unwrap().file_range().unwrap();
        start as usize..(start + size) as usize
    });
    let strings = &mut program[strings];
    let offset = strings.windows(SPARE.len()).position(|name| name == SPARE).unwrap();
    strings[offset..][..=path.len()].copy_from_slice(&[path.as_bytes(), &[0]].concat());
    let is_hook = |entry: &&mut [u8]| entry[..8] == u64::from(elf::DT_DEBUG).to_le_bytes();
    let entry = program[dynamic].chunks_exact_mut(16).find(is_hook).unwrap();
    entry.copy_from_slice(bytemuck::bytes_of(&[u64::from(tag), offset as u64]));
}

#[test]
fn the_hosts_own_run_path_and_origin_count() {
    if is_child() {
        assert_eq!(ask("libbundled.so", "answer"), 2);
        assert_eq!(ask("$ORIGIN/own libs/libbundled.so", "answer"), 2);
        return;
    }
    let directory = directory();
    install(answering(2), &directory, "own libs/libbundled.so");
    let host = host_with_run_path(&directory, elf::DT_RUNPATH);
    rerun("loading::the_hosts_own_run_path_and_origin_count", &mut Command::new(host));
}

/// The host's own `dlopen` is the judge. Each place that could be searched has another answer.
#[test]
fn a_dependency_is_searched_for_in_the_native_order() {
    const TEST: &str = "loading::a_dependency_is_searched_for_in_the_native_order";
    if is_child() {
        let library = std::env::var("LIBRARY").unwrap();
        let confined = Image::open_with(&library, &policy());
        let confined = confined.map(|it| Guest::of(&it).run::<fn() -> i32>("forward", ()));
        let expected = std::env::var("ANSWER").unwrap().parse().ok();
        return assert_eq!((confined.ok(), forward_natively(&library)), (expected, expected));
    }
    let (directory, search) =
        (directory(), format!("-L{}", answering(1).parent().unwrap().display()));
    for (answer, place) in [(1, "own libs"), (2, "deps"), (3, "variable")] {
        install(answering(answer), &directory, &format!("{place}/tiny.so"));
    }
    let [neither, rpath, runpath] = [
        ("neither.so", "-Wl,-O1"),
        ("rpath.so", "-Wl,--disable-new-dtags,-rpath,$ORIGIN/deps"),
        ("runpath.so", "-Wl,--enable-new-dtags,-rpath,$ORIGIN/deps"),
    ]
    .map(|(name, flag)| {
        let flags = ["-DNEEDS=answer", &search, "-l:tiny.so", flag];
        install(guest_library("domains/tiny.c", &flags), &directory, name)
    });
    let variable = directory.path().join("variable");
    let (set, unset) = (variable.as_path(), Path::new(""));
    let under_runpath = [(&runpath, unset, "2"), (&runpath, set, "3"), (&neither, unset, "none")];
    let under_rpath = [(&runpath, unset, "2"), (&rpath, set, "2"), (&neither, set, "1")];
    for (tag, cases) in [(elf::DT_RUNPATH, under_runpath), (elf::DT_RPATH, under_rpath)] {
        let host = host_with_run_path(&directory, tag);
        for (library, variable, answer) in cases {
            let mut host = Command::new(&host);
            host.env("LIBRARY", library).env("LD_LIBRARY_PATH", variable).env("ANSWER", answer);
            rerun(TEST, &mut host);
        }
    }
    // What the host has loaded already needs no search.
    let mut host = Command::new(host_with_run_path(&directory, elf::DT_RUNPATH));
    rerun(TEST, host.env("LIBRARY", neither).env("LD_PRELOAD", "tiny.so").env("ANSWER", "1"));
}

#[allow(unsafe_code, reason = "it calls the library with no domain")]
fn forward_natively(library: &str) -> Option<i32> {
    let name = std::ffi::CString::new(library).unwrap();
    // SAFETY: the names end in NULs, and `forward` has this type.
    unsafe {
        let handle = libc::dlopen(name.as_ptr(), libc::RTLD_NOW).as_mut()?;
        let forward = libc::dlsym(handle, c"forward".as_ptr());
        Some(std::mem::transmute::<*mut libc::c_void, extern "C" fn() -> i32>(forward)())
    }
}

/// A copy of this program that looks in the directory `own libs` beside it.
fn host_with_run_path(directory: &TempDir, tag: u32) -> PathBuf {
    let mut program = fs::read(std::env::current_exe().unwrap()).unwrap();
    set_run_path(&mut program, tag, "/none:$ORIGIN/own libs");
    let (patched, host) = (directory.path().join("patched"), directory.path().join("host"));
    fs::write(&patched, program).unwrap();
    // Another test's child could inherit a descriptor of ours, and so make the file busy.
    assert!(Command::new("install").args([&patched, &host]).status().unwrap().success());
    host
}
