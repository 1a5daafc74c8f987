//! How each kind of function reports each kind of failure.

use std::hint::black_box;
use std::panic::catch_unwind;

use cofferdam::ErrorKind::*;
use cofferdam::{Error, Result, guest, sandbox};
use serde::{Deserialize, Serialize};
use testkit::fails;

use crate::{crash, start};

fn recurse(depth: u64) -> u64 {
    if black_box(depth) == u64::MAX { 0 } else { black_box([recurse(depth + 1); 64])[1] }
}

extern "C" fn c_handler(panics: bool) {
    assert!(!panics, "in a handler");
    guest::fail(format_args!("bad {}", "header"))
}

#[sandbox(memory = "64M")]
fn misbehave(how: &str) -> Result<u64> {
    match how {
        "crash" => crash(),
        "abort" => std::process::abort(),
        "exit" => std::process::exit(3),
        "recurse" => return Ok(recurse(0)),
        "allocate" => drop(black_box(vec![1u8; 100 << 20])),
        "panic" => panic!("no {}\nat all", black_box("way")),
        "resume" => std::panic::resume_unwind(Box::new("quietly")),
        "catch" => assert!(catch_unwind(|| panic!("caught")).is_err()),
        "fail" => c_handler(false),
        "panic in C" => c_handler(true),
        _ => {}
    }
    Ok(7)
}

#[test]
fn each_failure_has_its_kind_and_the_next_call_works() {
    start();
    for (how, kind, words) in [
        ("crash", BadWrite, "misbehave: bad write to 0x8 in "),
        ("abort", Abort, "abort"),
        ("exit", Exited, "status 3"),
        ("recurse", StackOverflow, "recurse"),
        ("allocate", OutOfMemory, "out of memory"),
        ("resume", Panic, "misbehave: the guest panicked: quietly"),
        ("fail", Failed, "misbehave: the guest failed: bad header"),
        ("panic in C", Panic, "in a handler"),
    ] {
        fails(misbehave(how), kind, words);
        assert_eq!(misbehave("behave").unwrap(), 7);
    }
}

#[test]
fn a_panic_has_its_message_its_place_and_its_stack() {
    start();
    let panic = fails(misbehave("panic"), Panic, r"the guest panicked: no way\nat all");
    assert_eq!(panic.message(), Some("no way\nat all"));
    assert!(panic.to_string().contains(file!()), "{panic}");
    assert!(format!("{panic:#}").contains("misbehave::__sandboxed"), "{panic:#}");

    assert_eq!(misbehave("catch").unwrap(), 7);
    fails(misbehave("abort"), Abort, "abort");
}

#[test]
fn a_deadline_is_each_functions_own() {
    #[sandbox(domain = "deadlines", timeout = "20ms")]
    fn spin() -> Result<()> {
        loop {
            black_box(());
        }
    }
    #[sandbox(domain = "deadlines")]
    fn nap() {
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
    start();
    fails(spin(), Timeout, "after 20ms");
    nap();
}

#[test]
fn an_error_of_the_users_holds_ours_and_crosses_as_it_is() {
    #[derive(Debug, Serialize, Deserialize)]
    enum Trouble {
        TooShort(usize),
        Sandbox(Error),
    }
    impl From<Error> for Trouble {
        fn from(error: Error) -> Self {
            Self::Sandbox(error)
        }
    }
    type Outcome = Result<(), Trouble>;

    #[sandbox]
    fn check(input: &[u8], warnings: &mut Vec<String>) -> Outcome {
        warnings.push("looked".into());
        if input.is_empty() { crash() } else { Err(Trouble::TooShort(input.len())) }
    }
    start();
    let mut warnings = Vec::new();
    assert!(
        matches!(check(b"", &mut warnings), Err(Trouble::Sandbox(it)) if it.kind() == BadWrite)
    );
    assert!(matches!(check(b"abc", &mut warnings), Err(Trouble::TooShort(3))));
    assert_eq!(warnings, ["looked"]);
}

#[test]
fn of_a_boxed_error_the_message_crosses() {
    #[sandbox]
    fn parse(text: &str) -> Result<u8, Box<dyn std::error::Error + Send + Sync>> {
        if text.is_empty() { crash() } else { Ok(text.parse()?) }
    }
    start();
    let kind = |text| parse(text).unwrap_err().downcast::<Error>().unwrap().kind();
    assert_eq!((parse("7").unwrap(), kind(""), kind("x")), (7, BadWrite, Failed));
    assert_eq!(parse("x").unwrap_err().to_string(), "invalid digit found in string");
}

#[test]
fn any_other_function_panics_with_the_error() {
    #[sandbox]
    fn other(dies: bool) -> Result<(), String> {
        if dies { crash() } else { Err("its own".into()) }
    }
    start();
    assert_eq!(other(false), Err("its own".into()));
    let panic = catch_unwind(|| other(true)).unwrap_err().downcast::<String>().unwrap();
    assert!(panic.starts_with("other: bad write to 0x8"), "{panic}");
}

#[test]
#[should_panic = "not in a domain"]
fn failing_in_the_host_is_a_panic() {
    guest::fail("not in a domain");
}
