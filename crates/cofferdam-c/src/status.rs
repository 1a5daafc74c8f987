//! Statuses, and the failures behind them.

use std::error::Error as _;
use std::ffi::{CStr, c_int};
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use cofferdam::{Error, ErrorKind};

pub type Result<T = (), E = Failure> = std::result::Result<T, E>;

pub type AnyError = Box<dyn std::error::Error + Send + Sync>;

/// `cofferdam_status`. C code can hand us any value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Status(pub c_int);

macro_rules! statuses {
    ($($name:ident = $number:literal $(for $($kind:ident)|+)?,)*) => {
        impl Status {
            $(pub const $name: Self = Self($number);)*

            pub fn name(self) -> &'static CStr {
                let name = match self {
                    $(Self::$name => concat!("COFFERDAM_", stringify!($name), "\0"),)*
                    _ => "an unknown status\0",
                };
                CStr::from_bytes_until_nul(name.as_bytes()).unwrap_or_default()
            }

            pub fn of(kind: ErrorKind) -> Self {
                match kind {
                    $($($(ErrorKind::$kind)|+ => Self::$name,)?)*
                    // Such as a panic, in a guest that is written in Rust.
                    _ if kind.ends_call() => Self::FAILED,
                    _ => Self::INTERNAL,
                }
            }
        }
    };
}

statuses! {
    OK = 0,
    BAD_READ = 1 for BadRead,
    BAD_WRITE = 2 for BadWrite,
    BAD_JUMP = 3 for BadJump,
    ILLEGAL_INSTRUCTION = 4 for IllegalInstruction,
    DIVISION_BY_ZERO = 5 for DivisionByZero,
    STACK_OVERFLOW = 6 for StackOverflow,
    STACK_SMASHED = 7 for StackSmashed,
    HEAP_CORRUPTION = 8 for HeapCorruption,
    ABORT = 9 for Abort,
    ASSERTION_FAILED = 10 for AssertionFailed,
    UNCAUGHT_EXCEPTION = 11 for UncaughtException,
    EXITED = 12 for Exited,
    KILLED = 13 for Killed,
    TIMEOUT = 14 for Timeout,
    CANCELLED = 15 for Cancelled,
    DEADLOCK = 16 for Deadlock,
    OUT_OF_MEMORY = 17 for OutOfMemory,
    FAILED = 18 for Failed,
    CALLBACK_FAILED = 19 for Callback,
    REFUSED = 20 for Refused,
    NOT_FOUND = 64 for NotFound,
    BAD_FILE = 65 for BadFile,
    MISSING_SYMBOL = 66 for MissingSymbol,
    BAD_POINTER = 67 for BadPointer,
    BAD_HANDLE = 68,
    BUSY = 69,
    DENIED = 70,
    INVALID_INPUT = 71 for InvalidInput,
    UNSUPPORTED = 72 for Unsupported,
    UNAVAILABLE = 73 for Unavailable,
    SYSTEM = 74 for System,
    INTERNAL = 75,
    TAMPERED = 76 for Tampered,
}

impl Status {
    /// A failure of the C API's own.
    #[cold]
    pub fn because(self, message: impl Into<String>) -> Failure {
        let kind = match self {
            Self::CALLBACK_FAILED => ErrorKind::Callback,
            Self::BAD_POINTER => ErrorKind::BadPointer,
            Self::OUT_OF_MEMORY => ErrorKind::OutOfMemory,
            _ => ErrorKind::InvalidInput,
        };
        Failure { status: self, error: Arc::new(Error::new(kind, message)) }
    }
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub status: Status,
    pub error: Arc<Error>,
}

impl Failure {
    /// The status of the failure that led to this one.
    pub fn cause(&self) -> Status {
        let sources = std::iter::successors(self.error.source(), |&source| source.source());
        let ours = sources.filter_map(|source| {
            source.downcast_ref::<Error>().or(source.downcast_ref::<Arc<Error>>().map(Arc::as_ref))
        });
        ours.last().map_or(self.status, |first| Status::of(first.kind()))
    }

    /// The error with which to end the call that a callback or a host call is serving.
    pub fn into_any(self) -> AnyError {
        Arc::try_unwrap(self.error).map_or_else(AnyError::from, AnyError::from)
    }

    /// The error with which to fail a set-up, or the making of a pool's domain.
    pub fn into_error(self) -> Error {
        Arc::try_unwrap(self.error)
            .unwrap_or_else(|shared| Error::new(shared.kind(), shared.to_string()))
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        Self { status: Status::of(error.kind()), error: Arc::new(error) }
    }
}

pub fn invalid(message: impl Into<String>) -> Failure {
    Status::INVALID_INPUT.because(message)
}
