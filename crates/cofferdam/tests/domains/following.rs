//! A library has its host's time zone, locale, working directory, umask and standard streams.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use cofferdam::{Image, Policy, Ptr};
use testkit::child::{CHILD, is_child, rerun, this_program};
use testkit::policy;

use crate::support::Guest;

type OfText = fn(Ptr<u8>) -> i32;

fn libc_under(policy: Policy) -> Guest {
    Guest::of(&Image::open_with("libc.so.6", &policy).unwrap())
}

impl Guest {
    fn hour_at_the_epoch(&mut self) -> String {
        let time = self.copy_in(&[0i64]).unwrap();
        let text = self.run::<fn(Ptr<i64>) -> Ptr<u8>>("ctime", (time,));
        self.read_c_string(text).unwrap().to_str().unwrap()[11..13].into()
    }

    fn characters_in(&mut self, text: &str) -> isize {
        let text = self.path(text);
        self.run::<fn(u64, Ptr<u8>, usize) -> isize>("mbstowcs", (0, text, 0))
    }

    fn with_text(&mut self, function: &str, text: &str) -> i32 {
        let text = self.path(text);
        self.run::<OfText>(function, (text,))
    }
}

#[test]
#[allow(unsafe_code, reason = "it changes the process's own settings")]
fn later_changes_reach_the_guest_and_outlast_a_rollback() {
    if !is_child() {
        rerun(
            "following::later_changes_reach_the_guest_and_outlast_a_rollback",
            this_program().env("TZ", "UTC"),
        );
        return;
    }
    let directory = tempfile::tempdir().unwrap();
    let mut guest = libc_under(policy().write(directory.path()));
    let mut pinned = libc_under(policy().env("TZ", "Asia/Dubai"));
    assert_eq!((&*guest.hour_at_the_epoch(), guest.characters_in("né")), ("00", -1));

    // SAFETY: this process runs no other test.
    unsafe {
        std::env::set_var("TZ", "Asia/Seoul");
        libc::setlocale(libc::LC_ALL, c"C.UTF-8".as_ptr());
        libc::umask(0o070);
    }
    std::env::set_current_dir(directory.path()).unwrap();
    for name in ["first", "second"] {
        assert_eq!((&*guest.hour_at_the_epoch(), guest.characters_in("né")), ("09", 2));
        let path = guest.path(name);
        assert_eq!(guest.run::<fn(Ptr<u8>, u32) -> i32>("mkdir", (path, 0o777)), 0);
        assert_eq!(fs::metadata(name).unwrap().permissions().mode() & 0o777, 0o707);
        guest.rollback().unwrap();
    }
    assert_eq!(pinned.hour_at_the_epoch(), "04");

    assert_eq!((guest.with_text("chdir", "first"), guest.with_text("rmdir", "second")), (0, -1));
    fs::rename("first", "second/moved").unwrap();
    assert_eq!(guest.with_text("chdir", "../moved"), 0);

    // SAFETY: as above.
    unsafe { std::env::set_var("LANGUAGE", "cy") };
    let name = guest.path("LANGUAGE");
    let value = guest.run::<fn(Ptr<u8>) -> Ptr<u8>>("getenv", (name,));
    assert_eq!(guest.read_c_string(value).unwrap(), c"cy");
}

#[test]
fn output_reaches_the_hosts_even_from_a_transient_domain_unless_it_is_discarded() {
    if is_child() {
        for (policy, text) in [(policy(), "<shown>"), (policy().discard_output(), "<discarded>")] {
            let mut guest = libc_under(policy);
            guest.set_transient(true);
            guest.with_text("printf", text);
            guest.with_text("printf", text);
            guest.with_text("perror", text);
            let buffer = guest.alloc::<u8>(1).unwrap();
            assert_eq!(guest.run::<fn(i32, Ptr<u8>, usize) -> isize>("read", (1, buffer, 1)), -1);
            assert_eq!(guest.run::<fn(i32, i64) -> i32>("ftruncate", (1, 0)), -1);
        }
        return;
    }
    let name =
        "following::output_reaches_the_hosts_even_from_a_transient_domain_unless_it_is_discarded";
    let output = this_program().args(["--exact", name]).env(CHILD, "1").output().unwrap();
    let [out, errors] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(
        output.status.success() && out.contains("<shown><shown>") && errors.contains("<shown>"),
        "{output:?}"
    );
    assert!(!out.contains("<discarded>") && !errors.contains("<discarded>"), "{output:?}");
}

#[test]
fn what_a_stream_holds_is_in_its_file_once_the_call_has_returned() {
    let directory = tempfile::tempdir().unwrap();
    let (mut guest, path) =
        (libc_under(policy().write(directory.path())), directory.path().join("log"));
    let args = (guest.path(&path), guest.path("w"));
    let (stream, text) =
        (guest.run::<fn(Ptr<u8>, Ptr<u8>) -> u64>("fopen", args), guest.path("ab"));
    for expected in ["ab", "abab"] {
        guest.run::<fn(Ptr<u8>, u64) -> i32>("fputs", (text, stream));
        assert_eq!(fs::read_to_string(&path).unwrap(), expected);
    }
}

#[test]
fn a_librarys_own_buffer_is_written_out_when_its_domain_is_dropped() {
    let directory = tempfile::tempdir().unwrap();
    let library = testkit::guest_library("domains/journal.cpp", &[]);
    let mut guest =
        Guest::of(&Image::open_with(library, &policy().write(directory.path())).unwrap());
    let path = directory.path().join("journal");
    guest.with_text("note_in", path.to_str().unwrap());
    drop(guest);
    assert_eq!(fs::read_to_string(path).unwrap(), "noted");
}
