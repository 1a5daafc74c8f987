package cofferdam

// #include <cofferdam.h>
import "C"

import (
	"context"
	"fmt"
	"runtime"
	"strings"
)

type status = C.cofferdam_status

// A Kind says what went wrong. Test for one with errors.Is.
type Kind int

// These end a call, and the domain has been rolled back.
const (
	ErrBadRead            Kind = C.COFFERDAM_BAD_READ
	ErrBadWrite           Kind = C.COFFERDAM_BAD_WRITE
	ErrBadJump            Kind = C.COFFERDAM_BAD_JUMP
	ErrIllegalInstruction Kind = C.COFFERDAM_ILLEGAL_INSTRUCTION
	ErrDivisionByZero     Kind = C.COFFERDAM_DIVISION_BY_ZERO
	ErrStackOverflow      Kind = C.COFFERDAM_STACK_OVERFLOW
	ErrStackSmashed       Kind = C.COFFERDAM_STACK_SMASHED
	ErrHeapCorruption     Kind = C.COFFERDAM_HEAP_CORRUPTION
	ErrAbort              Kind = C.COFFERDAM_ABORT
	ErrAssertionFailed    Kind = C.COFFERDAM_ASSERTION_FAILED
	ErrUncaughtException  Kind = C.COFFERDAM_UNCAUGHT_EXCEPTION
	ErrExited             Kind = C.COFFERDAM_EXITED
	ErrKilled             Kind = C.COFFERDAM_KILLED
	ErrTimeout            Kind = C.COFFERDAM_TIMEOUT   // such an error is context.DeadlineExceeded too
	ErrCancelled          Kind = C.COFFERDAM_CANCELLED // such an error is context.Canceled too
	ErrDeadlock           Kind = C.COFFERDAM_DEADLOCK
	ErrOutOfMemory        Kind = C.COFFERDAM_OUT_OF_MEMORY
	ErrFailed             Kind = C.COFFERDAM_FAILED
	ErrRefused            Kind = C.COFFERDAM_REFUSED // the library lacked a grant
)

// These leave the domain as it is.
const (
	ErrNotFound      Kind = C.COFFERDAM_NOT_FOUND
	ErrBadFile       Kind = C.COFFERDAM_BAD_FILE
	ErrMissingSymbol Kind = C.COFFERDAM_MISSING_SYMBOL
	ErrBadPointer    Kind = C.COFFERDAM_BAD_POINTER // stale, another domain's, or leading to no memory
	ErrClosed        Kind = C.COFFERDAM_BAD_HANDLE
	ErrInvalidInput  Kind = C.COFFERDAM_INVALID_INPUT
	ErrUnsupported   Kind = C.COFFERDAM_UNSUPPORTED
	ErrUnavailable   Kind = C.COFFERDAM_UNAVAILABLE // the fault budget is spent, or a rollback failed
	ErrSystem        Kind = C.COFFERDAM_SYSTEM
)

// Error returns the kind's name, such as "bad_read".
func (k Kind) Error() string {
	return strings.ToLower(strings.TrimPrefix(C.GoString(C.cofferdam_status_name(C.int(k))), "COFFERDAM_"))
}

// An Error is a failure of a library, or of a request about one. Its text has control characters escaped.
type Error struct {
	Kind       Kind
	Signal     int // that would have ended a process, or 0
	ExitStatus int // what the library passed to exit, or -1

	message string
	failure *C.cofferdam_failure
}

func (e *Error) Error() string { return "cofferdam: " + e.message }

// Is matches the error's Kind, and the context package's error for a timeout or a cancellation.
func (e *Error) Is(target error) bool {
	return target == e.Kind ||
		target == context.DeadlineExceeded && e.Kind == ErrTimeout ||
		target == context.Canceled && e.Kind == ErrCancelled
}

// Report returns the message, the backtrace, the end of standard error and what was refused.
// It reads any debug information.
func (e *Error) Report() string {
	return e.recall(e.message, func() *C.char { return C.cofferdam_error_report() })
}

// Fingerprint returns a short text that is the same for the same bug on every run, or else "".
func (e *Error) Fingerprint() string {
	return e.recall("", func() *C.char { return C.cofferdam_error_fingerprint() })
}

func (e *Error) recall(otherwise string, part func() *C.char) string {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	defer runtime.KeepAlive(e)
	if e.failure == nil || Kind(C.cofferdam_failure_recall(e.failure)) != e.Kind {
		return otherwise
	}
	return C.GoString(part())
}

// newError takes over a failure that the C library has kept.
func newError(kind status, failure *C.cofferdam_failure) *Error {
	e := &Error{Kind: Kind(kind), ExitStatus: -1, failure: failure}
	e.message = e.recall(e.Kind.Error(), func() *C.char {
		details := C.cofferdam_error_details()
		e.Signal, e.ExitStatus = int(details.signal), int(details.exit_status)
		return C.cofferdam_error()
	})
	runtime.AddCleanup(e, func(failure *C.cofferdam_failure) { C.cofferdam_failure_free(failure) }, failure)
	return e
}

// check runs an operation of the C library, whose latest failure belongs to the thread.
func check(operation func() status) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	kind := operation()
	if kind == C.COFFERDAM_OK {
		return nil
	}
	var failure *C.cofferdam_failure
	C.cofferdam_failure_keep(&failure)
	return newError(kind, failure)
}

func invalid(format string, values ...any) error {
	return &Error{Kind: ErrInvalidInput, ExitStatus: -1, message: fmt.Sprintf(format, values...)}
}

func closed(message string) error {
	return &Error{Kind: ErrClosed, ExitStatus: -1, message: message}
}
