//! The memory limit and the deadline hold, whatever a guest has the host do for it.

use std::path::PathBuf;
use std::sync::LazyLock;

use cofferdam::{ErrorKind, Image, Policy};
use testkit::{fails, guest_library, policy};

use crate::support::{Guest, SOON};

const LIMIT: i64 = 16;

static HOARD: LazyLock<PathBuf> = LazyLock::new(|| guest_library("domains/hoard.c", &[]));

fn hoarder(policy: Policy) -> Guest {
    Guest::of(&Image::open_with(&*HOARD, &policy.stack(1 << 20)).unwrap())
}

#[test]
fn written_pages_count_until_they_are_discarded() {
    let mut guest = hoarder(policy().memory((LIMIT as u64) << 20));
    for rights in [libc::PROT_READ, libc::PROT_NONE] {
        let kept = guest.run::<fn(i32, i32) -> i64>("keep_closed", (rights, 0));
        assert!((LIMIT / 2..LIMIT).contains(&kept), "{kept} MiB");
        guest.rollback().unwrap();
        assert_eq!(guest.run::<fn(i32, i32) -> i64>("keep_closed", (rights, 1)), 256);
    }
}

#[test]
fn pipes_and_sockets_count_until_they_are_closed() {
    let mut guest = hoarder(policy().memory((LIMIT as u64) << 20));
    for kind in [0, libc::SOCK_STREAM, libc::SOCK_DGRAM] {
        let kept = guest.run::<fn(i32, i32) -> i64>("keep_unread", (kind, 0));
        assert!((LIMIT / 4..=LIMIT).contains(&kept), "{kept} MiB");
        guest.was_refused("memory");
        assert_eq!(guest.run::<fn(i32, i32) -> i64>("keep_closed", (libc::PROT_READ, 0)), 0);
        guest.rollback().unwrap();

        assert!(guest.run::<fn(i32, i32) -> i64>("keep_unread", (kind, 1)) >= 256);
        assert!(guest.run::<fn(i32, i32) -> i64>("keep_closed", (libc::PROT_READ, 0)) > LIMIT / 2);
        guest.rollback().unwrap();
    }
}

#[test]
fn a_deadline_ends_the_moving_of_a_large_mapping() {
    let mut guest = hoarder(policy());
    guest.set_timeout(SOON);
    fails(guest.attempt::<fn()>("move_for_ever", ()), ErrorKind::Timeout, "");
}
