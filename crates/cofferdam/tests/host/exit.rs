//! Hosts that end while calls are in progress.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use testkit::child::{self, PASSED};
use testkit::tenant::{Tenant, Unary};

use crate::tasks::start;

/// Only the harness may have printed anything.
fn assert_ends_quietly(ended: child::Ended) {
    ended.assert_exit(PASSED);
    assert!(
        ended
            .output
            .lines()
            .all(|it| it.is_empty() || it.starts_with("running") || it.starts_with("test ")),
        "{}",
        ended.output
    );
}

/// `process::exit` runs what returning from `main` does: exit handlers, and thread-locals' destructors.
#[test]
fn the_host_can_exit_while_other_threads_are_in_callbacks() {
    assert_ends_quietly(child::run(&[], || {
        let (tenant, (inside, arrivals)) = (Tenant::shared(), mpsc::channel());
        let serve = move |domain: &mut cofferdam::Domain, nap| {
            let inside = inside.clone();
            domain.set_timeout(Some(Duration::from_secs(3600)));
            let callback = domain.callback::<Unary>(move |_, _| {
                let _ = inside.send(nap);
                thread::sleep(nap);
                Ok(0)
            })?;
            (0..).try_for_each(|round: u64| {
                domain.call(&tenant.call_back, (callback, round)).map(drop)
            })
        };
        let other = serve.clone();
        thread::spawn(move || other(&mut tenant.spawn(), Duration::ZERO));
        let _job = start(tenant.pool(1).run(move |domain| serve(domain, Duration::MAX)));
        for nap in [Duration::MAX, Duration::ZERO] {
            arrivals.iter().find(|&it| it == nap);
        }
        std::process::exit(PASSED);
    }));
}

#[test]
fn a_callback_can_exit() {
    assert_ends_quietly(child::run(&[], || {
        let tenant = Tenant::shared();
        let mut domain = tenant.spawn();
        let _canceller = domain.canceller().unwrap();
        let exit = domain.callback::<Unary>(|_, _| std::process::exit(PASSED)).unwrap();
        panic!("{:?}", domain.call(&tenant.call_back, (exit, 0)));
    }));
}
