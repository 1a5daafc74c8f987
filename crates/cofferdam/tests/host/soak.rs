//! Many mixed faults and calls on several threads.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use cofferdam::{Domain, ErrorKind};
use testkit::tenant::{FAILURES, Tenant, Unary, triangle};
use testkit::{child, handlers};

use crate::daemons;
use crate::limits::Hoard;

const THREADS: u64 = 4;
const STEPS: u64 = 5000;

/// The allocator's caches settle slowly. A leak of 64 bytes a step would still show.
const MEMORY_SLACK: usize = 1 << 20;
/// A slot that waits for its next domain has more or fewer pages open for writing.
const MAPPING_SLACK: usize = 16;

#[derive(Debug)]
struct Usage {
    resident: usize,
    mappings: usize,
    descriptors: usize,
}

impl Usage {
    fn now() -> Self {
        let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
        let pages: usize = pages.split(' ').nth(1).unwrap().parse().unwrap();
        Self {
            resident: pages * rustix::param::page_size(),
            mappings: child::mappings().lines().count(),
            descriptors: child::descriptors(),
        }
    }
}

/// Takes random steps, and checks the guest's counter against a model of it after each.
fn churn(tenant: &Tenant, domain: &mut Domain, mut seed: u64, steps: u64) {
    let mut count = 0;
    for _ in 0..steps {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let (choice, value) = ((seed >> 33) % 200, (seed >> 50) % 40);
        match choice {
            0 => {
                domain.set_timeout(Some(Duration::from_micros(value)));
                assert_eq!(domain.call(&tenant.spin, ()).unwrap_err().kind(), ErrorKind::Timeout);
                domain.set_timeout(None);
                count = 0;
            }
            1..=2 => (*domain, count) = (tenant.spawn(), 0),
            3..80 => {
                let how = value % FAILURES.len() as u64;
                let error = domain.call(&tenant.fail, (how,)).unwrap_err();
                assert_eq!(error.kind(), FAILURES[how as usize]);
                count = 0;
            }
            80..120 => {
                let add = domain.callback::<Unary>(move |_, (other,)| Ok(value + other)).unwrap();
                assert_eq!(domain.call(&tenant.call_back, (add, 2)).unwrap(), value + 3);
            }
            _ => assert_eq!(domain.call(&tenant.wander, (value,)).unwrap(), triangle(value)),
        }
        count += 1;
        assert_eq!(tenant.count(domain), count);
    }
}

#[test]
fn results_stay_right_in_a_daemon_with_little_to_spare() {
    let limit = (testkit::engine() != cofferdam::Engine::Process).then(Hoard::limit);
    child::passes(|| {
        extern "C" fn give_up(_: i32, _: *mut libc::siginfo_t, _: *mut std::ffi::c_void) {
            child::exit(1);
        }
        let tenant = Tenant::load();
        tenant.exercise();
        child::passes_in_fork(|| {
            let files = daemons::replace_descriptors();
            handlers::block_all();
            handlers::install(libc::SIGSEGV, give_up, 0, handlers::all_signals());
            child::set_limit(libc::RLIMIT_NOFILE, child::descriptors() as u64 + 40);
            let _hoard = limit.map(|limit| Hoard::leaving(limit, limit / 8 + 500));
            if testkit::engine() != cofferdam::Engine::Process {
                daemons::forbid_threads();
            }
            churn(&tenant, &mut tenant.spawn(), 7, STEPS / 5);
            daemons::assert_untouched(files);
        });
    });
}

#[test]
fn results_stay_right_and_nothing_grows() {
    child::passes(|| {
        // A thread that failed would leave the others waiting.
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            report(panic);
            child::exit(1);
        }));
        let (tenant, pause) = (&Tenant::load(), &Barrier::new(THREADS as usize + 1));
        let [warm, after] = thread::scope(|scope| {
            for thread in 0..THREADS {
                scope.spawn(move || {
                    for round in 0..2 {
                        churn(tenant, &mut tenant.spawn(), 2 * thread + round, STEPS);
                        pause.wait();
                        pause.wait();
                    }
                });
            }
            [(); 2].map(|()| {
                pause.wait();
                let usage = Usage::now();
                pause.wait();
                usage
            })
        });
        let has_grown = after.resident > warm.resident + MEMORY_SLACK
            || after.mappings > warm.mappings + MAPPING_SLACK
            || after.descriptors > warm.descriptors;
        assert!(!has_grown, "from {warm:?} to {after:?}");
    });
}
