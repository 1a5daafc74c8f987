//! Calls and callbacks whose signature is known only at run time.

use std::ffi::c_void;
use std::sync::Arc;

use super::Domain;
use super::call::with_zeros;
use super::data::write_bytes;
use super::parts::callbacks::AnyError;
use crate::dynamic::{Prototype, Value};
use crate::{CType, Ptr, Result};

/// A callback with up to this many arguments needs no allocation.
const FEW_ARGUMENTS: usize = 12;

impl Domain {
    /// Like [`call`](Self::call), with a signature that is known only at run time.
    ///
    /// A result that arrives as bytes is put in `room`, which can otherwise be empty. The call
    /// allocates nothing, unless it passes more than 256 bytes on the stack.
    #[inline]
    pub fn call_dynamic<'a, 'room>(
        &mut self,
        code: Ptr<c_void>,
        prototype: &Prototype,
        args: impl IntoIterator<Item = Value<'a>, IntoIter: ExactSizeIterator>,
        room: &'room mut [u8],
    ) -> Result<Value<'room>> {
        self.call_at(code, prototype.call(args.into_iter(), room)?)
    }

    /// Like [`callback`](Self::callback), with a signature that is known only at run time.
    ///
    /// After the arguments, `body` gets zeroed room in which to build a result that is bytes.
    pub fn callback_dynamic<F>(&mut self, prototype: &Prototype, body: F) -> Result<Ptr<c_void>>
    where
        F: for<'a> Fn(&mut Domain, &[Value<'a>], &'a mut [u8]) -> Result<Value<'a>, AnyError>,
        F: Send + Sync + 'static,
    {
        let prototype = prototype.clone();
        let sizes @ [stack_bytes, argument_room, _] = prototype.callback_bytes();
        self.add_callback(Arc::new(move |domain| {
            with_zeros(sizes.iter().sum(), |zeros| {
                let (stack, room) = zeros.split_at_mut(stack_bytes);
                let (argument_room, result_room) = room.split_at_mut(argument_room);
                let (mut few, mut many) = ([Value::Void; FEW_ARGUMENTS], Vec::new());
                let count = prototype.arguments().len();
                let args = few.get_mut(..count).unwrap_or_else(|| {
                    many.resize(count, Value::Void);
                    &mut many
                });

                let registers = domain.monitor.cpu().arguments();
                domain.read_stack_arguments(stack)?;
                let read = |at, into: &mut [u8]| domain.read_bytes(at, into);
                let provenance = domain.lifecycle.provenance();
                prototype.receive((args, argument_room), &registers, stack, &provenance, read)?;
                let output = body(domain, args, result_room)?;
                Ok(domain.answer(|provenance, memory| {
                    let write = |at, bytes: &[u8]| write_bytes(memory, at, bytes);
                    prototype.answer(output, &registers, provenance, write)
                })?)
            })
        }))
    }

    /// A pointer for an address that this guest has produced, such as one in a struct that was
    /// read as bytes. The pointer goes stale at the next rollback.
    #[inline]
    pub fn pointer<T>(&self, address: u64) -> Ptr<T> {
        Ptr::decode(&address.to_le_bytes(), &self.lifecycle.provenance())
    }

    /// The address that the guest would be given for `ptr`, to put in a struct that is written as
    /// bytes. Fails if the pointer is stale or another domain's.
    #[inline]
    pub fn address<T>(&self, ptr: Ptr<T>) -> Result<u64> {
        let mut address = [0; size_of::<u64>()];
        ptr.encode(&mut address, &self.lifecycle.provenance())?;
        Ok(u64::from_le_bytes(address))
    }
}
