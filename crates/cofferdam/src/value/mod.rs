//! Values that cross the boundary, laid out and passed as C does it.
//!
//! A host value never shares memory with its C form. It is encoded into bytes that start as
//! zeros, so padding tells the guest nothing, and decoded from a copy, where every bit pattern
//! means something. The calling convention is the platform's, worked out at compile time
//! unless the signature is known only later.

mod c_type;
mod call;
mod complex;
mod convention;
mod dynamic;
mod function;
mod layout;
mod long_double;
mod provenance;
mod ptr;
mod signature;
mod structs;
mod transfer;
mod unions;

#[cfg(test)]
mod tests;

pub use c_type::{CType, c_size_of};
pub(crate) use call::{Call, Typed};
pub use complex::Complex;
pub use dynamic::{Prototype, Type, Value};
pub use function::Function;
pub use long_double::LongDouble;
pub(crate) use provenance::{Epoch, Epochs, Provenance};
pub use ptr::Ptr;
pub use signature::Signature;
pub(crate) use transfer::{byte_length, encode_slice, read_value, read_vec, write_value};

/// What the expansions of `c_struct!`, `c_union!` and `field!` refer to. It may change in any release.
#[doc(hidden)]
pub mod __c_struct {
    pub use super::layout::Layout;
    pub use super::provenance::Provenance;
    pub use super::structs::{CStruct, Cursor, field_pointer, offset_of};
    pub use super::unions::{Aligned, Unit};
}
