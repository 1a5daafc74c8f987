//! Using a pool from async code.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::task::{Context, Waker};
use std::thread;

use cofferdam::{ErrorKind, Pool, Result};
use testkit::child::{self, threads_named, wait_until};
use testkit::tenant::{Meeting, Tenant, Unary, triangle};

use crate::pool::has_waiting;
use crate::tasks::{block_on, start};

#[test]
fn a_job_gives_its_result_or_its_error() {
    let tenant = Tenant::shared();
    let pool = tenant.pool(1);
    let sum = pool.run(|domain| domain.call(&tenant.wander, (10,)));
    let crash = pool.run(|domain| domain.call(&tenant.fail, (0,)));
    drop(pool);
    assert_eq!(thread::spawn(|| block_on(sum)).join().unwrap().unwrap(), 55);
    assert_eq!(block_on(crash).unwrap_err().kind(), ErrorKind::BadRead);
}

#[test]
fn one_thread_keeps_several_calls_going() {
    let tenant = Tenant::shared();
    let (pool, meetings) = (tenant.pool(2), [Meeting::new(), Meeting::new(), Meeting::new()]);
    let jobs = meetings.clone().map(|each| start(pool.run(move |d| each.attend(tenant, d))));
    meetings[..2].iter().for_each(Meeting::wait_for_guest);
    assert!(has_waiting(&pool, 1));
    (1..).zip(&meetings).for_each(|(result, meeting)| meeting.end(result));
    assert_eq!(jobs.map(|job| block_on(job).unwrap()), [1, 2, 3]);
}

#[test]
fn a_dropped_job_that_is_queued_never_runs() {
    let tenant = Tenant::shared();
    let (pool, captured) = (tenant.pool(1), Arc::new(()));
    let (held, witness) = (pool.lease().unwrap(), captured.clone());
    drop(start(pool.run(move |domain| Ok((tenant.count(domain), witness)))));
    assert!(has_waiting(&pool, 0));
    assert_eq!(Arc::strong_count(&captured), 1);
    drop(held);
    assert_eq!(block_on(pool.run(|domain| domain.call(&tenant.count, ()))).unwrap(), 1);
}

#[test]
fn a_dropped_job_that_is_running_has_its_calls_ended() {
    let tenant = Tenant::shared();
    let (pool, meeting, (report, reports)) = (tenant.pool(1), Meeting::new(), mpsc::channel());
    let inside = meeting.clone();
    let job = start(pool.run(move |domain| {
        tenant.count(domain);
        report.send(inside.attend(tenant, domain).map(drop)).unwrap();
        report.send(domain.call(&tenant.spin, ())).unwrap();
        Ok(())
    }));
    meeting.wait_for_guest();
    drop(job);
    let ends = Vec::from_iter(reports.iter().map(|end| end.unwrap_err().kind()));
    assert_eq!(ends, [ErrorKind::Cancelled; 2]);
    assert_eq!(tenant.count(&mut pool.lease().unwrap()), 1);
}

#[test]
fn a_dropped_job_has_its_calls_in_other_domains_ended_too() {
    child::passes(|| {
        let tenant = Tenant::shared();
        let (pool, meeting) = (tenant.pool(1), Meeting::new());
        let inside = meeting.clone();
        let job = start(pool.run(move |domain| {
            let nest = domain
                .callback::<Unary>(move |_, _| Ok(inside.attend(tenant, &mut tenant.spawn())?))?;
            domain.call(&tenant.call_back, (nest, 0))
        }));
        meeting.wait_for_guest();
        drop(job);
        assert_eq!(tenant.count(&mut pool.lease().unwrap()), 1);
    });
}

#[test]
fn a_cancellation_that_no_call_meets_ends_with_its_job() {
    let tenant = Tenant::shared();
    let (pool, (started, start_seen), (go_on, gate)) =
        (tenant.pool(1), mpsc::channel(), mpsc::channel());
    let job = start(pool.run(move |_| {
        started.send(()).unwrap();
        Ok(gate.recv().is_ok())
    }));
    start_seen.recv().unwrap();
    drop(job);
    go_on.send(()).unwrap();
    assert_eq!(tenant.count(&mut pool.lease().unwrap()), 1);
}

#[test]
fn cancelling_at_any_moment_spares_the_next_user() {
    let tenant = Tenant::shared();
    let pool = tenant.pool(1);
    for round in 0..1500 {
        let mut doomed = Box::pin(pool.run(|domain| domain.call(&tenant.recurse, (2000,))));
        let _ = doomed.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        (0..round).for_each(|_| std::hint::spin_loop());
        drop(doomed);
        let sum = block_on(pool.run(|domain| domain.call(&tenant.recurse, (2000,))));
        assert_eq!(sum.unwrap(), triangle(2000));
    }
}

#[test]
fn a_panic_reaches_the_task_and_the_domain_is_rolled_back() {
    let tenant = Tenant::shared();
    let pool = tenant.pool(1);
    let job = pool.run(|domain| -> Result<()> { std::panic::panic_any(tenant.count(domain)) });
    let panic = catch_unwind(AssertUnwindSafe(|| block_on(job))).unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&1u64));
    assert_eq!(block_on(pool.run(|domain| domain.call(&tenant.count, ()))).unwrap(), 1);
}

#[test]
fn workers_are_bounded_and_end_with_the_pool() {
    child::passes(|| {
        let tenant = Tenant::shared();
        let pool = tenant.pool(2);
        let held = [pool.lease().unwrap(), pool.lease().unwrap()];
        let jobs =
            Vec::from_iter((0..200).map(|_| start(pool.run(|_| Ok(thread::current().id())))));
        assert_eq!(threads_named("cofferdam-pool"), 0);
        drop(held);
        let workers = std::collections::HashSet::<_>::from_iter(
            jobs.into_iter().map(|job| block_on(job).unwrap()),
        );
        assert!(workers.len() <= 2);
        // A thread that a worker has started bears its name for a moment.
        wait_until(|| threads_named("cofferdam-pool") == workers.len());
        drop(pool);
        wait_until(|| threads_named("cofferdam-pool") == 0);
    });
}

#[test]
fn a_forked_child_has_the_whole_pool() {
    child::passes(|| {
        let tenant = Tenant::shared();
        let pool = Pool::keeping_state(3, || tenant.image.spawn()).unwrap();
        let meeting = Meeting::new();
        let (mut kept, inside) = (Some(pool.lease().unwrap()), meeting.clone());
        let mut running = start(pool.run(move |domain| inside.attend(tenant, domain)));
        meeting.wait_for_guest();
        let count = || block_on(pool.run(|domain| domain.call(&tenant.count, ()))).unwrap();
        assert_eq!(count(), 1);

        child::passes_in_fork(|| {
            assert_eq!(block_on(&mut running).unwrap_err().kind(), ErrorKind::Cancelled);
            assert_eq!(count(), 2, "the idle domain's copy");
            assert_eq!(tenant.count(&mut kept.take().unwrap()), 1);
            let _all = [(); 3].map(|()| pool.try_lease().unwrap().unwrap());
            assert!(pool.try_lease().unwrap().is_none());
        });

        assert_eq!(count(), 2);
        meeting.end(5);
        assert_eq!(block_on(running).unwrap(), 5);
    });
}
