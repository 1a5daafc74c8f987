"""Code that is written for ctypes. Each test runs on ctypes itself too, to show that it is."""

import ctypes
import errno
import gc
import zlib
from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    byref,
    c_byte,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_long,
    c_longdouble,
    c_longlong,
    c_size_t,
    c_ubyte,
    c_uint,
    c_ulong,
    c_ushort,
    c_void_p,
    cast,
    create_string_buffer,
    pointer,
    sizeof,
)

import numpy as np
import pytest


@pytest.fixture(params=["ctypes", "cofferdam"])
def load(request, load):
    return ctypes.CDLL if request.param == "ctypes" else load


def declare(function, restype, *argtypes):
    function.restype, function.argtypes = restype, argtypes
    return function


class Point(Structure):
    _fields_ = [("x", c_double), ("y", c_int)]


class Large(Structure):
    _fields_ = [("words", c_long * 5), ("name", c_char_p)]


class Node(Structure):
    pass


Node._fields_ = [("value", c_int), ("next", POINTER(Node))]


class Stream(Structure):
    _fields_ = [
        ("next_in", POINTER(c_ubyte)),
        ("avail_in", c_uint),
        ("total_in", c_ulong),
        ("next_out", POINTER(c_ubyte)),
        ("avail_out", c_uint),
        ("total_out", c_ulong),
        ("msg", c_char_p),
        *[(name, c_void_p) for name in ("state", "zalloc", "zfree", "opaque")],
        ("data_type", c_int),
        ("adler", c_ulong),
        ("reserved", c_ulong),
    ]


def test_numbers(lib):
    add = declare(lib.add, c_longlong, c_byte, c_ushort, c_int, c_longlong)
    assert add(-1, 65535, -2, 1 << 40) == (1 << 40) + 65532
    assert add(255, 1 << 16, c_int(0), 0) == -1
    assert declare(lib.scale, c_double, c_float, c_double, c_longdouble)(0.5, 3, 4) == 6
    assert declare(lib.ninth, c_long, *[c_long] * 9)(*range(1, 10)) == 936


def test_wrong_arguments_raise_what_ctypes_raises(lib):
    declare(lib.add, c_longlong, c_byte, c_ushort, c_int, c_longlong)
    with pytest.raises(ctypes.ArgumentError, match="argument 3"):
        lib.add(1, 2, "three", 4)
    with pytest.raises(TypeError, match="at least 4 arguments"):
        lib.add(1)
    with pytest.raises(AttributeError, match="undefined symbol: absent"):
        lib.absent()


def test_strings(load, lib):
    libc = load("libc.so.6")
    assert declare(libc.strchr, c_char_p, c_char_p, c_int)(b"key=value", ord("=")) == b"=value"
    assert libc.strchr(b"key", ord("=")) is None
    assert lib.wide_length("d\u00e4m\U0001f600") == 4
    buffer = create_string_buffer(b"coffer", 16)
    libc.strcat(buffer, b"dam")
    assert buffer.value == b"cofferdam"


def test_variadic_calls(load, lib):
    buffer = create_string_buffer(32)
    assert load("libc.so.6").snprintf(buffer, 32, b"%s %d %.1f", b"a", -2, c_double(0.5)) == 8
    assert buffer.value == b"a -2 0.5"
    assert declare(lib.total, c_double, c_int)(10, *map(c_double, range(10))) == 45


def test_byref_pointers_and_arrays(lib):
    quotient, remainder = c_int(), c_int()
    lib.divide(17, 5, byref(quotient), pointer(remainder))
    assert (quotient.value, remainder.value) == (3, 2)
    numbers = (c_int * 4)(1, 2, 3, 4)
    declare(lib.reverse, None, POINTER(c_int), c_int)(numbers, 4)
    lib.reverse(cast(byref(numbers, sizeof(c_int)), POINTER(c_int)), 2)
    assert list(numbers) == [4, 2, 3, 1]


def test_numpy_arrays(lib):
    numbers = np.arange(4, dtype=np.int32)
    declare(lib.reverse, None, np.ctypeslib.ndpointer(np.int32), c_int)(numbers, 4)
    assert list(numbers) == [3, 2, 1, 0]
    declare(lib.reverse, None, POINTER(c_int), c_int)(numbers.ctypes.data_as(POINTER(c_int)), 2)
    declare(lib.reverse, None, c_void_p, c_int)(numbers[2:].ctypes.data, 2)
    assert list(numbers) == [2, 3, 0, 1]


def test_structures_by_value(lib):
    point = declare(lib.mirror, Point, Point)(Point(1.5, 2))
    assert (point.x, point.y) == (-1.5, -2)
    large = declare(lib.rename_large, Large, Large)(Large((1, 2), b"four"))
    assert (list(large.words), large.name) == ([1, 2, 0, 0, 4], b"hello")


def test_pointer_fields_are_followed_both_ways(lib):
    last = Node(2)
    first = Node(1, pointer(last))
    assert lib.double_list(byref(first)) == 6
    assert (first.value, last.value) == (2, 4)
    assert ctypes.addressof(first.next.contents) == ctypes.addressof(last)

    made = declare(lib.make_list, POINTER(Node), c_int)(2)
    assert (made[0].value, made.contents.next.contents.value) == (2, 1)
    assert not made.contents.next.contents.next
    made.contents.value = 10
    assert lib.double_list(made) == 22


def test_handles_go_back_in(load):
    libc = load("libc.so.6")
    block = declare(libc.strdup, c_void_p, c_char_p)(b"handle")
    assert declare(libc.strlen, c_size_t, c_void_p)(block) == 6
    ctypes.memmove(block, b"c", 1)
    assert ctypes.string_at(block) == cast(block, c_char_p).value == b"candle"
    assert libc.strlen(block + 2) == 4
    declare(libc.free, None, c_void_p)(block)


def test_an_object_keeps_its_address(lib):
    buffer, other = create_string_buffer(8), create_string_buffer(8)
    declare(lib.address_of, c_size_t, c_void_p)
    assert lib.address_of(buffer) != lib.address_of(other)
    assert lib.address_of(buffer) == lib.address_of(byref(buffer, 3)) - 3
    assert declare(lib.same, c_void_p, c_void_p)(buffer) == ctypes.addressof(buffer)


def test_variables_and_function_pointers(lib):
    counter = c_int.in_dll(lib, "counter")
    counter.value = 41
    assert declare(lib.counter_function, CFUNCTYPE(c_int))()() == 42
    assert counter.value == 42
    assert c_char_p.in_dll(lib, "greeting").value == b"hello"


def test_callbacks_read_their_arguments(load, lib):
    @CFUNCTYPE(c_int, c_char_p, POINTER(Point))
    def visitor(name, point):
        return len(name) + point[0].y + int(lib.add(1, 1, 1, c_longlong(1)))

    assert lib.visit(visitor) == 11
    numbers = (c_int * 5)(5, 1, 4, 2, 3)
    compare = CFUNCTYPE(c_int, POINTER(c_int), POINTER(c_int))(lambda a, b: a[0] - b[0])
    load("libc.so.6").qsort(numbers, 5, sizeof(c_int), compare)
    assert list(numbers) == [1, 2, 3, 4, 5]


def test_errcheck_and_errno(load, guest):
    def check(result, function, args):
        raise OSError(ctypes.get_errno(), f"{function.__name__}{args} gave {result}")

    lib = load(guest, use_errno=True)
    lib.fail_with.errcheck = check
    ctypes.set_errno(1)
    with pytest.raises(FileNotFoundError, match=r"fail_with\(1,\) gave -1"):
        lib.fail_with(errno.ENOENT - 1)


def test_a_prototype_can_name_its_function(load, guest):
    fail_with = CFUNCTYPE(c_int, c_int, use_errno=True)(
        ("fail_with", load(guest, ctypes.RTLD_LOCAL))
    )
    count = cast(load(guest).count, CFUNCTYPE(c_int))
    greeting = c_char_p.in_dll(load(guest), "greeting")
    gc.collect()
    ctypes.set_errno(2)
    assert (fail_with(3), ctypes.get_errno()) == (-1, 5)
    assert count() > 0 and greeting.value == b"hello"


def test_paramflags(lib):
    prototype = CFUNCTYPE(None, c_int, c_int, POINTER(c_int), POINTER(c_int))
    divide = prototype(("divide", lib), ((1, "a"), (1, "b", 10), (2, "quotient"), (2, "remainder")))
    assert [divide(17, 5), divide(b=4, a=9), divide(42)] == [(3, 2), (2, 1), (4, 2)]
    with pytest.raises(TypeError, match="required argument 'a' missing"):
        divide()
    with pytest.raises(TypeError, match=r"exactly 2 arguments \(3 given"):
        divide(1, 2, 3)
    with pytest.raises(ValueError, match="same length"):
        prototype(("divide", lib), ((1, "a"),))
    divide.errcheck = lambda result, function, args: args[3].value
    assert divide(17, 5) == 2


def test_a_callback_has_the_librarys_errno(lib):
    double = CFUNCTYPE(None, use_errno=True)(lambda: ctypes.set_errno(2 * ctypes.get_errno()))
    ctypes.set_errno(1)
    assert (lib.errno_around(21, double), ctypes.get_errno()) == (42, 1)


def test_the_librarys_strings_can_be_stored_and_read(load):
    libc = load("libc.so.6")
    narrow = declare(libc.strdup, c_void_p, c_char_p)(b"weir")
    wide = declare(libc.wcsdup, c_void_p, ctypes.c_wchar_p)("\u6c34")
    large, array = Large(name=narrow), (c_char_p * 2)(None, cast(narrow, c_char_p))
    ctypes.memset(narrow, np.uint8(ord("h")), np.int64(1))
    assert (large.name, array[:], (ctypes.c_wchar_p * 1)(wide)[0]) == (
        b"heir",
        [None, b"heir"],
        "\u6c34",
    )
    assert ctypes.string_at(narrow, c_int(2)) == b"he"


@pytest.mark.skipif(not hasattr(ctypes, "c_double_complex"), reason="it needs Python 3.14")
@pytest.mark.parametrize(
    ("name", "kind"), [("conjf", "float"), ("conj", "double"), ("conjl", "longdouble")]
)
def test_complex_numbers(load, name, kind):
    ctype = getattr(ctypes, f"c_{kind}_complex")
    conjugate = declare(load("libm.so.6")[name], ctype, ctype)
    assert [conjugate(1.5 + 2j), conjugate(3), conjugate(ctype(-1j))] == [1.5 - 2j, 3, 1j]


@pytest.mark.skipif(not hasattr(ctypes, "c_double_complex"), reason="it needs Python 3.14")
def test_a_callback_returns_a_complex_long_double(load, compile_library):
    source = "double imaginary(long double _Complex f(void)) { return __imag__ f(); }"
    imaginary = declare(load(compile_library("parts.so", source)).imaginary, c_double)
    assert imaginary(CFUNCTYPE(ctypes.c_longdouble_complex)(lambda: 1 + 2j)) == 2


def test_a_streaming_z_stream(load):
    libz, stream = load("libz.so.1"), Stream()
    data = b"".join(b"line %d\n" % number for number in range(5000))
    packed, room, output = zlib.compress(data), (c_ubyte * 1000)(), b""
    version = declare(libz.zlibVersion, c_char_p)()
    assert libz.inflateInit_(byref(stream), version, sizeof(stream)) == 0
    for start in range(0, len(packed), 700):
        piece = packed[start : start + 700]
        stream.next_in, stream.avail_in = cast(piece, POINTER(c_ubyte)), len(piece)
        while True:
            stream.next_out, stream.avail_out = room, len(room)
            status = libz.inflate(byref(stream), 0)
            written = cast(stream.next_out, c_void_p).value - ctypes.addressof(room)
            assert written == len(room) - stream.avail_out
            output += bytes(room[:written])
            if stream.avail_out:
                break
    assert (status, output, stream.total_out) == (1, data, len(data))

    libz.inflateReset(byref(stream))
    stream.next_in, stream.avail_in = cast(b"rubbish", POINTER(c_ubyte)), 7
    assert (libz.inflate(byref(stream), 0), stream.msg) == (-3, b"incorrect header check")
    assert libz.inflateEnd(byref(stream)) == 0


def test_sqlite(load):
    sqlite, database, rows = load("libsqlite3.so.0"), c_void_p(), []

    @CFUNCTYPE(c_int, c_void_p, c_int, POINTER(c_char_p), POINTER(c_char_p))
    def collect(context, count, values, names):
        rows.append((context, dict(zip(names[:count], values[:count], strict=True))))
        return 0

    assert sqlite.sqlite3_open(b":memory:", byref(database)) == 0
    query = b"select 6 * 7 as answer, null as absent"
    assert sqlite.sqlite3_exec(database, query, collect, c_void_p(12345), None) == 0
    assert rows == [(12345, {b"answer": b"42", b"absent": None})]
    message = c_char_p()
    assert sqlite.sqlite3_exec(database, b"oops", None, None, byref(message)) == 1
    assert b"syntax error" in message.value
    sqlite.sqlite3_free(message)
    assert sqlite.sqlite3_close(database) == 0
