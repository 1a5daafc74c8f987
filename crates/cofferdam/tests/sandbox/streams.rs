//! `io::Result`, `impl Read` and `impl Write`.

use std::io::{self, ErrorKind, Read, Write};

use cofferdam::ErrorKind::{BadWrite, Callback, InvalidInput};
use cofferdam::{Error, embed, sandbox};

use crate::{crash, start};

#[sandbox(memory = "32M")]
fn pump(mut from: impl Read, limit: u64, to: &mut dyn Write) -> io::Result<u64> {
    let (mut from, mut total, mut buffer) = (from.by_ref().take(limit), 0, vec![0; 3 << 20]);
    loop {
        match from.read(&mut buffer)? {
            0 => return to.flush().and(Ok(total)),
            count => to.write_all(&buffer[..count]).map(|()| total += count as u64)?,
        }
    }
}

/// A stream that does what its function says.
struct Scripted<F>(F);

impl<F: FnMut() -> io::Result<usize>> Read for Scripted<F> {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        self.0()
    }
}

fn cause(error: io::Error) -> cofferdam::ErrorKind {
    error.downcast::<Error>().unwrap().kind()
}

#[test]
fn a_stream_can_be_larger_than_the_domain() {
    start();
    assert_eq!(pump(io::repeat(7), 48 << 20, &mut io::sink()).unwrap(), 48 << 20);
}

#[test]
fn nothing_is_read_ahead_and_a_flush_arrives() {
    start();
    let (mut input, mut output) = (&b"cofferdam"[..], io::BufWriter::new(Vec::new()));
    assert_eq!(pump(&mut input, 6, &mut output).unwrap(), 6);
    assert_eq!((input, &output.get_ref()[..]), (&b"dam"[..], &b"coffer"[..]));
}

#[test]
fn errors_cross_both_ways_with_their_kind_code_and_message() {
    start();
    let through = |make: fn() -> io::Error| pump(Scripted(|| Err(make())), 1, &mut io::sink());
    let error = through(|| io::Error::from_raw_os_error(libc::ELOOP)).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::ELOOP));
    let error = through(|| io::Error::new(ErrorKind::InvalidData, "bad header")).unwrap_err();
    assert_eq!((error.kind(), &*error.to_string()), (ErrorKind::InvalidData, "bad header"));
    let full = pump(&b"dam"[..], 3, &mut &mut [0; 2][..]).unwrap_err();
    assert_eq!(full.kind(), ErrorKind::WriteZero);
}

#[test]
fn a_failure_is_an_io_error_that_holds_the_report() {
    #[sandbox]
    fn write_and_crash(mut to: impl Write + Send) -> io::Result<()> {
        std::thread::scope(|scope| scope.spawn(|| to.write_all(b"half")).join().unwrap())?;
        crash()
    }
    start();
    let mut output = Vec::new();
    assert_eq!(cause(write_and_crash(&mut output).unwrap_err()), BadWrite);
    assert_eq!(output, b"half");
    let error = pump(Scripted(|| panic!("on purpose")), 1, &mut output).unwrap_err();
    assert_eq!(cause(error), Callback);
}

#[test]
#[allow(unsafe_code)]
fn a_stream_is_only_for_the_call_that_it_was_given_to() {
    const READ: u64 = 0x15;
    #[sandbox]
    fn steal() -> bool {
        let mut byte = 0u8;
        // SAFETY: the service writes at most one byte there.
        unsafe { embed::host_call(READ, [&raw mut byte as u64, 1, 0, 0, 0]) == embed::REFUSED }
    }
    #[sandbox(calls = "pump")]
    fn outer(input: impl Read) -> (bool, String) {
        (steal(), cause(pump(input, 1, &mut io::sink()).unwrap_err()).to_string())
    }
    start();
    assert_eq!(outer(&b"secret"[..]), (true, InvalidInput.to_string()));
    let nested = Scripted(|| pump(&b"inner"[..], 9, &mut io::sink()).map(|it| it as usize - 5));
    assert_eq!(pump(nested.chain(&b"outer!"[..]), 9, &mut io::sink()).unwrap(), 6);
}
