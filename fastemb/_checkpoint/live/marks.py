"""Which checkpoints a live table has matched, so that deltas can start from them."""

import weakref
from typing import NamedTuple

import numpy as np

from fastemb._checkpoint.format.spec import ROWS, WAITING
from fastemb._store.directory import Directory
from fastemb._store.store import Store


class Mark(NamedTuple):
    """A table at the moment that it equalled a checkpoint."""

    epoch: int  # rows that changed later have a higher stamp
    step: int
    sizes: tuple[int, ...]


_marks: "weakref.WeakKeyDictionary[Store, dict[tuple[str, str], Mark]]"
_marks = weakref.WeakKeyDictionary()


def directories(store: Store) -> dict[str, Directory]:
    return {ROWS: store.rows} | ({} if store.waiting is None else {WAITING: store.waiting})


def set_mark(store: Store, checkpoint_id: str, name: str) -> None:
    """Note that `store` now equals the table `name` of a checkpoint. The caller holds a turn."""
    _marks.setdefault(store, {})[checkpoint_id, name] = Mark(store.mark(), *_outline(store))


def find_mark(store: Store, checkpoint_id: str, name: str) -> Mark | None:
    return _marks.get(store, {}).get((checkpoint_id, name))


def count_changed(directory: Directory, epoch: int) -> int:
    """Count the keys that were added or changed after `epoch`."""
    stamps = directory.stamps.array[: directory.used]
    freed = np.count_nonzero(stamps[directory.free_rows()] > epoch)
    return int(np.count_nonzero(stamps > epoch) - freed)


def has_changed(store: Store, mark: Mark) -> bool:
    # With no key added, the same sizes mean that none was removed.
    return _outline(store) != (mark.step, mark.sizes) or any(
        count_changed(directory, mark.epoch) for directory in directories(store).values()
    )


def _outline(store: Store) -> tuple[int, tuple[int, ...]]:
    return store.step, tuple(map(len, directories(store).values()))
