"""`Executor`."""

import concurrent.futures
import functools
import os
from collections.abc import Callable, Iterable
from types import MethodType, TracebackType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, Unpack

from .._errors import InvalidInput
from .._options import Given, checked
from . import named
from .function import Isolated
from .settings import Settings, count

if TYPE_CHECKING:
    from .pool import Job, Pool

P = ParamSpec("P")
T = TypeVar("T")


class Executor(concurrent.futures.Executor):
    """Replaces `ProcessPoolExecutor`. A job that crashes or hangs fails alone.

    Each job runs as an isolated function does. So by default no job sees anything of another, and
    `persistent=True` has each worker keep its state.

    Args:
        max_workers: The most jobs that run at once. By default, the number of CPUs.
        mp_context: Ignored, since no process is started.
        initializer, initargs: Run once, as `init` is.
        max_tasks_per_child: A persistent worker is rolled back after this many jobs.
        timeout: For each job, from its start.
        others: As for `isolate`.
    """

    __module__ = "cofferdam"

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: object = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[object] = (),
        *,
        max_tasks_per_child: int | None = None,
        init: Callable[[], object] | None = None,
        types: type | Iterable[type] | None = None,
        persistent: bool = False,
        max_reply: int | str | None = None,
        **options: Unpack[Given],
    ) -> None:
        from .pool import Pool

        if initializer is not None and init is not None:
            raise InvalidInput("initializer= and init= are the same: give one")
        # Dask asks for this by name.
        self._max_workers = count("max_workers", max_workers, len(os.sched_getaffinity(0)))
        settings = Settings(
            options=checked(**options),
            init=init if initializer is None else functools.partial(initializer, *initargs),
            types=named.checked(types),
            is_persistent=bool(persistent),
            instances=self._max_workers,
            max_reply=max_reply,
            max_calls=count("max_tasks_per_child", max_tasks_per_child, 0) or None,
        )
        self._domains = Pool(settings, None, None)
        self._jobs: set[Job] = set()
        self._is_shut_down = False

    def _pool(self) -> "Pool":
        return self._domains

    def submit(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> "concurrent.futures.Future[T]":
        from .pool import Job

        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        job = Job()
        if isolated := _as_isolated(fn, args, kwargs):
            # It has limits of its own, which the caller counts on.
            work = functools.partial(isolated[0]._pool().call, *isolated[1:], job)
        else:
            work = functools.partial(self._domains.call, args, kwargs, job, fn)
        self._jobs.add(job)
        future: concurrent.futures.Future[Any] = self._domains.threads().submit(work)
        future.add_done_callback(lambda _: self._forget(job))
        return future

    def _forget(self, job: "Job") -> None:
        self._jobs.discard(job)
        self._free_if_done()

    def _free_if_done(self) -> None:
        if self._is_shut_down and not self._jobs:
            self._domains.drop_idle()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._is_shut_down = True
        try:
            self._domains.threads().shutdown(wait, cancel_futures=cancel_futures)
        except KeyboardInterrupt:
            self.kill_workers()
            raise
        self._free_if_done()

    def kill_workers(self) -> None:
        """Shuts down, cancels the jobs that wait, and stops those that run."""
        self.shutdown(wait=False, cancel_futures=True)
        for job in list(self._jobs):
            job.cancel()

    terminate_workers = kill_workers

    def __exit__(
        self,
        cls: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # Ctrl-C would have reached a pool's processes too.
        if isinstance(error, KeyboardInterrupt):
            self.kill_workers()
        self.shutdown()


def _as_isolated(
    function: Any, args: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[Isolated, tuple[Any, ...], dict[str, Any]] | None:
    """The isolated function behind a method or a `partial`, and all of its arguments."""
    if type(function) is MethodType:
        return _as_isolated(function.__func__, (function.__self__, *args), keywords)
    if type(function) is functools.partial:
        return _as_isolated(function.func, function.args + args, function.keywords | keywords)
    return (function, args, keywords) if type(function) is Isolated else None
