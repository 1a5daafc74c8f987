//! Source lines, fingerprints and core files.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use cofferdam::{Error, Frame, Image, Policy, Ptr};
use testkit::child::{is_child, rerun, this_program};
use testkit::{guest_library, guest_source, policy, succeed};

use crate::support::{Guest, SOON};

const SOURCE: &str = "domains/bugs.cpp";

fn build(flags: &[&str]) -> PathBuf {
    guest_library(
        SOURCE,
        &[&["-g", "-pthread", "-Wl,--build-id=0x0123456789abcdef"], flags].concat(),
    )
}

fn guest(library: &Path, policy: Policy) -> Guest {
    Guest::of(&Image::open_with(library, &policy).unwrap())
}

fn parse(guest: &mut Guest, address: u64) -> Error {
    guest.attempt::<fn(Ptr<i32>) -> i32>("parse", (Ptr::at(address),)).unwrap_err()
}

/// The number of the line that has this comment.
fn line(comment: &str) -> u32 {
    let text = fs::read_to_string(guest_source(SOURCE)).unwrap();
    text.lines().position(|line| line.ends_with(comment)).unwrap() as u32 + 1
}

#[track_caller]
fn assert_has_lines(library: &Path) {
    let error = parse(&mut guest(library, policy()), 8);
    let frames = error.backtrace().iter().map(|it| (it.function(), it.line(), it.is_inlined()));
    let expected = [
        (Some("parser::peek"), Some(line("the read")), true),
        (Some("parser::token"), Some(line("the inlined call")), false),
        (Some("parse"), Some(line("the outer call")), false),
    ];
    assert!(frames.eq(expected), "{error:#}");
    assert_eq!(error.backtrace()[0].file(), Some(&*guest_source(SOURCE)));
    let text = format!("peek (inlined) at {}:{}", guest_source(SOURCE).display(), line("the read"));
    assert!(format!("{error:#}").contains(&text), "{error:#}");
}

/// Makes `stripped.so` and its compressed `bugs.debug` in `directory`.
fn split(directory: &Path, objcopy_flags: &[&str]) -> PathBuf {
    let library = build(&[]);
    let objcopy = |flags: &[&str], output| {
        succeed(
            Command::new("objcopy").current_dir(directory).args(flags).arg(&library).arg(output),
        )
    };
    objcopy(&["--only-keep-debug", "--compress-debug-sections=zlib"], "bugs.debug");
    objcopy(&[&["--strip-all"], objcopy_flags].concat(), "stripped.so");
    directory.join("stripped.so")
}

#[test]
fn lines_and_inlined_frames_come_from_the_library() {
    assert_has_lines(&build(&[]));
    assert_has_lines(&build(&["-gdwarf-4", "-flto"]));
}

#[test]
fn a_debug_file_is_read_only_when_asked_for_and_only_if_it_matches() {
    let [directory, stale] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let library = split(directory.path(), &["--add-gnu-debuglink=bugs.debug"]);
    assert_has_lines(&library);

    let library = split(stale.path(), &["--add-gnu-debuglink=bugs.debug"]);
    let error = parse(&mut guest(&library, policy()), 8);
    assert!(error.to_string().contains("bad read") && error.fingerprint().is_some());
    let debug_file = stale.path().join("bugs.debug");
    fs::write(&debug_file, [fs::read(&debug_file).unwrap(), vec![0]].concat()).unwrap();
    assert!(error.backtrace().iter().map(Frame::line).eq([None, None]), "{error:#}");
}

#[test]
fn a_debug_file_is_found_by_build_id() {
    if is_child() {
        let directory = std::env::var("COFFERDAM_DEBUG_PATH").unwrap();
        return assert_has_lines(&Path::new(&directory).join("stripped.so"));
    }
    let directory = tempfile::tempdir().unwrap();
    split(directory.path(), &[]);
    let path = |name| directory.path().join(name);
    fs::create_dir_all(path(".build-id/01")).unwrap();
    fs::rename(path("bugs.debug"), path(".build-id/01/23456789abcdef.debug")).unwrap();
    let test = "sources::a_debug_file_is_found_by_build_id";
    rerun(test, this_program().env("COFFERDAM_DEBUG_PATH", directory.path()));
}

/// The line of the innermost frame, once `objcopy` has replaced a section and used `flags`.
fn line_after(
    section: &str,
    change: impl FnOnce(Vec<u8>) -> Vec<u8>,
    flags: &[&str],
) -> Option<u32> {
    let (directory, library) = (tempfile::tempdir().unwrap(), build(&["-gdwarf-4"]));
    let objcopy = || {
        let mut command = Command::new("objcopy");
        command.current_dir(&directory);
        command
    };
    let (setting, contents) = (format!("{section}=contents"), directory.path().join("contents"));
    succeed(objcopy().args(["--dump-section", &setting]).arg(&library).arg("changed.so"));
    fs::write(&contents, change(fs::read(&contents).unwrap())).unwrap();
    succeed(objcopy().args(["--update-section", &setting, "changed.so"]));
    succeed(objcopy().args(flags).arg("changed.so"));
    parse(&mut guest(&directory.path().join("changed.so"), policy()), 8).backtrace()[0].line()
}

/// Puts `padding` at `offset` in a table, and adds its size to the 32-bit lengths at `lengths`.
fn padded(mut table: Vec<u8>, offset: usize, padding: &[u8], lengths: &[usize]) -> Vec<u8> {
    for &at in lengths {
        let length: &mut [u8; 4] = table[at..].first_chunk_mut().unwrap();
        *length = (u32::from_le_bytes(*length) + padding.len() as u32).to_le_bytes();
    }
    [&table[..offset], padding, &table[offset..]].concat()
}

#[test]
fn a_long_run_of_empty_address_ranges_is_skipped() {
    let change = |table| padded(table, 16, &vec![0; 2 << 20], &[0]);
    assert_eq!(line_after(".debug_aranges", change, &[]), Some(line("the read")));
}

#[test]
fn debug_information_that_would_fill_the_hosts_memory_is_left_out() {
    for (size, expected) in [(16, Some(line("the read"))), (4 << 20, None)] {
        let change = |table| [table, vec![0; 2 * size]].concat();
        let flags = ["--compress-debug-sections=zlib"];
        assert_eq!(line_after(".debug_line", change, &flags), expected);

        // Two bytes are a directory, and the host keeps dozens for each.
        let change = |table: Vec<u8>| {
            let start = 15 + table[15] as usize;
            let end = start + table[start..].windows(2).position(|it| it == [0, 0]).unwrap();
            padded(table, end + 1, &b"d\0".repeat(size / 2), &[0, 6])
        };
        assert_eq!(line_after(".debug_line", change, &[]), expected);
    }
}

#[test]
fn a_fingerprint_is_the_same_for_the_same_bug_and_differs_for_another() {
    let library = build(&[]);
    let run = |variation: u64| {
        let mut guest = guest(&library, policy().stack(256 << 10));
        let (bad, good) =
            (Ptr::at(8 + 64 * variation), |guest: &mut Guest| guest.alloc(1).unwrap());
        type Twice = fn(Ptr<i32>, Ptr<i32>) -> i32;
        let mut errors = vec![parse(&mut guest, bad.address())];
        let first = (bad, good(&mut guest));
        errors.push(guest.attempt::<Twice>("parse_twice", first).unwrap_err());
        let second = (good(&mut guest), bad);
        errors.push(guest.attempt::<Twice>("parse_twice", second).unwrap_err());
        errors.push(guest.attempt::<fn(i32)>("give_up", (1,)).unwrap_err());
        errors.push(guest.attempt::<fn(u64) -> i32>("recurse", (16 * variation,)).unwrap_err());
        Vec::from_iter(errors.iter().map(|error| error.fingerprint().unwrap()))
    };
    let first = run(0);
    (1..4).for_each(|variation| assert_eq!(run(variation), first));
    assert_eq!(std::collections::BTreeSet::from_iter(&first).len(), first.len());
}

/// What gdb prints for `command`, given the error's core file.
fn in_gdb(error: &Error, command: &str) -> String {
    let core = error.core_file().unwrap_or_else(|| panic!("{error:#}"));
    let mut gdb = Command::new("gdb");
    gdb.args(["--batch", "--nx", "-iex", "set debug-file-directory", "-ex", command]);
    succeed(gdb.arg(&core.program).arg(&core.path).env_remove("DEBUGINFOD_URLS"))
}

#[test]
fn gdb_opens_a_core_file_with_the_right_backtrace() {
    let directory = tempfile::tempdir().unwrap();
    let (cores, library) = (directory.path().join("new"), build(&[]));
    let mut guest = guest(&library, policy().core_directory(&cores));
    let at = |comment| format!("bugs.cpp:{}\n", line(comment));

    let error = guest.attempt::<fn(Ptr<i32>)>("parse_in_thread", (Ptr::at(8),)).unwrap_err();
    let said = in_gdb(&error, "thread apply all bt");
    let places = [at("the read"), at("the inlined call"), at("the outer call")];
    assert!(places.iter().all(|place| said.contains(place)), "{said}");
    assert!(said.contains("SIGSEGV") && said.contains("at=0x8"), "{said}");
    // The first thread is there too, though it may have yet to reach `join`.
    assert!(said.contains("parse_in_thread"), "{said}");
    assert!(format!("{error:#}").contains(&format!("\ncore file: gdb {}", cores.display())));

    let [first, again] = [1, 2].map(|it| guest.attempt::<fn(i32)>("give_up", (it,)).unwrap_err());
    let said = in_gdb(&first, "bt");
    assert!(said.contains("SIGABRT") && said.contains(&at("the abort")), "{said}");
    assert_eq!(first.core_file(), again.core_file());

    guest.set_timeout(SOON);
    assert!(guest.attempt::<fn()>("hang", ()).unwrap_err().core_file().is_some());
    assert_eq!(cores.read_dir().unwrap().count(), 6);
}

#[test]
fn a_report_says_why_there_is_no_core_file() {
    let (directory, library) = (tempfile::tempdir().unwrap(), build(&[]));
    let private = Policy::new().private().allow_swap().core_directory(directory.path());
    let error = parse(&mut guest(&library, private), 8);
    assert!(format!("{error:#}").contains("the domain holds secrets"), "{error:#}");
    assert_eq!((error.core_file(), directory.path().read_dir().unwrap().count()), (None, 0));

    let error = parse(&mut guest(&library, policy().core_directory(library.join("x"))), 8);
    assert!(format!("{error:#}").contains("none was written to"), "{error:#}");
}
