//! Granting a vault to a domain, on the engine under test.

use cofferdam::{Domain, ErrorKind, Function, Image, Ptr};
use testkit::child;
use testkit::over_read::{Scanner, Secret};
use testkit::vaults::*;

struct Libc {
    image: Image,
    strlen: Function<fn(Ptr<u8>) -> usize>,
    memset: Function<fn(Ptr<u8>, i32, usize)>,
}

fn libc() -> (Libc, Domain) {
    let image = testkit::open("libc.so.6");
    let (strlen, memset) = (image.function("strlen").unwrap(), image.function("memset").unwrap());
    let domain = image.spawn().unwrap();
    (Libc { image, strlen, memset }, domain)
}

#[test]
fn the_guest_can_read_only_while_the_grant_lasts_and_the_vault_stays_closed() {
    let (libc, mut domain) = libc();
    for (technique, is_transient) in techniques().into_iter().zip([false, true, false]) {
        domain.set_transient(is_transient);
        let vault = numbered(&using(technique), 0x41_4141);
        let seen = domain.with_vault(&vault, |domain, key| {
            assert_eq!(peek(address(&vault)).unwrap_or(0), 0);
            Ok((domain.call(&libc.strlen, (key,))?, Ptr::at(key.address())))
        });
        let (length, kept) = seen.unwrap();
        assert_eq!(length, 3);
        assert_eq!(domain.call(&libc.strlen, (kept,)).unwrap_err().kind(), ErrorKind::BadRead);

        let wrote = domain.with_vault(&vault, |domain, key| domain.call(&libc.memset, (key, 0, 1)));
        assert_eq!((wrote.unwrap_err().kind(), get(&vault)), (ErrorKind::BadWrite, 0x41_4141));
    }
}

#[test]
fn the_vault_takes_the_guests_writes_only_if_all_went_well() {
    let (libc, mut domain) = libc();
    for (technique, is_transient) in techniques().into_iter().zip([true, false, false]) {
        domain.set_transient(is_transient);
        let mut vault = numbered(&using(technique), 0);
        let mut fill = |byte, length| {
            domain.with_vault_mut(&mut vault, |domain, at| {
                domain.call(&libc.memset, (at, byte, length))
            })
        };
        fill(1, 2).unwrap();
        assert_eq!(fill(2, 33).unwrap_err().kind(), ErrorKind::BadWrite);
        let undone = domain.with_vault_mut(&mut vault, |domain, _| domain.rollback());
        assert!(undone.unwrap_err().to_string().contains("rolled back"));
        assert_eq!(get(&vault), 0x0101);
    }
}

#[test]
fn no_checkpoint_or_other_domain_gets_the_bytes() {
    let (libc, mut domain) = libc();
    let (vault, mut other) = (numbered(&using(Default::default()), 1), libc.image.spawn().unwrap());
    let tries = domain.with_vault(&vault, |domain, key| {
        Ok((domain.checkpoint().unwrap_err(), other.call(&libc.strlen, (Ptr::at(key.address()),))))
    });
    let (refusal, stolen) = tries.unwrap();
    assert!(refusal.to_string().contains("while a vault is granted"), "{refusal}");
    assert_eq!(stolen.unwrap_err().kind(), ErrorKind::BadRead);
    domain.checkpoint().unwrap();
}

#[test]
fn the_guests_copy_is_gone_afterwards() {
    child::passes(|| {
        let ((_, mut domain), secret) = (libc(), Secret::new(32));
        let mut vault = using(Default::default()).bytes(32).unwrap();
        vault.write(|bytes| secret.write_to(bytes)).unwrap();
        domain.with_vault(&vault, |_, _| Ok(())).unwrap();
        domain.with_vault_mut(&mut vault, |_, _| Ok(())).unwrap();
        domain.with_vault(&vault, |domain, _| domain.rollback()).unwrap();
        assert_eq!(Scanner::new(&[&secret]).find_in_process(), [""; 0]);
    });
}

#[test]
fn the_guests_memory_limit_holds() {
    let (_, mut domain) = libc();
    domain.set_memory_limit(0);
    let refusal = domain.with_vault(&numbered(&using(Default::default()), 1), |_, _| Ok(()));
    assert_eq!(refusal.unwrap_err().kind(), ErrorKind::OutOfMemory);
    domain.checkpoint().unwrap();
}
