package cofferdam

// #include "call.h"
import "C"

import (
	"math"
	"reflect"
	"runtime"
	"unsafe"
)

// A Pointer is an address in a domain, which only that domain can follow. It goes stale at a
// rollback. The zero value is null.
type Pointer struct {
	raw C.cofferdam_ptr
}

// IsNull reports whether p is null.
func (p Pointer) IsNull() bool { return p.raw.address == 0 }

// Add returns the pointer that many bytes further on.
func (p Pointer) Add(bytes int) Pointer {
	p.raw.address += C.uint64_t(bytes)
	return p
}

// A Value is what a function has returned. It can be passed on as an argument.
type Value struct {
	kind         C.cofferdam_kind
	word, origin C.uint64_t
}

// Int returns a number, converted as in C.
func (v Value) Int() int64 {
	if v.kind == C.COFFERDAM_FLOAT {
		return int64(v.Float())
	}
	return int64(v.word)
}

// Uint returns a number, converted as in C.
func (v Value) Uint() uint64 {
	if v.kind == C.COFFERDAM_FLOAT {
		return uint64(v.Float())
	}
	return uint64(v.word)
}

// Float returns a number, converted as in C.
func (v Value) Float() float64 {
	switch v.kind {
	case C.COFFERDAM_FLOAT:
		return math.Float64frombits(uint64(v.word))
	case C.COFFERDAM_INT:
		return float64(int64(v.word))
	}
	return float64(v.word)
}

// Pointer returns a pointer. If the result is a number, no domain accepts it.
func (v Value) Pointer() Pointer { return Pointer{C.cofferdam_ptr{address: v.word, origin: v.origin}} }

// pass fills in an argument. If that refers to Go's memory, it pins it.
func pass(to *C.argument, given any, isConst bool, pinner *runtime.Pinner) error {
	number := func(kind C.cofferdam_kind, word uint64) {
		to.copy, to.kind, to.word, to.origin = C.NO_COPY, kind, C.uint64_t(word), 0
	}
	memory := func(data unsafe.Pointer, size uintptr, isReadOnly bool) {
		number(C.COFFERDAM_POINTER, 0)
		if data != nil {
			pinner.Pin(data)
			to.copy, to.data, to.size = C.COPY_IN_AND_BACK, C.uintptr_t(uintptr(data)), C.size_t(size)
			if isReadOnly {
				to.copy = C.COPY_IN
			}
		}
	}
	switch given := given.(type) {
	case int:
		number(C.COFFERDAM_INT, uint64(given))
		return nil
	case nil:
		number(C.COFFERDAM_POINTER, 0)
		return nil
	case Pointer:
		number(C.COFFERDAM_POINTER, uint64(given.raw.address))
		to.origin = given.raw.origin
		return nil
	case Value:
		number(given.kind, uint64(given.word))
		to.origin = given.origin
		return nil
	}
	switch value := reflect.ValueOf(given); {
	case value.CanInt():
		number(C.COFFERDAM_INT, uint64(value.Int()))
	case value.CanUint():
		number(C.COFFERDAM_UINT, value.Uint())
	case value.CanFloat():
		number(C.COFFERDAM_FLOAT, math.Float64bits(value.Float()))
	case value.Kind() == reflect.Bool && value.Bool():
		number(C.COFFERDAM_UINT, 1)
	case value.Kind() == reflect.Bool:
		number(C.COFFERDAM_UINT, 0)
	case value.Kind() == reflect.String:
		text := make([]byte, value.Len()+1)
		copy(text, value.String())
		memory(unsafe.Pointer(&text[0]), uintptr(len(text)), true)
	case value.Kind() == reflect.Slice && isPlain(value.Type().Elem()):
		memory(value.UnsafePointer(), uintptr(value.Len())*value.Type().Elem().Size(), isConst)
	case value.Kind() == reflect.Pointer && isPlain(value.Type().Elem()):
		memory(value.UnsafePointer(), value.Type().Elem().Size(), isConst)
	default:
		return invalid("a %s cannot be passed: use a number, a string, a Pointer, or a slice of or a pointer to "+
			"sized numbers such as int32", value.Type())
	}
	return nil
}

// isPlain reports whether any bytes make a valid value of the type. It leaves int and uint out,
// which are twice the size of C's.
func isPlain(t reflect.Type) bool {
	switch t.Kind() {
	case reflect.Int8, reflect.Int16, reflect.Int32, reflect.Int64, reflect.Float32, reflect.Float64,
		reflect.Uint8, reflect.Uint16, reflect.Uint32, reflect.Uint64, reflect.Uintptr:
		return true
	case reflect.Array:
		return isPlain(t.Elem())
	case reflect.Struct:
		for index := range t.NumField() {
			if !isPlain(t.Field(index).Type) {
				return false
			}
		}
		return t != reflect.TypeFor[Pointer]() && t != reflect.TypeFor[Value]()
	}
	return false
}
