//! Function types as C signatures, for calls in both directions.

use std::marker::PhantomData;

use cofferdam_runtime::arch::{Registers, Returned};

use super::convention::Plan;
use super::{CType, Provenance};
use crate::Result;

/// The signature of a C function, written `fn(A, B) -> R`, with up to 20 arguments.
///
/// The arguments and the result are [`CType`]s. Declare a variadic function once for each way
/// that you call it, with the types that C promotes the extra arguments to: `f64` for a `float`,
/// and `i32` for any smaller integer. So `printf("%c %f", c, x)` is `fn(Ptr<u8>, i32, f64) -> i32`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not the signature of a C function",
    note = "write `fn(A, B) -> R`, without `extern` or `unsafe`, and with up to 20 arguments",
    note = "use `Ptr<T>` for a pointer or a reference, and declare a struct with `c_struct!`"
)]
pub trait Signature: Marshal<Self::Args, Self::Output> {
    /// The arguments, as a tuple.
    type Args: Copy + Send + Sync;
    /// The result.
    type Output: CType;
}

/// Moves a signature's arguments `A` and result `R` between the host and a guest. Other crates
/// cannot name this trait, which seals [`Signature`].
pub trait Marshal<A, R> {
    /// The stack that a call needs above the return address: the arguments that are not in
    /// registers, then room for a result in memory. It is a multiple of 16.
    const STACK_BYTES: usize;
    /// Where in those bytes the result is, if it is in memory.
    const RESULT_OFFSET: Option<usize>;
    /// True if the result is in `st0`.
    const RETURNS_X87: bool;
    /// How much of the stack above the return address holds a callback's arguments.
    const ARGUMENT_BYTES: usize;

    /// Prepares a call to the guest. Registers that carry nothing are left as they are.
    ///
    /// `stack` is `STACK_BYTES` zeros, bound for `stack_address`, which is a multiple of 16.
    fn pack(
        args: A,
        provenance: &Provenance,
        stack_address: u64,
        registers: &mut Registers,
        stack: &mut [u8],
    ) -> Result<()>;

    /// Takes the result of a call. With a `RESULT_OFFSET`, `stack` is the `STACK_BYTES` as the
    /// guest left them; without one, it is not read.
    fn unpack(returned: &Returned, stack: &[u8], provenance: &Provenance) -> R;

    /// Takes a callback's arguments. `stack` is the `ARGUMENT_BYTES` above the return address. An
    /// argument that is passed by reference comes from `read`, at an address that the guest chose.
    fn receive(
        registers: &Registers,
        stack: &[u8],
        provenance: &Provenance,
        read: impl Fn(u64, &mut [u8]) -> Result<()>,
    ) -> Result<A>;

    /// Returns from the callback that was called with `registers`. A result in memory goes to
    /// `write`, with an address that the guest chose.
    fn answer(
        output: R,
        registers: &Registers,
        provenance: &Provenance,
        write: impl FnOnce(u64, &[u8]) -> Result<()>,
    ) -> Result<Returned>;
}

trait Planned {
    const PLAN: Plan;
}

/// Implements [`Signature`] for every prefix of a list of argument types and their positions.
macro_rules! signatures {
    ([$($done:tt)*]) => {
        signature!($($done)*);
    };
    ([$($done:tt)*] $argument:ident $index:tt $($rest:tt)*) => {
        signature!($($done)*);
        signatures!([$($done)* $argument $index] $($rest)*);
    };
}

macro_rules! signature {
    ($($argument:ident $index:tt)*) => {
        impl<$($argument: CType,)* R: CType> Planned for fn($($argument),*) -> R {
            const PLAN: Plan = Plan::new(&[$($argument::LAYOUT),*], R::LAYOUT);
        }

        impl<$($argument: CType,)* R: CType> Signature for fn($($argument),*) -> R {
            type Args = ($($argument,)*);
            type Output = R;
        }

        #[allow(unused_variables, clippy::unused_unit, reason = "there may be no arguments")]
        impl<$($argument: CType,)* R: CType> Marshal<($($argument,)*), R> for fn($($argument),*) -> R {
            const STACK_BYTES: usize = Self::PLAN.stack_bytes;
            const RESULT_OFFSET: Option<usize> = Self::PLAN.result_offset;
            const RETURNS_X87: bool = Self::PLAN.returns_x87();
            const ARGUMENT_BYTES: usize = Self::PLAN.argument_bytes;

            #[inline(always)]
            fn pack(
                args: ($($argument,)*),
                provenance: &Provenance,
                stack_address: u64,
                registers: &mut Registers,
                stack: &mut [u8],
            ) -> Result<()> {
                let room = Self::RESULT_OFFSET.map(|at| stack_address.wrapping_add(at as u64));
                registers.describe(const { Self::PLAN.vector_count }, room);
                $(
                    let place = const { Self::PLAN.arguments[$index] };
                    place.put(&args.$index, provenance, stack_address, registers, stack)?;
                )*
                Ok(())
            }

            #[inline(always)]
            fn unpack(returned: &Returned, stack: &[u8], provenance: &Provenance) -> R {
                let room = &stack[Self::RESULT_OFFSET.unwrap_or(0)..];
                const { Self::PLAN.result }.get(PhantomData, returned, room, provenance)
            }

            #[inline(always)]
            fn receive(
                registers: &Registers,
                stack: &[u8],
                provenance: &Provenance,
                read: impl Fn(u64, &mut [u8]) -> Result<()>,
            ) -> Result<($($argument,)*)> {
                Ok(($(
                    const { Self::PLAN.arguments[$index] }
                        .get(PhantomData, registers, stack, provenance, &read)?,
                )*))
            }

            #[inline(always)]
            fn answer(
                output: R,
                registers: &Registers,
                provenance: &Provenance,
                write: impl FnOnce(u64, &[u8]) -> Result<()>,
            ) -> Result<Returned> {
                const { Self::PLAN.result }.put(&output, registers, provenance, write)
            }
        }
    };
}

signatures!([]
    A0 0 A1 1 A2 2 A3 3 A4 4 A5 5 A6 6 A7 7 A8 8 A9 9
    A10 10 A11 11 A12 12 A13 13 A14 14 A15 15 A16 16 A17 17 A18 18 A19 19
);
