// Package cofferdam runs unmodified native libraries in isolated domains inside the process.
// A crash, a hang or a stray access becomes an error, and the domain is rolled back.
//
// It uses cgo, and finds libcofferdam with pkg-config. The guide is docs/go.md.
package cofferdam

// #cgo pkg-config: cofferdam
// #include <stdlib.h>
// #include "call.h"
import "C"

import (
	"regexp"
	"strings"
	"time"
	"unsafe"
)

// Options are a library's grants and limits, as in docs/policy.md. The zero value grants nothing.
type Options struct {
	PolicyFile    string   // a policy file, which the other options add to
	Engine        string   // "auto", "translate", "keys" or "process"
	Read, Write   []string // files and directories that the library may read, or also change
	Hide          []string // those that read as missing, instead of failing with ErrRefused
	Presets       []string // any of "system", "fonts", "dns", "certificates" and "users"
	Env           map[string]string
	Timeout       time.Duration // for each call, unless its context's deadline is sooner
	Memory        uint64        // the limit on each domain's writable memory, in bytes
	DiscardOutput bool
	CoreDirectory string // where a crash or a hang writes a core file
}

// A Library has been loaded and frozen. Each of its domains starts from that state.
// It is safe for concurrent use.
type Library struct {
	image *C.cofferdam_image
}

// Open loads a library, which is found as dlopen would find it. options may be nil.
func Open(name string, options *Options) (*Library, error) {
	var policy *C.cofferdam_policy
	if err := check(func() status { return C.cofferdam_policy_new(&policy) }); err != nil {
		return nil, err
	}
	defer C.cofferdam_policy_free(policy)
	if options != nil {
		if err := options.apply(policy); err != nil {
			return nil, err
		}
	}
	library := new(Library)
	open := func(texts []*C.char) status { return C.cofferdam_image_open(texts[0], policy, &library.image) }
	if err := checkWith(open, name); err != nil {
		return nil, err
	}
	return library, nil
}

func (o *Options) apply(policy *C.cofferdam_policy) (err error) {
	set := func(setter func([]*C.char) status, texts ...string) {
		if err == nil {
			err = checkWith(setter, texts...)
		}
	}
	each := func(setter func(*C.char) status, values ...string) {
		for _, value := range values {
			set(func(texts []*C.char) status { return setter(texts[0]) }, value)
		}
	}
	ifGiven := func(setter func(*C.char) status, value string) {
		if value != "" {
			each(setter, value)
		}
	}
	ifGiven(func(path *C.char) status { return C.cofferdam_policy_load(policy, path) }, o.PolicyFile)
	ifGiven(func(name *C.char) status { return C.cofferdam_policy_engine(policy, name) }, o.Engine)
	ifGiven(func(path *C.char) status { return C.cofferdam_policy_core_directory(policy, path) }, o.CoreDirectory)
	each(func(path *C.char) status { return C.cofferdam_policy_read(policy, path) }, o.Read...)
	each(func(path *C.char) status { return C.cofferdam_policy_write(policy, path) }, o.Write...)
	each(func(path *C.char) status { return C.cofferdam_policy_hide(policy, path) }, o.Hide...)
	each(func(name *C.char) status { return C.cofferdam_policy_preset(policy, name) }, o.Presets...)
	for name, value := range o.Env {
		set(func(texts []*C.char) status { return C.cofferdam_policy_env(policy, texts[0], texts[1]) }, name, value)
	}
	if o.Timeout != 0 {
		set(func([]*C.char) status { return C.cofferdam_policy_timeout(policy, C.double(o.Timeout.Seconds())) })
	}
	if o.Memory != 0 {
		set(func([]*C.char) status { return C.cofferdam_policy_memory(policy, C.uint64_t(o.Memory)) })
	}
	if o.DiscardOutput {
		set(func([]*C.char) status { return C.cofferdam_policy_discard_output(policy) })
	}
	return err
}

// Close frees the library. Its domains go on until they are closed, but no more can be made.
func (l *Library) Close() error {
	return check(func() status { return C.cofferdam_image_free(l.image) })
}

// Prepare translates the library now, so that first calls need not.
func (l *Library) Prepare() error {
	return check(func() status { return C.cofferdam_image_prepare(l.image) })
}

// A Func is one of a library's functions, for use in any of that library's domains.
type Func struct {
	raw C.cofferdam_function
	// For each parameter, whether it points to const.
	isConst []bool
}

var (
	byValue       = regexp.MustCompile(`\{|\b(long\s+double|_Complex|complex|__int128)\b[^*,(]*[,()]`)
	parenthesised = regexp.MustCompile(`\([^()]*\)`)
	// The const applies to what the parameter points to if one star, or brackets, follow it.
	pointsToConst = regexp.MustCompile(`\bconst\b[^*]*(\*[^*\[]*|\[[^*]*)$`)
)

// Func finds a function. Its signature is written as in C, with numbers and pointers:
//
//	unsigned long (unsigned long crc, const void *data, unsigned length)
//	int (char *, size_t, const char *, ..., int)    // one for each way that it is called
//
// A wrong signature can crash the library, but not the program.
func (l *Library) Func(name, signature string) (*Func, error) {
	function := new(Func)
	find := func(texts []*C.char) status {
		return C.cofferdam_image_function(l.image, texts[0], texts[1], &function.raw)
	}
	if err := checkWith(find, name, signature); err != nil {
		return nil, err
	}
	if byValue.MatchString(signature) {
		return nil, invalid("%s passes more than numbers and pointers: call a wrapper that takes a pointer", name)
	}
	list := signature[strings.Index(signature, "(")+1 : strings.LastIndex(signature, ")")]
	for parenthesised.MatchString(list) {
		list = parenthesised.ReplaceAllString(list, "*")
	}
	for parameter := range strings.SplitSeq(list[strings.LastIndex(list, "(")+1:], ",") {
		if word := strings.TrimSpace(parameter); word != "" && word != "void" && word != "..." {
			function.isConst = append(function.isConst, pointsToConst.MatchString(parameter))
		}
	}
	if len(function.isConst) > C.MAX_ARGUMENTS {
		return nil, invalid("%s has over %d parameters: call a wrapper with fewer", name, C.MAX_ARGUMENTS)
	}
	return function, nil
}

// Counters say what a library's domains have done, closed ones included. See docs/monitoring.md.
type Counters struct {
	Calls, Faults, Rollbacks, Reloads, Refusals uint64
	Failures                                    map[Kind]uint64 // the faults, by their kind
	Time                                        time.Duration
	Domains, Memory                             uint64 // now
}

// Counters returns the library's counters.
func (l *Library) Counters() (Counters, error) {
	var raw C.cofferdam_metrics
	if err := check(func() status { return C.cofferdam_image_metrics(l.image, &raw) }); err != nil {
		return Counters{}, err
	}
	counters := Counters{
		Calls: uint64(raw.calls), Faults: uint64(raw.faults), Rollbacks: uint64(raw.rollbacks),
		Reloads: uint64(raw.reloads), Refusals: uint64(raw.refusals), Failures: map[Kind]uint64{},
		Time: time.Duration(raw.nanoseconds), Domains: uint64(raw.domains), Memory: uint64(raw.memory),
	}
	for kind, count := range raw.failures {
		if count > 0 {
			counters.Failures[Kind(kind)] = uint64(count)
		}
	}
	return counters, nil
}

// checkWith is check for an operation that takes C strings.
func checkWith(operation func([]*C.char) status, texts ...string) error {
	copies := make([]*C.char, len(texts))
	for index, text := range texts {
		if strings.ContainsRune(text, 0) {
			return invalid("%q has a NUL in it", text)
		}
		copies[index] = C.CString(text)
		defer C.free(unsafe.Pointer(copies[index]))
	}
	return check(func() status { return operation(copies) })
}
