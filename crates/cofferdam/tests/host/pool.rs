//! Leasing domains from a pool.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use cofferdam::{Access, ErrorKind, Image, OverBudget, Pool, Ptr, Region};
use testkit::child::{self, wait_until};
use testkit::tenant::{self, Tenant, Unary};

use crate::tasks::{block_on, start};

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does all the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// A pool, and the number of domains that it has made.
fn counted(capacity: usize) -> (Pool, Arc<AtomicUsize>) {
    let made = Arc::new(AtomicUsize::new(0));
    let counter = made.clone();
    let spawn = move || {
        counter.fetch_add(1, SeqCst);
        Tenant::shared().image.spawn()
    };
    (Pool::new(capacity, spawn).unwrap(), made)
}

pub fn has_waiting(pool: &Pool, count: usize) -> bool {
    format!("{pool:?}").contains(&format!("waiting: {count} "))
}

#[test]
fn a_capacity_of_zero_is_refused() {
    let error = Pool::new(0, || unreachable!()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
}

#[test]
fn domains_are_made_on_demand_and_used_again() {
    let (tenant, (pool, made)) = (Tenant::shared(), counted(2));
    assert_eq!(made.load(SeqCst), 0);
    for _ in 0..3 {
        assert_eq!(tenant.count(&mut pool.clone().lease().unwrap()), 1);
    }
    assert_eq!(made.load(SeqCst), 1);

    let (first, _second) = (pool.lease().unwrap(), pool.try_lease().unwrap().unwrap());
    assert!(pool.try_lease().unwrap().is_none());
    drop(first);
    assert_eq!(tenant.count(&mut pool.try_lease().unwrap().unwrap()), 1);
    assert_eq!(made.load(SeqCst), 2);
}

#[test]
fn leasing_an_idle_domain_needs_no_allocation_or_system_call() {
    child::passes(|| {
        let tenant = Tenant::load();
        let pool = tenant.pool(1);
        // In a fork, no other thread can contend for a lock.
        child::passes_in_fork(|| {
            drop(pool.lease().unwrap());
            let before = ALLOCATIONS.get();
            forbid_system_calls();
            (0..100).for_each(|_| drop(pool.lease().unwrap()));
            assert_eq!(ALLOCATIONS.get(), before);
        });
    });
}

/// From now on, any system call of this thread's kills the process, but for `_exit` and the look
/// at its signals that a thread takes now and then.
fn forbid_system_calls() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET};
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, 1, libc::SYS_rt_sigaction as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        step(BPF_JMP | BPF_JEQ, 1, libc::SYS_rt_sigprocmask as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        step(BPF_JMP | BPF_JEQ, 1, libc::SYS_exit_group as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        step(BPF_RET, 0, libc::SECCOMP_RET_KILL_PROCESS),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the kernel copies the filter.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter), 0);
    }
}

#[test]
fn domains_can_be_transient_clones_of_a_checkpoint_with_a_region() {
    let tenant = Tenant::shared();
    let mut original = tenant.spawn();
    let secret = original.alloc_value(&0u64).unwrap();
    tenant.count(&mut original);
    let (checkpoint, region) = (original.checkpoint().unwrap(), Region::new(8).unwrap());
    region.bytes_mut().unwrap().copy_from_slice(&42u64.to_ne_bytes());
    let (address, original) = (region.ptr(), std::sync::Mutex::new(Some(original)));
    let pool = Pool::new(1, move || {
        let clone = testkit::clone_of(&checkpoint);
        let mut domain = clone.or_else(|| original.lock().unwrap().take()).unwrap();
        domain.set_transient(true);
        domain.grant(&region, Access::Read)?;
        Ok(domain)
    });
    let (pool, load) = (pool.unwrap(), tenant.function::<fn(Ptr<u8>) -> u64>("load"));
    for _ in 0..3 {
        let mut domain = pool.lease().unwrap();
        assert_eq!(domain.read(secret).unwrap(), 0, "the last user's data");
        assert_eq!(domain.call(&load, (address,)).unwrap(), 42);
        domain.write(secret, &1).unwrap();
        assert_eq!(tenant.count(&mut domain), 2);
    }
}

#[test]
fn no_more_than_the_capacity_are_ever_in_use() {
    let (tenant, (pool, made)) = (Tenant::shared(), counted(3));
    let in_use = Arc::new(AtomicUsize::new(0));
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                for round in 0..200 {
                    let in_use = in_use.clone();
                    let work = move |domain: &mut cofferdam::Domain| {
                        assert!(in_use.fetch_add(1, SeqCst) < 3);
                        let sum = domain.call(&tenant.recurse, (round,));
                        in_use.fetch_sub(1, SeqCst);
                        sum
                    };
                    let sum = match round % 2 {
                        0 => work(&mut pool.lease().unwrap()),
                        _ => block_on(pool.run(work)),
                    };
                    assert_eq!(sum.unwrap(), tenant::triangle(round));
                }
            });
        }
    });
    assert!(made.load(SeqCst) <= 3);
}

#[test]
fn threads_and_jobs_are_served_in_order_of_arrival() {
    let pool = Tenant::shared().pool(1);
    let (held, served) = (pool.lease().unwrap(), Arc::new(Mutex::new(Vec::new())));
    thread::scope(|scope| {
        let mut jobs = Vec::new();
        for turn in 0..8 {
            let (pool, served) = (&pool, served.clone());
            let serve = move || served.lock().unwrap().push(turn);
            if turn % 3 == 0 {
                jobs.push(start(pool.run(move |_| {
                    serve();
                    Ok(())
                })));
            } else {
                scope.spawn(move || pool.lease().map(|_lease| serve()).unwrap());
            }
            wait_until(|| has_waiting(pool, turn + 1));
        }
        drop(held);
        let _last = pool.lease().unwrap();
        assert_eq!(*served.lock().unwrap(), Vec::from_iter(0..8));
    });
}

#[test]
fn a_failure_to_spawn_costs_no_capacity() {
    let attempts = AtomicUsize::new(0);
    let pool = Pool::new(1, move || match attempts.fetch_add(1, SeqCst) {
        0 | 1 => Image::open_with("/no/such/library.so", &testkit::policy())?.spawn(),
        2 | 3 => panic!("no domain today"),
        _ => Tenant::shared().image.spawn(),
    });
    let pool = pool.unwrap();
    assert_eq!(pool.lease().unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(block_on(pool.run(|_| Ok(()))).unwrap_err().kind(), ErrorKind::NotFound);
    assert!(catch_unwind(AssertUnwindSafe(|| pool.lease())).is_err());
    assert!(catch_unwind(AssertUnwindSafe(|| block_on(pool.run(|_| Ok(()))))).is_err());
    assert!(pool.try_lease().unwrap().is_some());
}

#[test]
fn a_pool_that_keeps_state_rolls_back_only_for_a_panic() {
    let tenant = Tenant::shared();
    let pool = Pool::keeping_state(1, || tenant.image.spawn()).unwrap();
    assert_eq!([(); 2].map(|()| tenant.count(&mut pool.lease().unwrap())), [1, 2]);
    let panicked = catch_unwind(AssertUnwindSafe(|| {
        let mut domain = pool.lease().unwrap();
        panic!("halfway, at {}", tenant.count(&mut domain));
    }));
    assert!(panicked.is_err());
    assert_eq!(tenant.count(&mut pool.lease().unwrap()), 1);
}

#[test]
fn a_cancellation_ends_with_its_lease() {
    let tenant = Tenant::shared();
    let pool = tenant.pool(1);
    pool.lease().unwrap().canceller().unwrap().cancel();
    assert_eq!(tenant.count(&mut pool.lease().unwrap()), 1);
}

#[test]
fn a_domain_that_refuses_calls_is_replaced() {
    let policy = testkit::policy().fault_budget(1, Duration::from_secs(3600), OverBudget::Reload);
    let image = Image::open_with(tenant::library(), &policy).unwrap();
    let fail = image.function::<Unary>("fail").unwrap();
    let count = image.function::<fn() -> u64>("count").unwrap();
    let pool = Pool::new(1, move || image.spawn()).unwrap();

    // A plain checkpoint cannot follow its image through a reload.
    let mut domain = pool.lease().unwrap();
    domain.checkpoint().unwrap();
    domain.call(&fail, (0,)).unwrap_err();
    assert_eq!(domain.call(&count, ()).unwrap_err().kind(), ErrorKind::Unavailable);
    drop(domain);
    assert_eq!(pool.lease().unwrap().call(&count, ()).unwrap(), 1);
}
