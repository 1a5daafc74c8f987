"""One job, run in one way. It answers as `src/external.rs` expects.

isolate.py JOB transient|persistent|native|pool|fork|memcpy ENGINE

`native` makes a first call in a new interpreter, and `memcpy` copies the argument there and back.
"""

import functools
import io
import itertools
import os
import pickle
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jobs
from PIL import Image

import cofferdam

Function = Callable[..., Any]

LARGE = 16 << 20


def picture(side: int) -> bytes:
    fractal = Image.effect_mandelbrot((side, side), (-0.8, 0.0, -0.6, 0.2), 200)
    image = Image.merge("RGB", [fractal, fractal.rotate(90), fractal.rotate(180)])
    image.save(png := io.BytesIO(), "PNG")
    return png.getvalue()


def job_named(name: str) -> tuple[Function, tuple[object, ...]]:
    if name == "array":
        import numpy

        return jobs.echo, (numpy.arange(LARGE // 8),)
    if name == "bytes":
        return jobs.echo, (b"x" * LARGE,)
    if name == "thumbnail":
        return jobs.thumbnail, (picture(640),)
    return (jobs.decode, (picture(32),)) if name == "small-png" else (jobs.empty, ())


def in_child(function: Function, *args: object) -> object:
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        with open(writer, "wb") as pipe:
            pickle.dump(function(*args), pipe, 5)
        os._exit(0)
    os.close(writer)
    with open(reader, "rb") as results:
        result = pickle.load(results)
    os.waitpid(child, 0)
    return result


def copier() -> Function:
    there, back = memoryview(bytearray(LARGE)), memoryview(bytearray(LARGE))

    def copy(value: Any) -> object:
        there[:] = memoryview(value).cast("B")
        back[:] = there
        return back

    return copy


def through(way: str, function: Function, engine: str) -> Function:
    if way == "pool":
        pool = ProcessPoolExecutor(1)
        return lambda *args: pool.submit(function, *args).result()
    if way == "fork":
        return functools.partial(in_child, function)
    if way == "memcpy":
        return copier()
    if way == "native":
        return function
    return cofferdam.isolate(function, engine=engine, persistent=way == "persistent")


def time_of_first_call(way: str, engine: str, cache: str) -> int:
    """In a process that has made no call yet."""
    start = time.perf_counter_ns()
    if way == "native":
        native = [sys.executable, "-c", "import jobs; jobs.empty()"]
        subprocess.run(native, cwd=os.path.dirname(jobs.__file__), check=True)
        return time.perf_counter_ns() - start
    command = [sys.executable, __file__, "once", way, engine]
    return int(subprocess.check_output(command, env={**os.environ, "COFFERDAM_CACHE": cache}))


def main(job: str, way: str, engine: str) -> None:
    if job == "first-call":
        with tempfile.TemporaryDirectory() as cache:
            for line in sys.stdin:
                times = (time_of_first_call(way, engine, cache) for _ in range(int(line)))
                print(sum(times), None, flush=True)
        return
    function, args = job_named(job)
    function(*args)
    start = time.perf_counter_ns()
    function = through(way, function, engine)
    result = function(*args)
    if job == "once":
        print(time.perf_counter_ns() - start)
        return
    for line in sys.stdin:
        start = time.perf_counter_ns()
        for _ in itertools.repeat(None, int(line)):
            result = function(*args)
        print(time.perf_counter_ns() - start, result is None or zlib.crc32(result), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
