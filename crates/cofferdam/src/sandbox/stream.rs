//! `impl Read` and `impl Write` arguments. Each `read`, `write` and `flush` in the guest is one host
//! call and one call of the host's stream, so nothing is read ahead or held back.

use std::io::{self, Read, Write};

use cofferdam_runtime::monitor::host_call::REFUSED;

use super::instance::bad_reply;
use super::io_error::Portable;
use super::wire::{Decoder, Encoder};
use super::{service, sys};
use crate::sys::guest;
use crate::{Domain, Ptr, Result};

/// The most that one read or write moves, which is all that the host keeps of a stream at a time.
const MAX_CHUNK: usize = 1 << 20;

/// Set in a service's answer if the rest is the length of an error to fetch, and not a count.
const FAILED: u64 = 1 << 62;

/// One of a call's streams, in the host.
pub enum Stream<'a> {
    Reader(&'a mut dyn Read),
    Writer(&'a mut dyn Write),
}

/// The streams of the call in progress.
pub(super) struct Streams<'a, 'b> {
    pub all: &'a mut [Stream<'b>],
    pub chunk: Vec<u8>,
}

impl Streams<'_, '_> {
    /// Serves a host call. Returns its answer, and the error that the guest is then to fetch.
    pub fn serve(
        &mut self,
        domain: &mut Domain,
        service: u64,
        (address, length): (u64, usize),
        number: u64,
    ) -> Result<(u64, Vec<u8>)> {
        let length = length.min(MAX_CHUNK);
        self.chunk.resize(self.chunk.len().max(length), 0);
        let (chunk, buffer) = (&mut self.chunk[..length], Ptr::at(address));
        let outcome = match (service, self.all.get_mut(number as usize)) {
            (service::READ, Some(Stream::Reader(reader))) => {
                let count = reader.read(chunk);
                if let Ok(count @ 1..) = count {
                    domain.write_slice(buffer, &chunk[..count]).map_err(bad_reply)?;
                }
                count
            }
            (service::WRITE, Some(Stream::Writer(writer))) => {
                if length > 0 {
                    domain.read_into(buffer, chunk).map_err(bad_reply)?;
                }
                writer.write(chunk)
            }
            (service::FLUSH, Some(Stream::Writer(writer))) => writer.flush().and(Ok(0)),
            _ => return Ok((REFUSED, Vec::new())),
        };
        Ok(outcome.map_or_else(
            |error| {
                let mut encoder = Encoder::default();
                encoder.value(&Portable::of(&error)).expect("an error can always be written");
                (FAILED | encoder.bytes.len() as u64, encoder.bytes)
            },
            |count| (count as u64, Vec::new()),
        ))
    }
}

/// What a body gets in place of the host's stream with this number.
pub struct Remote(pub u64);

impl Read for Remote {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        ask(|| sys::have_filled(service::READ, buffer, self.0))
    }
}

impl Write for Remote {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        ask(|| guest::tell(service::WRITE, bytes, [self.0, 0]))
    }

    fn flush(&mut self) -> io::Result<()> {
        ask(|| guest::tell(service::FLUSH, &[], [self.0, 0])).map(drop)
    }
}

fn ask(host_call: impl FnOnce() -> u64) -> io::Result<usize> {
    let _turn = service::turn();
    match host_call() {
        REFUSED => Err(io::Error::other("a stream lasts only as long as its call")),
        count if count & FAILED == 0 => Ok(count as usize),
        answer => {
            let bytes = service::fetch(answer & !FAILED);
            let error = Decoder::only::<Portable>(&bytes, usize::MAX);
            Err(error.map_or_else(io::Error::other, Portable::into_error))
        }
    }
}
