//! Sizes, times and counts, as people type them.
//!
//! Every interface reads them here, macros included, so all accept the same spellings. An error is
//! a phrase that says how to mend the text; the caller adds which setting it was.

use std::time::Duration;

const SIZE_EXAMPLE: &str = "write a size such as 256M, 1.5G or 512 KiB";
const TIME_EXAMPLE: &str = "write a time such as 2s, 1.5s, 500ms, 10m or 1h";

/// A number of bytes. Every unit is a power of 1,024, however it is spelled.
pub fn size(text: &str) -> Result<u64, String> {
    scaled(text, SIZE_EXAMPLE, |unit| match unit {
        "" | "b" => Some(1),
        "k" | "kb" | "kib" | "ki" => Some(1 << 10),
        "m" | "mb" | "mib" | "mi" => Some(1 << 20),
        "g" | "gb" | "gib" | "gi" => Some(1 << 30),
        "t" | "tb" | "tib" | "ti" => Some(1 << 40),
        _ => None,
    })
}

/// A time. A bare number counts seconds.
pub fn time(text: &str) -> Result<Duration, String> {
    const SECOND: u64 = 1_000_000_000;
    let nanoseconds = scaled(text, TIME_EXAMPLE, |unit| match unit {
        "us" | "µs" => Some(SECOND / 1_000_000),
        "ms" => Some(SECOND / 1000),
        "" | "s" | "sec" | "secs" | "second" | "seconds" => Some(SECOND),
        "m" | "min" | "mins" | "minute" | "minutes" => Some(60 * SECOND),
        "h" | "hour" | "hours" => Some(60 * 60 * SECOND),
        "d" | "day" | "days" => Some(24 * 60 * 60 * SECOND),
        _ => None,
    });
    nanoseconds.map(Duration::from_nanos)
}

/// A whole number, 1 or more.
pub fn count(text: &str) -> Result<usize, String> {
    text.parse().ok().filter(|&count| count > 0).ok_or("write a whole number, 1 or more".into())
}

fn scaled(text: &str, example: &str, scale_of: fn(&str) -> Option<u64>) -> Result<u64, String> {
    let text = text.trim();
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let number: f64 = text[..text.len() - unit.len()].parse().map_err(|_| example)?;
    let unit = unit.trim_start();
    let scale = scale_of(&unit.to_ascii_lowercase())
        .ok_or_else(|| format!("{unit:?} is not a unit: {example}"))?;
    match (number * scale as f64).round() {
        0.0 => Err("it must be more than zero: leave it out to have no limit".into()),
        value if value < u64::MAX as f64 => Ok(value as u64),
        _ => Err("it is too large: leave it out to have no limit".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_in_every_spelling() {
        for text in ["256M", "256m", "256 MiB", "256MB", "256Mi", " 0.25G ", "262144k", "268435456"]
        {
            assert_eq!(size(text), Ok(256 << 20), "{text}");
        }
    }

    #[test]
    fn times_in_every_spelling() {
        for text in ["1.5s", "1.5", "1500ms", "1500 MS", "1.5 seconds", ".025m", "1500000us"] {
            assert_eq!(time(text), Ok(Duration::from_millis(1500)), "{text}");
        }
        assert_eq!(time("2h"), Ok(Duration::from_secs(7200)));
    }

    #[test]
    fn errors_say_what_is_wrong() {
        for text in ["", "M", "-1", "1.2.3", "NaN", "inf"] {
            assert_eq!(size(text).unwrap_err(), SIZE_EXAMPLE, "{text}");
        }
        assert!(size("2s").unwrap_err().starts_with("\"s\" is not a unit"));
        assert!(time("1m30s").unwrap_err().starts_with("\"m30s\" is not a unit"));
        assert!(time("0s").unwrap_err().contains("more than zero"));
        assert!(size("99999999T").unwrap_err().contains("too large"));
    }
}
