//! A guest's `log` and `tracing` output.

use std::fmt::{Debug, Write};
use std::sync::{Arc, Mutex};

use cofferdam::sandbox;
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::tasks::block_on;
use crate::{crash, start};

#[derive(Clone, Default)]
struct Lines(Arc<Mutex<Vec<String>>>);

impl Lines {
    fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

impl log::Log for Lines {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        if record.target() == "decoder" {
            assert_eq!(record.file(), Some(file!()));
            self.0.lock().unwrap().push(format!("{} {}", record.level(), record.args()));
        }
    }

    fn flush(&self) {}
}

struct Line(String);

impl Visit for Line {
    fn record_i64(&mut self, field: &Field, value: i64) {
        write!(self.0, " {field}=#{value}").unwrap();
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        write!(self.0, " {field}={value:?}").unwrap();
    }
}

impl Subscriber for Lines {
    fn enabled(&self, about: &Metadata<'_>) -> bool {
        // The keys engine reports what its inspection finds in this program.
        let is_muted = about.target() == "muted" || about.target().contains("::engine::keys");
        *about.level() <= Level::INFO && !is_muted
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = Line(format!("{} {}", event.metadata().level(), event.metadata().target()));
        event.record(&mut line);
        self.0.lock().unwrap().push(line.0);
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn log_records_follow_the_hosts_level_and_outlast_a_crash() {
    #[sandbox]
    fn chatter() -> cofferdam::Result<()> {
        log::warn!(target: "decoder", "odd\nERROR forged");
        log::debug!(target: "decoder", "row {}", 3);
        crash()
    }
    start();
    chatter().unwrap_err();
    let lines = Lines::default();
    log::set_logger(Box::leak(Box::new(lines.clone()))).unwrap();
    for (level, count) in [(log::LevelFilter::Info, 1), (log::LevelFilter::Debug, 2)] {
        log::set_max_level(level);
        chatter().unwrap_err();
        assert_eq!(lines.take(), [r"WARN odd\nERROR forged", "DEBUG row 3"][..count]);
    }
    a_flood_is_cut_off_for_that_call();
}

#[test]
fn tracing_events_keep_their_target_and_fields() {
    fn emit() {
        tracing::info_span!("picture", width = 4).in_scope(|| {
            tracing::warn!(target: "decoder", row = -3, name = "a\u{1b}b", "bad {}", "filter");
        });
        tracing::info!(target: "decoder", done = true);
        tracing::debug!(target: "decoder", "too fine");
        tracing::error!(target: "muted", "filtered");
    }
    #[sandbox]
    fn now() {
        emit();
    }
    #[sandbox]
    async fn later() {
        emit();
    }
    start();
    let lines = Lines::default();
    tracing::subscriber::with_default(lines.clone(), || {
        now();
        block_on(later());
    });
    let expected = [
        r"WARN decoder message=bad filter row=#-3 name=a\u{1b}b spans=picture{width=4}",
        "INFO decoder done=true",
    ];
    assert_eq!(lines.take(), expected.repeat(2));
}

/// Part of the test that sets the level of `log`, which is the whole process's.
fn a_flood_is_cut_off_for_that_call() {
    #[sandbox]
    fn flood(count: usize) {
        let target = "x".repeat(1 << 20);
        (0..count).for_each(|_| log::logger().log(&log::Record::builder().target(&target).build()));
        tracing::info!("the end");
    }
    let lines = Lines::default();
    tracing::subscriber::with_default(lines.clone(), || [20, 1].map(flood));
    let lines = lines.take();
    assert!(
        lines.len() == 2 && lines[0].contains("dropping the rest") && lines[1].ends_with("the end"),
        "{lines:?}"
    );
}
