//! Sealed pointers.

use std::ptr::NonNull;
use std::rc::Rc;

use cofferdam::{ErrorKind, Seal, Sealed};
use testkit::child;
use testkit::vaults::take_all_keys;

fn check_all() {
    let seal = Seal::new(Box::new(7)).unwrap();
    let pointer = seal.pointer(1);
    assert_eq!(pointer.open(1).unwrap(), NonNull::from(&*seal));
    assert_eq!(pointer.open(2).unwrap_err().kind(), ErrorKind::Tampered);

    let other = Seal::new(Box::new(8)).unwrap();
    for word in 0..3 {
        let flips = (0..64).map(|bit| pointer.to_words()[word] ^ 1 << bit);
        for changed in flips.chain([other.pointer(1).to_words()[word]]) {
            let mut words = pointer.to_words();
            words[word] = changed;
            assert!(Sealed::<i32>::from_words(words).open(1).is_err());
        }
    }

    // Even a new seal with the same address and ticket does not revive the old one's pointers.
    let object = Rc::new(9);
    let revoked = Seal::new(object.clone()).unwrap().pointer(1);
    assert_eq!(Rc::strong_count(&object), 1);
    let again = Seal::new(object).unwrap();
    assert_eq!(again.pointer(1).to_words()[..2], revoked.to_words()[..2]);
    assert!(
        revoked.open(1).is_err() && again.pointer(1).open(1).is_ok() && pointer.open(1).is_ok()
    );
}

#[test]
fn forged_moved_and_revoked_pointers_fail_to_open() {
    child::passes(|| {
        assert!(Sealed::<u8>::from_words([8, 0, 0]).open(0).is_err());
        check_all();
    });
}

#[test]
fn they_fail_without_protection_keys_too() {
    child::passes(|| {
        take_all_keys();
        check_all();
    });
}

#[test]
fn threads_seal_open_and_revoke_at_once() {
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for context in 0..500 {
                    let seal = Seal::new(&context).unwrap();
                    let pointer = seal.pointer(context);
                    assert!(pointer.open(context).is_ok());
                    drop(seal);
                    assert!(pointer.open(context).is_err());
                }
            });
        }
    });
}
