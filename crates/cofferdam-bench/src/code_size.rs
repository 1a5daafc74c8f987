//! How much larger code is once it is translated.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use testkit::library::Result;
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Metadata, Subscriber, span};

/// The bytes of code that `work` has had translated, after and before, if there were any.
pub fn of(work: impl FnOnce() -> Result<()>) -> Result<Option<(u64, u64)>> {
    let totals = Arc::new(Totals::default());
    tracing::subscriber::with_default(totals.clone(), work)?;
    let (translated, original) = (totals.translated.load(Relaxed), totals.original.load(Relaxed));
    Ok((original > 0).then_some((translated, original)))
}

#[derive(Default)]
struct Totals {
    translated: AtomicU64,
    original: AtomicU64,
}

impl Visit for &Totals {
    fn record_u64(&mut self, field: &Field, value: u64) {
        match field.name() {
            "bytes" => self.translated.fetch_add(value, Relaxed),
            "original_bytes" => self.original.fetch_add(value, Relaxed),
            _ => return,
        };
    }

    fn record_debug(&mut self, _: &Field, _: &dyn Debug) {}
}

impl Subscriber for Totals {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() == Level::TRACE
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut &*self);
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
