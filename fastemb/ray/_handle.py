"""What the handles of tables and of collections have in common."""

import threading
from collections.abc import Callable, Iterable
from typing import Any, Generic, Self, TypeVar

from fastemb._checks import check_int, check_real
from fastemb.ray import _checkpoints
from fastemb.ray._checkpoints import Subject
from fastemb.ray._client import Client
from fastemb.ray._inbox import Rank

Result = TypeVar("Result")


class PendingLookup(Generic[Result]):
    """A lookup on its way, as `prefetch` returns it."""

    def __init__(self, finish: Callable[[], Result]) -> None:
        self._finish: Callable[[], Result] | None = finish
        self._lock = threading.Lock()

    def result(self) -> Result:
        """Wait for the rows and return what `lookup` would; the same object each time."""
        with self._lock:
            if self._finish is not None:
                self._result = self._finish()
                self._finish = None  # frees the shards' answers
        return self._result


class Handle:
    """A copy or a pickle refers to the same shards."""

    def __init__(self, client: Client, subject: Any) -> None:
        self._client = client
        self._subject: Subject = subject

    @property
    def num_shards(self) -> int:
        return len(self._client.shards)

    def synchronous(self, *, rank: int, world_size: int, timeout: float = 300.0) -> Self:
        """Return a handle to the same shards for one of `world_size` trainers that step together.

        Its `apply_gradients` returns when every rank has called it and their gradients, summed in
        rank order, have made one step. After `timeout` seconds it takes its gradients back and
        raises a `TimeoutError` that names the missing ranks.
        """
        world_size = check_int("world_size", world_size, low=1, high=2**16)
        place = Rank(check_int("rank", rank, high=world_size - 1), world_size)
        seconds, client = check_real("timeout", timeout, above=0, high=1e9), self._client
        return type(self)(Client(client.shards, client.options, place, seconds), self._subject)

    def close(self) -> None:
        """Stop the shards and drop all their tables, for every copy of the handle."""
        self._client.shards.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _save_checkpoint(self, path: Any, *, base: Any, metadata: Any) -> None:
        _checkpoints.save(self._client.shards, self._subject, path, base, metadata)

    def _apply_delta(self, path: Any, *, optimizers: Iterable[type]) -> None:
        _checkpoints.apply_delta(self._client.shards, self._subject, path, optimizers)

    def _placement(self) -> str:
        place, shards = self._client.rank, f"num_shards={self.num_shards}"
        return f"{shards}, rank {place.rank} of {place.world_size}" if place else shards
