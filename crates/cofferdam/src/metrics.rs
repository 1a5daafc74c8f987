//! Publishing [`Counters`](crate::Counters) through the `metrics` crate.

use ::metrics::{Label, Unit, counter, describe_counter, describe_gauge, gauge};

use crate::image::Meter;

/// Gives the present counters of every image and sandboxed function to the `metrics` recorder.
///
/// Call this before each scrape, or on a timer. Calls into domains never touch the recorder, so
/// they stay as fast with one as without. [The guide](crate::guide::monitoring) lists the metrics.
pub fn record_metrics() {
    for (name, counters) in Meter::all() {
        let labels = vec![Label::new("name", name)];
        let microseconds = counters.time.as_micros() as u64;
        for (metric, unit, value, help) in [
            ("cofferdam_calls_total", Unit::Count, counters.calls, "Calls into domains"),
            ("cofferdam_rollbacks_total", Unit::Count, counters.rollbacks, "Rollbacks"),
            ("cofferdam_reloads_total", Unit::Count, counters.reloads, "Spent fault budgets"),
            ("cofferdam_refusals_total", Unit::Count, counters.refusals, "Refused requests"),
            (
                "cofferdam_call_microseconds_total",
                Unit::Microseconds,
                microseconds,
                "Time in calls",
            ),
        ] {
            describe_counter!(metric, unit, help);
            counter!(metric, labels.clone()).absolute(value);
        }
        for (metric, unit, value, help) in [
            ("cofferdam_domains", Unit::Count, counters.domains, "Domains that exist"),
            ("cofferdam_memory_bytes", Unit::Bytes, counters.memory, "Their writable mappings"),
        ] {
            describe_gauge!(metric, unit, help);
            gauge!(metric, labels.clone()).set(value as f64);
        }
        describe_counter!("cofferdam_failures_total", Unit::Count, "Failed calls");
        for (kind, count) in counters.failures.iter() {
            let labels = [&labels[..], &[Label::new("kind", kind.name())]].concat();
            counter!("cofferdam_failures_total", labels).absolute(count);
        }
    }
}
