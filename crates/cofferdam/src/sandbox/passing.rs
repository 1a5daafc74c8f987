//! The ways in which an argument can reach a guest, and its new value come back.

use std::marker::PhantomData;

use bytemuck::Pod;
use serde_core::de::DeserializeOwned;
use serde_core::{Deserialize, Serialize};

use super::outcome::{Infallible, must_send};
use super::request::{Arguments, Request};
use super::wire::{Decoder, Element, Encoder, Error, Result};

/// Chooses the best way for a `T`. The attribute calls a method on it with a concrete type, and the
/// compiler takes an inherent one if its bounds hold, and [`Otherwise`] if not.
pub struct Choose<T: ?Sized>(PhantomData<fn() -> Box<T>>);

impl<T: ?Sized> Choose<T> {
    pub const NEW: Self = Self(PhantomData);
}

impl<T: Pod> Choose<Vec<T>> {
    pub fn owned(self) -> Plain<Vec<T>> {
        Plain(Self::NEW)
    }
}

impl<T: Pod> Choose<[T]> {
    pub fn shared(self) -> Plain<[T]> {
        Plain(Self::NEW)
    }

    pub fn mutable(self) -> Plain<[T]> {
        Plain(Self::NEW)
    }
}

impl Choose<str> {
    pub fn shared(self) -> Plain<str> {
        Plain(Self::NEW)
    }
}

/// The fallbacks of [`Choose`], which suit any type that serde handles.
pub trait Otherwise<T: ?Sized> {
    fn owned(&self) -> Serialised<T> {
        Serialised(Choose::NEW)
    }

    fn shared(&self) -> Boxed<T> {
        Boxed { is_written_back: false, _type: Choose::NEW }
    }

    fn mutable(&self) -> Boxed<T> {
        Boxed { is_written_back: true, _type: Choose::NEW }
    }

    fn outcome(&self) -> Infallible<T> {
        Infallible(Choose::NEW)
    }
}

impl<T: ?Sized> Otherwise<T> for Choose<T> {}

/// An argument whose bytes are copied as they are.
pub struct Plain<T: ?Sized>(Choose<T>);
/// An argument that goes through serde, and that the body owns.
pub struct Serialised<T: ?Sized>(Choose<T>);
/// An argument that goes through serde, and that the body borrows.
pub struct Boxed<T: ?Sized> {
    is_written_back: bool,
    _type: Choose<T>,
}

/// How an argument gets into the guest.
#[diagnostic::on_unimplemented(
    message = "this argument cannot be copied into a domain",
    label = "it is neither plain data nor a type that serde handles",
    note = "derive `serde::Serialize` and `serde::Deserialize` for it, or `bytemuck::Pod` for a slice's elements",
    note = "a pointer, a file or a handle means nothing in another domain: pass the data instead"
)]
pub trait Way<'de> {
    type Value: ?Sized;
    /// What the guest keeps while the body runs.
    type Held;

    fn send<'a>(self, value: &'a Self::Value, request: &mut Request<'a>);
    fn hold(self, arguments: &mut Arguments<'de>) -> Self::Held;
}

/// How a `&mut` argument is written back. All of a call's are received before any is stored.
#[diagnostic::on_unimplemented(
    message = "this argument cannot be written back from a domain",
    label = "it must own its data, and serde must handle it",
    note = "derive `serde::Serialize` and `serde::Deserialize` for it, and use `String` for `str`"
)]
pub trait WayBack {
    type Value: ?Sized;
    type New;

    fn send_back(self, value: &Self::Value, reply: &mut Encoder);
    fn receive(self, old: &Self::Value, reply: &mut Decoder<'_>) -> Result<Self::New>;
    fn store(self, new: Self::New, place: &mut Self::Value);
}

#[diagnostic::do_not_recommend]
impl<'de, T: Pod> Way<'de> for Plain<[T]> {
    type Value = [T];
    type Held = &'de mut [T];

    #[inline]
    fn send<'a>(self, items: &'a [T], request: &mut Request<'a>) {
        request.add_slice(items);
    }

    #[inline]
    fn hold(self, arguments: &mut Arguments<'de>) -> &'de mut [T] {
        arguments.next()
    }
}

#[diagnostic::do_not_recommend]
impl<T: Pod> WayBack for Plain<[T]> {
    type Value = [T];
    type New = Vec<u8>;

    fn send_back(self, items: &[T], reply: &mut Encoder) {
        reply.prepare();
        reply.run(Element::Bytes, bytemuck::cast_slice(items));
    }

    fn receive(self, old: &[T], reply: &mut Decoder<'_>) -> Result<Vec<u8>> {
        reply.exactly(size_of_val(old))
    }

    fn store(self, new: Vec<u8>, place: &mut [T]) {
        bytemuck::cast_slice_mut(place).copy_from_slice(&new);
    }
}

#[diagnostic::do_not_recommend]
impl<T: Pod> Way<'_> for Plain<Vec<T>> {
    type Value = Vec<T>;
    type Held = Vec<T>;

    fn send<'a>(self, items: &'a Vec<T>, request: &mut Request<'a>) {
        request.add_slice(items);
    }

    fn hold(self, arguments: &mut Arguments<'_>) -> Vec<T> {
        arguments.next().to_vec()
    }
}

#[diagnostic::do_not_recommend]
impl<'de> Way<'de> for Plain<str> {
    type Value = str;
    type Held = &'de str;

    #[inline]
    fn send<'a>(self, text: &'a str, request: &mut Request<'a>) {
        request.add_slice(text.as_bytes());
    }

    #[inline]
    fn hold(self, arguments: &mut Arguments<'de>) -> &'de str {
        str::from_utf8(arguments.next()).expect("a string argument is not UTF-8")
    }
}

#[diagnostic::do_not_recommend]
impl<'de, T: Serialize + Deserialize<'de>> Way<'de> for Serialised<T> {
    type Value = T;
    type Held = T;

    #[inline]
    fn send(self, value: &T, request: &mut Request<'_>) {
        request.add_value(value);
    }

    #[inline]
    fn hold(self, arguments: &mut Arguments<'de>) -> T {
        deserialise(arguments)
    }
}

#[diagnostic::do_not_recommend]
impl<'de, T: Serialize + ?Sized> Way<'de> for Boxed<T>
where
    Box<T>: Deserialize<'de>,
{
    type Value = T;
    type Held = Box<T>;

    fn send(self, value: &T, request: &mut Request<'_>) {
        request.add_value(&value);
    }

    fn hold(self, arguments: &mut Arguments<'de>) -> Box<T> {
        if !self.is_written_back {
            return deserialise(arguments);
        }
        Decoder::only_whole(arguments.next()).unwrap_or_else(|why| {
            crate::guest::fail(format_args!("a `&mut` argument cannot be used: {why}"))
        })
    }
}

#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned> WayBack for Boxed<T> {
    type Value = T;
    type New = T;

    fn send_back(self, value: &T, reply: &mut Encoder) {
        must_send(value, reply);
    }

    fn receive(self, _: &T, reply: &mut Decoder<'_>) -> Result<T> {
        reply.value()
    }

    fn store(self, new: T, place: &mut T) {
        *place = new;
    }
}

#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned> WayBack for Boxed<[T]> {
    type Value = [T];
    type New = Vec<T>;

    fn send_back(self, items: &[T], reply: &mut Encoder) {
        must_send(items, reply);
    }

    fn receive(self, old: &[T], reply: &mut Decoder<'_>) -> Result<Vec<T>> {
        let new: Vec<T> = reply.value()?;
        if new.len() == old.len() {
            Ok(new)
        } else {
            Err(Error::new("a slice has changed its length"))
        }
    }

    fn store(self, mut new: Vec<T>, place: &mut [T]) {
        place.swap_with_slice(&mut new);
    }
}

#[inline]
pub(super) fn deserialise<'de, T: Deserialize<'de>>(arguments: &mut Arguments<'de>) -> T {
    Decoder::only(arguments.next(), usize::MAX).unwrap_or_else(|why| {
        crate::guest::fail(format_args!("an argument cannot be deserialised: {why}"))
    })
}
