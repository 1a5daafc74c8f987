//! Noticing a `#[serde(skip)]` field, which writing a `&mut` argument back would reset.
//!
//! Serde says nothing of such a field, but it takes room. No layout of a struct's fields is larger
//! than C's, so a struct that is larger than that has a skipped field. A field that fits in the
//! padding goes unnoticed, and so does one in an enum's variant.

use std::any::type_name;

use super::{Error, Result};

/// The fields that have been read so far, laid out as in C.
#[derive(Default)]
pub(super) struct Fields {
    count: usize,
    end: usize,
}

impl Fields {
    #[inline(always)]
    pub fn add<T>(&mut self) {
        (self.count, self.end) =
            (self.count + 1, self.end.next_multiple_of(align_of::<T>()) + size_of::<T>());
    }

    /// Checks a `T` that the visitor `V` has made of these fields. Serde lists `expected` fields.
    pub fn check<V, T>(&self, name: &str, expected: usize) -> Result<()> {
        // An implementation by hand may well rebuild what it does not send.
        let is_derived = type_name::<V>().contains("::deserialize::__Visitor");
        let is_struct = !name.is_empty();
        let has_more = size_of::<T>() > self.end.next_multiple_of(align_of::<T>());
        if is_derived && is_struct && self.count == expected && has_more {
            return Err(Error::new(format_args!(
                "`{name}` has a field that serde skips, which writing it back would reset: let \
                 serde handle the field, or pass the others without it"
            )));
        }
        Ok(())
    }
}
