//! Hosts that fork.

use std::fs::File;
use std::io::{Read, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::thread;

use cofferdam::{Access, Domain, Ptr, Region};
use testkit::child::{self, passes_in_fork};
use testkit::needs;
use testkit::tenant::{Meeting, Tenant, Unary, triangle};

use crate::daemons;

#[test]
fn the_child_has_its_own_copy_of_an_idle_domain() {
    child::passes(|| {
        let tenant = Tenant::load();
        let mut domain = tenant.spawn();
        tenant.assert_meets_deadlines(&mut domain);
        let word = domain.alloc_value(&5u64).unwrap();
        assert_eq!(tenant.count(&mut domain), 1);
        passes_in_fork(|| {
            assert_eq!(domain.read(word).unwrap(), 5);
            domain.write(word, &6).unwrap();
            assert_eq!(tenant.count(&mut domain), 2);
            passes_in_fork(|| assert_eq!(tenant.count(&mut domain), 3));
            assert_eq!(tenant.count(&mut domain), 3);
            tenant.assert_meets_deadlines(&mut domain);
            tenant.exercise();
        });
        assert_eq!((domain.read(word).unwrap(), tenant.count(&mut domain)), (5, 2));
        tenant.exercise();
    });
}

fn with_region(tenant: &Tenant) -> (Domain, Region) {
    let (mut domain, region) = (tenant.spawn(), Region::new(8).unwrap());
    region.bytes_mut().unwrap()[0] = 1;
    domain.grant(&region, Access::ReadWrite).unwrap();
    (domain, region)
}

#[test]
fn the_child_has_its_own_copy_of_a_region() {
    child::passes(|| {
        let tenant = Tenant::load();
        let (mut domain, region) = with_region(&tenant);
        let load = tenant.function::<fn(Ptr<u8>) -> u64>("load");
        let store = tenant.function::<fn(Ptr<u8>, u64)>("store");
        let (mut reader, mut writer) = std::io::pipe().unwrap();
        let forked = child::fork().unwrap_or_else(|| {
            child::finish(|| {
                reader.read_exact(&mut [0]).unwrap();
                assert_eq!(domain.call(&load, (region.ptr(),)).unwrap(), 1);
                domain.call(&store, (region.ptr(), 3)).unwrap();
                assert_eq!(domain.region(&region).unwrap()[0], 3);
                domain.rollback().unwrap();
                domain.call(&store, (region.ptr(), 4)).unwrap();
            })
        });
        domain.call(&store, (region.ptr(), 2)).unwrap();
        writer.write_all(b"!").unwrap();
        forked.assert_passes();
        assert_eq!(domain.region(&region).unwrap()[0], 2);
    });
}

#[test]
fn the_childs_host_does_not_write_the_parents_region_through_a_domain() {
    child::passes(|| {
        let (mut domain, region) = with_region(&Tenant::load());
        passes_in_fork(|| domain.write(region.ptr(), &2).unwrap());
        assert_eq!(domain.region(&region).unwrap()[0], 1);
    });
}

#[test]
fn the_childs_host_does_not_read_the_parents_region_through_a_domain() {
    child::passes(|| {
        let (mut domain, region) = with_region(&Tenant::load());
        passes_in_fork(|| {
            domain.region(&region).unwrap()[0] = 2;
            assert_eq!(domain.read(region.ptr()).unwrap(), 2);
        });
    });
}

/// Regions of a page, and one that is copied in another way for its size, each full of its mark.
fn marked_regions() -> Vec<(u8, Region)> {
    let marked = |mark| {
        let region = Region::new(if mark == 1 { 2 << 20 } else { 4096 }).unwrap();
        region.bytes_mut().unwrap().fill(mark);
        (mark, region)
    };
    (1..=8).map(marked).collect()
}

#[track_caller]
fn assert_marked_then_change(regions: &[(u8, Region)]) {
    for (mark, region) in regions {
        assert_eq!(region.bytes().unwrap().last(), Some(mark));
        region.bytes_mut().unwrap().fill(0);
    }
}

#[test]
fn the_child_keeps_its_regions_with_no_descriptor_to_spare() {
    child::passes(|| {
        let (tenant, regions) = (Tenant::load(), marked_regions());
        let load = tenant.function::<fn(Ptr<u8>) -> u64>("load");
        let (mut domain, shared) = with_region(&tenant);
        let limit = child::set_limit(libc::RLIMIT_NOFILE, child::descriptors() as u64 + 8);
        let mut rest = Vec::from_iter(std::iter::from_fn(|| File::open("/").ok()));
        passes_in_fork(|| {
            rest.clear();
            child::set_limit(libc::RLIMIT_NOFILE, limit);
            assert_eq!(domain.call(&load, (shared.ptr(),)).unwrap(), 1);
            for (mark, region) in &regions {
                domain.grant(region, Access::Read).unwrap();
                assert_eq!(domain.call(&load, (region.ptr(),)).unwrap() as u8, *mark);
            }
            assert_marked_then_change(&regions);
        });
        assert_marked_then_change(&regions);
    });
}

#[test]
fn a_child_that_may_open_nothing_still_has_its_regions_contents() {
    child::passes(|| {
        let (tenant, regions) = (Tenant::load(), marked_regions());
        let limit = child::set_limit(libc::RLIMIT_NOFILE, 0);
        passes_in_fork(|| {
            passes_in_fork(|| assert_marked_then_change(&regions));
            assert_marked_then_change(&regions);
            child::set_limit(libc::RLIMIT_NOFILE, limit);
            let error = Tenant::load().spawn().grant(&regions[0].1, Access::Read).unwrap_err();
            assert!(error.to_string().contains("ulimit -n"), "{error}");
        });
        child::set_limit(libc::RLIMIT_NOFILE, limit);
        assert_marked_then_change(&regions);
        tenant.exercise();
    });
}

#[test]
fn the_child_of_a_host_that_has_closed_its_descriptors_keeps_its_regions() {
    child::passes(|| {
        let regions = marked_regions();
        let files = daemons::replace_descriptors();
        passes_in_fork(|| {
            Tenant::load().spawn().grant(&regions[0].1, Access::Read).unwrap();
            assert_marked_then_change(&regions);
            assert!(files.iter().all(|file| file.metadata().is_ok_and(|it| it.len() == 0)));
        });
        let error = Tenant::load().spawn().grant(&regions[0].1, Access::Read).unwrap_err();
        assert!(error.to_string().contains("closed its descriptors"), "{error}");
        assert_marked_then_change(&regions);
        drop(regions);
        daemons::assert_untouched(files);
    });
}

#[test]
fn the_child_keeps_its_regions_with_no_address_space_to_spare() {
    child::passes(|| {
        let regions = marked_regions();
        let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
        let pages: u64 = pages.split(' ').next().unwrap().parse().unwrap();
        child::set_limit(libc::RLIMIT_AS, (pages + 16) * rustix::param::page_size() as u64);
        passes_in_fork(|| assert_marked_then_change(&regions));
        assert_marked_then_change(&regions);
    });
}

#[test]
fn the_child_keeps_its_regions_with_no_mapping_to_spare() {
    needs::mapping_limit(1 << 20);
    child::passes(|| {
        let regions = marked_regions();
        let map = |index: i32| {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            // SAFETY: the kernel picks unused addresses. Neighbours differ, so that none merge.
            unsafe { libc::mmap(std::ptr::null_mut(), 1, index % 2, flags, -1, 0) }
        };
        (0..).map(map).take_while(|&at| at != libc::MAP_FAILED).for_each(drop);
        passes_in_fork(|| assert_marked_then_change(&regions));
        assert_marked_then_change(&regions);
    });
}

#[test]
fn parent_and_children_draw_different_random_numbers() {
    child::passes(|| {
        let tenant = Tenant::load();
        for name in ["random_by_pid", "random_by_wipe"] {
            let (mut domain, random) = (tenant.spawn(), tenant.function::<fn() -> u64>(name));
            let mut draw = || domain.call(&random, ()).unwrap();
            let seeded = draw();
            let (mut reader, mut writer) = std::io::pipe().unwrap();
            let [first, second] = [(); 2].map(|()| {
                passes_in_fork(|| writer.write_all(&draw().to_ne_bytes()).unwrap());
                let mut bytes = [0; 8];
                reader.read_exact(&mut bytes).unwrap();
                u64::from_ne_bytes(bytes)
            });
            let own = draw();
            assert_eq!(own, seeded.wrapping_add(1), "{name}: the parent was reseeded");
            assert!(first != own && second != own && first != second, "{name}");
        }
    });
}

#[test]
fn another_thread_can_be_in_a_call() {
    child::passes(|| {
        let (tenant, meeting) = (Tenant::load(), Meeting::new());
        thread::scope(|scope| {
            let caller = scope.spawn(|| {
                let mut domain = tenant.spawn();
                domain.set_timeout(Some(std::time::Duration::from_secs(3600)));
                meeting.attend(&tenant, &mut domain)
            });
            meeting.wait_for_guest();
            passes_in_fork(|| {
                meeting.end(1);
                tenant.exercise();
            });
            meeting.end(2);
            assert_eq!(caller.join().unwrap().unwrap(), 2);
        });
    });
}

#[test]
fn other_threads_can_be_loading_and_translating() {
    child::passes(|| {
        let (tenant, stop) = (Tenant::load(), AtomicBool::new(false));
        let mut idle = tenant.spawn();
        let compile = tenant.function::<Unary>("compile_and_run");
        thread::scope(|scope| {
            scope.spawn(|| {
                while !stop.load(SeqCst) {
                    Tenant::load().exercise();
                }
            });
            scope.spawn(|| {
                for value in (0..).take_while(|_| !stop.load(SeqCst)) {
                    assert_eq!(tenant.spawn().call(&compile, (value,)).unwrap(), value);
                }
            });
            let forks = scope.spawn(|| {
                for _ in 0..12 {
                    passes_in_fork(|| {
                        assert_eq!(idle.call(&tenant.recurse, (9,)).unwrap(), triangle(9));
                        assert_eq!(tenant.spawn().call(&compile, (3,)).unwrap(), 3);
                        tenant.assert_meets_deadlines(&mut idle);
                    });
                }
            });
            let forked = forks.join();
            stop.store(true, SeqCst);
            forked.unwrap();
        });
    });
}

#[test]
fn a_callback_can_fork() {
    child::passes(|| {
        let (tenant, forked) = (Tenant::load(), Arc::new(Mutex::new(None)));
        let (mut domain, inside) = (tenant.spawn(), forked.clone());
        domain.set_timeout(Some(std::time::Duration::from_secs(3600)));
        let split = domain.callback::<Unary>(move |_, _| {
            let child = child::fork();
            let answer = if child.is_some() { 10 } else { 20 };
            *inside.lock().unwrap() = child;
            Ok(answer)
        });
        let result = domain.call(&tenant.call_back, (split.unwrap(), 0));
        let Some(forked) = forked.lock().unwrap().take() else {
            child::finish(|| {
                assert_eq!(result.unwrap(), 21);
                tenant.assert_meets_deadlines(&mut domain);
                tenant.assert_contains_faults(&mut domain);
            })
        };
        assert_eq!(result.unwrap(), 11);
        forked.assert_passes();
        tenant.assert_contains_faults(&mut domain);
    });
}
