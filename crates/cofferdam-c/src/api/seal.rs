//! Sealed pointers.

use cofferdam::{Seal, Sealed};

use crate::caller::{Caller, shared};
use crate::status::Result;
use crate::sys::{Address, In, Out};
use crate::table::Handle;

/// A seal that knows only the object's address.
pub type CSeal = Seal<&'static ()>;

shared!(CSeal, b'S', "seal");

pub fn new(caller: Caller, object: Address, seal: Out<Handle>) -> Result {
    caller.host_only("seal a pointer")?;
    caller.publish(seal, Seal::new(object.as_unit())?)
}

pub fn pointer(caller: Caller, seal: Handle, context: u64, sealed: Out<[u64; 3]>) -> Result {
    sealed.write(caller.get::<CSeal>(seal)?.pointer(context).to_words())
}

#[inline]
pub fn open(caller: Caller, sealed: In<[u64; 3]>, context: u64, object: Out<u64>) -> Result {
    caller.host_only("open a sealed pointer")?;
    let opened = Sealed::<()>::from_words(sealed.read()?).open(context)?;
    object.write(opened.as_ptr().expose_provenance() as u64)
}
