//! Pointers to the caller's functions, and how each type of function gets its arguments.

use std::marker::PhantomData;
use std::{mem, ptr};

use cofferdam::dynamic::Value;

use super::parameter::{Parameter, non_null};
use crate::caller::Caller;
use crate::signature::Signature;
use crate::status::{Result, Status, invalid};
use crate::table::Handle;
use crate::value::{CPtr, CValue};

/// A function of the type that `T` stands for, and its context.
///
/// The type has no lifetime, since the header has the caller keep both valid for as long as they
/// may be called.
pub enum Function<T> {
    Host(HostFunction<T>),
    /// Addresses in the guest that gave it, which only that guest's domain can follow.
    Guest {
        code: u64,
        context: u64,
    },
}

pub struct HostFunction<T> {
    code: u64,
    context: u64,
    kind: PhantomData<fn(T)>,
}

impl<T> Parameter<u64> for Function<T> {
    type Raw = u64;
    type Checked<'a> = Self;

    #[inline(always)]
    unsafe fn check(caller: Caller, raw: &u64, context: u64, name: &'static str) -> Result<Self> {
        let code = non_null(*raw, name)?;
        Ok(match caller {
            Caller::Host => Self::Host(HostFunction { code, context, kind: PhantomData }),
            Caller::Guest(_) => Self::Guest { code, context },
        })
    }
}

impl<T> Function<T> {
    /// Refuses a guest's function, since only the host can do `action`.
    #[inline]
    pub fn host_only(self, action: &str) -> Result<HostFunction<T>> {
        match self {
            Self::Host(function) => Ok(function),
            Self::Guest { .. } => Err(crate::caller::only_the_host_can(action)),
        }
    }
}

impl<T> HostFunction<T> {
    #[inline]
    fn as_ptr(&self) -> *const () {
        ptr::with_exposed_provenance(self.code as usize)
    }
}

/// `void (void *context)`.
pub enum Body {}

impl HostFunction<Body> {
    pub fn call(&self) {
        // With `C-unwind`, a C++ exception ends the process, where it would be undefined.
        type Type = extern "C-unwind" fn(u64);
        // SAFETY: the promise of `check`: the function has this type.
        unsafe { mem::transmute::<*const (), Type>(self.as_ptr())(self.context) }
    }
}

/// `void (void *bytes, size_t size, void *context)`.
pub enum BytesUser {}

impl HostFunction<BytesUser> {
    /// # Safety
    /// The function may use `bytes` as the header says.
    #[inline]
    pub(super) unsafe fn call(&self, bytes: *const u8, size: usize) {
        type Type = extern "C-unwind" fn(*const u8, usize, u64);
        // SAFETY: the promise of `check`: the function has this type.
        unsafe { mem::transmute::<*const (), Type>(self.as_ptr())(bytes, size, self.context) }
    }
}

/// A type of function that returns a status, and whose pointer arguments all lead into one block.
///
/// # Safety
/// Each address that `encode` returns, or writes as the host's, lies in the block with the bytes
/// that the header promises there. If the block is too small for that, `encode` panics.
pub unsafe trait Convention {
    type Input<'a>;

    /// Fills in `block`, which the function will see at `address`, and returns the arguments.
    fn encode(input: &Self::Input<'_>, block: &mut [u8], address: u64, context: u64) -> [u64; 4];
}

impl<T: Convention> HostFunction<T> {
    /// Panics unless `block` is aligned for any C type, and large enough.
    #[inline]
    pub fn call_with(&self, input: &T::Input<'_>, block: &mut [u8]) -> Status {
        type Type = extern "C-unwind" fn(u64, u64, u64, u64) -> Status;
        assert!(block.as_ptr().cast::<u128>().is_aligned());
        let [a, b, c, d] = T::encode(input, block, block.as_ptr().addr() as u64, self.context);
        block.as_mut_ptr().expose_provenance();
        // SAFETY: the promises of `check` and `Convention`. Both CPUs pass four words in registers,
        // so a function that takes fewer does not see the rest.
        unsafe { mem::transmute::<*const (), Type>(self.as_ptr())(a, b, c, d) }
    }
}

/// A pool's maker of domains. The block is the handle that it stores.
pub enum Maker {}

// SAFETY: the only address is the block's, which holds a handle.
unsafe impl Convention for Maker {
    type Input<'a> = ();

    fn encode((): &(), block: &mut [u8], address: u64, context: u64) -> [u64; 4] {
        assert_eq!(block.len(), size_of::<Handle>());
        [address, context, 0, 0]
    }
}

/// A set-up, or the user of a vault: it takes a domain and the address of a `cofferdam_ptr`, which is
/// the block.
pub enum DomainUser {}

// SAFETY: the only address is the block's, which holds a `cofferdam_ptr`.
unsafe impl Convention for DomainUser {
    type Input<'a> = (Handle, CPtr);

    fn encode(input: &(Handle, CPtr), block: &mut [u8], address: u64, context: u64) -> [u64; 4] {
        let (domain, ptr) = input;
        block.copy_from_slice(bytemuck::bytes_of(ptr));
        [domain.0, address, context, 0]
    }
}

/// `cofferdam_callback`. Its block is:
///
/// ```text
/// | result | arguments | the result's bytes | each argument's bytes |
/// ```
pub enum Callback {}

/// One call of a [`Callback`].
pub struct Invocation<'a> {
    pub domain: Handle,
    pub signature: &'a Signature,
    pub args: &'a [Value<'a>],
    /// The size of the buffer for a result that is bytes.
    pub result_size: usize,
}

const VALUE: usize = size_of::<CValue>();
const ALIGN: usize = align_of::<u128>();

// SAFETY: each address is that of a part of the block, which is indexed first.
unsafe impl Convention for Callback {
    type Input<'a> = Invocation<'a>;

    #[inline]
    fn encode(call: &Invocation, block: &mut [u8], address: u64, context: u64) -> [u64; 4] {
        let result_at = call.result_at();
        let buffer = Value::Bytes(&block[result_at..][..call.result_size]);
        let result = match call.signature.result_size {
            0 => CValue::zero(call.signature.result),
            _ => CValue::new(buffer, address + result_at as u64),
        };
        block[..VALUE].copy_from_slice(bytemuck::bytes_of(&result));
        let mut copy_at = call.copies_at();
        for (index, arg) in call.args.iter().enumerate() {
            let value = CValue::new(*arg, address + copy_at as u64);
            block[(1 + index) * VALUE..][..VALUE].copy_from_slice(bytemuck::bytes_of(&value));
            if let Value::Bytes(bytes) = arg {
                block[copy_at..][..bytes.len()].copy_from_slice(bytes);
                copy_at += padded_size(arg);
            }
        }
        [call.domain.0, address + VALUE as u64, address, context]
    }
}

impl Invocation<'_> {
    #[inline]
    pub fn block_size(&self) -> usize {
        self.copies_at() + self.args.iter().map(padded_size).sum::<usize>()
    }

    /// Reads the result from `block`, which the function saw at `address`. Bytes go to `buffer`.
    #[inline]
    pub fn result<'b>(
        &self,
        block: &[u8],
        address: u64,
        buffer: &'b mut [u8],
    ) -> Result<Value<'b>> {
        let (result, at): (CValue, _) =
            (bytemuck::pod_read_unaligned(&block[..VALUE]), self.result_at());
        result.check()?;
        if result.span().is_some_and(|span| span.address != address + at as u64) {
            return Err(invalid("a callback must copy its result to `result->bytes.data`"));
        }
        Ok(result.get(|_| {
            buffer.copy_from_slice(&block[at..][..buffer.len()]);
            buffer
        }))
    }

    #[inline]
    fn result_at(&self) -> usize {
        ((1 + self.args.len()) * VALUE).next_multiple_of(ALIGN)
    }

    #[inline]
    fn copies_at(&self) -> usize {
        self.result_at() + self.result_size.next_multiple_of(ALIGN)
    }
}

/// The space that an argument's bytes take in the block.
#[inline]
fn padded_size(arg: &Value) -> usize {
    match arg {
        Value::Bytes(bytes) => bytes.len().next_multiple_of(ALIGN),
        _ => 0,
    }
}
