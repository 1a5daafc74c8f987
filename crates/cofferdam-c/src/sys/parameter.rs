//! How an exported function turns what C passes into the types that its body takes.

use bytemuck::Pod;

use crate::caller::Caller;
use crate::status::{Failure, Result, invalid};
use crate::table::Handle;
use crate::value::CPtr;

/// The type of a parameter of an exported function's body.
///
/// `Second` is the C parameter that follows and belongs to it: a buffer's size, or a function's
/// context.
pub trait Parameter<Second = ()> {
    /// What C passes.
    type Raw: Pod;
    /// `Self`, with a lifetime that ends when the exported function returns.
    type Checked<'a>;

    /// Refuses a value that no function could use, before any has had an effect.
    ///
    /// # Safety
    /// If `caller` is the host, `raw` and `second` are what `cofferdam.h` asks for: a pointer is
    /// null or leads to memory that stays valid for `'a`, and a function has its declared type.
    unsafe fn check<'a>(
        caller: Caller<'a>,
        raw: &'a Self::Raw,
        second: Second,
        name: &'static str,
    ) -> Result<Self::Checked<'a>>;
}

macro_rules! plain_values {
    ($($type:ty),*) => {$(
        impl Parameter for $type {
            type Raw = Self;
            type Checked<'a> = Self;

            #[inline(always)]
            unsafe fn check(_: Caller, raw: &Self, (): (), _: &'static str) -> Result<Self> {
                Ok(*raw)
            }
        }
    )*};
}

plain_values!(u8, i32, u32, u64, usize, f64, Handle, CPtr);

/// A pointer that may be NULL.
impl<P: Parameter<Raw = u64>> Parameter for Option<P> {
    type Raw = u64;
    type Checked<'a> = Option<P::Checked<'a>>;

    #[inline(always)]
    unsafe fn check<'a>(
        caller: Caller<'a>,
        raw: &'a u64,
        (): (),
        name: &'static str,
    ) -> Result<Self::Checked<'a>> {
        match raw {
            0 => Ok(None),
            // SAFETY: `P` asks for the same promise.
            _ => unsafe { P::check(caller, raw, (), name) }.map(Some),
        }
    }
}

/// A pointer that is not NULL, and that is only compared or looked up, never followed.
#[derive(Clone, Copy)]
pub struct Address(u64);

impl Parameter for Address {
    type Raw = u64;
    type Checked<'a> = Self;

    #[inline(always)]
    unsafe fn check(_: Caller, raw: &u64, (): (), name: &'static str) -> Result<Self> {
        non_null(*raw, name).map(Self)
    }
}

impl Address {
    #[inline]
    pub fn get(self) -> u64 {
        self.0
    }

    /// A reference to no bytes at this address.
    pub fn as_unit(self) -> &'static () {
        // SAFETY: every address but null holds a `()`.
        unsafe { &*std::ptr::with_exposed_provenance(self.0 as usize) }
    }
}

#[inline(always)]
pub(super) fn non_null(address: u64, name: &str) -> Result<u64> {
    #[cold]
    fn is_null(name: &str) -> Failure {
        invalid(format!("`{name}` is NULL"))
    }
    if address == 0 { Err(is_null(name)) } else { Ok(address) }
}
