//! A call's arguments, as the caller packs them and as the guest finds them.
//!
//! Each argument is a *frame*: its length, padding, and its bytes. A slice of plain data is aligned, so the
//! body borrows it where it lies.

use bytemuck::Pod;
use serde_core::Serialize;

use super::buffer::RegionGrant;
use super::declaration::Declaration;
use super::inside::order;
use super::instance::Reply;
use super::stream::Stream;
use super::wire::{Encoder, Spare};
use super::{nesting, task};
use crate::guest::is_guest;
use crate::{Error, ErrorKind, Result};

/// The alignment of the first frame in the guest, and so the most that any can have.
pub(super) const ALIGN: usize = 128;

const LENGTH_BYTES: usize = size_of::<usize>();

/// A shorter slice is cheaper to copy twice than to keep track of.
const MIN_BORROWED: usize = 512;

/// The arguments of a call that is about to be made.
#[derive(Default)]
pub struct Request<'a> {
    encoder: Encoder,
    /// Slices that go straight to the guest, each with its offset among the encoder's bytes.
    borrowed: Vec<(usize, &'a [u8])>,
    borrowed_bytes: usize,
    pub(super) grants: Vec<RegionGrant>,
    error: Option<Error>,
}

impl<'a> Request<'a> {
    #[inline(always)]
    pub fn call(mut self, function: &'static Declaration) -> Result<Reply> {
        if is_guest() {
            return nesting::call(function, self);
        }
        self.check()?;
        let reply = function.group().lease()?.item_mut().call(function, &self, order::FROM_HOST);
        self.recycle();
        reply
    }

    pub fn call_with_streams(
        mut self,
        function: &'static Declaration,
        streams: &mut [Stream<'_>],
    ) -> Result<Reply> {
        if is_guest() {
            let message = "a stream cannot be passed from another sandboxed function: pass a \
                           slice, or have the two share a domain";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        self.check()?;
        let reply =
            function.group().lease()?.item_mut().call_with_streams(function, &self, streams);
        self.recycle();
        reply
    }

    #[inline(always)]
    pub(super) fn recycle(self) {
        Spare::Outgoing.recycle(self.encoder.bytes);
    }

    pub async fn call_later(self, function: &'static Declaration) -> Result<Reply> {
        if is_guest() {
            return nesting::call(function, self);
        }
        task::call(function, self.into_bytes("to an `async` function")?).await
    }

    pub(super) fn of_bytes(bytes: Vec<u8>) -> Self {
        Self { encoder: Encoder { bytes, sends_parcels: false }, ..Self::default() }
    }

    /// Copies the arguments, for a call that cannot borrow from its caller. `manner` names that
    /// kind of call in an error.
    pub(super) fn into_bytes(mut self, manner: &str) -> Result<Vec<u8>> {
        self.check()?;
        if !self.grants.is_empty() {
            return Err(cannot_lend(manner));
        }
        if self.borrowed.is_empty() {
            return Ok(self.encoder.bytes);
        }
        let mut bytes = Vec::with_capacity(self.len());
        let append = |part: &[u8]| {
            bytes.extend_from_slice(part);
            Ok(())
        };
        self.try_for_each_part(append).and(Ok(bytes))
    }

    #[inline]
    pub(super) fn add_value<T: Serialize + ?Sized>(&mut self, value: &T) {
        self.encoder.prepare();
        self.encoder.bytes.extend([0; LENGTH_BYTES]);
        let start = self.encoder.bytes.len();
        if let Err(why) = self.encoder.value(value) {
            let message = format!("an argument cannot be serialised: {why}");
            self.refuse(Error::new(ErrorKind::InvalidInput, message));
        }
        let length = self.encoder.bytes.len() - start;
        self.encoder.bytes[start - LENGTH_BYTES..start].copy_from_slice(&length.to_ne_bytes());
    }

    #[inline]
    pub(super) fn add_slice<T: Pod>(&mut self, items: &'a [T]) {
        let bytes = bytemuck::cast_slice(items);
        self.open_frame::<T>(bytes.len());
        if bytes.len() < MIN_BORROWED {
            self.encoder.bytes.extend_from_slice(bytes);
        } else {
            self.borrowed.push((self.encoder.bytes.len(), bytes));
            self.borrowed_bytes += bytes.len();
        }
    }

    #[inline]
    fn open_frame<T>(&mut self, length: usize) {
        const {
            assert!(
                align_of::<T>() <= ALIGN,
                "elements can be aligned to 128 bytes: pass them as bytes"
            );
            assert!(size_of::<T>() > 0, "these elements hold nothing: pass their number");
        }
        self.encoder.prepare();
        self.encoder.bytes.extend(length.to_ne_bytes());
        let padding = self.len().wrapping_neg() % align_of::<T>();
        self.encoder.bytes.extend(std::iter::repeat_n(0, padding));
    }

    #[cold]
    pub(super) fn refuse(&mut self, error: Error) {
        self.error.get_or_insert(error);
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.encoder.bytes.len() + self.borrowed_bytes
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.encoder.bytes.is_empty()
    }

    #[inline(always)]
    pub(super) fn try_for_each_part(
        &self,
        mut each: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let (own, mut done) = (&self.encoder.bytes, 0);
        for &(offset, slice) in &self.borrowed {
            each(&own[std::mem::replace(&mut done, offset)..offset])?;
            each(slice)?;
        }
        if done < own.len() { each(&own[done..]) } else { Ok(()) }
    }

    #[inline(always)]
    pub(super) fn check(&mut self) -> Result<()> {
        self.error.take().map_or(Ok(()), Err)
    }
}

pub(super) fn cannot_lend(manner: &str) -> Error {
    let message = format!("a `Buffer` cannot be lent {manner}: pass a slice of it");
    Error::new(ErrorKind::InvalidInput, message)
}

/// The frames that the guest has yet to take. Those that a hijacked caller has sent may be bad, and
/// then this guest panics.
pub struct Arguments<'de> {
    pub(super) rest: &'de mut [u8],
    pub(super) is_from_host: bool,
}

impl<'de> Arguments<'de> {
    #[inline]
    pub(super) fn next<T: Pod>(&mut self) -> &'de mut [T] {
        let length = bytemuck::pod_read_unaligned(self.take(LENGTH_BYTES));
        self.take(self.rest.as_ptr().addr().wrapping_neg() % align_of::<T>());
        bytemuck::cast_slice_mut(self.take(length))
    }

    #[inline]
    fn take(&mut self, length: usize) -> &'de mut [u8] {
        self.rest.split_off_mut(..length).expect("the arguments end too soon")
    }
}
