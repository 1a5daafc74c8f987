"""Threads, signals and processes."""

import ctypes
import pickle
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import cofferdam


def test_other_threads_run_during_a_call(load, guest):
    lib, ticks = load(guest, timeout=0.5), []
    ticker = threading.Timer(0.05, lambda: ticks.append(time.monotonic()))
    ticker.start()
    with pytest.raises(cofferdam.Timeout):
        lib.spin()
    ended = time.monotonic()
    ticker.join()
    assert ticks[0] < ended


def test_threads_share_one(load):
    libz = load("libz.so.1")
    libz.crc32.restype = ctypes.c_ulong

    def is_right(number):
        data = b"%d" % number * 100
        return libz.crc32(0, data, len(data)) == zlib.crc32(data)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(is_right, range(400)))


def test_ctrl_c_interrupts_a_call(script):
    ended = script("""
        import os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        lib = load()
        try:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            lib.spin()
        except KeyboardInterrupt:
            print("interrupted", lib.count())
    """)
    assert ended.stdout == "interrupted 1\n", ended.stderr


@pytest.mark.parametrize("before", [True, False])
def test_faulthandler_sees_only_the_hosts_crashes(script, before):
    code = f"""
        import ctypes, faulthandler
        lib = load()
        {before} or faulthandler.enable()
        try:
            lib.crash(None)
        except cofferdam.Fault:
            print("contained", flush=True)
        ctypes.CDLL(None).strlen(8)
    """
    ended = script(code, *["-Xfaulthandler"] * before)
    assert (ended.stdout, ended.returncode) == ("contained\n", -11)
    assert ended.stderr.count("Fatal Python error") == 1


@pytest.mark.parametrize(("method", "count"), [("fork", 2), ("spawn", 1)])
def test_multiprocessing(script, method, count):
    ended = script(f"""
        import multiprocessing
        lib = load()
        def count(): return lib.count()
        def crash(sent): sent.crash(None)
        if __name__ == "__main__":
            lib.count()
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                print(pool.apply(count), lib.count())
                try:
                    pool.apply(crash, (lib,))
                except cofferdam.Fault as fault:
                    print(fault.kind)
    """)
    assert ended.stdout == f"{count} 2\nbad_write\n", ended.stderr


@pytest.mark.parametrize("place", ["callback", "conversion", "errcheck"])
def test_python_can_exit_while_a_daemon_thread_is_in_a_call(script, place):
    ended = script(f"""
        import ctypes, threading, time
        lib, inside = load(), threading.Event()

        def linger(where):
            while where == {place!r}:
                inside.set()
                time.sleep(0.001)
            return 0

        class Converted:
            def from_param(callback):
                return linger("conversion") or callback

        # It holds the shutdown up, so that the thread asks for the GIL meanwhile.
        class Slow:
            def __del__(self, sleep=time.sleep):
                sleep(0.05)

        call, time.slow = lib.errno_around, Slow()
        call.argtypes, call.errcheck = [ctypes.c_int, Converted], lambda *_: linger("errcheck")
        callback = ctypes.CFUNCTYPE(None)(lambda: linger("callback"))
        threading.Thread(target=call, args=[0, callback], daemon=True).start()
        inside.wait()
    """)
    assert (ended.returncode, ended.stderr) == (0, "")


def test_it_pickles_as_its_recipe_with_its_declarations(load, guest):
    lib = load(guest, timeout="500ms")
    lib.same.restype, lib.same.argtypes = ctypes.c_char_p, [ctypes.POINTER(ctypes.c_char)]
    lib.count()
    copy = pickle.loads(pickle.dumps(lib))
    assert (copy.count(), copy.same(b"text")) == (1, b"text")
    assert cofferdam.engine(copy) == cofferdam.engine(lib)
    with pytest.raises(cofferdam.Timeout):
        copy.spin()


def test_a_library_may_count_on_what_python_has_loaded(load, compile_library):
    rounding = "long lround(double); volatile double x = 2.6; long f(void) { return lround(x); }"
    assert load(compile_library("rounding.so", rounding, "-fno-builtin")).f() == 3

    # Neither of these two is where the loader would look.
    linked = compile_library(
        "libfar.so.1", "int far(void) { return 4; }", "-Wl,-soname,libfar.so.1"
    )
    unlinked = compile_library("wide.so", "int wide(void) { return 5; }")
    both = "int far(void), wide(void); int f(void) { return far() * wide(); }"
    user = compile_library("user.so", both, linked)
    ctypes.CDLL(linked)
    with pytest.raises(cofferdam.MissingSymbol, match="wide"):
        load(user)
    ctypes.CDLL(unlinked, ctypes.RTLD_GLOBAL)
    assert load(user).f() == 20


@pytest.mark.parametrize(("pointer", "is_explained"), [("lib.make_list(1)", True), ("8", False)])
def test_a_crash_on_a_handle_in_python_itself_is_explained(script, pointer, is_explained):
    ended = script(f"""
        import ctypes
        lib = load()
        lib.make_list.restype = ctypes.c_void_p
        ctypes.CDLL(None).strlen(ctypes.c_void_p({pointer}))
    """)
    assert (ended.returncode, "cofferdam.CDLL's memory" in ended.stderr) == (-11, is_explained)


@pytest.mark.once
def test_other_users_of_ctypes_and_numpy_see_no_change(script):
    ended = script("""
        import ctypes, numpy

        def outcome(code):
            try:
                return repr(eval(code))
            except Exception as error:
                return repr(error)

        def resized(**options):
            array = numpy.arange(2)
            array.ctypes.data
            array.resize(3, **options)
            return array

        codes = [
            "ctypes.Union.from_buffer_copy(b'')",
            "ctypes.Structure.from_address(8)",
            "ctypes.c_char_p.from_buffer_copy(bytearray(3))",
            "ctypes.c_char_p.from_buffer_copy(None)",
            "ctypes.string_at(b'text', ctypes.c_int(2))",
            "ctypes.string_at(b'text', 'two')",
            "ctypes.wstring_at('text', numpy.int8(2))",
            "ctypes.memmove(None, None, 1.5)",
            "ctypes.CFUNCTYPE(None)(1, 2, 3)",
            "(ctypes.c_wchar_p * 2)('text')[:]",
            "resized()",
            "resized(refcheck=False)",
            "numpy.ndarray.resize",
        ]
        before = list(map(outcome, codes))
        lib = load()
        print([pair for pair in zip(before, map(outcome, codes)) if len(set(pair)) > 1])
    """)
    assert ended.stdout == "[]\n", ended.stderr


def test_a_pointer_that_was_declared_as_an_integer_can_be_followed(script):
    ended = script("""
        import ctypes
        lib = load()
        lib.make_list.restype = ctypes.c_size_t
        address = lib.make_list(3)
        number = ctypes.cast(address, ctypes.POINTER(ctypes.c_int))
        print(ctypes.c_int.from_address(address).value, number[0])
    """)
    assert ended.stdout == "3 3\n", ended.stderr
