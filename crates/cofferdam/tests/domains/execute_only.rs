//! Guests whose code can be run and not read.

use cofferdam::ErrorKind::*;
use cofferdam::{Engine, Image, Ptr};
use testkit::{engine, fails, needs, policy};

use crate::support::{BASIC_FILE, Guest, Unary};

fn code_of(guest: &mut Guest, name: &str) -> Ptr<i64> {
    guest.function::<fn()>(name).unwrap().as_ptr().cast()
}

#[test]
fn code_runs_and_cannot_be_read() {
    let policy = policy().execute_only_code();
    if engine() != Engine::Translate && !needs::has_keys() {
        fails(Image::open_with(&*BASIC_FILE, &policy), Unsupported, "translate");
        return;
    }
    let (mut guest, mut plain) = (Guest::under(policy), Guest::basic());
    let code = code_of(&mut plain, "twice");
    assert_eq!(plain.peek(code).unwrap(), plain.read(code).unwrap());

    for (name, save) in [("twice", false), ("strlen", true), ("twice", false)] {
        assert_eq!(guest.run::<Unary>("twice", (21,)), 42);
        assert_eq!(guest.run::<fn() -> i32>("signal_self", ()), 121_510);
        let code = code_of(&mut guest, name);
        fails(guest.read(code), BadPointer, "no memory to read");

        // Nor does a system call read it for the guest.
        let ends = guest.alloc::<i32>(2).unwrap();
        assert_eq!(guest.run::<fn(Ptr<i32>) -> i32>("pipe", (ends,)), 0);
        let end = guest.read(ends.add(1)).unwrap();
        assert_eq!(guest.run::<fn(i32, Ptr<i64>, usize) -> isize>("write", (end, code, 8)), -1);
        assert_eq!(guest.errno().unwrap(), libc::EFAULT);

        fails(guest.peek(code), BadRead, "execute_only_code");
        if save {
            guest.checkpoint().unwrap();
        }
    }

    // So it is for a library that is loaded later. Generated code stays readable.
    let name = guest.copy_in_c_string("libz.so.1").unwrap();
    let zlib = guest.run::<fn(Ptr<u8>, i32) -> Ptr<u8>>("dlopen", (name, libc::RTLD_NOW));
    let name = guest.copy_in_c_string("compressBound").unwrap();
    let bound =
        guest.run::<fn(Ptr<u8>, Ptr<u8>) -> cofferdam::Function<Unary>>("dlsym", (zlib, name));
    assert_eq!(guest.call(&bound, (0,)).unwrap(), 13);
    assert_eq!(guest.run::<fn(i32, i32) -> i32>("sum_of_recompiled", (3, 1)), 6);
    fails(guest.peek(bound.as_ptr().cast()), BadRead, "execute_only_code");
}
