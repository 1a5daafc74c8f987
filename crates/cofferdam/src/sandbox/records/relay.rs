//! Giving a guest's records to the host's logger and subscriber, as text that can forge no line.

use std::collections::BTreeMap;

use cofferdam_os::error::Escaped;
use cofferdam_os::fork::{Mutex, OnceLock};
use tracing::callsite::{self, Callsite, Identifier};
use tracing::field::{FieldSet, Value};
use tracing::level_filters::LevelFilter;
use tracing::metadata::Kind;
use tracing::subscriber::Interest;
use tracing::{Event, Metadata};

use super::{LEVELS, MAX_FIELDS, MAX_VALUE_CHARS, Record, number};
use crate::sandbox::wire::Decoder;
use crate::{Domain, Ptr};

/// What one call may send in all, and the least that a record counts for.
const MAX_BYTES: usize = 16 << 20;
const MIN_RECORD_BYTES: usize = 128;

const MAX_NAME_CHARS: usize = 200;

/// `tracing` needs a static description of each place that makes events, so those are leaked.
/// Once they take this much, events from new places get a common one.
const MAX_SITE_BYTES: usize = 4 << 20;
const SITE_OVERHEAD: usize = 512;

/// A level, a target, a file, a line and the names of the fields.
type SiteKey = (u8, String, Option<String>, Option<u32>, Vec<String>);

/// Each place's site, and the bytes that they take.
static SITES: Mutex<(BTreeMap<&SiteKey, &Site>, usize)> = Mutex::new((BTreeMap::new(), 0));

/// The levels that the host wants now, in the form that the guest takes.
#[inline(always)]
pub(in crate::sandbox) fn wanted() -> u64 {
    log::max_level() as u64 | u64::from(LevelFilter::current().into_level().map_or(0, number)) << 8
}

/// Drops a record that is bad, or that comes once the call has `spent` all that it may.
pub(in crate::sandbox) fn relay(
    domain: &Domain,
    (address, length): (u64, usize),
    spent: &mut usize,
) {
    let was_within_limit = *spent <= MAX_BYTES;
    *spent = spent.saturating_add(length.max(MIN_RECORD_BYTES));
    if *spent > MAX_BYTES {
        if was_within_limit {
            const WARNING: &str = "a guest has logged 16 MiB in one call; dropping the rest";
            match LevelFilter::current() {
                LevelFilter::OFF => log::warn!("{WARNING}"),
                _ => tracing::warn!("{WARNING}"),
            }
        }
        return;
    }
    let Ok(bytes) = domain.copy_out::<u8>(Ptr::at(address), length) else { return };
    let Ok(record) = Decoder::only::<Record<&str>>(&bytes, MAX_BYTES) else { return };
    let (is_event, level @ 1..=5, target, file, line, mut fields) = record else { return };
    fields.truncate(MAX_FIELDS);
    let name = |text| clean(text, MAX_NAME_CHARS);
    let place =
        (level, name(target), file.map(name), line, fields.iter().map(|it| name(it.0)).collect());
    let values =
        fields.iter().map(|&(_, is_literal, text)| (is_literal, clean(text, MAX_VALUE_CHARS)));
    if is_event { emit_event(place, values.collect()) } else { emit_log(&place, values.collect()) }
}

fn clean(text: &str, limit: usize) -> String {
    Escaped::text(&format!("{text:.limit$}")).to_string()
}

fn emit_log((level, target, file, line, _): &SiteKey, values: Vec<(bool, String)>) {
    let level = log::Level::iter().find(|it| *it as u8 == *level && *it <= log::max_level());
    if let (Some(level), Some((_, message))) = (level, values.first()) {
        let mut record = log::Record::builder();
        record.level(level).target(target).file(file.as_deref()).line(*line);
        log::logger().log(&record.args(format_args!("{message}")).build());
    }
}

fn emit_event(place: SiteKey, mut values: Vec<(bool, String)>) {
    let site = Site::at(&place, MAX_SITE_BYTES).or_else(|| {
        let fields =
            place.4.iter().zip(&values).map(|(name, (_, value))| format!(" {name}={value}"));
        values = vec![(false, format!("{}:{}", place.1, fields.collect::<String>()))];
        Site::at(
            &(place.0, "cofferdam::guest".into(), None, None, vec!["message".into()]),
            usize::MAX,
        )
    });
    let Some(metadata) = site.and_then(|site| site.0.get()) else { return };
    let (fields, values): (Vec<_>, Vec<_>) =
        metadata.fields().iter().zip(values.into_iter().map(typed)).unzip();
    // The set must have a fixed size, and ignores a field that has no value.
    let Some(any) = fields.first() else { return };
    let pairs: [_; MAX_FIELDS] = std::array::from_fn(|index| {
        (fields.get(index).unwrap_or(any), values.get(index).map(|it| &**it))
    });
    tracing::dispatcher::get_default(|dispatch| {
        if *metadata.level() <= LevelFilter::current() && dispatch.enabled(metadata) {
            dispatch.event(&Event::new(metadata, &metadata.fields().value_set(&pairs)));
        }
    });
}

fn typed((is_literal, text): (bool, String)) -> Box<dyn Value> {
    fn parse<T: std::str::FromStr + Value + 'static>(text: &str) -> Option<Box<dyn Value>> {
        Some(Box::new(text.parse::<T>().ok()?))
    }
    let parsers = [parse::<bool>, parse::<i64>, parse::<u64>, parse::<f64>];
    let literal = parsers.iter().filter(|_| is_literal).find_map(|parse| parse(&text));
    literal.unwrap_or_else(|| Box::new(tracing::field::display(text)))
}

struct Site(OnceLock<Metadata<'static>>);

impl Site {
    /// Finds or makes a site. Returns `None` if it is new and the others take over `limit` bytes.
    fn at(place: &SiteKey, limit: usize) -> Option<&'static Self> {
        let mut sites = SITES.lock();
        let known = sites.0.get(place).copied();
        if known.is_some() || sites.1 > limit {
            return known;
        }
        let place: &'static SiteKey = Box::leak(Box::new(place.clone()));
        let (level, target, file, line, names) = place;
        let site: &'static Self = Box::leak(Box::new(Self(OnceLock::new())));
        let fields = FieldSet::new(
            names.iter().map(|it| &**it).collect::<Vec<_>>().leak(),
            Identifier(site),
        );
        let (level, path) = (LEVELS[usize::from(*level) - 1], file.as_deref());
        site.0.get_or_init(|| {
            Metadata::new("guest event", target, level, path, *line, None, fields, Kind::EVENT)
        });
        sites.0.insert(place, site);
        let texts = names.iter().chain(file).chain([target]);
        sites.1 +=
            SITE_OVERHEAD + texts.map(|it| it.len() + 2 * size_of::<String>()).sum::<usize>();
        drop(sites);
        callsite::register(site);
        Some(site)
    }
}

impl Callsite for Site {
    fn set_interest(&self, _: Interest) {}

    fn metadata(&self) -> &Metadata<'_> {
        self.0.get().expect("a site is described before it is shared")
    }
}
