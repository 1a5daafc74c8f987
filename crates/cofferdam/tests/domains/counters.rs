//! Failures by kind, refusals and time, as counters and as metrics.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cofferdam::ErrorKind::{BadRead, BadWrite, Refused};
use cofferdam::embed::{DomainExt, Meter};
use cofferdam::{Image, Ptr, Refusal};
use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use testkit::policy;

use crate::support::Guest;

#[test]
fn failures_are_counted_by_kind() {
    let mut guest = Guest::under(policy());
    guest.crash();
    guest.crash();
    guest.peek(Ptr::at(8)).unwrap_err();
    let image = guest.image.clone();
    drop(guest);
    let counters = image.counters();
    assert_eq!(Vec::from_iter(counters.failures.iter()), [(BadRead, 1), (BadWrite, 2)]);
    assert_eq!((counters.faults, counters.failures.of(Refused)), (3, 0));
}

#[test]
fn a_meter_takes_a_domain_over_and_remembers_its_refusals() {
    let secret = tempfile::NamedTempFile::new().unwrap();
    let (mut guest, meter) = (Guest::under(policy()), Meter::new("refusals"));
    guest.count();
    guest.count_in(&meter);
    for _ in 0..2 {
        let path = guest.path(secret.path());
        let error = guest.attempt::<fn(Ptr<u8>, i32) -> i32>("open", (path, 0)).unwrap_err();
        assert_eq!(error.kind(), Refused);
    }
    let counters = meter.counters();
    assert_eq!((counters.calls, counters.refusals, counters.failures.of(Refused)), (3, 2, 2));
    assert_eq!(meter.refusals(), [Refusal::Read(secret.path().into())]);
    assert_eq!(guest.image.counters().calls, 0);
}

#[test]
fn time_covers_each_slow_call_and_no_more_than_has_passed() {
    let start = Instant::now();
    let mut guest = Guest::under(policy());
    for round in 1..=3 {
        guest.run::<fn(u32) -> i32>("usleep", (5_000,));
        assert!(guest.image.counters().time >= round * Duration::from_millis(5));
    }
    let (slow, count) = (guest.image.counters().time, guest.image.function("count").unwrap());
    (0..2_000).for_each(|_| drop(guest.call::<fn() -> i64>(&count, ())));
    assert!(
        (slow + Duration::from_micros(1)..start.elapsed()).contains(&guest.image.counters().time)
    );
}

#[derive(Default)]
struct Recorded(Mutex<BTreeMap<String, Arc<AtomicU64>>>);

impl Recorded {
    fn cell(&self, key: &Key) -> Arc<AtomicU64> {
        let labels: Vec<_> = key.labels().map(|label| label.value()).collect();
        let name = format!("{} {}", key.name(), labels.join(" "));
        self.0.lock().unwrap().entry(name).or_default().clone()
    }
}

impl Recorder for Recorded {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(self.cell(key))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(self.cell(key))
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}

#[test]
fn metrics_add_up_the_images_of_one_name_even_once_they_are_dropped() {
    const NAME: &str = "libexpat.so.1";
    let use_once = || {
        let mut guest = Guest::of(&Image::open_with(NAME, &policy()).unwrap());
        guest.attempt::<fn(Ptr<u8>)>("XML_ParserFree", (Ptr::at(8),)).unwrap_err();
        guest
    };
    drop([use_once(), use_once()]);
    let (_alive, recorded) = (use_once(), Recorded::default());
    metrics::with_local_recorder(&recorded, cofferdam::record_metrics);
    let read = |metric, more| {
        recorded.0.lock().unwrap()[&format!("cofferdam_{metric} {NAME}{more}")].load(Relaxed)
    };
    assert_eq!([read("calls_total", ""), read("failures_total", " bad_read")], [3, 3]);
    assert_eq!(f64::from_bits(read("domains", "")), 1.0);
}
