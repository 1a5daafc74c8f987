//! Bytes that a sandboxed function uses where they are.

use std::fmt;
use std::ops::{Deref, DerefMut};

use super::passing::{Choose, Way, WayBack};
use super::request::{Arguments, Request, cannot_lend};
use super::sys::GrantedBytes;
use super::wire::{self, Decoder, Encoder};
use crate::{Access, Region, RegionMut, Result};

/// Bytes in a [`Region`], which a sandboxed function can borrow with no copy.
///
/// A `&Buffer` argument lets the guest read them, and a `&mut Buffer` write them too, for that call
/// alone. They are written in place, so a call that fails may leave them half changed.
///
/// ```
/// use cofferdam::sandbox::Buffer;
///
/// #[cofferdam::sandbox]
/// fn invert(pixels: &mut Buffer) {
///     pixels.iter_mut().for_each(|pixel| *pixel = !*pixel);
/// }
///
/// let mut pixels = Buffer::new(1 << 20)?;
/// invert(&mut pixels);
/// assert_eq!(pixels[..2], [255, 255]);
/// # Ok::<(), cofferdam::Error>(())
/// ```
pub struct Buffer(Bytes);

enum Bytes {
    /// In the host. The Region has no other handle, so Rust's borrow of the buffer keeps the host
    /// away from the bytes during a call.
    Own(Region, RegionMut<'static>),
    /// In the guest.
    Borrowed(GrantedBytes),
}

impl Buffer {
    /// A buffer of zeros.
    pub fn new(length: usize) -> Result<Self> {
        let region = Region::new(length)?;
        Ok(Self(Bytes::Own(region.clone(), region.bytes_mut()?)))
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.0 {
            Bytes::Own(_, bytes) => bytes,
            Bytes::Borrowed(granted) => granted.bytes(),
        }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.0 {
            Bytes::Own(_, bytes) => bytes,
            Bytes::Borrowed(granted) => granted.bytes_mut(),
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len()).finish_non_exhaustive()
    }
}

/// A buffer's Region, and what one call may do with it.
#[derive(Clone)]
pub(super) struct RegionGrant {
    pub region: Region,
    pub access: Access,
}

impl PartialEq for RegionGrant {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.region.is(&other.region) && self.access == other.access
    }
}

/// The [`Way`] of a [`Buffer`]: its Region is granted, and only the address is sent.
pub struct Lent(Access);

impl Choose<Buffer> {
    pub fn shared(self) -> Lent {
        Lent(Access::Read)
    }

    pub fn mutable(self) -> Lent {
        Lent(Access::ReadWrite)
    }
}

#[diagnostic::do_not_recommend]
impl Way<'_> for Lent {
    type Value = Buffer;
    type Held = Box<Buffer>;

    fn send(self, buffer: &Buffer, request: &mut Request<'_>) {
        let Bytes::Own(region, _) = &buffer.0 else {
            return request.refuse(cannot_lend("on to another domain"));
        };
        request.add_value(&[region.ptr().address(), region.len() as u64]);
        request.grants.push(RegionGrant { region: region.clone(), access: self.0 });
    }

    fn hold(self, arguments: &mut Arguments<'_>) -> Box<Buffer> {
        Box::new(Buffer(Bytes::Borrowed(GrantedBytes::take(arguments))))
    }
}

#[diagnostic::do_not_recommend]
impl WayBack for Lent {
    type Value = Buffer;
    type New = ();

    fn send_back(self, _: &Buffer, _: &mut Encoder) {}

    fn receive(self, _: &Buffer, _: &mut Decoder<'_>) -> wire::Result<()> {
        Ok(())
    }

    fn store(self, (): (), _: &mut Buffer) {}
}
