"""For layers that hold tables but no `Collection`, or that clip, scale or exchange gradients.

A `Batch` is ids that have been checked, and serves wherever ids do. `Gradients` are a batch's, and
`Sums` those of its distinct keys.
"""

from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from fastemb._checks import Float32s, Int64s, check_choice
from fastemb._engine.backend import InProcess, Read
from fastemb._grouping.distinct import Distinct, Grouper
from fastemb._grouping.finite import is_bounded
from fastemb._grouping.norms import norms_of
from fastemb._grouping.sums import Summer, Sums
from fastemb._memory.buffers import Buffers
from fastemb._records.batch import Batch, Gradients
from fastemb._tables.inputs import MISSING, as_batch, as_gradients
from fastemb._tables.table import Table

__all__ = [
    "MISSING",
    "Batch",
    "Buffers",
    "Gradients",
    "Sums",
    "as_batch",
    "as_gradients",
    "is_bounded",
    "norms_of",
]

_grouper, _summer, _results = Grouper(), Summer(), Buffers()


def look_up(reads: Sequence[tuple[Table, Any]], missing: str = "init") -> list[Float32s]:
    """Look up each (table, ids) in one call."""
    return _look_up([(t._backend, as_batch("ids", ids), None, t.dim) for t, ids in reads], missing)


def look_up_side_by_side(reads: Sequence[tuple[Table, Batch]], missing: str = "init") -> Float32s:
    """The same for batches of one length, whose results become the columns of one matrix."""
    (shape,), ends = {batch.shape for _, batch in reads}, [0, *accumulate(t.dim for t, _ in reads)]
    out = _results.empty((*shape, ends[-1]), np.float32)
    placed = zip(reads, ends, ends[1:], strict=False)
    _look_up([(t._backend, ids, out[..., a:b], ends[-1]) for (t, ids), a, b in placed], missing)
    return out


def _look_up(reads: list[Read], missing: str) -> list[Float32s]:
    return reads[0][0].look_up(reads, check_choice("missing", missing, MISSING)) if reads else []


def take_step(steps: Sequence[tuple[Table, Sequence[Gradients], float | None]]) -> None:
    """Step each of the distinct (table, gradients, learning rate): all of them, or none."""
    assert len({id(table._backend) for table, *_ in steps}) == len(steps) and all(
        s[1] for s in steps
    )
    if changes := [(table._backend, parts, rate) for table, parts, rate in steps]:
        changes[0][0].take_step(changes)


def home_of(table: Table) -> Hashable:
    """Return what the tables of one `look_up` or `take_step` must have in common."""
    return table._backend.home


def is_local(table: Table) -> bool:
    return isinstance(table._backend, InProcess)


def is_read_only(table: Table) -> bool:
    return table._backend.refusal is not None


def is_borrowed(table: Table) -> bool:
    return bool(table._backend.borrow)


def follow_queue(table: Table, finish_queued_calls: Callable[[], None]) -> None:
    """From now on, call that function before every use of the table."""
    table._follow_queue(finish_queued_calls)


def scratch_table(dim: int, **options: Any) -> Table:
    """Make a table that is not the user's, and so moves no default seed."""
    return Table._internal(dim, **options)


def distinct(keys: Int64s) -> Distinct:
    """Number the distinct keys in order of first occurrence."""
    return _grouper.distinct(keys)


def sum_by_key(tables: Sequence[tuple[Sequence[Gradients], int]]) -> list[Sums]:
    """For each (parts, dim), join the parts in order and sum them, to a step's bits."""
    return _summer.sum_by_key(tables)


def merge_sums(terms: Sequence[Sums], dim: int) -> Sums:
    """Add gradients in the order of `terms`, and their occurrences."""
    if len(terms) == 1:
        return terms[0]
    return sum_by_key([([term.as_gradients() for term in terms], dim)])[0]
