//! How a function's result comes back, and how it reports that the call has failed.

use std::io;
use std::ops::Deref;

use serde_core::Serialize;
use serde_core::de::DeserializeOwned;

use super::declaration::Declaration;
use super::instance::{Contents, Reply, bad_reply};
use super::io_error::Portable;
use super::passing::Choose;
use super::wire::{self, Decoder, Encoder, Spare};
use crate::{Error, ErrorKind, Result};

/// A `Result` whose error can hold ours, and goes through serde.
pub struct Fallible<R>(Choose<R>);
/// A `Result` whose error can hold any other, and of which only the message can cross.
pub struct Opaque<R>(Choose<R>);
/// An `io::Result`.
pub struct Io<R>(Choose<R>);
/// Any other result. A failed call panics.
pub struct Infallible<R: ?Sized>(pub(super) Choose<R>);

impl<T, E: From<Error> + Serialize + DeserializeOwned> Choose<Result<T, E>> {
    pub fn outcome(self) -> Fallible<Result<T, E>> {
        Fallible(self)
    }
}

/// The choice for `Box<dyn Error>`, `anyhow::Error` and their kin.
pub trait WithOpaqueError<R> {
    fn outcome(self) -> Opaque<R>;
}

impl<T, E> WithOpaqueError<Result<T, E>> for Choose<Result<T, E>>
where
    E: From<Error> + Deref<Target: std::error::Error>,
{
    fn outcome(self) -> Opaque<Result<T, E>> {
        Opaque(self)
    }
}

/// The choice for `io::Error`.
pub trait WithIoError<R> {
    fn outcome(self) -> Io<R>;
}

impl<T> WithIoError<io::Result<T>> for Choose<io::Result<T>> {
    fn outcome(self) -> Io<io::Result<T>> {
        Io(self)
    }
}

/// How a result gets out of the guest, and how it reports a failed call.
#[diagnostic::on_unimplemented(
    message = "this result cannot be copied out of a domain",
    label = "it must own its data, and serde must handle it",
    note = "derive `serde::Serialize` and `serde::Deserialize` for it and for its error type"
)]
pub trait Outcome {
    type Value;

    fn send(self, value: &Self::Value, reply: &mut Encoder);
    fn receive(self, reply: &mut Decoder<'_>) -> wire::Result<Self::Value>;
    fn fail(self, error: Error) -> Self::Value;
}

#[diagnostic::do_not_recommend]
impl<T, E> Outcome for Fallible<Result<T, E>>
where
    T: Serialize + DeserializeOwned,
    E: From<Error> + Serialize + DeserializeOwned,
{
    type Value = Result<T, E>;

    #[inline(always)]
    fn send(self, result: &Result<T, E>, reply: &mut Encoder) {
        match result {
            Ok(value) => must_send(value, reply),
            Err(error) => send_error(error, reply),
        }
    }

    #[inline(always)]
    fn receive(self, reply: &mut Decoder<'_>) -> wire::Result<Result<T, E>> {
        if reply.is_error() { reply.value().map(Err) } else { reply.value().map(Ok) }
    }

    fn fail(self, error: Error) -> Result<T, E> {
        Err(error.into())
    }
}

#[diagnostic::do_not_recommend]
impl<T, E> Outcome for Opaque<Result<T, E>>
where
    T: Serialize + DeserializeOwned,
    E: From<Error> + Deref<Target: std::error::Error>,
{
    type Value = Result<T, E>;

    #[inline(always)]
    fn send(self, result: &Result<T, E>, reply: &mut Encoder) {
        match result {
            Ok(value) => must_send(value, reply),
            Err(error) => send_error(&describe(&**error), reply),
        }
    }

    #[inline(always)]
    fn receive(self, reply: &mut Decoder<'_>) -> wire::Result<Result<T, E>> {
        match reply.is_error() {
            true => Ok(Err(Error::new(ErrorKind::Failed, reply.value::<String>()?).into())),
            false => reply.value().map(Ok),
        }
    }

    fn fail(self, error: Error) -> Result<T, E> {
        Err(error.into())
    }
}

#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned> Outcome for Io<io::Result<T>> {
    type Value = io::Result<T>;

    #[inline(always)]
    fn send(self, result: &io::Result<T>, reply: &mut Encoder) {
        match result {
            Ok(value) => must_send(value, reply),
            Err(error) => send_error(&Portable::of(error), reply),
        }
    }

    #[inline(always)]
    fn receive(self, reply: &mut Decoder<'_>) -> wire::Result<io::Result<T>> {
        match reply.is_error() {
            true => reply.value().map(Portable::into_error).map(Err),
            false => reply.value().map(Ok),
        }
    }

    fn fail(self, error: Error) -> io::Result<T> {
        Err(error.into())
    }
}

#[diagnostic::do_not_recommend]
impl<R: Serialize + DeserializeOwned> Outcome for Infallible<R> {
    type Value = R;

    #[inline(always)]
    fn send(self, value: &R, reply: &mut Encoder) {
        must_send(value, reply);
    }

    #[inline(always)]
    fn receive(self, reply: &mut Decoder<'_>) -> wire::Result<R> {
        reply.value()
    }

    #[cold]
    #[track_caller]
    fn fail(self, error: Error) -> R {
        panic!("{error:#}")
    }
}

/// Has `unpack` make values of a reply, which must hold those and no more.
#[inline(always)]
pub fn read<T>(
    function: &'static Declaration,
    reply: Result<Reply>,
    unpack: impl FnOnce(&mut Decoder<'_>) -> wire::Result<T>,
) -> Result<T> {
    let values = reply.and_then(|Reply(contents)| {
        let Contents { bytes, parcels, limit, sender } = contents.unwrap_or_default();
        let mut decoder = Decoder::new(&bytes, parcels, limit);
        let values = unpack(&mut decoder).and_then(|values| decoder.finish().and(Ok(values)));
        drop(decoder);
        Spare::Incoming.recycle(bytes);
        values.map_err(|why| {
            sender.inspect(|sender| sender.blame());
            function.group().meter.count_failure(ErrorKind::BadReply);
            bad_reply(why)
        })
    });
    values.map_err(|error| name_in(error, function))
}

#[cold]
fn name_in(error: Error, function: &Declaration) -> Error {
    error.context(function.name())
}

#[inline(always)]
pub(super) fn must_send<T: Serialize + ?Sized>(value: &T, reply: &mut Encoder) {
    if let Err(why) = reply.value(value) {
        crate::guest::fail(format_args!("a result cannot be serialised: {why}"));
    }
}

#[cold]
fn send_error<E: Serialize>(error: &E, reply: &mut Encoder) {
    reply.mark_error();
    must_send(error, reply);
}

pub(super) fn describe<E: std::error::Error + ?Sized>(error: &E) -> String {
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    causes.fold(error.to_string(), |text, cause| format!("{text}: {cause}"))
}
