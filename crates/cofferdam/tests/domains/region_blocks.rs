//! Allocating in a Region, from the host and from a guest.

use std::ffi::c_void;
use std::sync::LazyLock;

use cofferdam::ErrorKind::*;
use cofferdam::{Access, Function, Image, Ptr, Region, c_struct};
use testkit::{fails, guest_library, open};

use crate::support::Guest;

c_struct! {
    struct Node { next: Ptr<c_void>, square: i64 }
}

type Block = Ptr<c_void>;
type Squares = fn(Function<fn(usize) -> Block>, i64, i32) -> Ptr<Node>;

static LISTS: LazyLock<Image> = LazyLock::new(|| open(guest_library("domains/lists.c", &[])));

fn writer(image: &Image, region: &Region) -> Guest {
    let mut guest = Guest::of(image);
    guest.grant(region, Access::ReadWrite).unwrap();
    guest
}

#[test]
fn blocks_are_aligned_apart_and_reused() {
    let region = Region::new(100).unwrap();
    let blocks = [0, 17, 36].map(|length| region.alloc::<u8>(length).unwrap());
    assert_eq!(blocks.map(|it| region.block(it).unwrap()), [0..16, 16..48, 48..96]);
    fails(region.alloc::<u8>(5), OutOfMemory, "free some blocks");
    assert_eq!(region.block(region.alloc::<u32>(1).unwrap()).unwrap(), 96..100);
    assert!(region.alloc::<u64>(usize::MAX).is_err());

    region.free(blocks[1]).unwrap();
    region.free(Ptr::<u8>::null()).unwrap();
    for bad in [blocks[1], blocks[2].add(1), blocks[2].add(16), region.ptr().add(100), Ptr::at(8)] {
        fails(region.free(bad), BadPointer, "no block");
    }
    assert_eq!(region.alloc::<u8>(32).unwrap(), blocks[1]);
    region.free_all();
    assert_eq!(region.alloc::<u8>(100).unwrap(), region.ptr());
}

#[test]
fn a_guests_list_outlives_its_rollback() {
    let region = Region::new(4096).unwrap();
    let mut guest = writer(&LISTS, &region);
    let malloc = guest.region_allocator(&region).unwrap().malloc;
    guest.commit().unwrap();
    let mut next = guest.run::<Squares>("list_of_squares", (malloc, 5, 0));
    fails(guest.attempt::<Squares>("list_of_squares", (malloc, 3, 1)), BadWrite, "list_of");

    let mut squares = Vec::new();
    while !next.is_null() {
        let place = region.ptr().add(region.block(next).unwrap().start).cast::<Node>();
        let node = guest.read(place).unwrap();
        region.free(place).unwrap();
        squares.push(node.square);
        next = node.next.cast();
    }
    assert_eq!(squares, [25, 16, 9, 4, 1]);

    // The failed call's three nodes are still there, and a full Region gives null.
    let first = guest.run::<Squares>("list_of_squares", (malloc, 1000, 0));
    assert_eq!(guest.read(first).unwrap().square, 253 * 253);
}

#[test]
fn a_guest_cannot_spoil_the_record_of_blocks() {
    let region = Region::new(4096).unwrap();
    let mut guest = writer(&LISTS, &region);
    let allocator = guest.region_allocator(&region).unwrap();
    guest.commit().unwrap();
    let own = region.alloc::<u8>(64).unwrap();
    guest.run::<fn(Ptr<u8>, i32, usize)>("fill", (region.ptr(), 0xff, 4096));
    assert_eq!(region.block(own).unwrap(), 0..64);

    let mut free = |block: Ptr<u8>| {
        guest.attempt::<fn(Function<fn(Block)>, Ptr<u8>)>("release", (allocator.free, block))
    };
    fails(free(own.add(16)), Callback, "no block");
    free(own).unwrap();
    fails(free(own), Callback, "no block");

    guest.grant(&region, Access::Read).unwrap();
    let squares = guest.attempt::<Squares>("list_of_squares", (allocator.malloc, 1, 0));
    fails(squares, Callback, "ReadWrite");
    fails(guest.region_allocator(&region), InvalidInput, "ReadWrite");
    assert_eq!(region.alloc::<u8>(4096).unwrap(), region.ptr());
}

#[test]
fn an_unmodified_library_can_allocate_there() {
    let region = Region::new(1 << 20).unwrap();
    let mut expat = writer(&open("libexpat.so.1"), &region);
    let from = expat.region_allocator(&region).unwrap();
    let suite = [from.malloc.as_ptr(), from.realloc.as_ptr(), from.free.as_ptr()];
    let suite = expat.copy_in(&suite).unwrap();
    let parser = expat.run::<fn(Block, Ptr<Block>, Block) -> Block>(
        "XML_ParserCreate_MM",
        (Ptr::null(), suite, Ptr::null()),
    );
    assert!(region.offset_of(parser).is_some());

    // So many attributes make it grow its tables.
    let attributes: String = (0..200).map(|number| format!(" a{number}='{number}'")).collect();
    let text = format!("<doc{attributes}/>");
    let args = (parser, expat.copy_in(text.as_bytes()).unwrap(), text.len() as i32, 1);
    assert_eq!(expat.run::<fn(Block, Ptr<u8>, i32, i32) -> i32>("XML_Parse", args), 1);
    expat.run::<fn(Block)>("XML_ParserFree", (parser,));
    assert_eq!(region.alloc::<u8>(1 << 20).unwrap(), region.ptr());
}
