//! One call's arguments, with all that a domain needs to know of their signature.

use cofferdam_runtime::arch::{Registers, Returned};

use super::{Provenance, Signature};
use crate::Result;

/// A typed or a dynamic call. Each method matches the item of `Marshal` with its name.
pub(crate) trait Call {
    type Output;

    fn stack_bytes(&self) -> usize;

    fn returns_in_memory(&self) -> bool;

    fn returns_x87(&self) -> bool;

    fn pack(
        &mut self,
        provenance: &Provenance,
        stack_address: u64,
        registers: &mut Registers,
        stack: &mut [u8],
    ) -> Result<()>;

    fn unpack(self, returned: &Returned, stack: &[u8], provenance: &Provenance) -> Self::Output;
}

/// A call whose signature is known at compile time.
pub(crate) struct Typed<S: Signature>(pub S::Args);

impl<S: Signature> Call for Typed<S> {
    type Output = S::Output;

    #[inline(always)]
    fn stack_bytes(&self) -> usize {
        S::STACK_BYTES
    }

    #[inline(always)]
    fn returns_in_memory(&self) -> bool {
        S::RESULT_OFFSET.is_some()
    }

    #[inline(always)]
    fn returns_x87(&self) -> bool {
        S::RETURNS_X87
    }

    #[inline(always)]
    fn pack(
        &mut self,
        provenance: &Provenance,
        stack_address: u64,
        registers: &mut Registers,
        stack: &mut [u8],
    ) -> Result<()> {
        S::pack(self.0, provenance, stack_address, registers, stack)
    }

    #[inline(always)]
    fn unpack(self, returned: &Returned, stack: &[u8], provenance: &Provenance) -> S::Output {
        S::unpack(returned, stack, provenance)
    }
}
