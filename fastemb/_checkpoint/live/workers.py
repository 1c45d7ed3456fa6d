"""Threads that copy, checksum and do I/O while the caller sorts or indexes keys.

The caller does any job that no thread has taken, so nothing waits for a thread to start.
`threading.Thread` does wait, for ever if memory runs out just then, and `concurrent.futures` holds
a lock during every fork that can deadlock with a table's.
"""

import _thread
import collections
import contextlib
import functools
import queue
import threading
from collections.abc import Callable
from typing import Any, Self

import numba

_WORTH_THREADS = 8 << 20
_MOST_THREADS = 4


class _Job:
    def __init__(self, call: Callable[[], None]) -> None:
        self._call: Callable[[], None] | None = call
        self._running = threading.Lock()
        self.error: BaseException | None = None

    def run(self) -> None:
        """Do the job, or wait for the thread that is doing it."""
        with self._running:
            call, self._call = self._call, None
            try:
                if call is not None:
                    call()
            except BaseException as error:
                self.error = error

    def cancel(self) -> None:
        with self._running:
            self._call = None


def _work(jobs: "queue.SimpleQueue[_Job | None]") -> None:
    while (job := jobs.get()) is not None:
        job.run()


class Workers:
    """Context that runs jobs on `nbytes` in all, at most `backlog` behind. No job outlives it."""

    def __init__(self, nbytes: int, *, backlog: int) -> None:
        threads = min(_MOST_THREADS, numba.config.NUMBA_NUM_THREADS)
        self._threads = threads if nbytes > _WORTH_THREADS and backlog else 0
        self._backlog = backlog if self._threads else 0
        self._offered: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._unfinished: collections.deque[_Job] = collections.deque()

    def __enter__(self) -> Self:
        with contextlib.suppress(RuntimeError, MemoryError):  # at exit, or past a limit
            for _ in range(self._threads):
                _thread.start_new_thread(_work, (self._offered,))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self.drain()
        finally:
            for _thread_number in range(self._threads):
                self._offered.put(None)
            for job in reversed(self._unfinished):
                job.cancel()

    def submit(self, call: Callable[..., None], *arguments: Any) -> None:
        self._unfinished.append(job := _Job(functools.partial(call, *arguments)))
        if self._threads:
            self._offered.put(job)
        self.drain(down_to=self._backlog)

    def drain(self, *, down_to: int = 0) -> None:
        while len(self._unfinished) > down_to:
            self._unfinished[0].run()
            if (error := self._unfinished.popleft().error) is not None:
                raise error
