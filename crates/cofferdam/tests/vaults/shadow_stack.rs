//! The shadow stack's rules. The tests of the C interface run it under real programs.

use cofferdam::{ErrorKind, ShadowStack, Technique};
use testkit::vaults::*;

#[test]
fn it_grows_and_notices_a_changed_return_address() {
    for technique in techniques() {
        let mut stack = ShadowStack::new(technique).unwrap();
        (0..300).for_each(|depth| stack.enter(depth % 2, 5, 10_000 - depth).unwrap());
        assert_eq!(stack.leave(1, 6).unwrap_err().kind(), ErrorKind::Tampered);
        (0..300).rev().for_each(|depth| stack.leave(depth % 2, 5).unwrap());
        assert_eq!(stack.leave(0, 5).unwrap_err().kind(), ErrorKind::Tampered);
        assert_eq!(is_writable(stack.as_ptr().addr()), technique == Technique::Cipher);
    }
}

#[test]
fn by_default_it_does_without_a_key_when_none_is_left() {
    testkit::child::passes(|| {
        take_all_keys();
        let mut stack = ShadowStack::new(Technique::Auto).unwrap();
        stack.enter(1, 5, 1000).unwrap();
        assert!(!is_writable(stack.as_ptr().addr()));
        stack.leave(1, 5).unwrap();
    });
}

#[test]
fn calls_that_a_longjmp_has_left_do_not_pile_up() {
    let mut stack = ShadowStack::new(Technique::Auto).unwrap();
    assert_eq!(stack.technique() == Technique::Keys, Technique::Keys.is_available());
    stack.enter(1, 1, 1000).unwrap();
    let mut jump_out = |times| {
        (0..times).for_each(|_| (2..4).for_each(|n| stack.enter(n, n, 1000 - n).unwrap()));
        stack.as_ptr()
    };
    assert_eq!(jump_out(300), jump_out(2000));
    stack.leave(1, 1).unwrap();
    assert!(stack.leave(2, 2).is_err());
}
