//! Memory that is shared without copying.

use cofferdam::ErrorKind::*;
use cofferdam::{Access, Engine, Ptr, Region};
use testkit::{engine, fails};

use crate::support::{Apply, Guest, RUNTIME, Unary};

fn granted(region: &Region, access: Access) -> Guest {
    let mut guest = Guest::basic();
    guest.grant(region, access).unwrap();
    guest
}

#[test]
fn rights_are_granted_and_revoked_for_each_domain() {
    let region = Region::new(8).unwrap();
    region.bytes_mut().unwrap().copy_from_slice(&7_i64.to_le_bytes());
    let (cell, mut guest) = (region.ptr().cast(), Guest::basic());
    let mut writer = granted(&region, Access::ReadWrite);
    fails(guest.peek(cell), BadRead, "peek");
    use Access::{None, Read, ReadWrite};
    for access in [None, Read, ReadWrite, ReadWrite, Read, None, ReadWrite, None] {
        guest.grant(&region, access).unwrap();
        writer.poke(cell, 7).unwrap();
        let (may_read, may_write) = (access != None, access == ReadWrite);
        assert_eq!(guest.peek(cell).map_err(|e| e.kind()), may_read.then_some(7).ok_or(BadRead));
        assert_eq!(guest.read(cell).is_ok(), may_read);
        assert_eq!(guest.write(cell, &8).is_ok(), may_write);
        let written = guest.poke(cell, 9).map_err(|error| error.kind());
        assert_eq!(written, may_write.then_some(()).ok_or(BadWrite));
        assert_eq!(writer.peek(cell).unwrap(), if may_write { 9 } else { 7 });
    }
}

#[test]
fn pointers_inside_mean_the_same_in_every_domain_and_image() {
    let region = Region::new(4096).unwrap();
    let (mut writer, mut reader) = (granted(&region, Access::ReadWrite), Guest::of(&RUNTIME));
    reader.grant(&region, Access::Read).unwrap();
    let text = writer.copy_in_c_string("shared text").unwrap();
    let end = writer.run::<fn(Ptr<u8>, Ptr<u8>) -> Ptr<u8>>("stpcpy", (region.ptr().add(8), text));
    assert_eq!((region.offset_of(end), region.offset_of(text)), (Some(19), None));
    writer.poke(region.ptr().cast(), end.address() as i64 - 4).unwrap();

    let word = reader.read(region.ptr().cast::<Ptr<u8>>()).unwrap();
    assert_eq!(reader.run::<fn(Ptr<u8>) -> usize>("strlen", (word,)), 4);
}

#[test]
fn contents_and_rights_survive_a_rollback_and_are_no_part_of_a_checkpoint() {
    let region = Region::new(8).unwrap();
    let (cell, mut guest) = (region.ptr().cast(), granted(&region, Access::ReadWrite));
    guest.poke(cell, 1).unwrap();
    let checkpoint = guest.checkpoint().unwrap();
    guest.poke(cell, 2).unwrap();
    guest.map(4096);
    guest.crash();
    assert_eq!(guest.peek(cell).unwrap(), 2);

    if let Some(mut clone) = guest.cloned(&checkpoint) {
        fails(clone.peek(cell), BadRead, "peek");
    }
    guest.grant(&region, Access::None).unwrap();
    guest.map(4096);
    guest.rollback().unwrap();
    fails(guest.peek(cell), BadRead, "peek");
}

#[test]
fn output_is_kept_after_its_domain_is_dropped() {
    let region = Region::new(100_000).unwrap();
    let mut guest = granted(&region, Access::ReadWrite);
    guest.run::<fn(Ptr<u8>, i32, usize)>("memset", (region.ptr(), 7, region.len()));
    drop(guest);
    assert_eq!(*region.bytes().unwrap(), [7; 100_000]);
}

#[test]
fn a_grant_keeps_the_region_alive() {
    let region = Region::new(8).unwrap();
    let (cell, mut guest) = (region.ptr().cast(), granted(&region, Access::ReadWrite));
    drop(region);
    let other = Region::new(8).unwrap();
    guest.poke(cell, -1).unwrap();
    assert_eq!(*other.bytes().unwrap(), [0; 8]);
}

#[test]
fn the_host_borrows_only_what_no_guest_can_change() {
    let region = Region::new(8).unwrap();
    let (mut one, mut two) = (granted(&region, Access::Read), Guest::basic());
    let view = region.bytes().unwrap();
    fails(one.grant(&region, Access::ReadWrite), InvalidInput, "borrowed");
    fails(one.poke(region.ptr().cast(), 1), BadWrite, "poke");
    fails(region.bytes_mut(), InvalidInput, "borrowed");
    drop(view);

    one.grant(&region, Access::ReadWrite).unwrap();
    fails(region.bytes(), InvalidInput, "Domain::region");
    fails(two.region(&region), InvalidInput, "a domain may write it");
    let shared = region.clone();
    let host = one.callback::<Unary>(move |guest, _| {
        guest.region(&shared)?[0] = 3;
        Ok(0)
    });
    one.run::<Apply>("apply", (host.unwrap(), 0));
    assert_eq!(one.peek(region.ptr().cast()).unwrap(), 3);

    two.grant(&region, Access::ReadWrite).unwrap();
    fails(one.region(&region), InvalidInput, "a domain may write it");
}

#[test]
fn a_guest_cannot_remap_a_region_or_run_off_its_end() {
    type Syscall = fn(i64, Ptr<u8>, usize, i64, i64, i64, i64) -> i64;
    let region = Region::new(4096).unwrap();
    region.bytes_mut().unwrap().fill(1);
    let mut guest = granted(&region, Access::Read);
    let fixed = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    for (number, third, fourth) in [
        (libc::SYS_mprotect, libc::PROT_READ | libc::PROT_WRITE, 0),
        (libc::SYS_mmap, libc::PROT_WRITE, fixed),
        (libc::SYS_mremap, 8192, libc::MREMAP_MAYMOVE),
        (libc::SYS_madvise, libc::MADV_FREE, 0),
        (libc::SYS_madvise, libc::MADV_REMOVE, 0),
        (libc::SYS_munmap, 0, 0),
    ] {
        let args = (number, region.ptr(), 4096, third.into(), fourth.into(), -1, 0);
        assert_eq!(guest.run::<Syscall>("syscall", args), -1, "system call {number}");
    }
    fails(guest.poke(region.ptr().cast(), 0), BadWrite, "poke");
    fails(guest.peek(region.ptr().add(4096).cast()), BadRead, "peek");
    assert_eq!(*region.bytes().unwrap(), [1; 4096]);
}

#[test]
fn sizes_from_nothing_to_too_much() {
    assert!(Region::new(0).unwrap().bytes().unwrap().is_empty());
    fails(Region::new(3 << 30), InvalidInput, "3 GiB");
    fails(Region::new(usize::MAX), InvalidInput, "3 GiB");

    let large = Region::new(5 << 29).unwrap();
    let mut guest = granted(&large, Access::ReadWrite);
    guest.poke(large.ptr().add(large.len() - 8).cast(), -1).unwrap();
    assert_eq!(guest.region(&large).unwrap().last(), Some(&255));

    let mut grown = Guest::basic();
    grown.alloc::<u8>(3 << 30).unwrap();
    match engine() {
        // There a Region takes no room in the slot.
        Engine::Keys => grown.grant(&large, Access::Read).unwrap(),
        _ => drop(fails(grown.grant(&large, Access::Read), InvalidInput, "grant it before")),
    }
}
