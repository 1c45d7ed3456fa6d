"""A read-only table that looks rows up in a checkpoint's mapped files."""

from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastemb._checkpoint.format.chain import History
from fastemb._checkpoint.format.checksum import Bytes
from fastemb._checkpoint.format.json_codec import Classes
from fastemb._checkpoint.format.merge import merged
from fastemb._checkpoint.format.parts import Part, Shard
from fastemb._checkpoint.format.spec import ROWS, WAITING, Column, Section
from fastemb._checks import Float32s, Int64s, as_keys
from fastemb._errors import FastembError, absent_key_error
from fastemb._kernels.index import ABSENT
from fastemb._kernels.initialize import ZEROS
from fastemb._kernels.launch import Strand, tasks_for
from fastemb._kernels.search import SCRATCH, search
from fastemb._kernels.threads import Team
from fastemb._engine.rows import Rows
from fastemb._store.batch import Batch
from fastemb._store.reading import read_batch
from fastemb._tables.table import Table
from fastemb.optim import Optimizer


def refuse_change(*_: Any, **__: Any) -> NoReturn:
    raise FastembError(
        "this table is read-only, because it was opened with mmap=True. To change it, load it "
        "without; to serve a later checkpoint or delta, open that one"
    )


class _NoTraining:
    """Stands where a table keeps its optimizer's driver, so that a collection's step fails too."""

    update = staticmethod(refuse_change)
    every_row = False

    def __init__(self, optimizer: Optimizer | None) -> None:
        self.optimizer = optimizer


class _Runs:
    """The sorted keys of a history. Places are counted from the lowest of its mappings, so that
    the kernels that read a table's records can read all its files as one array."""

    def __init__(self, history: History) -> None:
        section, links = history.spec.sections[ROWS], history.links[history.start_of(ROWS) :]
        self.memory: Bytes = min(map(_mapping, history.parts), key=_address)
        self._words = self.memory[:8].view(np.int64)
        self._values = section.record[0]
        layers: list[tuple[int, int, int]] = []
        runs: list[tuple[int, int, int]] = []
        for link in reversed(links):
            for column in (section.keys, section.removed):
                if longest := max(part.layout.lengths[column] for part in link.parts):
                    layers.append((len(runs), len(link.parts), longest))
                    runs += [self._run(part, column, column is section.keys) for part in link.parts]
        self._layers = np.array(layers, np.int64).reshape(-1), len(layers)
        self._runs = np.array(runs, np.int64).reshape(-1)

    def _run(self, part: Part, column: Column, has_rows: bool) -> tuple[int, int, int]:
        starts, length = part.layout.starts, part.layout.lengths[column]
        file_at = _address(_mapping(part)) - _address(self.memory)
        keys_at = (file_at + starts[column.name]) // 8 if length else 0  # a word that can be read
        return keys_at, length, file_at + starts[self._values.name] if has_rows else ABSENT

    def find(self, keys: Int64s, threads: int) -> Int64s:
        places, tasks = np.empty(len(keys), np.int64), tasks_for(threads)
        runs = (self._words, *self._layers, self._runs, self._values.size)
        scratch = np.empty(SCRATCH * threads, np.int64)
        search(tasks, threads, tasks, *runs, keys, len(keys), places, scratch)
        return places


def _mapping(part: Part) -> Bytes:
    assert part.mapped is not None
    return part.mapped


def _address(array: Bytes) -> int:
    return array.ctypes.data


class MappedTable(Table):
    """The inherited store stays empty; it lends its queue, buffers, step and totals."""

    def __init__(self, history: History, custom: Classes) -> None:
        spec, self._saved = history.spec, history.links[-1].saved
        # Serving needs no optimizer, so a custom one's class may be left out.
        known = not spec.lacks_class(custom)
        optimizer = spec.build_optimizer(custom, history.source) if known else None
        super().__init__(**vars(spec.options))
        self._history, self._runs = history, _Runs(history)
        self._field = self._store.layout.row._replace(stride=1)
        self._store.step = spec.step
        self._store.set_totals(**self._saved.totals())
        self._driver = _NoTraining(optimizer)  # type: ignore[assignment]

    apply_gradients = assign = remove = load = compact = refuse_change
    optimizer = Table.optimizer.setter(refuse_change)  # type: ignore[attr-defined]

    def _read(self, batch: Batch, missing: str, out: Float32s | None, threads: int) -> Float32s:
        if type(threads) is Strand:  # the search cannot be put off
            threads = threads.team
        keys, places = batch.keys, self._runs.find(batch.keys, threads)
        if missing == "error" and (absent := keys[places == ABSENT]).size:
            raise absent_key_error(absent[0])
        if out is None:
            out = self._store.buffers.empty((*batch.shape, self.dim), np.float32)
        start = ZEROS if missing == "zeros" else self._store.start
        read_batch(self._runs.memory, self._field, start, batch, keys, places, out, threads)
        return out

    def contains(self, keys: ArrayLike, /) -> NDArray[np.bool_]:
        array = as_keys("keys", keys)
        with Team(4 * array.size) as threads:
            places = self._runs.find(array.reshape(-1), threads)
        return np.not_equal(places, ABSENT).reshape(array.shape)

    def keys(self) -> Int64s:
        batches = merged(self._history, self._history.spec.sections[ROWS])
        return np.concatenate([np.empty(0, np.int64), *(keys for keys, _ in batches)])

    def retrieve(self, *, num_shards: int = 1, shard_id: int = 0) -> Rows:
        shard = Shard.checked(shard_id, num_shards)
        spec, waiting = self._history.spec, None
        if WAITING in spec.sections:
            keys, usage, _ = self._collect(spec.sections[WAITING], shard)
            waiting = Rows(keys=keys, values=np.empty((len(keys), 0), np.float32), **usage)
        keys, usage, (values, *slots) = self._collect(spec.sections[ROWS], shard)
        named = dict(zip(dict(spec.slots), slots, strict=True))
        return Rows(keys=keys, values=values, slots=named, step=spec.step, waiting=waiting, **usage)

    def _collect(
        self, section: Section, shard: Shard
    ) -> tuple[Int64s, dict[str, Any], list[Float32s]]:
        batches = list(merged(self._history.narrowed(shard), section, section.columns))
        keys = np.concatenate([np.empty(0, np.int64), *(batch.keys for batch in batches)])
        data = {
            column: np.concatenate(
                [np.empty((0, column.size), np.uint8), *(b.columns[number] for b in batches)]
            )
            for number, column in enumerate(section.columns)
        }
        tallies = [data[column].view(np.int64).reshape(-1) for column in section.usage]
        usage = dict(zip(("counts", "last_steps"), tallies, strict=False))
        spec = self._history.spec
        floats = [
            spec.row_format.decode(data[c], self.dim) if c == spec.values else data[c].view("f4")
            for c in section.record
        ]
        return keys, usage, floats

    def stats(self) -> dict[str, int]:
        """As for any table, but the bytes are those of the mapped tensors."""
        sizes = dict.fromkeys(("row_bytes", "slot_bytes", "index_bytes", "policy_bytes"), 0)
        kinds = {"values": "row", "slots": "slot", "keys": "index", "removed": "index"}
        for part in self._history.parts:
            for column, length in part.layout.lengths.items():
                kind = kinds.get(column.name.partition(".")[0], "policy")
                sizes[f"{kind}_bytes"] += length * column.size
        counts = {"rows": len(self), "waiting": self._saved.sum(WAITING).total}
        return super().stats() | counts | sizes | {"nbytes": sum(sizes.values())}

    def __len__(self) -> int:
        return self._saved.sum(ROWS).total

    def __repr__(self) -> str:
        return (
            f"<fastemb.Table of {len(self):,} rows, dim {self.dim}, {self._options.dtype}, "
            f"step {self.step}, read-only from {self._history.links[-1].manifest.folder}>"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or pickle is an ordinary table, in memory."""
        state = self.__getstate__()
        if self.optimizer is None:
            state["rows"] = Rows(**vars(state["rows"]) | {"slots": None})
        return object.__new__, (Table,), state
