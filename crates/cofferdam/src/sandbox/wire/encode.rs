//! Writing values.

use serde_core::ser::{self, Serialize, Serializer};

use super::run::as_run;
use super::{Element, Error, LONG, Result, tag};
use crate::sandbox::service;
use crate::sys::guest;

/// From this length on, a host call costs less than two more copies.
const MIN_PARCEL: usize = 2 << 10;

/// A message that is being written.
#[derive(Default)]
pub struct Encoder {
    pub(in crate::sandbox) bytes: Vec<u8>,
    /// True for a reply to the host, whose long runs are sent ahead of it as parcels.
    pub(in crate::sandbox) sends_parcels: bool,
}

impl Encoder {
    /// Adds a value. `()` takes no room at all.
    #[inline(always)]
    pub(in crate::sandbox) fn value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        if typeid::of::<T>() == typeid::of::<()>() {
            return Ok(());
        }
        self.prepare();
        value.serialize(self)
    }

    /// Says that the next value is a function's `Err`.
    pub(in crate::sandbox) fn mark_error(&mut self) {
        self.prepare();
        self.bytes.push(tag::ERR);
    }

    #[inline(always)]
    pub(in crate::sandbox) fn prepare(&mut self) {
        if self.bytes.capacity() == 0 {
            self.bytes = super::Spare::Outgoing.take();
        }
    }

    #[inline]
    pub(in crate::sandbox) fn run(&mut self, element: Element, bytes: &[u8]) {
        match u8::try_from(bytes.len()) {
            Ok(length) if length != LONG => {
                self.tagged(tag::RUN | element as u8, [length]);
                self.bytes.extend_from_slice(bytes);
            }
            _ => self.long_run(element, bytes),
        }
    }

    fn long_run(&mut self, element: Element, bytes: &[u8]) {
        if self.sends_parcels && bytes.len() >= MIN_PARCEL {
            guest::tell(service::PARCEL, bytes, [element.size() as u64, 0]);
            return self.bytes.push(tag::PARCEL | element as u8);
        }
        self.bytes.push(tag::RUN | element as u8);
        self.tagged(LONG, (bytes.len() as u64).to_ne_bytes());
        self.bytes.extend_from_slice(bytes);
    }

    #[inline(always)]
    fn tagged<const N: usize>(&mut self, tag: u8, bytes: [u8; N]) {
        self.bytes.reserve(1 + N);
        self.bytes.push(tag);
        self.bytes.extend_from_slice(&bytes);
    }

    #[inline]
    fn open(&mut self, tag: u8) -> Result<Items<'_>> {
        self.tagged(tag, [0; 4]);
        Ok(Items { start: self.bytes.len(), count: 0, encoder: self })
    }

    /// Starts a variant that holds data, as a map with one entry.
    #[inline]
    fn variant(&mut self, name: &str) -> &mut Self {
        self.tagged(tag::MAP, 1u32.to_ne_bytes());
        self.run(Element::Text, name.as_bytes());
        self
    }
}

macro_rules! numbers {
    ($($method:ident $type:ident $element:ident,)*) => {$(
        #[inline]
        fn $method(self, number: $type) -> Result<()> {
            self.tagged(tag::NUMBER | Element::$element as u8, number.to_ne_bytes());
            Ok(())
        }
    )*};
}

impl<'a> Serializer for &'a mut Encoder {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Items<'a>;
    type SerializeTuple = Items<'a>;
    type SerializeTupleStruct = Items<'a>;
    type SerializeTupleVariant = Items<'a>;
    type SerializeMap = Items<'a>;
    type SerializeStruct = Items<'a>;
    type SerializeStructVariant = Items<'a>;

    numbers! {
        serialize_u8 u8 U8, serialize_u16 u16 U16, serialize_u32 u32 U32, serialize_u64 u64 U64,
        serialize_i8 i8 I8, serialize_i16 i16 I16, serialize_i32 i32 I32, serialize_i64 i64 I64,
        serialize_u128 u128 U128, serialize_i128 i128 I128,
        serialize_f32 f32 F32, serialize_f64 f64 F64,
    }

    #[inline]
    fn serialize_bool(self, value: bool) -> Result<()> {
        self.tagged(tag::BOOL, [value.into()]);
        Ok(())
    }

    fn serialize_char(self, value: char) -> Result<()> {
        self.tagged(tag::CHAR, u32::from(value).to_ne_bytes());
        Ok(())
    }

    #[inline]
    fn serialize_str(self, text: &str) -> Result<()> {
        self.run(Element::Text, text.as_bytes());
        Ok(())
    }

    fn serialize_bytes(self, bytes: &[u8]) -> Result<()> {
        self.run(Element::Bytes, bytes);
        Ok(())
    }

    #[inline]
    fn serialize_none(self) -> Result<()> {
        self.bytes.push(tag::NONE);
        Ok(())
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<()> {
        self.bytes.push(tag::SOME);
        value.serialize(self)
    }

    #[inline]
    fn serialize_unit(self) -> Result<()> {
        self.bytes.push(tag::UNIT);
        Ok(())
    }

    fn serialize_unit_struct(self, _: &str) -> Result<()> {
        self.serialize_unit()
    }

    #[inline]
    fn serialize_unit_variant(self, _: &str, _: u32, name: &str) -> Result<()> {
        self.serialize_str(name)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &str, value: &T) -> Result<()> {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T>(self, _: &str, _: u32, name: &str, value: &T) -> Result<()>
    where
        T: Serialize + ?Sized,
    {
        value.serialize(self.variant(name))
    }

    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Result<()> {
        if let Some((element, bytes)) = as_run(&items) {
            self.run(element, bytes);
            return Ok(());
        }
        let mut sequence = self.open(tag::SEQUENCE)?;
        items.into_iter().try_for_each(|item| sequence.add(&item))?;
        sequence.close()
    }

    #[inline]
    fn serialize_seq(self, _: Option<usize>) -> Result<Items<'a>> {
        self.open(tag::SEQUENCE)
    }

    #[inline]
    fn serialize_tuple(self, _: usize) -> Result<Items<'a>> {
        self.open(tag::SEQUENCE)
    }

    #[inline]
    fn serialize_tuple_struct(self, _: &str, _: usize) -> Result<Items<'a>> {
        self.open(tag::SEQUENCE)
    }

    #[inline]
    fn serialize_tuple_variant(self, _: &str, _: u32, name: &str, _: usize) -> Result<Items<'a>> {
        self.variant(name).open(tag::SEQUENCE)
    }

    #[inline]
    fn serialize_map(self, _: Option<usize>) -> Result<Items<'a>> {
        self.open(tag::MAP)
    }

    #[inline]
    fn serialize_struct(self, _: &str, _: usize) -> Result<Items<'a>> {
        self.open(tag::MAP)
    }

    #[inline]
    fn serialize_struct_variant(self, _: &str, _: u32, name: &str, _: usize) -> Result<Items<'a>> {
        self.variant(name).open(tag::MAP)
    }
}

/// A sequence or a map, whose count is filled in at its end.
pub struct Items<'a> {
    encoder: &'a mut Encoder,
    start: usize,
    count: usize,
}

impl Items<'_> {
    #[inline(always)]
    fn add<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        self.count += 1;
        value.serialize(&mut *self.encoder)
    }

    #[inline]
    fn close(self) -> Result<()> {
        let count = u32::try_from(self.count).map_err(|_| Error::new("it has over 2^32 items"))?;
        self.encoder.bytes[self.start - 4..self.start].copy_from_slice(&count.to_ne_bytes());
        Ok(())
    }
}

macro_rules! items {
    ($($trait:ident $method:ident $(($name:ident))?,)*) => {$(
        impl ser::$trait for Items<'_> {
            type Ok = ();
            type Error = Error;

            #[inline(always)]
            fn $method<T: Serialize + ?Sized>(&mut self, $($name: &str,)? value: &T) -> Result<()> {
                $(self.encoder.run(Element::Text, $name.as_bytes());)?
                self.add(value)
            }

            #[inline]
            fn end(self) -> Result<()> {
                self.close()
            }
        }
    )*};
}

items! {
    SerializeSeq serialize_element,
    SerializeTuple serialize_element,
    SerializeTupleStruct serialize_field,
    SerializeTupleVariant serialize_field,
    SerializeStruct serialize_field(name),
    SerializeStructVariant serialize_field(name),
}

impl ser::SerializeMap for Items<'_> {
    type Ok = ();
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<()> {
        key.serialize(&mut *self.encoder)
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        self.add(value)
    }

    fn end(self) -> Result<()> {
        self.close()
    }
}
