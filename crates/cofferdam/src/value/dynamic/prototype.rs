//! Signatures, with the place of each argument worked out.

use std::fmt;
use std::sync::Arc;

use cofferdam_runtime::arch::{Registers, Returned};

use super::types::{Form, MAX_SIZE, Type, invalid, too_large};
use super::values::{Expected, Given, Value};
use crate::value::convention::{MAX_ARGUMENTS, Plan};
use crate::value::{Call, Provenance};
use crate::{Error, Result};

/// The signature of a C function, prepared once for any number of calls and callbacks.
///
/// Make one for each way that you call a variadic function, with the types that C promotes the
/// extra arguments to. Clones are cheap.
#[derive(Clone)]
pub struct Prototype(Arc<Prepared>);

struct Prepared {
    arguments: Box<[Type]>,
    result: Type,
    plan: Plan,
    /// The room that a callback needs for the arguments that arrive as bytes.
    argument_room: usize,
}

impl Prototype {
    /// A function of up to 127 arguments, which total at most 1 MiB.
    pub fn new(arguments: &[Type], result: &Type) -> Result<Self> {
        if arguments.len() > MAX_ARGUMENTS {
            return Err(invalid(format!("a function can have at most {MAX_ARGUMENTS} arguments")));
        } else if arguments.iter().any(|argument| argument.form == Form::Void) {
            return Err(invalid("an argument cannot have the type void: leave it out"));
        } else if arguments.iter().map(Type::size).sum::<usize>() > MAX_SIZE {
            return Err(too_large());
        }
        let layouts: Vec<_> = arguments.iter().map(|argument| argument.layout).collect();
        Ok(Self(Arc::new(Prepared {
            arguments: arguments.into(),
            result: *result,
            plan: Plan::new(&layouts, result.layout),
            argument_room: arguments.iter().map(Type::room).sum(),
        })))
    }

    /// The types of the arguments.
    #[inline]
    pub fn arguments(&self) -> &[Type] {
        &self.0.arguments
    }

    /// The type of the result.
    #[inline]
    pub fn result(&self) -> &Type {
        &self.0.result
    }

    #[inline(always)]
    pub(crate) fn call<'a, 'room>(
        &self,
        args: impl ExactSizeIterator<Item = Value<'a>>,
        room: &'room mut [u8],
    ) -> Result<impl Call<Output = Value<'room>>> {
        if args.len() != self.0.arguments.len() || room.len() < self.0.result.room() {
            return Err(self.misfit(args.len(), room.len()));
        }
        Ok(Untyped { prepared: &self.0, args, room })
    }

    #[cold]
    fn misfit(&self, count: usize, room: usize) -> Error {
        invalid(match (self.0.arguments.len(), self.0.result.room()) {
            (expected, _) if expected != count => {
                format!("the signature has {expected} arguments, but got {count}")
            }
            (_, needed) => format!("the result takes {needed} bytes, but has room for {room}"),
        })
    }

    /// What a callback needs: bytes of the guest's stack, and room for arguments and the result.
    pub(crate) fn callback_bytes(&self) -> [usize; 3] {
        [self.0.plan.argument_bytes, self.0.argument_room, self.0.result.room()]
    }

    /// Takes a callback's arguments, as `Marshal::receive` does.
    pub(crate) fn receive<'room>(
        &self,
        (args, mut room): (&mut [Value<'room>], &'room mut [u8]),
        registers: &Registers,
        stack: &[u8],
        provenance: &Provenance,
        read: impl Fn(u64, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let places = self.0.arguments.iter().zip(&self.0.plan.arguments);
        for (arg, (expected, place)) in args.iter_mut().zip(places) {
            let own_room;
            (own_room, room) = room.split_at_mut(expected.room());
            *arg = place.get(Expected(expected, own_room), registers, stack, provenance, &read)?;
        }
        Ok(())
    }

    /// Returns from a callback, as `Marshal::answer` does.
    pub(crate) fn answer(
        &self,
        output: Value,
        registers: &Registers,
        provenance: &Provenance,
        write: impl FnOnce(u64, &[u8]) -> Result<()>,
    ) -> Result<Returned> {
        let placed =
            self.0.plan.result.put(&Given(&self.0.result, output), registers, provenance, write);
        placed.map_err(|error| error.context("in the result"))
    }
}

impl fmt::Debug for Prototype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Prototype").field(&self.0.arguments).field(&self.0.result).finish()
    }
}

struct Untyped<'p, 'room, Args> {
    prepared: &'p Prepared,
    args: Args,
    room: &'room mut [u8],
}

impl<'a, 'room, Args: Iterator<Item = Value<'a>>> Call for Untyped<'_, 'room, Args> {
    type Output = Value<'room>;

    #[inline(always)]
    fn stack_bytes(&self) -> usize {
        self.prepared.plan.stack_bytes
    }

    #[inline(always)]
    fn returns_in_memory(&self) -> bool {
        self.prepared.plan.result_offset.is_some()
    }

    #[inline(always)]
    fn returns_x87(&self) -> bool {
        self.prepared.plan.returns_x87()
    }

    #[inline(always)]
    fn pack(
        &mut self,
        provenance: &Provenance,
        stack_address: u64,
        registers: &mut Registers,
        stack: &mut [u8],
    ) -> Result<()> {
        let Prepared { arguments, plan, .. } = self.prepared;
        let room = plan.result_offset.map(|at| stack_address.wrapping_add(at as u64));
        registers.describe(plan.vector_count, room);
        for (index, (expected, arg)) in arguments.iter().zip(&mut self.args).enumerate() {
            plan.arguments[index]
                .put(&Given(expected, arg), provenance, stack_address, registers, stack)
                .map_err(|error| in_argument(index, error))?;
        }
        Ok(())
    }

    #[inline(always)]
    fn unpack(self, returned: &Returned, stack: &[u8], provenance: &Provenance) -> Value<'room> {
        let Prepared { result, plan, .. } = self.prepared;
        let in_memory = &stack[plan.result_offset.unwrap_or(0)..];
        plan.result.get(Expected(result, self.room), returned, in_memory, provenance)
    }
}

#[cold]
fn in_argument(index: usize, error: Error) -> Error {
    error.context(format!("in argument {}", index + 1))
}
