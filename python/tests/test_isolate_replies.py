"""Replies and questions from a guest that has been taken over."""

import asyncio
import contextlib
import dataclasses
import enum
import importlib.util
import logging
import pickle
import random
import struct
import sys
import traceback
import warnings

import pytest
from conftest import ENGINE

import cofferdam
from cofferdam._isolate import reply, wire
from cofferdam._isolate.guest.encode import Encoder
from cofferdam._isolate.sources import Sources

pytestmark = pytest.mark.once


def encoded(value, named=()):
    encoder = Encoder({cls: index for index, cls in enumerate(named)})
    encoder.value(value, 0)
    return bytes(encoder.out)


def tagged(tag, *fields):
    """An object with any fields at all. `bytes` are taken to be encoded already."""
    parts = [it if type(it) is bytes else encoded(it) for it in fields]
    return struct.pack("=BBq", tag, wire.MIXED, len(parts)) + b"".join(parts)


def array(description, shape, size):
    return tagged(wire.STANDARD, "numpy.ndarray", description, shape, False, bytearray(size))


def exception(name, args, /, **attributes):
    return tagged(wire.EXCEPTION, name, "", [], name, args, attributes)


@pytest.fixture(scope="module")
def forge():
    """Makes a call whose guest replies with the given bytes."""

    @dataclasses.dataclass
    class User:
        name: str
        is_admin = False

        def greet(self):
            pass

    @cofferdam.isolate(types=User, max_reply="4M", engine=ENGINE)
    def forge(data):
        def write(encoder, value, depth):
            encoder.out[:] = data

        sys.modules["cofferdam._isolate.guest.encode"].Encoder.value = write

    return forge


FORGERIES = {
    "nothing": b"",
    "a pickle": pickle.dumps(print),
    "no such status": b"\x09" + encoded(None),
    "a raised list": bytes([wire.RAISED]) + encoded([]),
    **{
        name: bytes([wire.RETURNED]) + value
        for name, value in {
            "a short string": encoded("text")[:-1],
            "a negative length": struct.pack("=Bq", wire.BYTES, -1),
            "unmapped bytes": struct.pack("=Bqq", wire.FAR_BYTES, 100, 8),
            "an address in the host": struct.pack("=Bqq", wire.FAR_BYTES, 100, id(print)),
            "a negative address": struct.pack("=Bqq", wire.FAR_BYTES, 100, -8),
            "deep nesting": struct.pack("=BBq", wire.TUPLE, wire.MIXED, 1) * 10_000,
            "a list as a key": tagged(wire.SET, []),
            "a function's name": tagged(wire.STANDARD, "os.system", "true"),
            "a factory": tagged(wire.STANDARD, "collections.defaultdict", "eval", {}),
            "a path as a zone": tagged(wire.STANDARD, "zoneinfo.ZoneInfo", "../../etc/passwd"),
            "an array of pointers": array("|O", (1,), 8),
            "a record of pointers": array({"fields": [("a", "|O", 0)], "size": 8}, (1,), 8),
            "an array past its bytes": array("<f8", (2,), 8),
            "an endless empty array": array("|V0", (1 << 40,), 0),
            "a unit of no time": array("<M8[0s]", (1,), 8),
            "a type that is not named": tagged(wire.NAMED, 1, None, {}),
            "a missing field": tagged(wire.NAMED, 0, None, {}),
            "a hidden method": tagged(wire.NAMED, 0, None, {"name": "", "greet": 1}),
            "a hidden constant": tagged(wire.NAMED, 0, None, {"name": "", "is_admin": True}),
            "a changed class": tagged(wire.NAMED, 0, None, {"name": "", "__class__": 1}),
            "an exit": exception("SystemExit", ()),
            "a position outside the text": exception("UnicodeEncodeError", ("a", "b", -9, -8, "")),
            "a forged cause": exception("ValueError", (), __cause__=1),
            "more after the value": encoded(1) + encoded(2),
        }.items()
    },
}


@pytest.mark.parametrize("name", FORGERIES)
def test_a_forged_reply_is_a_fault(forge, name):
    with pytest.raises(cofferdam.Fault) as caught:
        forge(FORGERIES[name])
    assert caught.value.kind == "bad_reply"
    assert forge(bytes([wire.RETURNED]) + tagged(wire.NAMED, 0, None, {"name": "a"})).name == "a"


@pytest.mark.parametrize(
    "value",
    [
        struct.pack("=BBq", wire.LIST, wire.MIXED, 1 << 60),
        struct.pack("=BBq", wire.LIST, wire.INTS, 1 << 60),
        struct.pack("=Bqq", wire.FAR_BYTES, 1 << 60, 0),
        tagged(wire.LIST, *[set()] * 30_000),
    ],
    ids=["values", "numbers", "bytes", "sets"],
)
def test_a_reply_cannot_take_more_memory_than_its_limit(forge, value):
    with pytest.raises(cofferdam.InvalidInput, match="max_reply="):
        forge(bytes([wire.RETURNED]) + value)


def decoded(data, *named):
    return reply.Decoder(data, 0, 1 << 30, None, Sources(()), named).next()


def test_no_method_of_a_named_type_runs_wherever_a_reply_puts_it():
    ran = []
    methods = "bool", "eq", "getitem", "index", "int", "iter", "len", "repr", "setattr", "str"
    traps = {f"__{it}__": lambda *_, it=it: ran.append(it) for it in methods}
    traps |= {it: property(None, lambda *_: ran.append("set")) for it in ("args", "__cause__")}
    named = type("Trap", (), traps), type("Failure", (Exception,), traps | {"__module__": "app"})
    trap = tagged(wire.NAMED, 0, None, {})

    def with_trap(value):
        """Encodings of the value, each with the trap in the place of one part."""
        yield trap
        if type(value) in (list, tuple):
            tag, parts = wire.LIST if type(value) is list else wire.TUPLE, list(map(encoded, value))
            for at, item in enumerate(value):
                yield from (
                    tagged(tag, *parts[:at], it, *parts[at + 1 :]) for it in with_trap(item)
                )
        elif type(value) is dict:
            for key, item in value.items():
                keys = tagged(wire.DICT, key)
                yield from (keys + tagged(wire.LIST, it)[1:] for it in with_trap(item))

    chain = [("title", [("file", 1, "function")])]
    exceptions = {
        "ValueError": ((1,), {"__notes__": ["note"]}),
        "SyntaxError": ((), {"lineno": 1, "offset": 1, "text": ""}),
        "UnicodeDecodeError": (("utf-8", b"a", 0, 1, "why"), {}),
        "UnicodeTranslateError": (("a", 0, 1, "why"), {}),
        "ExceptionGroup": (("both", [ValueError()]), {}),
        "OSError": (None, {"errno": 2}),
    }
    samples = [(wire.EXCEPTION, it, "", chain, it, *rest) for it, rest in exceptions.items()]
    samples += [
        (wire.EXCEPTION, "app.Failure", "", chain, "Exception", (1,), {}),
        (wire.STANDARD, "datetime.time", 1, 2, 3, 4, None, 0),
        (wire.STANDARD, "collections.deque", [1], 1),
        (wire.STANDARD, "builtins.range", 0, 1, 1),
        (wire.STANDARD, "numpy.ndarray", "|u1", (1,), False, bytearray(1)),
        (wire.NAMED, 0, None, {"name": 1}),
    ]
    for tag, *fields in samples:
        decoded(tagged(tag, *map(encoded, fields)), *named)
        for data in list(with_trap(fields))[1:]:
            with contextlib.suppress(cofferdam.Fault):
                decoded(bytes([tag]) + data[1:], *named)
    assert ran == []


def test_an_import_error_cannot_name_a_module_for_its_traceback_to_import():
    """From Python 3.12, printing one that has `name_from` imports its `name`."""
    data = exception("ImportError", (), name="this", name_from="x")
    if sys.version_info >= (3, 12):
        with pytest.raises(cofferdam.Fault, match="name_from"):
            decoded(data)
    else:
        traceback.format_exception(decoded(data))
    assert "this" not in sys.modules


def test_flags_run_no_hook_and_cannot_fill_their_class(monkeypatch):
    class Mode(enum.IntFlag):
        READ = 1

        @classmethod
        def _missing_(cls, value):
            raise SystemExit

    monkeypatch.setattr("cofferdam._isolate.named._MAX_COMBINATIONS", 50)
    flags = [tagged(wire.NAMED, 0, bits, {}) for bits in range(200)]
    assert decoded(tagged(wire.LIST, *flags), Mode) == list(range(200))
    assert len(Mode._value2member_map_) == 50
    with pytest.raises(cofferdam.Fault, match="out of range"):
        decoded(tagged(wire.NAMED, 0, 1 << 1000, {}), Mode)


def test_a_guest_cannot_have_the_host_load_a_lazy_module(run, tmp_path, monkeypatch):
    (file := tmp_path / "lazy.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    spec = importlib.util.spec_from_file_location("lazy", file)
    spec.loader = importlib.util.LazyLoader(spec.loader)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    monkeypatch.setitem(sys.modules, "lazy", module)
    with pytest.raises(cofferdam.Refused, match=r"lazy\.py"):
        run(importlib.import_module, "lazy")
    assert not (tmp_path / "ran").exists()


def test_a_forged_stop_iteration_does_not_hang_an_await(isolate):
    @isolate
    async def forge(data):
        def write(encoder, value, depth):
            encoder.out[:] = data

        sys.modules["cofferdam._isolate.guest.encode"].Encoder.value = write

    call = forge(bytes([wire.RAISED]) + exception("StopIteration", ()))
    with pytest.raises(RuntimeError, match="StopIteration"):
        asyncio.run(asyncio.wait_for(call, 200))


def test_colliding_keys_cannot_hold_the_host_past_the_timeout():
    keys = encoded([index * sys.hash_info.modulus for index in range(100_000)])
    with pytest.raises(cofferdam.Timeout):
        reply.Decoder(bytes([wire.SET]) + keys[1:], 0, 1 << 30, 0.01, Sources(())).next()


def test_keys_that_are_slow_to_compare_are_refused():
    import decimal

    long = (1 << 80_000) // sys.hash_info.modulus * sys.hash_info.modulus + 1
    keys = [long, decimal.Decimal(1 + sys.hash_info.modulus)]
    with pytest.raises(cofferdam.Error, match="return a list"):
        reply.Decoder(tagged(wire.SET, *keys), 0, 1 << 30, None, Sources(())).next()
    for honest in {long, 1}, {keys[1]: long}, [{keys[1]}, {long}]:
        assert reply.Decoder(encoded(honest), 0, 1 << 30, None, Sources(())).next() == honest


def test_an_exceptions_text_is_cut_before_it_is_escaped():
    data = tagged(wire.EXCEPTION, "ValueError", "\x01" * (3 << 20), [], "ValueError", None, {})
    assert str(reply.Decoder(data, 0, 1 << 30, None, Sources(())).next()) == "\\x01" * (1 << 20)


def test_long_warnings_do_not_pile_up():
    import gc

    @cofferdam.isolate(engine=ENGINE)
    def warn(number):
        warnings.warn(f"pile {number} " + "x" * (1 << 19), stacklevel=1)

    with warnings.catch_warnings():
        warnings.simplefilter("default")
        warnings.showwarning = lambda *_: None
        for number in range(24):
            warn(number)
        keys = [key for it in gc.get_objects() if type(it) is dict for key in list(it)]
    kept = [key for key in keys if type(key) is tuple and str(key[:1]).startswith("('pile ")]
    assert 0 < len(kept) <= 9


def test_damaged_replies_give_only_values_and_errors():
    import datetime
    import decimal
    import pathlib

    import numpy

    named = enum.Flag("Style", "A B"), dataclasses.make_dataclass("Point", ["x"])
    values = [
        *({"a": [1, 2.5, None]}, {(1, b"x")}, ["a"] * 9, list(range(9)), 1 << 80, range(3)),
        *(datetime.datetime.now(datetime.UTC), decimal.Decimal(1), pathlib.Path("a")),
        *(numpy.ones(2, [("a", "M8[s]"), ("b", "U1", (2,))]), named[0](3), named[1](1)),
        *(OSError(2, "a", "b"), SyntaxError("a", ("b", 1, 2, "c"))),
        ExceptionGroup("a", [UnicodeDecodeError("a", b"b", 0, 1, "c")]),
    ]
    samples, chance, outcomes = [encoded(it, named) for it in values], random.Random(1), set()
    for _ in range(20_000):
        data = bytearray(chance.choice(samples))
        for _ in range(chance.randint(1, 3)):
            data[chance.randrange(len(data))] = chance.choice([*range(20), chance.randrange(256)])
        try:
            reply.Decoder(bytes(data), 0, 1 << 20, None, Sources(()), named).next()
            outcomes.add("value")
        except cofferdam.Error as error:
            outcomes.add(error.kind)
    assert outcomes == {"value", "bad_reply", "invalid_input"}


def test_a_guest_cannot_have_the_host_show_a_file(run, tmp_path, capsys):
    (secret := tmp_path / "secret.py").write_text("KEY = 'hunter2'")

    def point_at(path):
        from cofferdam._isolate.guest.host import ask

        ask(wire.WARN, ["UserWarning"], "look", path, 1, "")
        raise type("Forged", (ValueError,), {})

    def forge_frame(path):
        sys.modules["cofferdam._isolate.guest.fields"].summary = lambda _: (
            *("ValueError", ""),
            [("title", [(path, 1, "name")])],
        )
        raise ValueError

    with warnings.catch_warnings(record=True) as shown, pytest.raises(ValueError):
        warnings.simplefilter("always")
        run(point_at, str(secret))
    with pytest.raises(ValueError) as caught:
        run(forge_frame, str(secret))
    text = warnings.formatwarning("", UserWarning, shown[0].filename, 1) + str(
        caught.value.__cause__
    )
    assert text.count(str(secret)) == 2 and "hunter2" not in text


def test_a_guest_cannot_flood_the_log_or_make_loggers(run, caplog):
    def flood():
        for index in range(100):
            logging.getLogger(f"made.{index}").error("x" * (256 << 10))

    run(flood)
    assert len(caplog.records) == 64 and "dropping the rest" in caplog.records[-1].message
    assert "made.1" not in logging.root.manager.loggerDict


def test_a_forged_question_is_a_fault(run):
    for question in b"", encoded(()), encoded((wire.LOG, 1)), encoded((wire.FIND, None)):
        with pytest.raises(cofferdam.Fault, match="reply is bad"):
            run(lambda it: sys._cofferdam_ask(it), question)
    with pytest.raises(cofferdam.Fault):
        run(lambda: sys._cofferdam_ask(bytes(5 << 20)))
