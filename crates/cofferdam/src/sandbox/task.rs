//! `async` calls. Each is a job of its group's pool, so it works on any executor and blocks none.

use tracing::level_filters::LevelFilter;
use tracing::{Dispatch, Span};

use super::declaration::Declaration;
use super::inside::order;
use super::instance::Reply;
use super::request::Request;
use crate::domain::panic_message;
use crate::pool::JobHandle;
use crate::{Error, ErrorKind, Result};

pub(super) async fn call(function: &'static Declaration, arguments: Vec<u8>) -> Result<Reply> {
    // The guest's events go where the caller's own would.
    let tracing = (LevelFilter::current() != LevelFilter::OFF)
        .then(|| (tracing::dispatcher::get_default(Dispatch::clone), Span::current()));
    let job = JobHandle::submit(function.group(), move |turn| {
        let _context = tracing
            .map(|(dispatch, span)| (tracing::dispatcher::set_default(&dispatch), span.entered()));
        turn.begin()?.call(function, &Request::of_bytes(arguments), order::FROM_HOST)
    });
    job.await.unwrap_or_else(|panic| {
        let message = format!("the call's thread panicked: {}", panic_message(&*panic));
        Err(Error::new(ErrorKind::Callback, message))
    })
}
