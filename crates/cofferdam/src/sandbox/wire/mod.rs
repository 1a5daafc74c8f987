//! The form in which values cross between a host and a guest.
//!
//! The format describes itself, so that all of serde works, `flatten` and `untagged` included.
//! What sets it apart from other formats is that a `Vec` of numbers is one *run*, which is copied
//! whole, and that its decoder is built to read what a hostile guest has written.
//!
//! ```text
//!  value = UNIT | NONE | SOME value | BOOL byte | CHAR u32
//!        | NUMBER+element bytes
//!        | RUN+element length bytes        a string, or numbers
//!        | PARCEL+element                  a long run, which came ahead of the rest
//!        | SEQUENCE count value*           tuples too
//!        | MAP count (value value)*        structs too, and variants that hold data
//! ```
//!
//! Both ends are the same program, so numbers are in the machine's order. A count is a `u32`. A
//! length is one byte, or `LONG` and a `u64`.

mod decode;
mod encode;
mod run;
mod skipped;

use std::cell::Cell;
use std::fmt::{self, Display};

pub use self::decode::Decoder;
pub use self::encode::Encoder;
pub(super) use self::run::{Element, Parcel};

mod tag {
    pub const UNIT: u8 = 0;
    pub const NONE: u8 = 1;
    pub const SOME: u8 = 2;
    pub const BOOL: u8 = 3;
    pub const CHAR: u8 = 4;
    pub const SEQUENCE: u8 = 5;
    pub const MAP: u8 = 6;
    /// Only at the start of a reply: the function returned `Err`.
    pub const ERR: u8 = 7;

    /// The low bits of these are an [`Element`](super::Element).
    pub const NUMBER: u8 = 0x10;
    pub const RUN: u8 = 0x20;
    pub const PARCEL: u8 = 0x30;
    pub const ELEMENT: u8 = 0x0f;
}

const LONG: u8 = u8::MAX;

/// The largest buffer that is kept for the next message.
const MAX_SPARE: usize = 1 << 20;

/// A thread's buffers for its next messages. A request and its reply are in use together.
#[derive(Clone, Copy)]
pub(super) enum Spare {
    Outgoing,
    Incoming,
}

thread_local! {
    static SPARES: [Cell<Vec<u8>>; 2] = const { [const { Cell::new(Vec::new()) }; 2] };
}

impl Spare {
    /// An empty buffer, which has usually been allocated already.
    #[inline]
    pub fn take(self) -> Vec<u8> {
        let mut buffer = SPARES.try_with(|spares| spares[self as usize].take()).unwrap_or_default();
        buffer.clear();
        buffer
    }

    #[inline]
    pub fn recycle(self, buffer: Vec<u8>) {
        if (1..=MAX_SPARE).contains(&buffer.capacity()) {
            self.keep(buffer);
        }
    }

    /// Keeps a buffer as it is until this thread's next such message.
    #[inline]
    pub fn keep(self, buffer: Vec<u8>) {
        let _ = SPARES.try_with(|spares| spares[self as usize].set(buffer));
    }
}

/// Why a value cannot be written or read.
#[derive(Debug)]
#[expect(clippy::box_collection, reason = "one word keeps each `Result` in registers")]
pub struct Error(Box<String>);

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Messages quote the guest's text, so writing one stops once it is long enough.
    #[cold]
    pub(super) fn new(why: impl Display) -> Self {
        let mut room = [0; 400];
        let mut cursor = std::io::Cursor::new(&mut room[..]);
        let _ = std::io::Write::write_fmt(&mut cursor, format_args!("{why}"));
        let length = cursor.position() as usize;
        Self(Box::new(String::from_utf8_lossy(&room[..length]).into()))
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

impl serde_core::ser::Error for Error {
    fn custom<T: Display>(why: T) -> Self {
        Self::new(why)
    }
}

impl serde_core::de::Error for Error {
    fn custom<T: Display>(why: T) -> Self {
        Self::new(why)
    }
}
