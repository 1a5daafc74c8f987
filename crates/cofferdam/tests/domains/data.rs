//! Allocating, reading and writing, and the checks on every pointer.

use cofferdam::ErrorKind::*;
use cofferdam::{Function, Ptr, c_struct, field};
use testkit::fails;

use crate::support::{Apply, BASIC, Guest, RUNTIME, Unary};

#[test]
fn allocations_last_across_calls_until_they_are_freed() {
    let mut guest = Guest::basic();
    let numbers = guest.copy_in(&[1_i64, 2, 3]).unwrap();
    guest.poke(numbers.add(1), 20).unwrap();
    guest.write_slice(numbers.add(2), &[30]).unwrap();
    assert_eq!(guest.peek(numbers.add(2)).unwrap(), 30);
    assert_eq!(guest.copy_out(numbers, 3).unwrap(), [1, 20, 30]);
    guest.free(numbers).unwrap();
    fails(guest.free(numbers), HeapCorruption, "double free");

    let nothing = guest.copy_in::<u8>(&[]).unwrap();
    assert!(!nothing.is_null() && guest.copy_out(nothing, 0).unwrap().is_empty());
}

#[test]
fn c_strings() {
    let mut guest = Guest::basic();
    let text = guest.copy_in_c_string("grüße").unwrap();
    let copy = guest.run::<fn(Ptr<u8>) -> Ptr<u8>>("strdup", (text,));
    assert_eq!(&*guest.read_c_string(copy).unwrap(), c"grüße");
    guest.free(copy).unwrap();
    fails(guest.copy_in_c_string("a\0b"), InvalidInput, "offset 1");

    let page = guest.map(8192).cast::<u8>();
    guest.run::<fn(Ptr<u8>, usize)>("munmap", (page.add(4096), 4096));
    guest.write_slice(page, &[b'x'; 4096]).unwrap();
    fails(guest.read_c_string(page), BadPointer, "no memory to read");
    guest.write(page.add(4095), &0).unwrap();
    assert_eq!(guest.read_c_string(page).unwrap().count_bytes(), 4095);
}

c_struct! {
    struct Picture { height: u8, rows: Ptr<Ptr<u8>>, sum: i64 }
}

#[test]
fn structs_with_nested_pointers() {
    let mut guest = Guest::basic();
    let rows = [[1_u8, 2], [30, 40]].map(|row| guest.copy_in(&row).unwrap());
    let rows = guest.copy_in(&rows).unwrap();
    let picture = guest.alloc_value(&Picture { height: 2, rows, sum: 100 }).unwrap();
    guest.run::<fn(Ptr<Picture>, i32)>("sum_rows", (picture, 2));
    assert_eq!(guest.read(field!(picture, Picture, sum)).unwrap(), 173);
    let second = guest.read(guest.read(picture).unwrap().rows.add(1)).unwrap();
    assert_eq!(guest.copy_out(second, 2).unwrap(), [30, 40]);

    guest.rollback().unwrap();
    fails(guest.alloc_value(&Picture { height: 2, rows, sum: 0 }), BadPointer, "rollback");
}

#[test]
fn sentinels_pass_as_they_are() {
    type Destructor = Function<fn(Ptr<u8>)>;
    let mut guest = Guest::basic();
    let values = [Destructor::from_ptr(Ptr::at(u64::MAX)), Destructor::null()];
    assert_eq!(values.map(|it| guest.run::<fn(Destructor) -> i32>("is_transient", (it,))), [1, 0]);
    assert_eq!(guest.map(0), Ptr::at(u64::MAX));
}

#[test]
fn a_bad_pointer_is_an_error_that_leaves_the_domain_alone() {
    let mut guest = Guest::basic();
    guest.count();
    let good = guest.alloc::<u64>(1).unwrap();
    fails(guest.read(Ptr::<u8>::null()), BadPointer, "null");
    fails(guest.call(&Function::<fn()>::null(), ()), BadPointer, "null");
    for address in [8, u64::MAX - 3, 1 << 63, good.address() + (1 << 32)] {
        fails(guest.read(Ptr::<u64>::at(address)), BadPointer, "cannot read 8 bytes");
        fails(guest.write(Ptr::at(address), &0_u64), BadPointer, "cannot write 8 bytes");
        fails(guest.read_c_string(Ptr::at(address)), BadPointer, "cannot read");
    }
    let code = BASIC.function::<fn()>("count").unwrap().as_ptr().cast::<u8>();
    fails(guest.write(code, &0), BadPointer, "no memory to write");
    fails(guest.copy_out(good, 1 << 28), BadPointer, "no memory to read");
    fails(guest.copy_out(good, usize::MAX), InvalidInput, "4 GiB");
    assert_eq!(guest.count(), 2);
}

/// No use of these is allowed, and none changes the domain.
#[track_caller]
fn all_refuse(guest: &mut Guest, ptr: Ptr<i64>, functions: [Function<Unary>; 2]) {
    const WHY: &str = "from before a rollback or from another domain";
    let before = guest.count();
    fails(guest.read(ptr), BadPointer, WHY);
    fails(guest.read(ptr.add(1).cast::<u8>()), BadPointer, WHY);
    fails(guest.copy_out(ptr, 1), BadPointer, WHY);
    fails(guest.read_into(ptr.cast(), &mut [0]), BadPointer, WHY);
    fails(guest.read_c_string(ptr.cast()), BadPointer, WHY);
    fails(guest.write(ptr, &1), BadPointer, WHY);
    fails(guest.write_slice(ptr, &[1]), BadPointer, WHY);
    fails(guest.copy_in(&[ptr]), BadPointer, WHY);
    fails(guest.free(ptr), BadPointer, WHY);
    fails(guest.peek(ptr), BadPointer, WHY);
    for function in functions {
        fails(guest.call(&function, (1,)), BadPointer, WHY);
        fails(guest.attempt::<Apply>("apply", (function, 1)), BadPointer, WHY);
        fails(guest.forget_callback(function), BadPointer, WHY);
    }
    assert_eq!(guest.count(), before + 1);
}

fn handles(guest: &mut Guest) -> (Ptr<i64>, [Function<Unary>; 2]) {
    let returned = guest.run::<fn() -> Function<Unary>>("get_twice", ());
    (guest.alloc(2).unwrap(), [returned, guest.callback::<Unary>(|_, _| Ok(0)).unwrap()])
}

#[test]
fn pointers_and_callbacks_from_before_a_rollback_are_refused() {
    let mut guest = Guest::basic();
    for end in [Guest::crash, |guest: &mut Guest| guest.rollback().unwrap()] {
        let (ptr, functions) = handles(&mut guest);
        end(&mut guest);
        // New ones at the same addresses do not revive them.
        handles(&mut guest);
        all_refuse(&mut guest, ptr, functions);
    }
}

#[test]
fn pointers_and_callbacks_from_another_domain_are_refused() {
    let (mut guest, (ptr, functions)) = (Guest::basic(), handles(&mut Guest::basic()));
    handles(&mut guest);
    all_refuse(&mut guest, ptr, functions);
}

#[test]
fn symbols_from_another_image_are_refused() {
    let functions = ["labs", "malloc"].map(|name| RUNTIME.function(name).unwrap());
    all_refuse(&mut Guest::basic(), RUNTIME.variable("environ").unwrap(), functions);
}

#[test]
fn a_buffer_of_more_than_2_gib() {
    const SIZE: usize = 3 << 30;
    let mut guest = Guest::basic();
    guest.set_memory_limit(4 << 30);
    let buffer = guest.alloc::<i64>(SIZE / 8).unwrap();
    for index in [0, (2 << 30) / 8 - 1, (2 << 30) / 8, SIZE / 8 - 1] {
        guest.poke(buffer.add(index), index as i64).unwrap();
        assert_eq!(guest.read(buffer.add(index)).unwrap(), index as i64);
    }
    let end = buffer.cast::<u8>().add(SIZE - 100_000);
    guest.write_slice(end, &[1; 99_999]).unwrap();
    assert_eq!(guest.run::<fn(Ptr<u8>) -> usize>("strlen", (end,)), 99_999);
    fails(guest.alloc::<u8>(SIZE), OutOfMemory, "raise Policy::memory");
    guest.crash();
    let again = guest.alloc::<i64>(SIZE / 8).unwrap();
    assert_eq!(guest.peek(again.add(SIZE / 8 - 1)).unwrap(), 0);
}

#[test]
fn a_buffer_that_is_too_large_gets_an_error_that_says_so() {
    let mut guest = Guest::basic();
    guest.count();
    guest.set_memory_limit(4 << 30);
    fails(guest.alloc::<u8>(4 << 30), OutOfMemory, "raise Policy::memory");
    fails(guest.alloc::<u8>(5 << 30), InvalidInput, "4 GiB");
    fails(guest.alloc::<u64>(usize::MAX / 4), InvalidInput, "4 GiB");
    assert_eq!(guest.count(), 2);
}
