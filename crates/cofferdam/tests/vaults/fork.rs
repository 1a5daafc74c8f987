//! A forked child has its own copy of every vault.

use std::io::{Read, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, TryLockError};

use cofferdam::{Access, Seal, Technique, Vault};
use testkit::child;
use testkit::vaults::*;

use crate::locking::mapping_at;

#[test]
fn parent_and_child_go_their_own_ways() {
    child::passes(|| {
        become_ordinary(1 << 20);
        for builder in techniques().into_iter().flat_map(|t| [using(t), using(t).integrity_only()])
        {
            let mut vaults = [1, 2, 3].map(|number| numbered(&builder, number));
            park_all();
            vaults[0].set_pinned(true).unwrap();
            set(&mut vaults[1], 4);
            let (mut reader, mut writer) = std::io::pipe().unwrap();
            let Some(forked) = child::fork() else {
                child::finish(|| {
                    reader.read_exact(&mut [0]).unwrap();
                    assert_eq!(vaults.each_ref().map(get), [1, 4, 3]);
                    vaults.iter_mut().for_each(|vault| set(vault, 5));
                    park_all();
                    child::passes_in_fork(|| assert_eq!(vaults.each_ref().map(get), [5; 3]));
                    drop(vaults);
                })
            };
            vaults.iter_mut().for_each(|vault| set(vault, 6));
            writer.write_all(&[0]).unwrap();
            forked.assert_passes();
            assert_eq!(vaults.each_ref().map(get), [6; 3]);
            child::passes_in_fork(|| assert_eq!(vaults.each_ref().map(get), [6; 3]));
        }
    });
}

#[test]
fn the_childs_copy_is_closed_and_locked() {
    child::passes(|| {
        for technique in techniques() {
            let [vault, pinned] = [7, 8].map(|number| numbered(&using(technique), number));
            pinned.set_pinned(true).unwrap();
            child::passes_in_fork(|| {
                assert!(mapping_at(address(&pinned)).is_locked());
                for (vault, number) in [(&vault, 7), (&pinned, 8)] {
                    assert_eq!((peek(address(vault)).unwrap_or(0), get(vault)), (0, number));
                    assert!(mapping_at(address(vault)).is_locked());
                }
            });
        }
    });
}

#[test]
fn the_forking_threads_scopes_go_on_in_both() {
    child::passes(|| {
        for technique in techniques() {
            let mut vault = numbered(&using(technique), 0);
            let forked = vault.write(|bytes| {
                bytes[0] = 1;
                child::passes_in_fork(|| ());
                bytes[0] += 1;
                let forked = child::fork();
                bytes[0] += if forked.is_some() { 10 } else { 20 };
                forked
            });
            let Some(forked) = forked.unwrap() else {
                child::finish(|| {
                    assert_eq!((peek(address(&vault)).unwrap_or(0), get(&vault)), (0, 22))
                })
            };
            forked.assert_passes();
            assert_eq!(get(&vault), 12);
        }
    });
}

#[test]
fn other_threads_scopes_are_closed_in_the_child() {
    child::passes(|| {
        for technique in techniques() {
            let vault = numbered(&using(technique), 7);
            let table = numbered(&using(technique).integrity_only(), 7);
            let in_child = || {
                assert_eq!((peek(address(&vault)).unwrap_or(0), vault.access()), (0, Access::None));
                assert_eq!(is_writable(address(&table)), technique == Technique::Cipher);
                assert_eq!((get(&vault), get(&table)), (7, 8));
                assert_eq!(peek(address(&vault)).unwrap_or(0), 0);
            };
            on_another_thread(
                || child::passes_in_fork(in_child),
                |fork| {
                    let write = || _ = (poke(address(&table), 8), fork());
                    vault.read(|_| table.with_raw(true, write)).unwrap().unwrap();
                },
            );
        }
    });
}

#[test]
fn a_child_never_sees_half_of_a_write_or_a_lock_that_stays_held() {
    child::passes(|| {
        for technique in techniques() {
            let vault = Mutex::new(using(technique).bytes(8192).unwrap());
            let (shared, is_done) = (numbered(&using(technique), 7), AtomicBool::new(false));
            let is_uniform = |bytes: &[u8]| bytes[1..] == bytes[..8191];
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    for mark in (0..=255).cycle().take_while(|_| !is_done.load(Relaxed)) {
                        vault.lock().unwrap().write(|bytes| bytes.fill(mark)).unwrap();
                        assert_eq!(get(&shared), 7);
                    }
                });
                let check = || {
                    assert_eq!(get(&shared) + get(&numbered(&using(technique), 1)), 8);
                    match vault.try_lock() {
                        Err(TryLockError::WouldBlock) => {}
                        vault => assert!(vault.unwrap().read(is_uniform).unwrap()),
                    }
                };
                let forks = scope.spawn(move || (0..20).for_each(|_| child::passes_in_fork(check)));
                let outcome = forks.join();
                is_done.store(true, Relaxed);
                outcome.unwrap();
            });
        }
    });
}

#[test]
fn sealed_pointers_open_in_the_child_and_are_revoked_apart() {
    child::passes(|| {
        let mut seal = Some(Seal::new(Box::new(Vault::new("sealed", 1).unwrap())).unwrap());
        let pointer = seal.as_ref().unwrap().pointer(0);
        child::passes_in_fork(|| {
            assert!(pointer.open(0).is_ok());
            seal = None;
            assert!(pointer.open(0).is_err());
        });
        assert!(pointer.open(0).is_ok());
    });
}
