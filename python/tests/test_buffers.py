"""Buffers that a library keeps, slices, and objects that cannot be written to."""

import ctypes
import mmap
import random
import time
from ctypes import CFUNCTYPE, POINTER, Structure, c_char, c_long, c_void_p, create_string_buffer

import numpy as np
import pytest

import cofferdam


@pytest.fixture(params=["ctypes", "cofferdam"])
def either(request, guest, lib):
    """A test that takes this passes on ctypes too."""
    return ctypes.CDLL(guest) if request.param == "ctypes" else lib


def pointer(array):
    return array.ctypes.data_as(c_void_p)


def provoke_a_search(lib):
    large = create_string_buffer(8 << 20)
    lib.byte_at(large, c_long(0))
    for _ in range(12):
        lib.count()


@pytest.mark.parametrize("size", [1, 100_000])
def test_a_kept_buffer_is_the_same_on_both_sides(either, size):
    buffer = create_string_buffer(size)
    either.keep(buffer)
    for byte in 1, 2:
        either.write_kept(byte)
        assert buffer[0] == bytes([byte])
        buffer[0] = 10 * byte
        assert either.read_kept() == 10 * byte
        provoke_a_search(either)


def test_an_address_is_found_wherever_it_is_kept(either):
    odd, inner, threads, state = (create_string_buffer(size) for size in (1, 1, 1, 20_000))
    either.keep_oddly(odd)
    either.keep_in(state, inner)
    either.start_worker(threads)
    provoke_a_search(either)
    either.write_oddly(ord("o"))
    either.write_in(state, ord("i"))
    either.finish_worker()
    assert odd.raw + inner.raw + threads.raw == b"oiw"


def test_a_disguised_address_must_be_shared(lib):
    buffer = create_string_buffer(1)
    lib.keep_disguised(buffer)
    cofferdam.share(lib, buffer)
    provoke_a_search(lib)
    lib.write_disguised(ord("x"))
    assert buffer.raw == b"x"


def test_a_kept_struct_can_be_pointed_elsewhere(either):
    class Holder(Structure):
        _fields_ = [("bytes", POINTER(c_char))]

    holder = Holder()
    either.keep(ctypes.byref(holder))
    for byte in b"abc":
        holder.bytes = create_string_buffer(bytes([byte]))
        assert either.read_through_kept() == byte
        provoke_a_search(either)


def test_a_kept_slice_outlives_its_object(either):
    array = np.zeros(200_000, np.uint8)
    either.keep(pointer(array[150_000:]))
    for _ in range(200):
        either.byte_at(pointer(array[:1]), c_long(0))
    provoke_a_search(either)
    either.write_kept(7)
    assert array.nonzero()[0].tolist() == [150_000]


def test_a_buffer_that_was_kept_at_the_checkpoint_still_is(load, guest):
    buffer = create_string_buffer(b"a", 1)
    lib = load(guest, init=lambda lib: lib.keep(buffer))
    lib.write_kept(ord("b"))
    with pytest.raises(cofferdam.Fault):
        lib.crash(None)
    assert lib.read_kept() == ord("b")
    lib.write_kept(ord("a"))
    assert buffer.raw == b"a"


def test_buffers_that_are_not_kept_stop_costing_time(lib):
    def fastest_call():
        def timed():
            start = time.perf_counter()
            lib.count()
            return time.perf_counter() - start

        return min(timed() for _ in range(50))

    before, buffer = fastest_call(), create_string_buffer(8 << 20)
    lib.put_byte(buffer, c_long(0), 1)
    assert fastest_call() < 10 * before + 100e-6


@pytest.mark.parametrize("size", [1, 100_000])
def test_a_callback_has_a_kept_buffer_as_the_library_does(either, size):
    array = np.zeros(size, np.uint8)

    @CFUNCTYPE(ctypes.c_int)
    def callback():
        seen = int(array[0])
        provoke_a_search(either)
        array[0] = 20
        either.write_kept(either.read_kept() + 1)
        return seen

    either.keep(pointer(array))
    assert (either.around(callback), array[0]) == (121, 21)


def test_a_callback_has_an_argument_as_the_library_does(either):
    array = np.zeros(10_000, np.uint8)
    add_up = CFUNCTYPE(None)(lambda: array.put(1, array[0] + array[1]))
    assert either.repeat(pointer(array), 4, add_up) == 10


def test_what_a_failed_call_showed_its_callback_is_taken_back(lib):
    array, seen = np.zeros(2, np.uint8), []
    with pytest.raises(ZeroDivisionError):
        lib.repeat(
            pointer(array), 3, CFUNCTYPE(None)(lambda: seen.append(1 // (2 - int(array[0]))))
        )
    assert (seen, array[0]) == ([1], 0)


@pytest.mark.parametrize("size", [64, 1 << 20])
@pytest.mark.parametrize(
    "make", [bytearray, create_string_buffer, lambda size: mmap.mmap(-1, size)]
)
def test_slices_keep_their_distance_and_overlap(either, make, size):
    buffer = make(size)
    first, last = ((c_char * 4).from_buffer(buffer, at) for at in (3, size - 4))
    assert either.between(first, last) == size - 7
    array = np.frombuffer(buffer, np.uint8)
    array[:6] = 1
    source = array[:5]
    source.flags.writeable = False
    either.accumulate(pointer(source), pointer(array[1:6]), 5)
    assert array[:7].tolist() == [1, 2, 3, 4, 5, 6, 0]


@pytest.mark.parametrize("size", [64, 1 << 20])
def test_the_library_sees_nothing_outside_its_slices(lib, size):
    array = np.full(size, 9, np.uint8)
    middle = pointer(array[8:16])
    assert [lib.byte_at(middle, c_long(at)) for at in (-1, 0, 7, 8)] == [0, 9, 9, 0]
    lib.put_byte(middle, c_long(8), 1)
    assert set(array) == {9}


def test_a_slice_costs_only_its_own_memory(load, guest):
    lib, array = load(guest, memory="32M"), np.zeros(64 << 20, np.uint8)
    for start in range(0, len(array), 1 << 19):
        lib.put_byte(pointer(array[start : start + (1 << 19)]), c_long(5), 1)
    assert array[5 :: 1 << 19].all()


def test_slices_too_far_apart_are_an_error(lib):
    array = np.frombuffer(mmap.mmap(-1, 5 << 30, mmap.MAP_PRIVATE | 0x4000), np.uint8)  # NORESERVE
    first, near, far = (pointer(array[at : at + 1]) for at in (0, 1 << 20, 9 << 29))
    assert (lib.between(first, near), lib.byte_at(far, c_long(0))) == (1 << 20, 0)
    with pytest.raises(cofferdam.Unsupported, match="copy"):
        lib.between(first, far)


def test_a_result_that_points_into_an_old_slice_undoes_no_write(load):
    libc, array = load("libc.so.6"), np.zeros(8, np.uint8)
    libc.mempcpy.restype, old = c_void_p, array[2:]
    libc.strlen(pointer(old))
    libc.strlen(large := create_string_buffer(8 << 20))
    for _ in range(12):
        libc.abs(len(large))
    assert libc.mempcpy(pointer(array[1:5]), b"abcd", 4) == old.ctypes.data + 3
    assert bytes(array) == b"\0abcd\0\0\0"


def test_a_buffer_from_an_earlier_call_can_be_resized_during_this_one(either):
    data = bytearray(4)
    either.byte_at((c_char * 4).from_buffer(data), c_long(0))
    either.repeat(create_string_buffer(2), 2, CFUNCTYPE(None)(lambda: data.extend(bytes(5000))))
    assert len(data) == 10_004


@pytest.mark.parametrize("size", [40, 300_000])
def test_any_use_of_slices_gives_the_native_answer(lib, guest, size):
    def play(lib):
        choices, array, held, seen = random.Random(size), np.zeros(size, np.uint8), {}, []
        starts = [*range(8), *range(size - 16, size - 8)]
        views = [array[start : start + 8] for start in starts]
        for step in range(1500):
            start, other, slot = choices.choice(starts), choices.choice(views), choices.randrange(4)
            match choices.randrange(6):
                case 0:
                    held[slot] = choices.randint(1, 8)
                    lib.hold(slot, pointer(array[start : start + held[slot]]))
                case 1 | 2 if slot in held:
                    seen.append(lib.bump(slot, choices.randrange(held[slot])))
                case 3:
                    lib.accumulate(pointer(other), pointer(array[start : start + 8]), 8)
                case 4:
                    array[start : start + 8] = choices.randrange(2)
                case _:
                    seen.append(lib.byte_at(pointer(other if step < 1200 else array), c_long(3)))
            seen.append(bytes(array[:16]) + bytes(array[-16:]))
        return seen

    assert play(lib) == play(ctypes.CDLL(guest))


@pytest.mark.parametrize("size", [8, 1 << 20])
@pytest.mark.parametrize("reads", [0, 3])
@pytest.mark.parametrize(
    "wrap", [bytes, ctypes.c_char_p, lambda it: pointer(np.frombuffer(it, np.uint8)[1:])]
)
def test_a_write_into_bytes_is_an_error(lib, size, reads, wrap):
    data = bytes(size)
    argument = wrap(data)
    for index in 0, size // 2, size - 2:
        assert sum(lib.byte_at(argument, c_long(index)) for _ in range(reads)) == 0
        with pytest.raises(cofferdam.Fault, match="create_string_buffer"):
            lib.put_byte(argument, c_long(index), 1)
    assert (data, lib.count()) == (bytes(size), 1)


def test_a_later_write_into_kept_bytes_is_an_error_too(lib):
    data = bytes(8)
    lib.keep(data)
    provoke_a_search(lib)
    with pytest.raises(cofferdam.Fault, match="create_string_buffer"):
        lib.write_kept(1)
