//! Calls in one domain that lead to calls in others.

use std::error::Error as _;
use std::sync::{Arc, Mutex, mpsc};

use cofferdam::ErrorKind::*;
use cofferdam::{Error, Function, Result};
use testkit::fails;

use crate::support::{Apply, BASIC, Guest, SOON, Unary};

/// One domain in a chain, with the function through which it calls the next.
#[derive(Clone)]
struct Link(Arc<Mutex<Guest>>, Function<Unary>);

impl Link {
    fn enter(&self, number: i64) -> Result<i64> {
        self.0.lock().unwrap().attempt::<Apply>("apply", (self.1, number))
    }

    fn was_rolled_back(&self) -> bool {
        self.0.lock().unwrap().count() == 1
    }
}

/// Outermost first. The innermost calls `last`, and the one at `catcher` turns a failure into -1.
fn chain(length: usize, last: &str, catcher: Option<usize>) -> Vec<Link> {
    let mut links = vec![Link(Arc::new(Guest::basic().into()), BASIC.function(last).unwrap())];
    for level in (0..length - 1).rev() {
        let (mut guest, next) = (Guest::basic(), links[0].clone());
        let callback = guest.callback::<Unary>(move |_, (number,)| match next.enter(number + 1) {
            Err(_) if catcher == Some(level) => Ok(-1),
            result => Ok(result?),
        });
        links.insert(0, Link(Arc::new(guest.into()), callback.unwrap()));
    }
    links
}

fn enter_on_stack_of(bytes: usize, link: &Link) -> Result<i64> {
    let (thread, link) = (std::thread::Builder::new().stack_size(bytes), link.clone());
    thread.spawn(move || link.enter(1)).unwrap().join().unwrap()
}

fn rolled_back(links: &[Link]) -> Vec<bool> {
    links.iter().map(Link::was_rolled_back).collect()
}

#[test]
fn calls_nest_through_a_hundred_domains() {
    let links = chain(100, "twice", None);
    assert_eq!(enter_on_stack_of(8 << 20, &links[0]).unwrap(), 200);
    assert_eq!(rolled_back(&links), [false; 100]);
}

#[test]
fn a_chain_that_outgrows_the_hosts_stack_is_an_error() {
    // Steps smaller than a level's frames, so that the end is met at every distance.
    for kibibytes in (256..280).step_by(6) {
        match enter_on_stack_of(kibibytes << 10, &chain(40, "twice", None)[0]) {
            Ok(result) => assert_eq!(result, 80),
            Err(error) => assert!(format!("{error:#}").contains("nested too deeply"), "{error:#}"),
        }
    }
}

#[test]
fn a_failure_unwinds_to_its_caller() {
    let links = chain(4, "crash", Some(2));
    assert_eq!(links[0].enter(0).unwrap(), -1);
    assert_eq!(rolled_back(&links), [false, false, false, true]);
}

#[test]
fn a_failure_that_is_passed_on_rolls_back_each_domain_on_the_way() {
    let links = chain(5, "crash", Some(1));
    assert_eq!(links[0].enter(0).unwrap(), -1);
    assert_eq!(rolled_back(&links), [false, false, true, true, true]);
}

#[test]
fn a_failure_that_reaches_the_top_keeps_its_cause() {
    let links = chain(5, "crash", None);
    let error = fails(links[0].enter(0), Callback, "bad write to 0x0 in crash");
    assert_eq!(error.source().unwrap().downcast_ref::<Error>().unwrap().kind(), BadWrite);
    assert_eq!(rolled_back(&links), [true; 5]);
}

#[test]
fn a_deadline_covers_the_calls_within() {
    let links = chain(3, "spin", None);
    links[0].0.lock().unwrap().set_timeout(SOON);
    let error = links[0].enter(0).unwrap_err();
    assert!(error.to_string().contains("timed out after 30ms"), "{error:#}");
    links[0].0.lock().unwrap().set_timeout(None);
    assert_eq!(rolled_back(&links), [true; 3]);
}

#[test]
fn a_cancellation_covers_the_calls_within() {
    let (mut outer, mut inner) = (Guest::basic(), Guest::basic());
    let canceller = outer.canceller().unwrap();
    let cancel = inner.callback::<Unary>(move |_, _| {
        canceller.cancel();
        Ok(0)
    });
    let (cancel, inner) = (cancel.unwrap(), Mutex::new(inner));
    let host = outer.callback::<Unary>(move |_, _| {
        let mut inner = inner.lock().unwrap();
        fails(inner.attempt::<fn(Function<Unary>)>("call_then_spin", (cancel,)), Cancelled, "");
        Ok(0)
    });
    fails(outer.attempt::<Apply>("apply", (host.unwrap(), 0)), Cancelled, "cancelled");
    assert_eq!(outer.count(), 1);
}

#[test]
fn an_inner_deadline_leaves_the_outer_call_alone() {
    let links = chain(2, "spin", Some(0));
    links[1].0.lock().unwrap().set_timeout(SOON);
    assert_eq!(links[0].enter(0).unwrap(), -1);
    assert!(!links[0].was_rolled_back());
}

#[test]
fn domains_move_between_threads_and_run_side_by_side() {
    let (arrived, arrivals) = mpsc::channel();
    let gate = Arc::new(std::sync::Barrier::new(3));
    for number in 0..3 {
        let (mut guest, arrived, gate) = (Guest::basic(), arrived.clone(), gate.clone());
        let meet = guest.callback::<Unary>(move |_, (number,)| {
            gate.wait();
            Ok(number)
        });
        std::thread::spawn(move || {
            assert_eq!(guest.run::<Apply>("apply", (meet.unwrap(), number)), number);
            arrived.send(guest).unwrap();
        });
    }
    drop(arrived);
    assert_eq!(arrivals.iter().map(|mut guest| guest.count()).collect::<Vec<_>>(), [2; 3]);
}
