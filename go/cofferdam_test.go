package cofferdam_test

import (
	"bytes"
	"context"
	"errors"
	"hash/crc32"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"cofferdam"
)

var background = context.Background()

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// zlib links the C library, so it serves for both.
type fixture struct {
	*cofferdam.Library
	*cofferdam.Domain
}

func open(t *testing.T, options cofferdam.Options) fixture {
	options.Engine = os.Getenv("COFFERDAM_TEST_ENGINE")
	library := must(cofferdam.Open("libz.so.1", &options))
	domain := must(library.NewDomain())
	t.Cleanup(func() { domain.Close(); library.Close() })
	return fixture{library, domain}
}

func (f fixture) call(name, signature string, arguments ...any) (cofferdam.Value, error) {
	return f.Call(background, must(f.Func(name, signature)), arguments...)
}

func expect(t *testing.T, err, target error, words string) {
	t.Helper()
	if !errors.Is(err, target) || !strings.Contains(err.Error(), words) {
		t.Fatalf("expected %v with %q, got %v", target, words, err)
	}
}

func equal[T comparable](t *testing.T, got, wanted T) {
	t.Helper()
	if got != wanted {
		t.Fatalf("expected %v, got %v", wanted, got)
	}
}

const checksum = "unsigned long (unsigned long, const void *, unsigned)"

func TestSlicesStringsAndNumbersCross(t *testing.T) {
	f := open(t, cofferdam.Options{})
	const codec = "int (void *, unsigned long *, const void *, unsigned long)"
	text, packed, unpacked := strings.Repeat("dam\x00", 500), make([]byte, 100), make([]byte, 2000)
	packedSize, size := uint64(len(packed)), uint64(len(unpacked))
	must(f.call("compress", codec, packed, &packedSize, text, len(text)))
	must(f.call("uncompress", codec, unpacked, &size, packed[:packedSize], packedSize))
	equal(t, string(unpacked), text)

	equal(t, must(f.call("crc32", checksum, 7, []byte{}, 0)).Uint(), 7)
	equal(t, must(f.call("crc32", checksum, 7, []byte(nil), 0)).Uint(), 0)
	equal(t, must(f.call("atoi", "int (const char *)", "-42")).Int(), -42)
	equal(t, must(f.call("ldexp", "double (double, int)", float32(1.5), true)).Float(), 3)
	line := make([]byte, 6)
	must(f.call("snprintf", "int (char *, size_t, const char *, ..., int, double)", line, 6, "%d %.1f", int8(4), 0.5))
	equal(t, string(line), "4 0.5\x00")
	pairs := []struct{ a, b uint16 }{{1, 2}, {3, 4}}
	must(f.call("memset", "void *(void *, int, size_t)", pairs, 0, 6))
	equal(t, pairs[1].a+pairs[1].b, 4)
}

func TestOnlyWhatIsNotConstIsCopiedBack(t *testing.T) {
	f := open(t, cofferdam.Options{})
	for parameter, wanted := range map[string]byte{
		"void *": 1, "char *const p": 1, "const char **": 1, "char p[]": 1,
		"const void *": 0, "char const *restrict p": 0, "char *const *": 0, "const char p[]": 0,
	} {
		data := []byte{0}
		must(f.call("memset", "void *memset("+parameter+", int, size_t, void (*)(const int *, int));", data, 1, 1, nil))
		if data[0] != wanted {
			t.Errorf("%s: got %d", parameter, data[0])
		}
	}
}

func TestARollbackReturnsToTheLastCommit(t *testing.T) {
	f := open(t, cofferdam.Options{})
	must(f.call("rand", "int (void)"))
	equal(t, f.Commit(), nil)
	second := must(f.call("rand", "int (void)")).Int()
	equal(t, f.Rollback(), nil)
	equal(t, must(f.call("rand", "int (void)")).Int(), second)
}

func TestPointersAreFollowedThroughTheirDomain(t *testing.T) {
	f := open(t, cofferdam.Options{})
	text := must(f.Alloc(8))
	equal(t, f.Write(text, []byte("12dam")), nil)
	var end uintptr
	equal(t, must(f.call("strtol", "long (const char *, char **, int)", text, &end, 10)).Int(), 12)
	equal(t, must(f.ReadString(must(f.Pointer(end)))), "dam")
	equal(t, must(f.Address(text.Add(2))), end)
	equal(t, f.Checkpoint(), nil)
	copied := must(f.call("strdup", "char *(const char *)", text))
	equal(t, must(f.call("strlen", "size_t (const char *)", copied)).Int(), 5)
	equal(t, f.Rollback(), nil)
	expect(t, f.Read(copied.Pointer(), make([]byte, 1)), cofferdam.ErrBadPointer, "")
	equal(t, f.Free(text), nil)
}

func TestAFailureIsAnErrorAndWritesNothingBack(t *testing.T) {
	f := open(t, cofferdam.Options{})
	secret := filepath.Join(t.TempDir(), "secret")
	equal(t, os.WriteFile(secret, nil, 0o600), nil)
	data := []byte("mine")
	_, crash := f.call("memcpy", "void *(void *, const void *, size_t)", data, nil, 4)
	_, refused := f.call("access", "int (const char *, int)", secret, 0)
	_, exited := f.call("exit", "void (int)", 3)
	expect(t, crash, cofferdam.ErrBadRead, "bad read of 0x0")
	expect(t, refused, cofferdam.ErrRefused, secret)
	equal(t, exited.(*cofferdam.Error).ExitStatus, 3)
	equal(t, string(data), "mine")
	equal(t, len(crash.(*cofferdam.Error).Fingerprint()), 16)
	equal(t, strings.Contains(refused.(*cofferdam.Error).Report(), "\nfingerprint: "), true)
	counters := must(f.Counters())
	equal(t, [4]uint64{counters.Calls, counters.Refusals, counters.Failures[cofferdam.ErrExited], counters.Domains}, [4]uint64{3, 1, 1, 1})

	granted := open(t, cofferdam.Options{Read: []string{secret}, Env: map[string]string{"A": "b"}})
	equal(t, must(granted.call("access", "int (const char *, int)", secret, 0)).Int(), 0)
	equal(t, must(granted.ReadString(must(granted.call("getenv", "char *(const char *)", "A")).Pointer())), "b")
}

func TestMistakesNameTheirFix(t *testing.T) {
	f := open(t, cofferdam.Options{})
	for _, bad := range []any{[]int{1}, []string{"x"}, &[]byte{}, struct{}{}, []cofferdam.Pointer{{}}, []bool{true}} {
		_, err := f.call("strlen", "size_t (const char *)", bad)
		expect(t, err, cofferdam.ErrInvalidInput, "cannot be passed")
	}
	_, err := f.call("crc32", checksum, 0)
	expect(t, err, cofferdam.ErrInvalidInput, "3 arguments, not 1")
	_, err = f.call("crc32", checksum, 0, 8, 5)
	expect(t, err, cofferdam.ErrInvalidInput, "")
	_, err = f.Func("div", "struct { int q, r; } (int, int)")
	expect(t, err, cofferdam.ErrInvalidInput, "wrapper")
	_, err = f.Func("crc32\x00", checksum)
	expect(t, err, cofferdam.ErrInvalidInput, "NUL")
	_, err = cofferdam.Open("libnone.so", nil)
	expect(t, err, cofferdam.ErrNotFound, "libnone.so")
	f.Domain.Close()
	_, err = f.call("rand", "int (void)")
	expect(t, err, cofferdam.ErrClosed, "closed")
}

func TestAContextEndsItsCallAndNoOther(t *testing.T) {
	f := open(t, cofferdam.Options{})
	pause, rand := must(f.Func("sleep", "unsigned (unsigned)")), must(f.Func("rand", "int ()"))
	ctx, cancel := context.WithTimeout(background, 20*time.Millisecond)
	defer cancel()
	_, err := f.Call(ctx, pause, 1000)
	expect(t, err, context.DeadlineExceeded, "")
	must(f.call("usleep", "int (unsigned)", 40_000))

	ctx, cancel = context.WithCancel(background)
	time.AfterFunc(10*time.Millisecond, cancel)
	_, err = f.Call(ctx, pause, 1000)
	expect(t, err, context.Canceled, "")
	for range 50 {
		ctx, cancel := context.WithCancel(background)
		go cancel()
		if _, err := f.Call(ctx, rand); err != nil {
			expect(t, err, context.Canceled, "")
		}
		must(f.Call(background, rand))
	}

	policy := filepath.Join(t.TempDir(), "policy.toml")
	equal(t, os.WriteFile(policy, []byte("timeout = '20ms'"), 0o600), nil)
	f = open(t, cofferdam.Options{PolicyFile: policy})
	ctx, cancel = context.WithTimeout(background, time.Hour)
	defer cancel()
	_, err = f.Call(ctx, must(f.Func("sleep", "unsigned (unsigned)")), 1000)
	expect(t, err, cofferdam.ErrTimeout, "after 20ms")
}

func TestAContextEndsTheWaitBehindAnotherCall(t *testing.T) {
	f := open(t, cofferdam.Options{})
	pause, rand := must(f.Func("sleep", "unsigned (unsigned)")), must(f.Func("rand", "int ()"))
	long, cancel := context.WithCancel(background)
	ended := make(chan error)
	go func() {
		_, err := f.Call(long, pause, 1000)
		ended <- err
	}()
	// A call that never got its turn has the context's own error.
	for err := error(nil); err != context.DeadlineExceeded; {
		short, stop := context.WithTimeout(background, 50*time.Millisecond)
		_, err = f.Call(short, rand)
		stop()
	}
	cancel()
	expect(t, <-ended, context.Canceled, "")
	must(f.Call(background, rand))
}

func TestGoroutinesShareAPool(t *testing.T) {
	f := open(t, cofferdam.Options{})
	crc, rand, seed := must(f.Func("crc32", checksum)), must(f.Func("rand", "int ()")), must(f.Func("srand", "void (unsigned)"))
	setUp := func(ctx context.Context, domain *cofferdam.Domain) error {
		_, err := domain.Call(ctx, seed, 7)
		return err
	}
	equal(t, setUp(background, f.Domain), nil)
	first, pool := must(f.Call(background, rand)).Int(), must(f.NewPool(3, setUp))
	var all sync.WaitGroup
	for number := range 8 {
		all.Add(1)
		go func() {
			defer all.Done()
			data := bytes.Repeat([]byte{byte(number)}, 1000)
			for range 10 {
				_, crash := pool.Call(background, crc, 0, data, 1<<30)
				sum := must(pool.Call(background, crc, 0, data, len(data))).Uint()
				if !errors.Is(crash, cofferdam.ErrBadRead) || sum != uint64(crc32.ChecksumIEEE(data)) ||
					must(pool.Call(background, rand)).Int() != first {
					t.Errorf("got %v and %x", crash, sum)
				}
			}
		}()
	}
	all.Wait()
	equal(t, slices.Contains([]uint64{2, 3, 4}, must(f.Counters()).Domains), true)
	pool.Close()
	equal(t, must(f.Counters()).Domains, 1)
	_, err := pool.Call(background, rand)
	expect(t, err, cofferdam.ErrClosed, "pool")
}

func TestALentDomainGoesBack(t *testing.T) {
	pool := must(open(t, cofferdam.Options{}).NewPool(1, nil))
	defer pool.Close()
	var kept *cofferdam.Domain
	func() {
		defer func() { equal(t, recover(), any("on purpose")) }()
		pool.Do(background, func(domain *cofferdam.Domain) error {
			kept = domain
			expect(t, domain.Checkpoint(), cofferdam.ErrInvalidInput, "set-up")
			ctx, cancel := context.WithTimeout(background, time.Millisecond)
			defer cancel()
			expect(t, pool.Do(ctx, nil), context.DeadlineExceeded, "")
			panic("on purpose")
		})
	}()
	expect(t, kept.Rollback(), cofferdam.ErrClosed, "only inside Do")
	equal(t, pool.Do(background, (*cofferdam.Domain).Rollback), nil)
}
