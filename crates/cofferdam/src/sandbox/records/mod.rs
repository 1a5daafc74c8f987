//! A guest's `log` records and `tracing` events, on their way to the host's logger and subscriber.

mod capture;
mod relay;

use tracing::Level;

pub(super) use self::capture::send_only;
pub(super) use self::relay::{relay, wanted};

/// A flag that is true for a `tracing` event, then the level, target, file, line and fields.
type Record<Text> = (bool, u8, Text, Option<Text>, Option<u32>, Vec<Field<Text>>);

/// A field's name, a flag that is true for a number or a `bool`, and the value as text.
type Field<Text> = (Text, bool, Text);

/// Both crates' levels are numbered as `log` does it: from 1 for errors, with 0 for none.
const LEVELS: [Level; 5] = [Level::ERROR, Level::WARN, Level::INFO, Level::DEBUG, Level::TRACE];

const MAX_FIELDS: usize = 32;
const MAX_VALUE_CHARS: usize = 16 << 10;

#[inline]
fn number(level: Level) -> u8 {
    LEVELS.iter().position(|other| *other == level).map_or(0, |index| index as u8 + 1)
}
