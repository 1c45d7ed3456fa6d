"""Threads that copy, checksum and do I/O while the caller sorts or indexes keys.

The caller does any job that no thread has taken, so nothing waits for a thread to start.
`threading.Thread` does wait, for ever if memory runs out just then, and `concurrent.futures` holds
a lock during every fork that can deadlock with a table's.
"""

import _thread
import collections
import contextlib
import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

from fastemb._jit import threads_for

_Result = TypeVar("_Result")

_WORTH_THREADS = 8 << 20
_MOST_THREADS = 4


class _Job:
    def __init__(self, call: Callable[[], Any]) -> None:
        self._call: Callable[[], Any] | None = call
        # Python 3.14 lets Ctrl-C leave a `with` unreleased, and this thread must still cancel.
        self._running = threading.RLock()
        self._result: Any = None
        self._error: BaseException | None = None

    def run(self) -> None:
        """Do the job, or wait for the thread that is doing it."""
        with self._running:
            call, self._call = self._call, None
            try:
                if call is not None:
                    self._result = call()
            except BaseException as error:
                self._error = error

    def result(self) -> Any:
        self.run()
        if self._error is not None:
            raise self._error
        result, self._result = self._result, None
        return result

    def cancel(self) -> None:
        with self._running:
            self._call = None


def _work(jobs: "queue.SimpleQueue[_Job | None]") -> None:
    while (job := jobs.get()) is not None:
        job.run()
    jobs.put(None)  # for the next thread


class Workers:
    """Context that runs jobs on `nbytes` in all, at most `backlog` ahead. No job outlives it."""

    def __init__(self, nbytes: int, *, backlog: int) -> None:
        is_worthwhile = backlog and nbytes > _WORTH_THREADS
        self._threads = min(_MOST_THREADS, threads_for(1 << 40)) if is_worthwhile else 0
        self._backlog = backlog if is_worthwhile else 0
        self._offered: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._unfinished: collections.deque[_Job] = collections.deque()
        # After a Ctrl-C in `__enter__`, nothing calls `__exit__`.
        weakref.finalize(self, self._offered.put, None)

    def __enter__(self) -> Self:
        with contextlib.suppress(RuntimeError, MemoryError):  # at exit, or past a limit
            for _ in range(self._threads):
                _thread.start_new_thread(_work, (self._offered,))
        return self

    def __exit__(self, *exception: object) -> None:
        self._offered.put(None)
        for job in reversed(self._unfinished):
            job.cancel()

    def results(self, calls: Iterable[Callable[[], _Result]]) -> Iterator[_Result]:
        """Yield the result of each call, in order."""
        for call in calls:
            self._unfinished.append(job := _Job(call))
            if self._threads:
                self._offered.put(job)
            if len(self._unfinished) > self._backlog:
                yield self._next_result()
        while self._unfinished:
            yield self._next_result()

    def drain(self) -> None:
        """Finish the jobs so far, and drop their results."""
        while self._unfinished:
            self._next_result()

    def _next_result(self) -> Any:
        result = self._unfinished[0].result()
        self._unfinished.popleft()
        return result
