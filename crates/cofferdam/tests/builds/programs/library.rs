//! A library whose users need not know of Cofferdam.
#![forbid(unsafe_code, missing_docs, unused_imports, unused_qualifications, unreachable_pub)]

/// Panics, inside its domain, if `by` is zero.
#[cofferdam::sandbox(timeout = "1m", memory = "256M")]
pub fn divide(number: i32, by: i32, steps: &mut Vec<String>) -> Result<i32, cofferdam::Error> {
    steps.push(format!("guest: {}", cofferdam::guest::is_guest()));
    Ok(number / by)
}
