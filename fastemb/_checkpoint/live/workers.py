"""Threads that copy, checksum and do I/O while the caller sorts or indexes keys."""

import collections
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import numba
import numpy as np

from fastemb._checkpoint.format.checksum import Bytes

_JOB_BYTES = 2 << 20
_WORTH_THREADS = 8 << 20
_MOST_THREADS = 4


def rows_per_job(row_size: int) -> int:
    return max(1, _JOB_BYTES // row_size)


class Workers:
    """Context that runs jobs on `nbytes` in all, at most `backlog` behind. None outlives it."""

    def __init__(self, nbytes: int, *, backlog: int) -> None:
        threads = min(_MOST_THREADS, numba.config.NUMBA_NUM_THREADS)
        self._pool = ThreadPoolExecutor(threads, "fastemb-io") if nbytes > _WORTH_THREADS else None
        self._backlog = backlog
        self._running: collections.deque[Future[None]] = collections.deque()
        self._local = threading.local()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self.drain()
        finally:
            if self._pool is not None:
                self._pool.shutdown(cancel_futures=True)

    def submit(self, job: Callable[..., None], *arguments: Any) -> None:
        if self._pool is not None:
            try:
                self._running.append(self._pool.submit(job, *arguments))
            except RuntimeError:  # no new threads at exit or past a limit
                self.drain()
                self._pool.shutdown(cancel_futures=True)
                self._pool = None
        if self._pool is None:
            job(*arguments)
        self.drain(down_to=self._backlog)

    def drain(self, *, down_to: int = 0) -> None:
        while len(self._running) > down_to:
            self._running.popleft().result()

    def scratch(self, size: int) -> Bytes:
        """Return the calling thread's buffer, which stays in its cache from job to job."""
        if len(getattr(self._local, "buffer", ())) < size or not size:
            self._local.buffer = np.empty(size, np.uint8)
        buffer: Bytes = self._local.buffer
        return buffer[:size]
