"""Each way to fail is an exception, after which the library works again."""

import ctypes
import pickle
import signal
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_void_p

import pytest

import cofferdam


def test_a_crash_rolls_back_and_writes_nothing_back(lib):
    buffer = ctypes.create_string_buffer(b"mine")
    assert (lib.count(), lib.count()) == (1, 2)
    with pytest.raises(cofferdam.Fault, match="in crash") as caught:
        lib.crash(buffer)
    fault = caught.value
    assert (fault.kind, fault.address, fault.signal) == ("bad_write", 0, signal.SIGSEGV)
    assert (buffer.value, lib.count()) == (b"mine", 1)


def test_an_abort_is_a_fault_whose_text_is_escaped(lib):
    with pytest.raises(cofferdam.Fault) as caught:
        lib.complain()
    assert caught.value.stderr == b"\x1b[31mbad\n"
    assert "bad" in caught.value.report and "\x1b" not in caught.value.report


def test_exit_deadline_and_memory(load, guest):
    with pytest.raises(cofferdam.Exited) as caught:
        load(guest).leave(3)
    assert caught.value.status == 3
    with pytest.raises(cofferdam.Timeout, match="500ms"):
        load(guest, timeout=0.5).spin()
    with pytest.raises(cofferdam.OutOfMemory):
        load(guest, memory="32 MiB").hoard()


def test_exceptions_pickle_whole(lib):
    with pytest.raises(cofferdam.Error) as caught:
        lib.complain()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (cofferdam.Fault, str(caught.value))
    assert vars(copy) == vars(caught.value) and copy.backtrace


def test_checkpoint_and_rollback(lib):
    lib.count()
    cofferdam.checkpoint(lib)
    lib.count()
    cofferdam.rollback(lib)
    assert lib.count() == 2
    with pytest.raises(cofferdam.Fault):
        lib.crash(None)
    assert lib.count() == 2


def crash(lib):
    with pytest.raises(cofferdam.Fault) as caught:
        lib.crash(None)
    assert ("init=" in str(caught.value)) == caught.value.lost_state
    return caught.value


def test_an_error_says_when_state_was_lost(lib):
    assert not crash(lib).lost_state
    lib.count()
    assert [crash(lib).lost_state, crash(lib).lost_state] == [True, False]
    c_int.in_dll(lib, "counter").value = 5
    assert crash(lib).lost_state
    lib.count()
    cofferdam.checkpoint(lib)
    assert not crash(lib).lost_state
    lib.count()
    with pytest.raises(ZeroDivisionError) as caught:
        lib.visit(CFUNCTYPE(c_int)(lambda: 1 // 0))
    assert "init=" in caught.value.__notes__[0]


def count_twice(lib):
    lib.count(), lib.count()


def test_init_leaves_the_state_that_failures_return_to(load, guest):
    lib = load(guest, init=count_twice)
    assert (crash(lib).lost_state, lib.count()) == (False, 3)
    assert (crash(lib).lost_state, lib.count()) == (True, 3)
    assert pickle.loads(pickle.dumps(lib)).count() == 3
    with pytest.raises(cofferdam.Exited):
        load(guest, init=lambda lib: lib.leave(1))


def test_init_runs_again_after_a_reload_until_it_succeeds(load, guest, tmp_path):
    policy, divisors = tmp_path / "policy.toml", [1, 1, 1, 0, 1]
    policy.write_text('fault_budget = { faults = 1, period = "1h", then = "reload" }')
    lib = load(guest, policy=policy, init=lambda lib: lib.count() / divisors.pop())
    with pytest.raises(ZeroDivisionError):
        for _ in range(3):
            crash(lib)
    assert lib.count() == 2


def test_a_callbacks_exception_ends_the_call(lib):
    with pytest.raises(ZeroDivisionError):
        lib.visit(CFUNCTYPE(c_int, c_void_p, c_void_p)(lambda *_: 1 // 0))
    assert lib.count() == 1


def test_a_stale_or_foreign_pointer_is_an_error(load, guest, lib):
    lib.make_list.restype = POINTER(c_int)
    made = lib.make_list(1)
    with pytest.raises(cofferdam.BadPointer):
        load(guest).double_list(made)
    cofferdam.rollback(lib)
    for use in (lambda: made[0], lambda: lib.double_list(made), lambda: ctypes.string_at(made, 1)):
        with pytest.raises(cofferdam.BadPointer):
            use()


def test_an_address_from_the_guest_is_never_read_as_the_hosts(lib):
    secret = ctypes.c_longlong(0x6574617669727000 >> 8)
    lib.add.argtypes = [c_int, c_int, c_int, ctypes.c_longlong]
    address = ctypes.addressof(secret)
    for restype, follow in [
        (c_char_p, lambda result: result),
        (POINTER(c_int), lambda result: result[0]),
        (c_void_p, ctypes.string_at),
        (c_void_p, lambda result: c_int.from_address(result).value),
        (ctypes.py_object, lambda result: result),
    ]:
        lib.add.restype = restype
        with pytest.raises(cofferdam.BadPointer):
            follow(lib.add(0, 0, 0, address))


def test_what_cannot_cross_names_the_alternative(lib):
    libc = ctypes.CDLL("libc.so.6")
    with pytest.raises(cofferdam.Unsupported, match="CFUNCTYPE"):
        lib.visit(libc.abs)
    libc.malloc.restype = POINTER(c_int)
    with pytest.raises(cofferdam.Unsupported, match="Region"):
        lib.reverse(libc.malloc(8), 2)
    with pytest.raises(cofferdam.Unsupported, match="in_dll"):
        _ = lib._handle


@pytest.mark.once
def test_a_policy_file(load, guest, tmp_path):
    (policy := tmp_path / "policy.toml").write_bytes(b'\xef\xbb\xbftimeout = "500ms"\r\n')
    with pytest.raises(cofferdam.Timeout):
        load(guest, policy=policy).spin()


@pytest.mark.once
@pytest.mark.parametrize(
    ("name", "options", "error", "words"),
    [
        ("libabsent.so", {}, OSError, "libabsent.so"),
        (None, {}, ValueError, "name a library"),
        ("libz.so.1", {"engine": "fast"}, ValueError, "translate"),
        ("libz.so.1", {"memory": "lots"}, ValueError, "memory='lots'"),
        ("libz.so.1", {"presets": "printers"}, ValueError, "certificates"),
        ("libz.so.1", {"init": "inflateInit"}, ValueError, "give a function"),
        ("libz.so.1", {"handle": 1}, TypeError, "only its name"),
        ("libz.so.1", {"timeout": -1}, ValueError, "timeout=-1"),
    ],
)
def test_bad_options(name, options, error, words):
    with pytest.raises(error, match=words) as caught:
        cofferdam.CDLL(name, **options)
    assert isinstance(caught.value, cofferdam.Error)


def test_counters_tell_failures_by_kind(lib):
    lib.count()
    with pytest.raises(cofferdam.Fault):
        lib.crash(ctypes.create_string_buffer(4))
    counters = cofferdam.counters(lib)
    assert (counters.calls, counters.faults, counters.failures) == (2, 1, {"bad_write": 1})
    assert counters.rollbacks == 1 and counters.refusals == 0 and counters.seconds > 0


def test_a_crash_has_a_fingerprint_and_a_core_file(load, guest, tmp_path):
    faults = []
    for lib in load(guest), load(guest, core_directory=tmp_path):
        with pytest.raises(cofferdam.Fault) as caught:
            lib.crash(ctypes.create_string_buffer(4))
        faults.append(caught.value)
    plain, dumped = faults
    assert "report" not in vars(plain)
    assert plain.fingerprint == dumped.fingerprint and plain.fingerprint in plain.report
    assert plain.core_file is None and (tmp_path / dumped.core_file).read_bytes()[:4] == b"\x7fELF"
