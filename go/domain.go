package cofferdam

// #include <stdlib.h>
// #include "call.h"
import "C"

import (
	"context"
	"runtime"
	"strings"
	"sync"
	"unsafe"
)

// A Domain is one instance of a library, with its own heap, stack and globals. A call that fails rolls
// it back to its checkpoint. It is safe for concurrent use, but its calls take turns: a Pool runs many.
type Domain struct {
	mutex sync.Mutex
	// nil once the domain is closed, or has gone back to its pool.
	*instance
	isLent bool
}

type instance struct {
	frame   *C.call_frame
	pinner  runtime.Pinner
	watcher watcher
	// The policy's timeout in seconds, or infinity.
	timeout float64
}

// NewDomain makes a domain, in the state in which loading left the library. Close it after use.
func (l *Library) NewDomain() (*Domain, error) {
	var handle *C.cofferdam_domain
	if err := check(func() status { return C.cofferdam_domain_new(l.image, 0, &handle) }); err != nil {
		return nil, err
	}
	var timeout C.double
	C.cofferdam_domain_timeout(handle, &timeout)
	frame := (*C.call_frame)(C.malloc(C.sizeof_call_frame))
	clear(unsafe.Slice((*byte)(unsafe.Pointer(frame)), C.sizeof_call_frame))
	frame.domain, frame.current_timeout = handle, timeout
	return &Domain{instance: &instance{frame: frame, timeout: float64(timeout)}}, nil
}

// Call calls a function. The call ends when ctx does, with ErrTimeout or ErrCancelled.
//
// Each argument is a number, a bool, nil, a Pointer or a Value, or is copied into the domain for the
// time of the call: a string, with a NUL added, or a slice of or a pointer to sized numbers or structs
// of them. A slice or a pointer is copied back after a successful call, unless its parameter points to const.
func (d *Domain) Call(ctx context.Context, function *Func, arguments ...any) (Value, error) {
	if !d.mutex.TryLock() {
		if err := d.waitForTurn(ctx); err != nil {
			return Value{}, err
		}
	}
	defer d.mutex.Unlock()
	if d.instance == nil {
		return Value{}, d.closedError()
	}
	if len(arguments) != len(function.isConst) {
		return Value{}, invalid("the signature has %d arguments, not %d", len(function.isConst), len(arguments))
	}
	frame := d.frame
	defer d.pinner.Unpin()
	for index, given := range arguments {
		if err := pass(&frame.arguments[index], given, function.isConst[index], &d.pinner); err != nil {
			return Value{}, err
		}
	}
	frame.function, frame.count, frame.timeout = function.raw, C.size_t(len(arguments)), C.double(d.timeout)
	if ctx.Done() != nil {
		left, err := d.watcher.start(ctx, frame.domain)
		if err != nil {
			return Value{}, err
		}
		defer d.watcher.stop()
		frame.timeout = C.double(min(d.timeout, left))
	}
	if kind := C.cofferdam_go_call(C.uintptr_t(uintptr(unsafe.Pointer(frame)))); kind != C.COFFERDAM_OK {
		return Value{}, newError(kind, frame.failure)
	}
	return Value{frame.result.kind, frame.result.word, frame.result.origin}, nil
}

// waitForTurn locks the domain, unless ctx ends first.
func (d *Domain) waitForTurn(ctx context.Context) error {
	if ctx.Done() == nil {
		d.mutex.Lock()
		return nil
	}
	locked := make(chan struct{})
	go func() {
		d.mutex.Lock()
		select {
		case locked <- struct{}{}:
		case <-ctx.Done():
			d.mutex.Unlock()
		}
	}()
	select {
	case <-locked:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// use runs an operation of the C library on the domain.
func (d *Domain) use(operation func(*C.cofferdam_domain) status) error {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	if d.instance == nil {
		return d.closedError()
	}
	return check(func() status {
		// The last call's context no longer applies.
		if timeout := C.double(d.timeout); d.frame.current_timeout != timeout {
			d.frame.current_timeout = timeout
			C.cofferdam_domain_set_timeout(d.frame.domain, timeout)
		}
		return operation(d.frame.domain)
	})
}

func (d *Domain) closedError() error {
	if d.isLent {
		return closed("the domain has gone back to its pool: use it only inside Do")
	}
	return closed("the domain has been closed")
}

// Alloc returns zeros on the library's heap, which last until Free or a rollback.
func (d *Domain) Alloc(size int) (Pointer, error) {
	var p Pointer
	if size < 0 {
		return p, invalid("cannot allocate %d bytes", size)
	}
	err := d.use(func(handle *C.cofferdam_domain) status { return C.cofferdam_alloc(handle, C.size_t(size), &p.raw) })
	return p, err
}

// Free frees what Alloc, or the library's malloc, has returned.
func (d *Domain) Free(p Pointer) error {
	return d.use(func(handle *C.cofferdam_domain) status { return C.cofferdam_free(handle, p.raw) })
}

// Read fills buffer from the domain.
func (d *Domain) Read(from Pointer, buffer []byte) error {
	return d.use(func(handle *C.cofferdam_domain) status {
		return C.cofferdam_read(handle, from.raw, unsafe.Pointer(unsafe.SliceData(buffer)), C.size_t(len(buffer)))
	})
}

// Write copies data into the domain.
func (d *Domain) Write(to Pointer, data []byte) error {
	return d.use(func(handle *C.cofferdam_domain) status {
		return C.cofferdam_write(handle, to.raw, unsafe.Pointer(unsafe.SliceData(data)), C.size_t(len(data)))
	})
}

// ReadString returns a copy of a string that ends with a NUL.
func (d *Domain) ReadString(from Pointer) (string, error) {
	return d.text(func(handle *C.cofferdam_domain, text **C.char) status {
		return C.cofferdam_copy_out_string(handle, from.raw, text)
	})
}

// Pointer makes a Pointer of an address that the library has stored, as in a struct or an out-parameter.
func (d *Domain) Pointer(address uintptr) (Pointer, error) {
	var p Pointer
	err := d.use(func(handle *C.cofferdam_domain) status {
		return C.cofferdam_ptr_from_address(handle, C.uint64_t(address), &p.raw)
	})
	return p, err
}

// Address returns p as the library has it, for storing in a struct.
func (d *Domain) Address(p Pointer) (uintptr, error) {
	var address C.uint64_t
	err := d.use(func(handle *C.cofferdam_domain) status { return C.cofferdam_ptr_to_address(handle, p.raw, &address) })
	return uintptr(address), err
}

// Refusals returns what the library has been refused since the last rollback, and could do without.
func (d *Domain) Refusals() ([]string, error) {
	lines, err := d.text(func(handle *C.cofferdam_domain, text **C.char) status {
		return C.cofferdam_domain_refusals(handle, text)
	})
	return strings.FieldsFunc(lines, func(c rune) bool { return c == '\n' }), err
}

func (d *Domain) text(get func(*C.cofferdam_domain, **C.char) status) (string, error) {
	var text *C.char
	err := d.use(func(handle *C.cofferdam_domain) status { return get(handle, &text) })
	defer C.free(unsafe.Pointer(text))
	return C.GoString(text), err
}

// Checkpoint makes the present state the one that rollbacks return to.
func (d *Domain) Checkpoint() error {
	if d.isLent {
		return invalid("a checkpoint would show this work to the pool's next user: do it in the pool's set-up")
	}
	return d.use(func(handle *C.cofferdam_domain) status { return C.cofferdam_domain_checkpoint(handle, nil) })
}

// Commit does the same as Checkpoint, at the cost of the pages that have been written. A transaction
// is some calls, and then Commit or Rollback.
func (d *Domain) Commit() error {
	if d.isLent {
		return invalid("a commit would show this work to the pool's next user: do it in the pool's set-up")
	}
	return d.use(func(handle *C.cofferdam_domain) status { return C.cofferdam_domain_commit(handle) })
}

// Rollback puts the domain back as it was at its checkpoint, or else after loading.
func (d *Domain) Rollback() error {
	return d.use(func(handle *C.cofferdam_domain) status { return C.cofferdam_domain_rollback(handle) })
}

// Close frees the domain, once any call in progress has ended. Closing it again does nothing.
func (d *Domain) Close() error {
	if d.isLent {
		return invalid("the domain is its pool's: close the pool")
	}
	if taken := d.take(); taken != nil {
		C.cofferdam_canceller_free(taken.watcher.canceller)
		C.cofferdam_domain_free(taken.frame.domain)
		C.free(unsafe.Pointer(taken.frame))
	}
	return nil
}

// take leaves d closed, and returns what it had.
func (d *Domain) take() *instance {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	taken := d.instance
	d.instance = nil
	return taken
}
