//! Sandboxed functions in each kind of crate, built as users build them.
//!
//! `rustc` is run against the library that these tests use, so nothing is compiled twice. That
//! cannot do LTO, which `.ci/run` shows with `examples/sandbox.rs`.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use testkit::succeed;

/// The command that compiles `programs/NAME.rs` into `directory`.
fn rustc(name: &str, directory: &Path, flags: &str) -> Command {
    let mut rustc = testkit::rustc();
    rustc.current_dir(env!("CARGO_MANIFEST_DIR")).arg(format!("tests/builds/programs/{name}.rs"));
    rustc.arg("-L").arg(directory).arg("--out-dir").arg(directory).args(flags.split(' '));
    rustc
}

/// Builds and runs a program that checks itself, after it has replaced its own file.
fn run_program(flags: &str) {
    let directory = tempfile::tempdir().unwrap();
    succeed(&mut rustc("library", directory.path(), "--edition=2018 --crate-type=rlib"));
    succeed(&mut rustc(
        "program",
        directory.path(),
        &format!("--edition=2024 --extern library {flags}"),
    ));
    let output = succeed(&mut Command::new(directory.path().join("program")));
    assert_eq!(output, "main has run once\n");
}

#[test]
fn a_debug_build_with_another_malloc_and_a_shared_library() {
    run_program("-g -l z -C link-arg=-Wl,--no-as-needed,-l:libjemalloc.so.2");
}

#[test]
fn a_stripped_build_at_a_fixed_address_with_its_own_allocator_that_aborts_on_panic() {
    run_program(
        "-O -C panic=abort -C strip=symbols -C relocation-model=static -C link-arg=-Wl,--build-id=none \
         -C link-arg=-l:libz.a --cfg own_allocator",
    );
}

#[test]
#[allow(unsafe_code)]
fn a_cdylib_that_has_been_replaced_on_disk() {
    let directory = tempfile::tempdir().unwrap();
    succeed(&mut rustc("library", directory.path(), "--edition=2021 --crate-type=rlib"));
    succeed(&mut rustc(
        "plugin",
        directory.path(),
        "--edition=2024 --extern library --crate-type=cdylib",
    ));
    let path = directory.path().join("libplugin.so");
    let name = CString::new(path.as_os_str().as_bytes()).unwrap();
    // SAFETY: the plug-in exports a function of this type, and is never unloaded.
    let divide = unsafe {
        let address = libc::dlsym(libc::dlopen(name.as_ptr(), libc::RTLD_NOW), c"divide".as_ptr());
        std::mem::transmute::<*mut libc::c_void, Option<extern "C" fn(i32, i32) -> i32>>(address)
            .unwrap()
    };
    std::fs::remove_file(&path).unwrap();
    std::fs::write(&path, "another version").unwrap();
    assert_eq!([divide(6, 3), divide(6, 0), divide(8, 2)], [2, -1, 4]);
}

/// `trybuild` checks, in the macro's own crate, the mistakes that show without knowing any type.
#[test]
fn a_type_that_cannot_cross_is_named_where_it_is_written() {
    let directory = tempfile::tempdir().unwrap();
    let flags = "--edition=2024 --crate-type=rlib --emit=metadata --error-format=short";
    let output = rustc("misuse", directory.path(), flags).output().unwrap();
    let errors = String::from_utf8(output.stderr).unwrap();
    let lines = include_str!("programs/misuse.rs").lines().zip(1..);
    let expected: Vec<_> =
        lines.filter_map(|(line, number)| Some((number, line.split_once(" // ")?.1))).collect();
    let says = |error: &str, (number, words): &(u32, &str)| {
        error.contains(&format!(".rs:{number}:")) && error.contains(words)
    };
    let found: Vec<_> = errors.lines().filter(|line| line.contains(".rs:")).collect();
    assert!(expected.iter().all(|each| found.iter().any(|error| says(error, each))), "{errors}");
}
