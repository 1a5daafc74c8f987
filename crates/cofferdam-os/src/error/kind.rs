//! The kinds of error.

use std::fmt;

/// What went wrong.
///
/// The kinds of abort are told apart by the guest's last message on its standard error, so they
/// describe what happened but are no evidence against a hostile guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, bytemuck::Contiguous)]
#[repr(u8)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The guest read memory that it may not read.
    BadRead,
    /// The guest wrote memory that it may not write.
    BadWrite,
    /// The guest jumped, called or returned to something that is not code.
    BadJump,
    /// The guest ran an instruction that is invalid, or not allowed in a domain.
    IllegalInstruction,
    /// An integer division by zero or overflow, or an unmasked floating-point exception.
    DivisionByZero,
    /// The guest ran out of stack.
    StackOverflow,
    /// A stack canary or a fortified function found an overrun.
    StackSmashed,
    /// The guest's allocator found its heap damaged.
    HeapCorruption,
    /// The guest called `abort`.
    Abort,
    /// An `assert` failed.
    AssertionFailed,
    /// Nothing caught a C++ exception.
    UncaughtException,
    /// The guest called `exit`.
    Exited,
    /// Some other signal ended the guest.
    Killed,
    /// The call passed its deadline.
    Timeout,
    /// The call was cancelled.
    Cancelled,
    /// Every guest thread waits for something that can never happen.
    Deadlock,
    /// The guest was refused memory and then failed, or had none for the host's data.
    OutOfMemory,
    /// Rust code in the guest panicked.
    Panic,
    /// The guest called `guest::fail`.
    Failed,
    /// What a sandboxed function sent back is not a value of its type, or is past a limit.
    BadReply,
    /// The guest was refused something that could change its answer: a path that exists, the
    /// network or a process. See [`Error::missing_grants`](crate::Error::missing_grants).
    Refused,
    /// A callback returned an error or panicked.
    Callback,

    /// A library, one of its dependencies or a program does not exist.
    NotFound,
    /// A file is not a library or program that can be loaded.
    BadFile,
    /// A symbol is not defined.
    MissingSymbol,
    /// A pointer is stale, is another domain's, or leads to no usable memory.
    BadPointer,
    /// An argument or a policy makes no sense, or is past a stated limit.
    InvalidInput,
    /// This machine or engine cannot do what was asked.
    Unsupported,
    /// The domain refuses calls: its fault budget is spent, or a rollback failed.
    Unavailable,
    /// The operating system refused Cofferdam something.
    System,
    /// A vault, a sealed pointer or a return address was changed behind its owner's back.
    Tampered,
}

impl ErrorKind {
    /// True if this kind ends a call in progress, after which the domain is rolled back.
    pub fn ends_call(self) -> bool {
        self as u8 <= Self::Callback as u8
    }

    /// The kind as an identifier, such as `bad_read`, for labels and other languages.
    pub fn name(self) -> &'static str {
        match self {
            Self::BadRead => "bad_read",
            Self::BadWrite => "bad_write",
            Self::BadJump => "bad_jump",
            Self::IllegalInstruction => "illegal_instruction",
            Self::DivisionByZero => "division_by_zero",
            Self::StackOverflow => "stack_overflow",
            Self::StackSmashed => "stack_smashed",
            Self::HeapCorruption => "heap_corruption",
            Self::Abort => "abort",
            Self::AssertionFailed => "assertion_failed",
            Self::UncaughtException => "uncaught_exception",
            Self::Exited => "exited",
            Self::Killed => "killed",
            Self::Timeout => "timeout",
            Self::Cancelled => "cancelled",
            Self::Deadlock => "deadlock",
            Self::OutOfMemory => "out_of_memory",
            Self::Panic => "panic",
            Self::Failed => "failed",
            Self::BadReply => "bad_reply",
            Self::Refused => "refused",
            Self::Callback => "callback",
            Self::NotFound => "not_found",
            Self::BadFile => "bad_file",
            Self::MissingSymbol => "missing_symbol",
            Self::BadPointer => "bad_pointer",
            Self::InvalidInput => "invalid_input",
            Self::Unsupported => "unsupported",
            Self::Unavailable => "unavailable",
            Self::System => "system",
            Self::Tampered => "tampered",
        }
    }
}

impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::BadRead => "bad read",
            Self::BadWrite => "bad write",
            Self::BadJump => "bad jump",
            Self::IllegalInstruction => "illegal instruction",
            Self::DivisionByZero => "division by zero",
            Self::StackOverflow => "stack overflow",
            Self::StackSmashed => "smashed stack or buffer",
            Self::HeapCorruption => "heap corruption",
            Self::Abort => "abort",
            Self::AssertionFailed => "failed assertion",
            Self::UncaughtException => "uncaught exception",
            Self::Exited => "the guest exited",
            Self::Killed => "the guest was killed",
            Self::Timeout => "timed out",
            Self::Cancelled => "cancelled",
            Self::Deadlock => "deadlock",
            Self::OutOfMemory => "out of memory",
            Self::Panic => "the guest panicked",
            Self::Failed => "the guest failed",
            Self::BadReply => "bad reply",
            Self::Refused => "refused",
            Self::Callback => "failed callback",
            Self::NotFound => "not found",
            Self::BadFile => "bad file",
            Self::MissingSymbol => "missing symbol",
            Self::BadPointer => "bad pointer",
            Self::InvalidInput => "invalid input",
            Self::Unsupported => "unsupported",
            Self::Unavailable => "unavailable",
            Self::System => "system error",
            Self::Tampered => "tampered with",
        })
    }
}
