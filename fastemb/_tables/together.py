"""The two verbs on any tables at once, for layers that hold tables but no `Collection`.

Local tables make one native call. `ids` may also be a `Batch`, such as ``bags._batch.some_bags``.
"""

from collections.abc import Sequence
from typing import Any

from fastemb._checks import Float32s, check_choice
from fastemb._records.batch import Gradients
from fastemb._tables.inputs import MISSING, as_batch, check_out
from fastemb._tables.table import Table


def look_up(
    reads: Sequence[tuple[Table, Any, Float32s | None]], missing: str = "init"
) -> list[Float32s]:
    """Look up each (table, ids, out). An `out` may be some columns of a wider matrix."""
    checked = []
    for table, ids, out in reads:
        batch, pitch = as_batch("ids", ids), table.dim
        if out is not None:
            pitch = check_out(out, (*batch.shape, pitch), may_be_slice=True)
        checked.append((table._backend, batch, out, pitch))
    return (
        checked[0][0].look_up(checked, check_choice("missing", missing, MISSING)) if checked else []
    )


def take_step(steps: Sequence[tuple[Table, Sequence[Gradients], float | None]]) -> None:
    """Step each of the distinct (table, gradients, learning rate): all of them, or none."""
    assert len({id(table._backend) for table, *_ in steps}) == len(steps) and all(
        s[1] for s in steps
    )
    if changes := [(table._backend, parts, rate) for table, parts, rate in steps]:
        changes[0][0].take_step(changes)
