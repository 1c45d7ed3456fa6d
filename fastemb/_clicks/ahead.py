"""Reads on another thread, while the model works on earlier rows."""

import contextlib
import queue
import threading
from collections.abc import Iterator
from typing import Any, TypeVar

_AHEAD = 3
_PATIENCE = 2.0  # seconds; a reader that waits on a silent pipe never ends
_END = object()
T = TypeVar("T")


@contextlib.contextmanager
def read_ahead(items: Iterator[T]) -> Iterator[Iterator[T]]:
    """Yield an iterator over `items`, which another thread keeps a few items ahead."""
    orders: queue.SimpleQueue[bool] = queue.SimpleQueue()
    results: queue.SimpleQueue[Any] = queue.SimpleQueue()
    stopped = threading.Event()

    def produce() -> None:
        while orders.get() and not stopped.is_set():
            try:
                results.put(next(items, _END))
            except BaseException as error:
                results.put(error)

    def consume() -> Iterator[T]:
        while (result := results.get()) is not _END:
            if isinstance(result, BaseException):
                raise result
            orders.put(True)
            yield result

    for _ in range(_AHEAD):
        orders.put(True)
    reader = threading.Thread(target=produce, name="fastemb-reader", daemon=True)
    reader.start()
    try:
        yield consume()
    finally:
        stopped.set()
        orders.put(False)
        reader.join(_PATIENCE)
