"""`isolate`: what can be isolated, what state it keeps, and how it fails."""

import asyncio
import dataclasses
import functools
import inspect
import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import ENGINE

import cofferdam


@pytest.mark.once
def test_every_form_of_decorating_works(isolate, project):
    module = project(
        forms="""
        import functools
        MISSING = object()

        @cofferdam.isolate
        def bare(number: int, extra: object = MISSING) -> int:
            "Its text."
            return 1 if number < 2 and extra is MISSING else number * bare(number - 1)

        class Box:
            def __init__(self, size): self.size = size

            @cofferdam.isolate(engine=ENGINE)
            def grown(self, by) -> "Box": return Box(self.size + by)

            @cofferdam.isolate(engine=ENGINE)
            @classmethod
            def name(cls): return cls.__name__

        @functools.cache
        @cofferdam.isolate(engine=ENGINE)
        def cached(): return cofferdam.__name__, __name__

        SETTINGS = {}
        def later(): return SETTINGS
        set_up = lambda: SETTINGS.update(a=1)
        """
    )
    assert module.bare(5) == 120
    assert str(inspect.signature(module.bare)).startswith("(number: int, extra: object =")
    assert (module.bare.__name__, module.bare.__doc__) == ("bare", "Its text.")
    assert module.Box(2).grown(by=3).size == 5
    assert module.Box.name() == "Box"
    assert module.cached() == ("cofferdam", "forms")
    assert cofferdam.counters(module.cached).calls == 1
    module.later = isolate(module.later, init=module.set_up)
    assert module.later() == {"a": 1}
    assert isolate(functools.partial(divmod, 17))(5) == (3, 2)


def test_no_call_sees_another_unless_it_is_persistent(isolate):
    seen = []

    def remember(item):
        seen.append(item)
        return list(seen)

    def init():
        seen.append("init")

    transient, persistent = isolate(remember, init=init), isolate(remember, persistent=True)
    assert [transient(1), transient(2)] == [["init", 1], ["init", 2]]
    assert [persistent(1), persistent(2)] == [[1], [1, 2]]
    cofferdam.rollback(persistent)
    assert persistent(3) == [3]
    assert seen == []


def test_a_crash_shows_both_kinds_of_frame_and_says_what_was_lost(isolate):
    kept = []

    @isolate(persistent=True, init=lambda: kept.append("init"))
    def add(item):
        import ctypes

        kept.append(item or ctypes.string_at(8))
        return kept

    assert add(1) == ["init", 1]
    with pytest.raises(cofferdam.Fault, match="bad read of 0x8") as caught:
        add(None)
    error = pickle.loads(pickle.dumps(caught.value))
    assert "in add\n    kept.append(item or ctypes.string_at(8))" in error.report
    assert any("string_at" in frame for frame in error.backtrace)
    assert error.lost_state
    assert add(2) == ["init", 2]
    counters = cofferdam.counters(add)
    assert (counters.calls, counters.failures, counters.rollbacks) == (3, {"bad_read": 1}, 1)


@pytest.mark.once
def test_a_hang_a_bomb_and_an_exit_are_errors(isolate):
    def spin():
        while True:
            pass

    with pytest.raises(cofferdam.Timeout, match="in spin"):
        isolate(spin, timeout="300ms")()

    limited = isolate(eval, memory="64M")
    with pytest.raises(cofferdam.OutOfMemory, match="memory="):
        limited("len(bytearray(100 << 20))", {})
    with pytest.raises(cofferdam.OutOfMemory, match="memory="):
        limited("len(data)", {"data": bytes(100 << 20)})
    for code in "exit(3)", "__import__('os')._exit(3)":
        with pytest.raises(cofferdam.Exited) as caught:
            limited(code, {})
        assert caught.value.status == 3
    with pytest.raises(cofferdam.Error, match="KeyboardInterrupt"):
        limited("exec('raise KeyboardInterrupt')", {})
    assert limited("len(bytearray(10 << 20))", {}) == 10 << 20


@pytest.mark.once
def test_random_generators_do_not_repeat(isolate, project):
    module = project(
        dice="""
        import os, random, uuid
        own = random.Random()

        def roll():
            return random.random(), own.random(), os.urandom(8), uuid.uuid4()
        """
    )
    roll = isolate(module.roll)
    assert all(len(set(column)) == 3 for column in zip(roll(), roll(), roll(), strict=True))


@pytest.mark.once
def test_imports_of_a_call_move_into_the_checkpoint_and_its_data_does_not(isolate):
    @isolate
    def mark(value):
        import sys

        was_imported = "colorsys" in sys.modules
        import colorsys

        before, colorsys.mark = getattr(colorsys, "mark", None), value
        return was_imported, before

    assert [mark(1), mark(2), mark(3)] == [(False, None), (True, None), (True, None)]


@pytest.mark.once
def test_an_import_may_change_the_environment_but_a_call_may_not_prepare_for_one(run, project):
    """OpenCV's import sets a variable."""
    project(
        unused="",
        sets="import os\nos.environ['SET'] = 'yes'\nID = os.urandom(8)",
        reads="import os\nMODE = os.environ.get('MODE')",
    )

    def first():
        import sets

        return sets.ID

    def second(mode):
        os.environ["MODE"] = mode
        import reads

        return reads.MODE

    assert run(first) != run(first) == run(first)
    assert [run(second, mode) for mode in "abc"] == ["a", "b", "c"]


@pytest.mark.once
def test_threads_run_in_parallel(isolate, tmp_path):
    @isolate(write=tmp_path, timeout=100)
    def meet(mine, count):
        open(os.path.join(folder, str(mine)), "w").close()
        while len(os.listdir(folder)) < count:
            time.sleep(0.005)
        return mine

    folder = str(tmp_path)
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(meet, range(2), [2, 2])) == [0, 1]
    assert cofferdam.counters(meet).domains == 2


@pytest.mark.once
def test_threads_take_turns_in_a_persistent_function(isolate):
    numbers = iter(range(1000))
    step = isolate(lambda: next(numbers), persistent=True)
    with ThreadPoolExecutor(4) as threads:
        assert sorted(threads.map(lambda _: step(), range(100))) == list(range(100))


@pytest.mark.once
def test_cancelling_a_coroutine_stops_the_guest(isolate, monkeypatch):
    @isolate(instances=1)
    async def work(hangs):
        await asyncio.sleep(0)
        print(end="started\n" if hangs else "")
        while hangs:
            pass
        return "done"

    started = Started(monkeypatch)

    async def main():
        task = asyncio.create_task(work(True))
        await asyncio.to_thread(started.wait)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return await work(False)

    assert inspect.iscoroutinefunction(work)
    assert asyncio.run(main()) == "done"


class Started(threading.Event):
    """Is set when a guest prints."""

    def __init__(self, monkeypatch):
        super().__init__()
        monkeypatch.setattr("sys.stdout", self)

    def write(self, text):
        self.set()

    def flush(self):
        pass


@pytest.mark.once
def test_ctrl_c_interrupts_a_call(isolate, monkeypatch):
    sleep = isolate(lambda seconds: print() or time.sleep(seconds))
    started = Started(monkeypatch)
    thread = threading.Thread(target=lambda: started.wait() and signal.raise_signal(signal.SIGINT))
    thread.start()
    with pytest.raises(KeyboardInterrupt):
        sleep(1000)
    thread.join()
    assert sleep(0) is None


@pytest.mark.once
def test_a_forked_worker_can_call_while_the_parent_is_in_a_call(script):
    ended = script(
        f"""
        import os, sys, threading, time

        @cofferdam.isolate(engine={ENGINE!r}, instances=1)
        def work(seconds):
            if seconds:
                print()
                time.sleep(seconds)
            return SCALE * 2

        SCALE = 1
        assert work(0) == 2
        SCALE = 21
        started = threading.Event()
        sys.stdout = type("", (), dict(write=lambda *_: started.set(), flush=lambda _: None))()
        threading.Thread(target=work, args=[1000], daemon=True).start()
        started.wait()
        if (child := os.fork()) == 0:
            os._exit(work(0))
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        """
    )
    assert ended.returncode == 42, ended.stderr


@pytest.mark.once
def test_an_isolated_function_pickles(isolate, project):
    module = project(sent="@cofferdam.isolate\ndef by_name(): pass")
    assert pickle.loads(pickle.dumps(module.by_name)) is module.by_name

    @isolate
    def total(count):
        return count and count + total(count - 1)

    pickled = pickle.dumps(total)
    assert pickle.loads(pickled)(4) == 10
    assert cofferdam.counters(pickle.loads(pickled)).calls == 1


@pytest.mark.once
def test_prepare_sets_up_without_calling(isolate, capsys):
    function = isolate(abs, init=lambda: print("set up"), engine="process")
    assert cofferdam.counters(function).domains == 0
    cofferdam.prepare(function)
    counters = cofferdam.counters(function)
    assert (counters.calls, counters.domains) == (0, 1) and counters.memory > 1 << 20
    assert function(-1) == 1 and cofferdam.engine(function) == "process"
    assert capsys.readouterr().out == "set up\n"


@pytest.mark.once
def test_a_failed_init_is_raised_by_each_call(isolate):
    function = isolate(abs, init=lambda: 1 / 0)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError, match="init="):
            function(1)


@pytest.mark.once
def test_a_fault_budget_sets_the_function_up_again(isolate, tmp_path):
    (policy := tmp_path / "policy.toml").write_text(
        'version = 1\n[fault_budget]\nfaults = 1\nperiod = "1h"\nthen = "reload"'
    )
    function = isolate(lambda fails: os.abort() if fails else 7, policy=policy, engine="process")
    with pytest.raises(cofferdam.Fault):
        function(True)
    assert function(False) == 7
    assert cofferdam.counters(function).reloads == 1


@pytest.mark.once
@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"timeout": "soon"}, "timeout='soon'"),
        ({"max_reply": "much"}, "max_reply='much'"),
        ({"instances": 0}, "instances=0"),
        ({"init": 3}, "init=3"),
        ({"types": "Point"}, "give classes"),
        ({"types": [threading.local]}, "native code"),
        ({"types": [dataclasses.make_dataclass("A", [], namespace={"__del__": id})]}, "__del__"),
        ({"timeuot": 1}, "no option 'timeuot'"),
    ],
)
def test_bad_options_are_explained_at_once(options, complaint):
    with pytest.raises((cofferdam.InvalidInput, TypeError), match=complaint):
        cofferdam.isolate(**options)


@pytest.mark.once
def test_an_argument_that_does_not_pickle_is_explained(run):
    with pytest.raises(cofferdam.Unsupported, match=r"lock.*arguments must pickle"):
        run(id, threading.Lock())
