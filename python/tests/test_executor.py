"""`Executor`, in the place of `ProcessPoolExecutor`."""

import asyncio
import concurrent.futures
import functools
import os
import time

import pytest
from conftest import ENGINE

import cofferdam

pytestmark = pytest.mark.once


def test_a_crash_or_a_timeout_fails_only_its_own_job():
    with cofferdam.Executor(1, timeout=2, engine=ENGINE) as executor:
        assert isinstance(executor, concurrent.futures.Executor)
        crash, hang = executor.submit(os.abort), executor.submit(time.sleep, 1000)
        assert list(executor.map(pow, [2, 3], [5, 2], chunksize=2)) == [32, 9]
        assert isinstance(crash.exception(), cofferdam.Fault)
        assert isinstance(hang.exception(), cofferdam.Timeout)
        assert cofferdam.counters(executor).failures == {"abort": 1, "timeout": 1}
    assert cofferdam.counters(executor).domains == 0
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(int)


def test_jobs_of_main_share_the_globals_that_the_initializer_sets(script):
    ended = script(
        f"""
        model, count = None, 0

        def load(name):
            global model
            model = name

        def job():
            global count
            count += 1
            return model, count

        for options in {{}}, dict(persistent=True, max_tasks_per_child=2):
            with cofferdam.Executor(1, None, load, ["a"], engine={ENGINE!r}, **options) as executor:
                print([executor.submit(job).result() for _ in range(3)])
        """
    )
    expected = "[('a', 1), ('a', 1), ('a', 1)]\n[('a', 1), ('a', 2), ('a', 1)]\n"
    assert ended.stdout == expected, ended.stderr


def test_ctrl_c_in_its_block_stops_the_jobs():
    with pytest.raises(KeyboardInterrupt), cofferdam.Executor(1, engine=ENGINE) as executor:
        running, waiting = executor.submit(time.sleep, 1000), executor.submit(int)
        while not running.running():
            time.sleep(0.001)
        raise KeyboardInterrupt
    assert running.exception().kind == "cancelled" and waiting.cancelled()


def test_an_isolated_function_keeps_its_own_limits(isolate):
    sleep = isolate(time.sleep, timeout="50ms")

    async def main(*job):
        with cofferdam.Executor(engine=ENGINE) as executor:
            await asyncio.get_running_loop().run_in_executor(executor, *job)

    for job in (sleep, 1000), (functools.partial(sleep, 1000),), (sleep.__get__(1000),):
        with pytest.raises(cofferdam.Timeout):
            asyncio.run(main(*job))


@pytest.mark.parametrize("persistent", [False, True])
def test_a_jobs_module_is_imported_once_as_part_of_the_set_up(project, capfd, persistent):
    module = project(
        slow="""
        import importlib, logging, os, sys, time
        if "pytest" not in sys.modules:
            time.sleep(0.6)
        NAME = importlib.import_module("part" + "s").NAME
        STAMP = os.urandom(8)
        logging.getLogger(__file__).addHandler(logging.StreamHandler())

        def job():
            logging.getLogger(__file__).error(NAME)
            return STAMP
        """,
        parts="NAME = 'found'",
    )
    with cofferdam.Executor(1, timeout=0.5, persistent=persistent, engine=ENGINE) as executor:
        stamps = {executor.submit(module.job).result() for _ in range(2)}
    assert len(stamps) == 1 and capfd.readouterr().err == "found\n" * 2
