//! A sandbox's counters, refusals and crash reports.

use std::path::PathBuf;

use cofferdam::ErrorKind::{BadWrite, InvalidInput, Panic, Refused};
use cofferdam::sandbox::{counters, prepare, refusals};
use cofferdam::{Refusal, Result, sandbox};
use testkit::fails;

use crate::{crash, start};

#[test]
fn functions_that_share_an_image_are_counted_apart() {
    #[sandbox]
    fn probe(path: Option<PathBuf>) -> Result<bool> {
        Ok(std::fs::read(path.unwrap_or_else(|| crash())).is_ok())
    }
    #[sandbox]
    fn bystander() {}
    start();
    let secret = tempfile::NamedTempFile::new().unwrap();
    prepare("monitoring::probe").unwrap();
    bystander();
    assert!(!probe(Some("/no/such/file".into())).unwrap());
    fails(probe(Some(secret.path().into())), Refused, "Policy::read");
    fails(probe(None), BadWrite, "probe");

    let figures = counters("monitoring::probe").unwrap();
    assert_eq!([figures.calls, figures.refusals, figures.domains], [3, 1, 1]);
    assert_eq!(Vec::from_iter(figures.failures.iter()), [(BadWrite, 1), (Refused, 1)]);
    assert_eq!(refusals("monitoring::probe").unwrap(), [Refusal::Read(secret.path().into())]);
    assert_eq!(counters("bystander").unwrap().calls, 1);
    assert_eq!(refusals("bystander").unwrap(), []);
    fails(counters("nobody"), InvalidInput, "no sandbox is called");
}

#[test]
fn a_panic_has_its_line_and_a_fingerprint_that_ignores_its_message() {
    const LINE: u32 = line!() + 3;
    #[sandbox]
    fn index(at: usize) -> Result<u8> {
        let first = [1, 2][at % 10];
        Ok(first + [3][at / 10])
    }
    start();
    let [first, again, other] = [2, 3, 10].map(|at| fails(index(at), Panic, "out of bounds"));
    assert_eq!(first.fingerprint(), again.fingerprint());
    assert_ne!(first.fingerprint(), other.fingerprint());
    assert!(format!("{first:#}").contains(&format!("{}:{LINE}", file!())), "{first:#}");
}
