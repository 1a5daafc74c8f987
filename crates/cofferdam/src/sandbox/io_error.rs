//! An `io::Error` in a form that can cross between a host and a guest.

use std::io::{self, ErrorKind, ErrorKind::*};

use serde_core::{Deserialize, Deserializer, Serialize, Serializer};

use super::outcome::describe;

/// The kinds that a program can name. Any other comes with a code from the system.
#[rustfmt::skip]
const KINDS: [ErrorKind; 39] = [
    Other, NotFound, PermissionDenied, ConnectionRefused, ConnectionReset, HostUnreachable,
    NetworkUnreachable, ConnectionAborted, NotConnected, AddrInUse, AddrNotAvailable, NetworkDown,
    BrokenPipe, AlreadyExists, WouldBlock, NotADirectory, IsADirectory, DirectoryNotEmpty,
    ReadOnlyFilesystem, StaleNetworkFileHandle, InvalidInput, InvalidData, TimedOut, WriteZero,
    StorageFull, NotSeekable, QuotaExceeded, FileTooLarge, ResourceBusy, ExecutableFileBusy,
    Deadlock, CrossesDevices, TooManyLinks, InvalidFilename, ArgumentListTooLong, Interrupted,
    Unsupported, UnexpectedEof, OutOfMemory,
];

/// The system's code if there is one, the index of the kind, and the message.
pub(super) struct Portable((Option<i32>, usize, String));

impl Portable {
    pub fn of(error: &io::Error) -> Self {
        let kind = KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0);
        Self((error.raw_os_error(), kind, describe(error)))
    }

    pub fn into_error(self) -> io::Error {
        match self.0 {
            (Some(code), ..) => io::Error::from_raw_os_error(code),
            (None, kind, message) => io::Error::new(*KINDS.get(kind).unwrap_or(&Other), message),
        }
    }
}

impl Serialize for Portable {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Portable {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Deserialize::deserialize(deserializer).map(Self)
    }
}
