"""The embedding table."""

import os
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastemb import _transfer
from fastemb._bags import Ids, as_batch
from fastemb._checks import (
    Float32s,
    Int64s,
    as_keys,
    as_rows,
    check_choice,
    check_int,
    check_shape,
    require_finite,
)
from fastemb._errors import absent_key_error
from fastemb._gradients import check_gradients, take_step
from fastemb._kernels.half import FORMATS
from fastemb._kernels.index import ABSENT
from fastemb._kernels.initialize import ZEROS
from fastemb._kernels.launch import Strand
from fastemb._kernels.threads import Team, work_of
from fastemb._options import Options, check_path
from fastemb._rows import Rows
from fastemb._sharding import check_shard
from fastemb._store.batch import Batch
from fastemb._store.directory import MAX_ROWS
from fastemb._store.layout import Layout
from fastemb._store.reading import read_batch
from fastemb._store.store import Store
from fastemb._store.turns import Turn, wait_to_read, wait_to_write
from fastemb._store.writing import Upsert
from fastemb.init import Constant, Normal, TruncatedNormal, Uniform
from fastemb.optim import Optimizer
from fastemb.optim._compile import Driver
from fastemb.policies import LFU, LRU, TTL, MinCount

MISSING = ("init", "zeros", "error")


class Table:
    """A growing map from any int64 key to a trainable row of `dim` floats.

    Parameters
    ----------
    dim : int
        From 1 to 65,536.
    optimizer : optim.Optimizer or None
        Without one the table refuses gradients.
    initializer : from `fastemb.init`, or None
        By default a truncated normal with ``std = 1 / sqrt(dim)``.
    seed : int
        Tables with one seed and initializer give a key the same first value.
    capacity : int or None
        Rows to make room for at once. The table grows past it.
    check_finite : bool
        Refuse NaN and infinity in gradients and assigned values.
    dtype : "float32", "bfloat16" or "float16"
        How rows are stored. Slots, inputs and outputs are float32.
    admission, eviction : from `fastemb.policies`, or None
    path : path or None
        A new file that holds the rows and slots, and is deleted with the table.

    Examples
    --------
    >>> from fastemb import init, optim
    >>> table = Table(2, optimizer=optim.SGD(0.5), initializer=init.Constant(0))
    >>> table.apply_gradients([7, -1, 7], [[1, 0], [2, 2], [1, 4]])
    >>> table.lookup([7, 99]).tolist(), len(table)
    ([[-1.0, -2.0], [0.0, 0.0]], 2)
    """

    def __init__(
        self,
        dim: int,
        *,
        optimizer: Optimizer | None = None,
        initializer: Constant | Uniform | Normal | TruncatedNormal | None = None,
        seed: int = 0,
        capacity: int | None = None,
        check_finite: bool = True,
        dtype: str = "float32",
        admission: MinCount | None = None,
        eviction: LRU | LFU | TTL | None = None,
        path: str | os.PathLike[str] | None = None,
    ) -> None:
        self._options = options = Options(
            dim=dim,
            initializer=initializer,
            seed=seed,
            check_finite=check_finite,
            dtype=dtype,
            admission=admission,
            eviction=eviction,
        )
        rows = 0 if capacity is None else check_int("capacity", capacity, high=MAX_ROWS)
        self._driver, layout = self._fit(optimizer)
        start = options.initializer._start(options.signed_seed)
        self._store = Store(layout, start, options.limits(), check_path(path), rows)

    @property
    def dim(self) -> int:
        return self._options.dim

    @property
    def step(self) -> int:
        """The number of `apply_gradients` calls so far."""
        return self._store.step

    @property
    def nbytes(self) -> int:
        """Bytes held by rows, slots, index and policies."""
        return self.stats()["nbytes"]

    @property
    def optimizer(self) -> Optimizer | None:
        """Settable. Within one class the slots are kept; otherwise they start fresh."""
        return None if self._driver is None else self._driver.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer | None) -> None:
        driver, layout = self._fit(optimizer)
        with (turn := Turn()):
            wait_to_write(turn, self._store.queue)
            calls = self._store.plan_layout(layout, type(optimizer) is type(self.optimizer))
            self._store.commit([*calls, partial(setattr, self, "_driver", driver)])

    def _fit(self, optimizer: Optimizer | None) -> tuple[Driver | None, Layout]:
        format = FORMATS[self._options.dtype]
        if optimizer is None:
            return None, Layout(self.dim, format, [])
        driver = Driver(optimizer, self.dim, format)
        return driver, driver.layout

    def lookup(
        self,
        ids: Ids,
        /,
        *,
        missing: Literal["init", "zeros", "error"] = "init",
        out: Float32s | None = None,
    ) -> Float32s:
        """Return the rows of `ids`, of shape ``ids.shape + (dim,)``, or ``(bags, dim)`` for `Bags`.

        A key with no row reads the value it would be created with, or zeros, or raises
        `KeyError`, as `missing` says. The table never changes.
        """
        batch, dim = as_batch("ids", ids), self._options.dim
        check_choice("missing", missing, MISSING)
        if out is not None:
            check_out(out, (*batch.shape, dim))
        with (turn := Turn()):
            wait_to_read(turn, self._store.queue)
            with Team(work_of(len(batch.keys), dim)) as threads:
                return self._read(batch, missing, out, threads)

    def _read(self, batch: Batch, missing: str, out: Float32s | None, threads: int) -> Float32s:
        store = self._store
        keys, rows, _ = located = store.locate(batch.keys, threads)
        if missing == "error" and len(rows) and rows.min() == ABSENT:
            raise absent_key_error(keys[rows.argmin()])
        field, start = store.layout.row, ZEROS if missing == "zeros" else store.start
        if out is None:
            out = store.buffers.empty((*batch.shape, field.width), np.float32)
        read_batch(store.records.array, field, start, batch, keys, rows, out, threads)
        if type(threads) is Strand:
            threads.afterwards.append(partial(store.end_lookup, located))
        else:
            store.end_lookup(located)
        return out

    def apply_gradients(
        self, ids: Ids, grads: ArrayLike, /, *, learning_rate: float | None = None
    ) -> None:
        """Take one step: sum the gradients of repeated keys, create missing rows, update each once.

        `grads` has the shape that `lookup` returns. `learning_rate` is for this step alone.
        """
        given = check_gradients(ids, grads, self._options.dim, ("ids", "grads"))
        take_step([(self, [given])], learning_rate)

    def assign(self, keys: ArrayLike, values: ArrayLike, /) -> None:
        """Set rows, creating those that are missing. The last repeat wins; slots are kept."""
        flat, rows = check_assignment(keys, values, self._options)
        with (turn := Turn()):
            wait_to_write(turn, self._store.queue)
            self._write(flat, rows)

    def _write(self, keys: Int64s, rows: Float32s) -> None:
        store = self._store
        with Team(work_of(len(keys), self.dim)) as threads:
            upsert = Upsert(store, keys, threads)
            upsert.plan_rows(rows)
            upsert.plan_usage(store.step, None, None, new_only=True)
            upsert.plan_to_stop_waiting()
            store.commit(upsert.calls)

    def contains(self, keys: ArrayLike, /) -> NDArray[np.bool_]:
        """Say, in the shape of `keys`, which have a row."""
        array = as_keys("keys", keys)
        with (turn := Turn()):
            wait_to_read(turn, self._store.queue)
            with Team(array.size) as threads:
                rows = self._store.rows.find(array.reshape(-1), threads)
        return np.not_equal(rows, ABSENT).reshape(array.shape)

    def remove(self, keys: ArrayLike, /) -> int:
        """Drop the keys with their slots and counts, and return how many had a row."""
        array = as_keys("keys", keys)
        with (turn := Turn()):
            wait_to_write(turn, self._store.queue)
            with Team(array.size) as threads:
                return self._store.remove(array.reshape(-1), threads)

    def keys(self) -> Int64s:
        """Return a sorted copy of the keys."""
        with (turn := Turn()):
            wait_to_read(turn, self._store.queue)
            with Team(len(self._store.rows)) as threads:
                keys, _ = self._store.rows.scan(threads)
        keys.sort()
        return keys

    def retrieve(self, *, num_shards: int = 1, shard_id: int = 0) -> Rows:
        """Return a copy, sorted by key, of the rows and state that `shard_of` puts in one shard."""
        shard = check_shard(num_shards, shard_id)
        with (turn := Turn()):
            wait_to_read(turn, self._store.queue)
            with Team(work_of(len(self._store.rows), self.dim)) as threads:
                return _transfer.retrieve(self._store, *shard, threads)

    def load(self, rows: Rows, /, *, num_shards: int = 1, shard_id: int = 0) -> None:
        """Insert or overwrite `rows`, whose keys are distinct and all of the given shard.

        The step count becomes ``rows.step`` if that is set. Absent slots and counts start fresh.
        """
        rows = _transfer.check_rows(rows, *check_shard(num_shards, shard_id))
        with (turn := Turn()):
            wait_to_write(turn, self._store.queue)
            with Team(work_of(len(rows), self.dim)) as threads:
                self._store.commit(_transfer.plan_load(self._store, rows, threads))

    def compact(self) -> None:
        """Give the memory of removed rows, and the working buffers, back to the system."""
        with (turn := Turn()):
            wait_to_write(turn, self._store.queue)
            with Team(work_of(self._store.rows.used, self.dim)) as threads:
                self._store.compact(threads)

    def stats(self) -> dict[str, int]:
        """Return sizes and totals.

        ``rows``, ``step`` and ``nbytes``; the parts of that: ``row_bytes``, ``slot_bytes``,
        ``index_bytes`` and ``policy_bytes``; keys ``waiting`` for admission; rows ``admitted``
        and ``evicted`` by steps; and values ``saturated`` at the end of the dtype's range.
        """
        with (turn := Turn()):
            wait_to_read(turn, self._store.queue)
            return self._store.stats()

    def __len__(self) -> int:
        with (turn := Turn()):
            wait_to_read(turn, self._store.queue)
            return len(self._store.rows)

    def __repr__(self) -> str:
        optimizer = self.optimizer
        rule = "no optimizer" if optimizer is None else f"optimizer {type(optimizer).__name__}"
        return (
            f"<fastemb.Table of {len(self._store.rows):,} rows, dim {self.dim}, "
            f"{self._options.dtype}, step {self.step}, {rule}>"
        )

    def __getstate__(self) -> dict[str, Any]:
        """A copy or pickle holds everything, in memory even if the original is in a file."""
        with (turn := Turn()):
            wait_to_read(turn, self._store.queue)
            options = {**vars(self._options), "optimizer": self.optimizer}
            return {"options": options, "rows": self.retrieve(), "totals": self._store.totals()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Table.__init__(self, **state["options"])
        self.load(state["rows"])
        self._store.set_totals(**state["totals"])


def check_assignment(
    keys: ArrayLike, values: ArrayLike, options: Options
) -> tuple[Int64s, Float32s]:
    """Return the arguments of `assign` as flat keys and a row for each."""
    array = as_keys("keys", keys)
    rows = as_rows("values", values, (*array.shape, options.dim), "a row for each key")
    if options.check_finite:
        require_finite("values", rows)
    return array.ravel(), rows.reshape(-1, options.dim)


def check_out(out: Any, shape: tuple[int, ...]) -> None:
    if type(out) not in (np.ndarray, np.memmap) or out.dtype != np.float32:
        found = out.dtype if type(out) is np.ndarray else type(out).__name__
        raise TypeError(f"out must be a float32 NumPy array, got {found}")
    check_shape("out", out, shape, "that of the result")
    if not (out.flags.writeable and out.flags.c_contiguous and out.flags.aligned):
        raise ValueError("out must be writable, aligned and C-contiguous")
