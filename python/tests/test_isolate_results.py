"""What crosses from an isolated function: results, exceptions, output, warnings and logs."""

import array
import builtins
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import logging
import pathlib
import types
import typing
import uuid
import warnings
import zoneinfo

import numpy
import pytest

import cofferdam

pytestmark = pytest.mark.once


def test_plain_data_comes_back_as_it_went(run):
    moment = datetime.datetime(2024, 10, 27, 2, 30, fold=1)
    values = [
        *(None, True, False, 0, -(1 << 63), 1 << 63, -(7**99), -0.0, float("inf"), 1 + 2j),
        *("", "é\0\ud800😀", b"", bytes(range(256)) * 400, bytearray(b"x"), bytearray(70_000)),
        *([], (), {}, set(), frozenset({(1, "a")}), {(1, 2): {"a": [None]}}, range(1, 9, 2)),
        *(list(range(99)), [0.5] * 9, ["a", ""] * 9, ["a\0"] * 9, [1 << 70] * 9, [1, True] * 9),
        *(moment, moment.date(), moment.time(), moment - moment.min, slice(1, None)),
        moment.replace(tzinfo=datetime.UTC),
        moment.replace(tzinfo=datetime.timezone(datetime.timedelta(hours=1), "X")),
        moment.replace(tzinfo=zoneinfo.ZoneInfo("Europe/Paris")),
        *(decimal.Decimal("1.10"), fractions.Fraction(1, 3), uuid.UUID(int=5)),
        *(pathlib.Path("/a/b"), pathlib.PureWindowsPath("c:/a"), array.array("h", [1, -2])),
        *(
            collections.OrderedDict(b=1, a=2),
            collections.Counter("aab"),
            types.SimpleNamespace(a=1),
        ),
        *(collections.deque([1], 3), collections.defaultdict(list, a=[1])),
    ]
    assert repr(run(lambda it: it, values)) == repr(values)
    assert run(lambda *them: them, bytes(1 << 20), bytearray(1 << 20))[1] == bytes(1 << 20)
    assert run(
        lambda *them: [type(it).__name__ for it in them], bytes(1 << 20), bytearray(1 << 20)
    ) == [
        "bytes",
        "bytearray",
    ]


def test_numpy_arrays_cross_and_its_generators_do_not_repeat(isolate):
    generator = numpy.random.default_rng()
    function = isolate(lambda it: (it, generator.random(), numpy.random.random()))
    grid = numpy.arange(60_000.0).reshape(200, 300)
    arrays = [
        *(grid, grid.T, grid[::2, ::3], grid[:0], numpy.array(5), numpy.array(["é", "bc"])),
        numpy.array(["2020-01-01"], "M8[D]"),
        numpy.ones(2, numpy.dtype([("a", ">i2"), ("b", "f4", (2,))], align=True)),
    ]
    scalars = [numpy.float32(1.5), numpy.float64(2), numpy.bool_(True), numpy.str_("a")]
    (back, *first), (again, *second) = function(arrays), function(scalars)
    for sent, got in zip(arrays, back, strict=True):
        assert (got.dtype, got.shape, got.flags.writeable) == (sent.dtype, sent.shape, True)
        assert numpy.array_equal(sent, got)
    assert back[1].flags.f_contiguous and repr(again) == repr(scalars)
    assert not set(first) & set(second)
    with pytest.raises(cofferdam.Unsupported, match="ndarray of object"):
        function(numpy.array([None]))


def test_annotated_types_are_built_without_running_their_code(run):
    class Colour(enum.Enum):
        RED = object()

    class Style(enum.Flag):
        BOLD, WIDE = 1, 2

    class Size(typing.NamedTuple):
        width: int

    class Plain:
        def __init__(self):
            self.name = "plain"

    @dataclasses.dataclass(frozen=True, slots=True)
    class Report:
        colour: Colour | None
        sizes: dict[Style, list[Size]]
        other: "Plain"
        plain: Plain

        def __post_init__(self):
            print("built")

    def make() -> list[Report]:
        return [Report(Colour.RED, {Style.BOLD | Style.WIDE: [Size(3)]}, None, Plain())]

    Report.__post_init__ = lambda self: built.append(self)
    built = []
    (report,) = run(make)
    assert (report.colour, report.sizes) == (Colour.RED, {Style(3): [Size(3)]})
    assert (type(report.plain), report.plain.name, built) == (Plain, "plain", [])


def test_other_results_name_the_type_and_the_fix(run, isolate):
    @dataclasses.dataclass
    class Point:
        x: int

    def cycle():
        (items := []).append(items)
        return items

    with pytest.raises(cofferdam.Unsupported, match=r"Point cannot be a result.*types=\[Point\]"):
        run(lambda: {"a": Point(1)})
    with pytest.raises(cofferdam.Unsupported, match=r"generator.*a list"):
        run(lambda: (it for it in "a"))
    with pytest.raises(cofferdam.InvalidInput, match="contains itself"):
        run(cycle)
    small = isolate(lambda size: Point(b"x" * size), types=Point, max_reply="10K")
    assert small(3) == Point(b"xxx")
    for size in 20_000, 200_000:
        with pytest.raises(cofferdam.InvalidInput, match="max_reply="):
            small(size)


def test_built_in_exceptions_cross_as_themselves(run):
    def fail(error):
        raise error

    classes = [it for it in vars(builtins).values() if isinstance(it, type)]
    errors = [
        *(it("why") for it in classes if issubclass(it, Exception) and takes_a_message(it)),
        *(FileNotFoundError(2, "No such file", "a", None, "b"), KeyError(("a", 1))),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        SyntaxError("bad", ("file", 1, 2, "text")),
        ExceptionGroup("both", [ValueError(1), ExceptionGroup("inner", [KeyError(2)])]),
    ]
    for error in errors:
        with pytest.raises(type(error)) as caught:
            run(fail, error)
        assert (repr(caught.value), str(caught.value)) == (repr(error), str(error))
        assert "in fail\n    raise error" in str(caught.value.__cause__)


def takes_a_message(cls):
    return cls is UnicodeError or not issubclass(cls, UnicodeError | ExceptionGroup)


def test_other_exceptions_cross_if_they_are_named(run, isolate):
    class Rejected(ValueError):
        def __init__(self, code):
            super().__init__(f"code {code}")
            self.code = code

    class Worse(Rejected):
        pass

    def fail():
        try:
            {}["key"]
        except KeyError as error:
            raise Worse(7) from error

    with pytest.raises(ValueError, match="Worse: code 7") as caught:
        run(fail)
    assert type(caught.value) is ValueError and "KeyError: 'key'" in str(caught.value.__cause__)
    with pytest.raises(Worse, match=r"^code 7$") as caught:
        isolate(fail, types=[Rejected])()
    assert caught.value.code == 7


def test_print_reaches_the_hosts_streams_even_before_a_crash(run, capsys):
    def talk():
        import os
        import sys

        print("é", end="")
        print("problem", file=sys.stderr)
        print("!")
        os.abort()

    run(lambda: print("unfinished", end=" "))
    with pytest.raises(cofferdam.Fault):
        run(talk)
    assert capsys.readouterr() == ("unfinished é!\n", "problem\n")


def test_the_hosts_filters_decide_about_warnings(run):
    class Careful(UserWarning):
        pass

    def warn():
        try:
            warnings.warn("look out", Careful, stacklevel=1)
        except Careful:
            return "raised"

    with pytest.warns(UserWarning, match="look out") as caught:
        assert run(warn) is None
    assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert run(warn) == "raised"


def test_logging_follows_the_hosts_levels(run, caplog):
    def log():
        logger = logging.getLogger("app.part")
        logger.debug("detail")
        try:
            int("x")
        except ValueError:
            logger.exception("100%% of %s\x1b[0m", "it", extra={"user": 7})

    run(log)
    with caplog.at_level(logging.DEBUG, "app"):
        run(log)
    failure = "app.part", logging.ERROR, "100% of it\\x1b[0m"
    assert caplog.record_tuples == [failure, ("app.part", logging.DEBUG, "detail"), failure]
    assert (caplog.records[0].user, caplog.records[0].funcName) == (7, "log")
    assert "ValueError: invalid literal" in caplog.text
