"""What `Table` and `Collection` need of the place where rows live. Arguments arrive checked."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from fastemb._checks import Float32s, Int64s
from fastemb._engine.locking import Hold, locked
from fastemb._engine.marks import Mark
from fastemb._engine.options import Options
from fastemb._engine.rows import Rows
from fastemb._errors import FastembError, absent_key_error
from fastemb._jit import threads_for
from fastemb._keys.named_ids import as_named_keys
from fastemb._keys.names import Named, Names, no_names
from fastemb._memory.buffers import Buffers
from fastemb._records.batch import Batch, Gradients
from fastemb._records.formats import RowFormat
from fastemb._records.reading import Reader, look_up_features
from fastemb._records.schema import ABSENT
from fastemb._search.neighbors import Neighbors
from fastemb._search.search import Pieces, Search, compile_search, find_neighbors
from fastemb.optim import Optimizer

Read = tuple[Any, Batch, Float32s | None, int]
"""A backend, what to look up in it, where to put that if not in a new array, and its pitch."""

TableGradients = tuple[Any, Sequence[Gradients], Any]
"""A backend, the gradients that join to make its step, and a learning rate or None."""


class Backend(abc.ABC):
    """A read-only backend gives the reason as `refusal`, and leaves the changing methods alone.

    `look_up` and `take_step` serve all the tables of a call, which have backends of one kind.
    """

    options: Options
    refusal: str | None = None
    borrow: Hold | None = None
    home: object = None  # tables can share a call if this is the same

    @property
    @abc.abstractmethod
    def step(self) -> int: ...

    @property
    @abc.abstractmethod
    def optimizer(self) -> Optimizer | None: ...

    @abc.abstractmethod
    def look_up(self, reads: Sequence[Read], missing: str) -> list[Float32s]: ...

    @abc.abstractmethod
    def contains(self, keys: Int64s) -> NDArray[np.bool_]: ...

    @abc.abstractmethod
    def names(self, keys: Int64s) -> Names:
        """Only for a named table."""

    @abc.abstractmethod
    def keys(self) -> Int64s: ...

    @abc.abstractmethod
    def retrieve(self, num_shards: int, shard_id: int, keys: Int64s | None) -> Rows:
        """`keys`, if given, are sorted and distinct."""

    @abc.abstractmethod
    def top_k(self, search: Search) -> Neighbors: ...

    @abc.abstractmethod
    def stats(self) -> dict[str, int]: ...

    @abc.abstractmethod
    def size(self) -> int: ...

    @abc.abstractmethod
    def describe(self) -> str:
        """Return the middle of a table's repr, without waiting for anything."""

    def pickled(self) -> dict[str, Any]:
        """Return the `options` of an ordinary table like this one, its `rows` and its `totals`."""
        raise TypeError("this table cannot be copied")

    def warm_up(self) -> None:
        """Compile what this table will need."""
        return

    def refuse(self) -> NoReturn:
        raise FastembError(self.refusal)

    def take_step(self, changes: Sequence[TableGradients]) -> None:
        self.refuse()

    def set_optimizer(self, optimizer: Optimizer | None) -> None:
        self.refuse()

    def assign(self, keys: Int64s, values: Float32s, named: Named | None) -> None:
        self.refuse()

    def add_names(self, named: Named) -> int:
        self.refuse()

    def load(self, rows: Rows) -> None:
        self.refuse()

    def restore(self, rows: Rows, options: Options) -> None:
        """Replace all contents and the step. `options` are as for `set_options`."""
        self.refuse()

    def set_options(self, options: Options) -> None:
        """Take other first values or limits. The rest of `options` must be the same."""
        self.refuse()

    def remove(self, keys: Int64s) -> int:
        self.refuse()

    def compact(self) -> None:
        self.refuse()


class InProcess(Backend):
    """A backend whose rows this process can read: in its own memory, or in mapped files."""

    reader: Reader
    marks: dict[tuple[str, str], Mark]  # by the id of a checkpoint that can be a base, and a name

    def __init__(self, options: Options) -> None:
        self.options, self.buffers = options, Buffers()
        self.is_stale_copy: Any = None  # in a forked child: a test of whether the rows have changed

    def look_up(self, reads: Sequence[Read], missing: str) -> list[Float32s]:
        return locked(reads, False, _look_up, reads, missing)

    def contains(self, keys: Int64s) -> NDArray[np.bool_]:
        return locked([self], False, self.reader.finder.rows_of, keys) != ABSENT

    def names(self, keys: Int64s) -> Names:
        return locked([self], False, self.names_of, keys)

    @abc.abstractmethod
    def names_of(self, keys: Int64s) -> Names:
        """The same, for a caller who has locked the table."""

    def top_k(self, search: Search) -> Neighbors:
        return locked([self], False, self._top_k, search)

    def _top_k(self, search: Search) -> Neighbors:
        reader = self.reader
        records, format = reader.field.records, reader.format
        found = find_neighbors(search, records, format, reader.finder, self.pieces)
        self.require_intact()
        if not self.options.named:
            return found
        names, is_filled = no_names(found.keys.shape), np.arange(search.k) < found.counts[:, None]
        names[is_filled] = self.names_of(found.keys[is_filled])
        return dataclasses.replace(found, names=names)

    @abc.abstractmethod
    def pieces(self) -> Pieces:
        """List all keys with their row numbers, for a caller who has locked the table."""

    @property
    @abc.abstractmethod
    def serving(self) -> RowFormat | None:
        """The rows' format, if they are from a serving checkpoint."""

    @abc.abstractmethod
    def packed(self) -> dict[str, Any]:
        """Return such a table's `keys`, its `values` as stored, `names`, `step` and `totals`."""

    def warm_up(self) -> None:
        locked([self], False, self.reader.compile_all)
        self.contains(np.empty(0, np.int64))
        if self.options.named:
            self.names(as_named_keys("", ["any"], True)[0])
        if self.refusal or self.optimizer is None:  # most trainers never search
            self.warm_up_search()

    def warm_up_search(self) -> None:
        compile_search(self.reader.format, self.options.dim)

    def counted_lookups(self) -> dict[str, int]:
        return {"lookups": self.reader.lookups, "misses": self.reader.misses}

    def require_intact(self) -> None:
        """Call after reading records."""
        if self.is_stale_copy and self.is_stale_copy():
            raise FastembError(
                "the parent process has changed this file-backed table since the fork; share a "
                "checkpoint opened with fastemb.load(path, mmap=True) instead"
            )


def _look_up(reads: Sequence[Read], missing: str) -> list[Float32s]:
    packed, results, work, is_copy = [], [], 0, False
    for backend, batch, out, pitch in reads:
        reader = backend.reader
        if missing == "error":
            _require_present(reader, batch)
        if out is None:
            out = backend.buffers.rows(batch.shape, pitch)
        packed.append(reader.feature(batch, out, pitch, missing == "zeros"))
        results.append(out)
        work += batch.size * reader.lines_a_key
        is_copy = is_copy or backend.is_stale_copy
    look_up_features.on_structs(threads_for(work), b"".join(packed), len(packed))
    if is_copy:
        for backend, *_ in reads:
            backend.require_intact()
    return results


def _require_present(reader: Reader, batch: Batch) -> None:
    keys = batch.keys.reshape(-1)
    if len(absent := keys[reader.finder.rows_of(keys) == ABSENT]):
        reader.count(len(keys), len(absent))
        raise absent_key_error(batch.label(absent[0]))
