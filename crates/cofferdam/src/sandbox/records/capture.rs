//! The guest's logger and subscriber.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tracing::field::{self, Visit};
use tracing::span::{self, Attributes, Id};
use tracing::subscriber::Interest;
use tracing::{Event, Metadata, Subscriber};

use super::{Field, MAX_FIELDS, MAX_VALUE_CHARS, Record, number};
use crate::sandbox::service;
use crate::sandbox::wire::Encoder;
use crate::sys::guest;

/// The host's most verbose levels: of `log` in the first byte, and of `tracing` in the second.
static WANTED: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static ENTERED: RefCell<Vec<u64>> = const { RefCell::new(Vec::new()) };
}

#[inline(always)]
pub(in crate::sandbox) fn send_only(wanted: u32) {
    if WANTED.load(Relaxed) != wanted {
        install(wanted);
    }
}

/// Installs a logger and a subscriber, each only if the host has one, since `tracing` may fall
/// back on `log`. Installing fails if it has been done already, by us or by the guest's own code.
#[cold]
fn install(wanted: u32) {
    WANTED.store(wanted, Relaxed);
    let [log, tracing, ..] = wanted.to_le_bytes();
    log::set_max_level(log::LevelFilter::iter().nth(log.into()).unwrap_or(log::LevelFilter::Trace));
    if log > 0 {
        let _ = log::set_logger(&Logger);
    }
    if tracing > 0 {
        let _ = tracing::subscriber::set_global_default(Spans::default());
    }
}

fn send(record: &Record<&str>) {
    let mut encoder = Encoder::default();
    if encoder.value(record).is_ok() {
        guest::tell(service::RECORD, &encoder.bytes, [0; 2]);
    }
}

fn shorten(mut text: String) -> String {
    text.truncate(text.char_indices().nth(MAX_VALUE_CHARS).map_or(text.len(), |(end, _)| end));
    text
}

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        metadata.level() <= log::max_level()
    }

    fn log(&self, record: &log::Record<'_>) {
        let message = shorten(record.args().to_string());
        let fields = vec![("message", false, &*message)];
        send(&(false, record.level() as u8, record.target(), record.file(), record.line(), fields));
    }

    fn flush(&self) {}
}

#[derive(Default)]
struct Fields(Vec<(&'static str, bool, String)>);

macro_rules! literals {
    ($($method:ident $type:ident),*) => {$(
        fn $method(&mut self, field: &field::Field, value: $type) {
            self.0.push((field.name(), true, format!("{value:?}")));
        }
    )*};
}

impl Visit for Fields {
    literals!(record_bool bool, record_i64 i64, record_u64 u64, record_f64 f64);

    fn record_str(&mut self, field: &field::Field, value: &str) {
        self.0.push((field.name(), false, shorten(value.into())));
    }

    fn record_debug(&mut self, field: &field::Field, value: &dyn Debug) {
        self.0.push((field.name(), false, shorten(format!("{value:?}"))));
    }
}

/// The guest's spans stay in the guest. An event names those that it is in, in a field.
#[derive(Default)]
struct Spans {
    last_id: AtomicU64,
    open: Mutex<BTreeMap<u64, OpenSpan>>,
}

struct OpenSpan {
    name: &'static str,
    fields: Fields,
    handles: usize,
}

impl Spans {
    fn open(&self) -> MutexGuard<'_, BTreeMap<u64, OpenSpan>> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The entered spans as text, such as `decode{width=4}:row{}`.
    fn describe_entered(&self) -> String {
        let (open, entered) = (self.open(), ENTERED.try_with(|it| it.borrow().clone()));
        let describe = |OpenSpan { name, fields, .. }: &OpenSpan| {
            let fields: Vec<_> =
                fields.0.iter().map(|(name, _, it)| format!("{name}={it}")).collect();
            format!("{name}{{{}}}", fields.join(" "))
        };
        let spans = entered.iter().flatten().filter_map(|id| open.get(id));
        shorten(spans.map(describe).collect::<Vec<_>>().join(":"))
    }
}

impl Subscriber for Spans {
    /// No interest is cached, since the host's level can change from one call to the next.
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        Interest::sometimes()
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        number(*metadata.level()) <= WANTED.load(Relaxed).to_le_bytes()[1]
    }

    fn event(&self, event: &Event<'_>) {
        let (mut fields, spans, about) =
            (Fields::default(), self.describe_entered(), event.metadata());
        event.record(&mut fields);
        let fields =
            fields.0.iter().map(|(name, is_literal, value)| (*name, *is_literal, &**value));
        let spans = (!spans.is_empty()).then_some(("spans", false, &*spans));
        let fields: Vec<Field<_>> = fields.chain(spans).take(MAX_FIELDS).collect();
        send(&(true, number(*about.level()), about.target(), about.file(), about.line(), fields));
    }

    fn new_span(&self, attributes: &Attributes<'_>) -> Id {
        let (id, mut fields) = (self.last_id.fetch_add(1, Relaxed) + 1, Fields::default());
        attributes.record(&mut fields);
        self.open().insert(id, OpenSpan { name: attributes.metadata().name(), fields, handles: 1 });
        Id::from_u64(id)
    }

    fn record(&self, id: &Id, values: &span::Record<'_>) {
        let mut new = Fields::default();
        values.record(&mut new);
        if let Some(OpenSpan { fields, .. }) = self.open().get_mut(&id.into_u64()) {
            fields.0.retain(|old| new.0.iter().all(|new| new.0 != old.0));
            fields.0.extend(new.0);
        }
    }

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, id: &Id) {
        let _ = ENTERED.try_with(|entered| entered.borrow_mut().push(id.into_u64()));
    }

    fn exit(&self, id: &Id) {
        let _ = ENTERED.try_with(|entered| {
            let place = entered.borrow().iter().rposition(|other| *other == id.into_u64());
            place.map(|place| entered.borrow_mut().remove(place))
        });
    }

    fn clone_span(&self, id: &Id) -> Id {
        self.open().entry(id.into_u64()).and_modify(|span| span.handles += 1);
        id.clone()
    }

    fn try_close(&self, id: Id) -> bool {
        let (id, mut open) = (id.into_u64(), self.open());
        open.entry(id).and_modify(|span| span.handles -= 1);
        open.get(&id).is_some_and(|span| span.handles == 0) && open.remove(&id).is_some()
    }
}
