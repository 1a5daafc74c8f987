//! Reading values from a copy of bytes that may be anything.
//!
//! Serde's visitors make only valid values. What is left to this module is that a short message
//! can neither ask for much memory, nor recurse until the stack overflows.

use bytemuck::{Contiguous, Pod};
use cofferdam_os::thread;
use serde_core::de::value::BorrowedStrDeserializer;
use serde_core::de::{self, Deserialize, DeserializeSeed, Deserializer, IntoDeserializer, Visitor};

use super::run::Run;
use super::skipped::Fields;
use super::{Element, Error, LONG, Parcel, Result, tag};
use crate::sys::guest;

const MAX_DEPTH: u32 = 4096;

/// The limit on nesting where the stack's size is unknown, as on a coroutine's.
const MAX_DEPTH_ON_UNKNOWN_STACK: u32 = 128;

/// Up to this depth, the stack is not looked at.
const SHALLOW: u32 = 8;
const STACK_NEEDED: usize = 64 << 10;

/// Visitors reserve room for as many items as they are told to expect.
const MAX_HINT: usize = 4096;

/// A message that is being read.
pub struct Decoder<'de> {
    rest: &'de [u8],
    parcels: std::vec::IntoIter<Parcel>,
    /// The bytes of memory that values may still take.
    budget: usize,
    /// The size of the present value's destination. A larger value must be in a `Box`.
    room: usize,
    depth: u32,
    /// True if the value will be written back, so that it must have no field that serde skips.
    must_be_whole: bool,
}

impl<'de> Decoder<'de> {
    #[inline]
    pub(in crate::sandbox) fn new(bytes: &'de [u8], parcels: Vec<Parcel>, budget: usize) -> Self {
        Self {
            rest: bytes,
            parcels: parcels.into_iter(),
            budget,
            room: 0,
            depth: 0,
            must_be_whole: false,
        }
    }

    /// Reads all of a message that is one value.
    pub(in crate::sandbox) fn only<T: Deserialize<'de>>(
        bytes: &'de [u8],
        budget: usize,
    ) -> Result<T> {
        Self::new(bytes, Vec::new(), budget).into_value()
    }

    /// Like [`only`](Self::only), for an argument that will be written back.
    pub(in crate::sandbox) fn only_whole<T: Deserialize<'de>>(bytes: &'de [u8]) -> Result<T> {
        Self { must_be_whole: true, ..Self::new(bytes, Vec::new(), usize::MAX) }.into_value()
    }

    #[inline(always)]
    fn into_value<T: Deserialize<'de>>(mut self) -> Result<T> {
        self.value().and_then(|value| self.finish().and(Ok(value)))
    }

    #[inline(always)]
    pub(in crate::sandbox) fn value<T: Deserialize<'de>>(&mut self) -> Result<T> {
        if typeid::of::<T>() == typeid::of::<()>() {
            return T::deserialize(().into_deserializer());
        }
        self.room = size_of::<T>();
        T::deserialize(self)
    }

    /// True if the next value is a function's `Err`.
    #[inline]
    pub(in crate::sandbox) fn is_error(&mut self) -> bool {
        self.skip(tag::ERR)
    }

    /// Reads a run that must have this many bytes.
    pub(in crate::sandbox) fn exactly(&mut self, length: usize) -> Result<Vec<u8>> {
        // The host knew this length before the call, so the guest has not chosen it.
        self.budget = self.budget.saturating_add(length);
        match self.next_run()? {
            Some((_, run)) if run.bytes().len() == length => Ok(run.into_vec()),
            _ => Err(Error::new("a slice has changed its length")),
        }
    }

    #[inline]
    pub(in crate::sandbox) fn finish(&self) -> Result<()> {
        match self.rest.is_empty() && self.parcels.len() == 0 {
            true => Ok(()),
            false => Err(Error::new("there is more than was expected")),
        }
    }

    #[inline(always)]
    fn take(&mut self, length: usize) -> Result<&'de [u8]> {
        self.rest.split_off(..length).ok_or_else(|| Error::new("it ends too soon"))
    }

    #[inline(always)]
    fn number<T: Pod>(&mut self) -> Result<T> {
        self.take(size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }

    /// Takes the next byte if it is `tag`.
    #[inline(always)]
    fn skip(&mut self, tag: u8) -> bool {
        self.rest.strip_prefix(&[tag]).map(|rest| self.rest = rest).is_some()
    }

    #[inline(always)]
    fn charge(&mut self, bytes: usize) -> Result<()> {
        self.budget = self.budget.checked_sub(bytes).ok_or_else(|| {
            Error::new("it would take more memory than its limit: raise `max_reply`")
        })?;
        Ok(())
    }

    /// The next value, if it is a run.
    #[inline]
    fn next_run(&mut self) -> Result<Option<(Element, Run<'de>)>> {
        let is_run = |tag: &&u8| matches!(*tag & !tag::ELEMENT, tag::RUN | tag::PARCEL);
        let Some(&tag) = self.rest.first().filter(is_run) else { return Ok(None) };
        self.take(1)?;
        let run = if tag & !tag::ELEMENT == tag::PARCEL {
            Run::Apart(self.parcels.next().ok_or_else(|| Error::new("a part is missing"))?)
        } else {
            let length = match self.number()? {
                LONG => self.number::<u64>()? as usize,
                short => short.into(),
            };
            Run::Inline(self.take(length)?)
        };
        let (element, length) = (element(tag)?, run.bytes().len());
        if length & (element.size() - 1) != 0 {
            return Err(Error::new("a run of numbers ends in the middle of one"));
        }
        self.charge(length).and(Ok(Some((element, run))))
    }

    /// Reads the inside of a `T`.
    #[inline(always)]
    fn within<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if size_of::<T>() > self.room {
            self.charge(size_of::<T>())?;
            self.room = size_of::<T>();
        }
        self.depth += 1;
        if self.depth > SHALLOW {
            self.check_depth()?;
        }
        let value = read(self);
        self.depth -= 1;
        value
    }

    #[inline(never)]
    fn check_depth(&self) -> Result<()> {
        // A guest needs no check, since its stack overflow only fails the call.
        let has_room = guest::is_guest()
            || thread::stack_left()
                .map_or(self.depth <= MAX_DEPTH_ON_UNKNOWN_STACK, |left| left > STACK_NEEDED);
        if has_room && self.depth <= MAX_DEPTH {
            return Ok(());
        }
        let why = if has_room { "is the limit" } else { "fill the thread's stack" };
        Err(Error::new(format_args!("it is nested too deeply: {} levels {why}", self.depth - 1)))
    }

    /// Reads a sequence or a map, which `visit` must take all of.
    #[inline(always)]
    fn items<T>(
        &mut self,
        is_inline: bool,
        visit: impl FnOnce(&mut Items<'_, 'de>) -> Result<T>,
    ) -> Result<T> {
        let left = self.number::<u32>()? as usize;
        self.within(|decoder| {
            let mut items = Items { decoder, left, is_inline, fields: Fields::default() };
            let value = visit(&mut items)?;
            all_taken(items.left).and(Ok(value))
        })
    }

    fn visit_run<V: Visitor<'de>>(
        &mut self,
        element: Element,
        run: Run<'de>,
        visitor: V,
    ) -> Result<V::Value> {
        match (element, run) {
            (Element::Text, Run::Inline(bytes)) => visitor.visit_borrowed_str(text(bytes)?),
            (Element::Text, run) => {
                visitor.visit_string(String::from_utf8(run.into_vec()).map_err(not_text)?)
            }
            (Element::Bytes, Run::Inline(bytes)) => visitor.visit_borrowed_bytes(bytes),
            (Element::Bytes, run) => visitor.visit_byte_buf(run.into_vec()),
            (_, run) => {
                let mut numbers = Numbers { element, rest: run.bytes(), decoder: self };
                let value = visitor.visit_seq(&mut numbers)?;
                all_taken(numbers.rest.len()).and(Ok(value))
            }
        }
    }

    /// The name of a variant.
    #[inline]
    fn name(&mut self) -> Result<BorrowedStrDeserializer<'de, Error>> {
        match self.next_run()? {
            Some((Element::Text, Run::Inline(name))) => {
                text(name).map(BorrowedStrDeserializer::new)
            }
            _ => Err(Error::new("expected the name of a variant")),
        }
    }
}

/// Defines the methods for numbers, each with a fast path for a value of the type that it asks for.
macro_rules! numbers {
    ($($method:ident $visit:ident $element:ident,)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
            match self.skip(tag::NUMBER | Element::$element as u8) {
                true => visitor.$visit(self.number()?),
                false => self.deserialize_any(visitor),
            }
        }
    )*};
}

impl<'de> Deserializer<'de> for &mut Decoder<'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if let Some((element, run)) = self.next_run()? {
            return self.visit_run(element, run, visitor);
        }
        match self.number()? {
            tag::UNIT => visitor.visit_unit(),
            tag::NONE => visitor.visit_none(),
            tag::SOME => self.within(|decoder| visitor.visit_some(decoder)),
            tag::BOOL => match self.number::<u8>()? {
                byte @ (0 | 1) => visitor.visit_bool(byte == 1),
                byte => Err(Error::new(format_args!("{byte} is not a bool"))),
            },
            tag::CHAR => visitor.visit_char(self.number::<u32>()?.try_into().map_err(Error::new)?),
            tag::SEQUENCE => self.items(false, |items| visitor.visit_seq(items)),
            tag::MAP => self.items(false, |items| visitor.visit_map(items)),
            tag if tag & !tag::ELEMENT == tag::NUMBER => {
                let element = element(tag)?;
                Number(element, self.take(element.size())?).deserialize_any(visitor)
            }
            tag => Err(unknown(tag)),
        }
    }

    numbers! {
        deserialize_u8 visit_u8 U8, deserialize_u16 visit_u16 U16, deserialize_u32 visit_u32 U32,
        deserialize_i8 visit_i8 I8, deserialize_i16 visit_i16 I16, deserialize_i32 visit_i32 I32,
        deserialize_u64 visit_u64 U64, deserialize_i64 visit_i64 I64,
        deserialize_f32 visit_f32 F32, deserialize_f64 visit_f64 F64,
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let Some((element, run)) = self.next_run()? else { return self.deserialize_any(visitor) };
        let element = if element == Element::Bytes { Element::U8 } else { element };
        run.shortcut::<V>(element).or_else(|run| self.visit_run(element, run, visitor))
    }

    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.next_run()? {
            Some((Element::U8, run)) => self.visit_run(Element::Bytes, run, visitor),
            Some((element, run)) => self.visit_run(element, run, visitor),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_bytes(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.within(|decoder| match decoder.skip(tag::NONE) {
            true => visitor.visit_none(),
            false => {
                decoder.skip(tag::SOME);
                visitor.visit_some(decoder)
            }
        })
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value> {
        self.within(|decoder| visitor.visit_newtype_struct(decoder))
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value> {
        match self.skip(tag::SEQUENCE) {
            true => self.items(true, |items| visitor.visit_seq(items)),
            false => self.within(|decoder| decoder.deserialize_any(visitor)),
        }
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        name: &str,
        length: usize,
        visitor: V,
    ) -> Result<V::Value> {
        match self.skip(tag::SEQUENCE) {
            true => self.items(true, |items| {
                let value = visitor.visit_seq(&mut *items)?;
                items.check_whole::<V>(name, length).and(Ok(value))
            }),
            false => self.within(|decoder| decoder.deserialize_any(visitor)),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &str,
        fields: &[&str],
        visitor: V,
    ) -> Result<V::Value> {
        match self.skip(tag::MAP) {
            true => self.items(true, |items| {
                let value = visitor.visit_map(&mut *items)?;
                items.check_whole::<V>(name, fields.len()).and(Ok(value))
            }),
            false => self.deserialize_tuple(0, visitor),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value> {
        self.within(|decoder| match decoder.skip(tag::MAP) {
            true if decoder.number::<u32>()? == 1 => visitor.visit_enum(decoder),
            true => Err(Error::new("expected one variant")),
            false => visitor.visit_enum(decoder.name()?),
        })
    }

    #[inline]
    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        const TEXT: u8 = tag::RUN | Element::Text as u8;
        match *self.rest {
            [TEXT, length, ..] if length != LONG => {
                visitor.visit_borrowed_str(text(&self.take(2 + usize::from(length))?[2..])?)
            }
            _ => self.deserialize_any(visitor),
        }
    }

    serde_core::forward_to_deserialize_any! {
        bool i128 u128 char str string unit unit_struct map ignored_any
    }
}

/// The rest of a sequence or a map.
struct Items<'a, 'de> {
    decoder: &'a mut Decoder<'de>,
    left: usize,
    /// True if the items are fields of a value that the budget has been charged for already.
    is_inline: bool,
    fields: Fields,
}

impl<'de> Items<'_, 'de> {
    #[inline(always)]
    fn check_whole<V: Visitor<'de>>(&self, name: &str, expected: usize) -> Result<()> {
        match self.decoder.must_be_whole {
            true => self.fields.check::<V, V::Value>(name, expected),
            false => Ok(()),
        }
    }

    #[inline(always)]
    fn read<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        if !self.is_inline {
            self.decoder.charge(size_of::<S::Value>())?;
        }
        self.decoder.room = size_of::<S::Value>();
        seed.deserialize(&mut *self.decoder)
    }

    #[inline(always)]
    fn next<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        self.left = left;
        self.read(seed).map(Some)
    }

    fn hint(&self) -> Option<usize> {
        Some(self.left.min(self.decoder.rest.len()).min(MAX_HINT))
    }
}

impl<'de> de::SeqAccess<'de> for Items<'_, 'de> {
    type Error = Error;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        if self.is_inline && self.left > 0 {
            self.fields.add::<S::Value>();
        }
        self.next(seed)
    }

    fn size_hint(&self) -> Option<usize> {
        self.hint()
    }
}

impl<'de> de::MapAccess<'de> for Items<'_, 'de> {
    type Error = Error;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        self.next(seed)
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        if self.is_inline {
            self.fields.add::<S::Value>();
        }
        self.read(seed)
    }

    fn size_hint(&self) -> Option<usize> {
        self.hint()
    }
}

impl<'de> de::EnumAccess<'de> for &mut Decoder<'de> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self)> {
        Ok((seed.deserialize(self.name()?)?, self))
    }
}

impl<'de> de::VariantAccess<'de> for &mut Decoder<'de> {
    type Error = Error;

    fn unit_variant(self) -> Result<()> {
        <()>::deserialize(self)
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value> {
        self.room = size_of::<S::Value>();
        seed.deserialize(self)
    }

    fn tuple_variant<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value> {
        self.deserialize_tuple(length, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &'static [&str],
        visitor: V,
    ) -> Result<V::Value> {
        self.deserialize_struct("", fields, visitor)
    }
}

/// The rest of a run, for a visitor that takes its numbers one by one.
struct Numbers<'a, 'de> {
    decoder: &'a mut Decoder<'de>,
    element: Element,
    rest: &'a [u8],
}

impl<'de> de::SeqAccess<'de> for Numbers<'_, 'de> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let Some(bytes) = self.rest.split_off(..self.element.size()) else { return Ok(None) };
        self.decoder.charge(size_of::<S::Value>().saturating_sub(bytes.len()))?;
        seed.deserialize(Number(self.element, bytes)).map(Some)
    }

    fn size_hint(&self) -> Option<usize> {
        Some((self.rest.len() / self.element.size()).min(MAX_HINT))
    }
}

/// One number, with exactly its bytes.
struct Number<'a>(Element, &'a [u8]);

impl<'de> Deserializer<'de> for Number<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        use bytemuck::pod_read_unaligned as read;
        let Self(element, bytes) = self;
        match element {
            Element::U8 | Element::Bytes | Element::Text => visitor.visit_u8(read(bytes)),
            Element::I8 => visitor.visit_i8(read(bytes)),
            Element::U16 => visitor.visit_u16(read(bytes)),
            Element::I16 => visitor.visit_i16(read(bytes)),
            Element::U32 => visitor.visit_u32(read(bytes)),
            Element::I32 => visitor.visit_i32(read(bytes)),
            Element::F32 => visitor.visit_f32(read(bytes)),
            Element::U64 => visitor.visit_u64(read(bytes)),
            Element::I64 => visitor.visit_i64(read(bytes)),
            Element::F64 => visitor.visit_f64(read(bytes)),
            Element::U128 => visitor.visit_u128(read(bytes)),
            Element::I128 => visitor.visit_i128(read(bytes)),
        }
    }

    serde_core::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option
        unit unit_struct newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}

#[inline]
fn element(tag: u8) -> Result<Element> {
    Element::from_integer(tag & tag::ELEMENT).ok_or_else(|| unknown(tag))
}

#[inline]
fn text(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(not_text)
}

#[inline]
fn all_taken(left: usize) -> Result<()> {
    if left == 0 { Ok(()) } else { Err(Error::new("there are more items than were expected")) }
}

fn not_text(why: impl std::fmt::Display) -> Error {
    Error::new(format_args!("a string is not UTF-8: {why}"))
}

fn unknown(tag: u8) -> Error {
    Error::new(format_args!("no value starts with the byte {tag:#x}"))
}
