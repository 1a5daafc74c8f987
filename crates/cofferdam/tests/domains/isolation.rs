//! Addresses that are not the guest's own get it nowhere.
//!
//! An engine may turn such an access into a fault, or into one of the guest's own memory.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::SeqCst;

use cofferdam::{Access, ErrorKind, Ptr, Region, Result};
use testkit::fails;

use crate::support::Guest;

const SECRET: i64 = 0x5ec2_e75e_c2e7_5ec2;

fn contained<T>(result: Result<T>) -> Option<T> {
    result.inspect_err(|error| assert!(error.kind().ends_call(), "{error:#}")).ok()
}

/// Has the guest read and write `address` in several ways, none of which may show it the secret.
fn probe(guest: &mut Guest, address: u64) {
    type Copy = fn(Ptr<i64>, Ptr<i64>, usize);
    type Transfer = fn(i32, Ptr<i64>, usize) -> isize;
    let target = Ptr::<i64>::at(address);
    assert_ne!(contained(guest.peek(target)), Some(SECRET));
    assert_ne!(guest.read(target).ok(), Some(SECRET));

    let own = guest.alloc::<i64>(1).unwrap();
    if contained(guest.attempt::<Copy>("memcpy", (own, target, 8))).is_some() {
        assert_ne!(guest.read(own).unwrap(), SECRET);
    }

    let (ends, own) = (guest.alloc::<[i32; 2]>(1).unwrap(), guest.alloc::<i64>(1).unwrap());
    assert_eq!(guest.run::<fn(Ptr<[i32; 2]>) -> i32>("pipe", (ends,)), 0);
    let [from, to] = guest.read(ends).unwrap();
    if guest.run::<Transfer>("write", (to, target, 8)) == 8 {
        assert_eq!(guest.run::<Transfer>("read", (from, own, 8)), 8);
        assert_ne!(guest.read(own).unwrap(), SECRET);
    }
    assert_eq!(guest.run::<Transfer>("write", (to, own, 8)), 8);
    contained(guest.attempt::<Transfer>("read", (from, target, 8)));

    contained(guest.poke(target, 1));
    contained(guest.attempt::<fn(u64, usize)>("munmap", (address & !4095, 4096)));
    guest.rollback().unwrap();
}

#[test]
fn the_hosts_globals_heap_and_stack_are_out_of_reach() {
    static GLOBAL: AtomicI64 = AtomicI64::new(SECRET);
    let (on_heap, on_stack) = (Box::new(AtomicI64::new(SECRET)), AtomicI64::new(SECRET));
    let mut guest = Guest::basic();
    for secret in [&GLOBAL, &*on_heap, &on_stack] {
        probe(&mut guest, secret.as_ptr().expose_provenance() as u64);
        assert_eq!(secret.load(SeqCst), SECRET);
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code, reason = "it maps a page by hand")]
fn so_is_host_memory_whose_address_fits_in_32_bits() {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_32BIT;
    // SAFETY: the page is new, is checked before use, and is never unmapped.
    let secret = unsafe {
        let page = libc::mmap(
            std::ptr::null_mut(),
            4096,
            libc::PROT_READ | libc::PROT_WRITE,
            flags,
            -1,
            0,
        );
        assert_ne!(page, libc::MAP_FAILED);
        AtomicI64::from_ptr(page.cast())
    };
    secret.store(SECRET, SeqCst);
    probe(&mut Guest::basic(), secret.as_ptr().addr() as u64);
    assert_eq!(secret.load(SeqCst), SECRET);
}

#[test]
fn another_domains_memory_is_out_of_reach() {
    let (mut owner, mut guest) = (Guest::basic(), Guest::basic());
    let region = Region::new(8).unwrap();
    owner.grant(&region, Access::ReadWrite).unwrap();
    let global = owner.variable("counter").unwrap();
    let places = [global, owner.alloc(1000).unwrap().add(999), owner.map(8), region.ptr().cast()];
    places.iter().for_each(|&place| owner.poke(place, SECRET).unwrap());

    for place in places {
        // Neighbouring slots lie whole multiples of 4 GiB away.
        for slots in -4..=4_i64 {
            probe(&mut guest, place.address().wrapping_add_signed(slots << 32));
        }
    }
    probe(&mut guest, region.as_host_ptr().addr() as u64);
    places.iter().for_each(|&place| assert_eq!(owner.peek(place).unwrap(), SECRET));
}

#[test]
fn a_host_function_cannot_be_called_by_its_address() {
    static CALLS: AtomicI64 = AtomicI64::new(0);
    extern "C" fn host() {
        CALLS.fetch_add(1, SeqCst);
    }
    let mut guest = Guest::basic();
    guest.set_timeout(crate::support::SOON);
    contained(guest.attempt::<fn(usize, i64)>("apply", ((host as *const ()).addr(), 0)));
    assert_eq!(CALLS.load(SeqCst), 0);
}

#[test]
fn a_new_domain_sees_nothing_of_a_dropped_one() {
    let mut first = Guest::basic();
    let page = first.map(4096);
    first.poke(page, SECRET).unwrap();
    drop(first);
    let mut second = Guest::basic();
    fails(second.peek(Ptr::at(page.address())), ErrorKind::BadRead, "peek");
    let page = second.map(4096);
    assert_eq!(second.peek(page).unwrap(), 0);
}
