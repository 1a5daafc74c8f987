//! The arguments and the result of `cofferdam_call`, which may point to more of the caller's memory.

use std::borrow::Cow;

use cofferdam::dynamic::{Type, Value};

use super::{Out, Parameter, Slice, SliceMut};
use crate::caller::Caller;
use crate::status::{Result, invalid};
use crate::value::{CValue, Span};

/// `const cofferdam_value *` and a count.
pub struct Arguments<'a>(Caller<'a>, Slice<'a, CValue>);

impl Parameter<usize> for Arguments<'_> {
    type Raw = u64;
    type Checked<'a> = Arguments<'a>;

    #[inline(always)]
    unsafe fn check<'a>(
        caller: Caller<'a>,
        raw: &'a u64,
        count: usize,
        _: &'static str,
    ) -> Result<Arguments<'a>> {
        // SAFETY: `new` asks for the same promise.
        Ok(Arguments(caller, unsafe { Slice::new(caller, *raw, count) }?))
    }
}

/// Arguments that fit a signature.
pub struct Matched<'a> {
    caller: Caller<'a>,
    values: Cow<'a, [CValue]>,
    /// The bytes of each of a guest's arguments that has some. The host's are used in place.
    copies: Vec<Vec<u8>>,
}

impl<'a> Arguments<'a> {
    #[inline(always)]
    pub fn matching(self, types: &[Type]) -> Result<Matched<'a>> {
        let (Self(caller, args), mut copies) = (self, Vec::new());
        if args.len() != types.len() {
            let (expected, count) = (types.len(), args.len());
            return Err(invalid(format!("the signature has {expected} arguments, not {count}")));
        }
        let values = args.get()?;
        for (value, expected) in values.iter().zip(types) {
            value.check()?;
            let Some(Span { address, size }) = value.span() else { continue };
            if size != expected.size() {
                return Err(invalid(format!(
                    "the signature has {expected:?}, but got {size} bytes"
                )));
            }
            // SAFETY: the promise of `check` covers each argument's span.
            if let Cow::Owned(copy) = unsafe { Slice::new(caller, address, size) }?.get()? {
                copies.push(copy);
            }
        }
        Ok(Matched { caller, values, copies })
    }
}

impl Matched<'_> {
    #[inline(always)]
    pub fn values(&self) -> impl ExactSizeIterator<Item = Value<'_>> {
        let mut copies = self.copies.iter();
        let mut bytes = move |Span { address, size }| match self.caller {
            // SAFETY: the promise of `check` covers each argument's span.
            Caller::Host => match unsafe { Slice::new(Caller::Host, address, size) }
                .and_then(|bytes| bytes.get())
            {
                Ok(Cow::Borrowed(bytes)) => bytes,
                _ => &[],
            },
            Caller::Guest(_) => copies.next().map_or(&[][..], Vec::as_slice),
        };
        self.values.iter().map(move |value| value.get(&mut bytes))
    }
}

/// `cofferdam_value *`, for a call's result.
pub struct ResultOut<'a> {
    caller: Caller<'a>,
    value: Out<'a, CValue>,
    /// Where the caller wants a result that is bytes, and that buffer's address.
    buffer: Option<(SliceMut<'a, u8>, u64)>,
}

impl Parameter for ResultOut<'_> {
    type Raw = u64;
    type Checked<'a> = ResultOut<'a>;

    #[inline(always)]
    unsafe fn check<'a>(
        caller: Caller<'a>,
        raw: &'a u64,
        (): (),
        name: &'static str,
    ) -> Result<ResultOut<'a>> {
        // SAFETY: `Out` asks for the same promise.
        Ok(ResultOut { caller, value: unsafe { Out::check(caller, raw, (), name) }?, buffer: None })
    }
}

impl ResultOut<'_> {
    /// Takes the buffer that the caller must have named, for a result of `needed` bytes.
    pub fn expect_bytes(&mut self, needed: usize) -> Result {
        let span = self.value.read()?.span();
        let Some(Span { address, .. }) = span.filter(|it| it.size >= needed && it.address != 0)
        else {
            return Err(invalid(format!(
                "the result is {needed} bytes: first set it to cofferdam_bytes(room, {needed})"
            )));
        };
        // SAFETY: the promise of `check` covers the span, which is at least that long.
        self.buffer = Some((unsafe { SliceMut::new(self.caller, address, needed) }?, address));
        Ok(())
    }

    #[inline(always)]
    pub fn write(self, output: Value) -> Result {
        let bytes_at = match (output, self.buffer) {
            (Value::Bytes(bytes), Some((mut buffer, at))) => buffer.write(bytes).and(Ok(at))?,
            _ => 0,
        };
        self.value.write(CValue::new(output, bytes_at))
    }
}
