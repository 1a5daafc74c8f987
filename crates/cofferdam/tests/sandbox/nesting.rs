//! Sandboxed functions that call each other.

use std::hint::black_box;
use std::io::Write;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use cofferdam::ErrorKind::*;
use cofferdam::sandbox::configure;
use cofferdam::{Policy, Result, sandbox};
use testkit::fails;

use crate::{crash, start};

static MARK: AtomicU32 = AtomicU32::new(0);

#[sandbox]
fn inner(bytes: &mut Vec<u8>, how: &str) -> Result<u32> {
    bytes.extend([2; 5000]);
    match how {
        "crash" => crash(),
        "panic" => panic!("inside"),
        "hang" => thread::sleep(Duration::MAX),
        "allocate" => drop(black_box(vec![0u8; 100 << 20])),
        _ => {}
    }
    Ok(MARK.load(Relaxed))
}

#[test]
fn a_nested_failure_stops_at_its_caller_or_goes_further_up() {
    #[sandbox]
    fn outer(how: &str, handles: bool) -> Result<(u32, u32, usize)> {
        MARK.store(7, Relaxed);
        let mut bytes = vec![1];
        let seen =
            inner(&mut bytes, how).or_else(|error| if handles { Ok(99) } else { Err(error) })?;
        Ok((seen, MARK.load(Relaxed), bytes.len()))
    }
    start();
    assert_eq!(outer("return", false).unwrap(), (0, 7, 5001));
    assert_eq!(outer("crash", true).unwrap(), (99, 7, 1));
    fails(outer("crash", false), BadWrite, "inner: bad write to 0x8");
    assert_eq!(
        fails(outer("panic", false), Panic, "the guest panicked: inside").message(),
        Some("inside")
    );
}

#[test]
fn the_callers_limits_cover_the_calls_that_it_makes() {
    #[sandbox(timeout = "100ms")]
    fn impatient() -> Result<u32> {
        inner(&mut vec![], "hang").or(Ok(0))
    }
    #[sandbox(memory = "64M")]
    fn frugal() -> Result<u32> {
        inner(&mut vec![], "allocate")
    }
    start();
    fails(impatient(), Timeout, "impatient");
    fails(frugal(), OutOfMemory, "inner");
    inner(&mut vec![], "allocate").unwrap();
}

#[test]
fn state_and_grants_are_reached_only_by_callers_that_list_them() {
    #[sandbox(domain = "ledger")]
    fn balance() -> Result<u32> {
        Ok(MARK.fetch_add(1, Relaxed))
    }
    #[sandbox(read = "src")]
    fn source() -> Result<u32> {
        Ok(std::fs::read("src/lib.rs").is_ok().into())
    }
    #[sandbox(calls = "ledger")]
    fn deputy() -> Result<u32> {
        balance()
    }
    #[sandbox]
    fn stranger(which: usize) -> Result<u32> {
        [balance, source, deputy][which]()
    }
    #[sandbox(calls = ["balance", "source", "deputy"])]
    fn friend(which: usize) -> Result<u32> {
        [balance, source, deputy][which]()
    }
    #[sandbox(read = ".")]
    fn superior() -> Result<u32> {
        source()
    }
    start();
    fails(stranger(0), InvalidInput, "it keeps state, so sandbox::nesting::stranger must be");
    fails(stranger(1), InvalidInput, "add `calls = \"source\"`");
    fails(stranger(2), InvalidInput, "may call functions that the caller may not");
    assert_eq!([friend(0), friend(1), friend(2), superior()].map(Result::unwrap), [0, 1, 1, 1]);
}

#[test]
fn only_the_host_hears_of_a_nested_refusal() {
    #[sandbox]
    fn exists(path: &str) -> Result<bool> {
        Ok(std::fs::read(path).is_ok())
    }
    #[sandbox]
    fn relay(path: &str) -> Result<bool> {
        exists(path)
    }
    #[sandbox]
    fn curious(path: &str, is_direct: bool) -> Result<()> {
        let answer = if is_direct { exists(path) } else { relay(path) };
        assert!(matches!(answer, Ok(false)), "{answer:?}");
        std::io::stderr().write_all(b"it read as missing").unwrap();
        Ok(())
    }
    start();
    configure("curious", Policy::discard_output).unwrap();
    for is_direct in [true, false] {
        let error = fails(curious("Cargo.toml", is_direct), Refused, "Cargo.toml");
        assert_eq!(error.stderr(), b"it read as missing");
        curious("absent.toml", is_direct).unwrap();
    }
}

#[test]
fn nesting_has_a_limit() {
    #[sandbox]
    fn ping(left: u32) -> Result<u32> {
        if left == 0 { Ok(0) } else { pong(left - 1).map(|depth| depth + 1) }
    }
    #[sandbox]
    fn pong(left: u32) -> Result<u32> {
        if left == 0 { Ok(0) } else { ping(left - 1).map(|depth| depth + 1) }
    }
    start();
    assert_eq!(ping(31).unwrap(), 31);
    fails(ping(32), StackOverflow, "nested 32 deep");
}

#[test]
fn domains_that_wait_for_each_other_get_an_error() {
    #[sandbox(domain = "left", calls = "right")]
    fn left(hops: u32) -> Result<()> {
        thread::sleep(Duration::from_millis(20));
        if hops == 0 { Ok(()) } else { right(hops - 1) }
    }
    #[sandbox(domain = "right", calls = "left")]
    fn right(hops: u32) -> Result<()> {
        thread::sleep(Duration::from_millis(20));
        if hops == 0 { Ok(()) } else { left(hops - 1) }
    }
    start();
    fails(left(2), Deadlock, "waits for this one");

    // Whether the two meet is up to the scheduler. If they do, just one gives way.
    let other = thread::spawn(|| left(1));
    let errors: Vec<_> =
        [right(1), other.join().unwrap()].into_iter().filter_map(Result::err).collect();
    assert!(errors.len() <= 1 && errors.iter().all(|error| error.kind() == Deadlock), "{errors:?}");
}
