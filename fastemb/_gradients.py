"""Check gradients against their ids, and take a step of one or more tables at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from fastemb._bags import Ids, as_batch
from fastemb._checks import as_rows, require_finite
from fastemb._errors import FastembError
from fastemb._kernels.launch import Call, Strand, commit
from fastemb._kernels.strands import assign_threads, run_strands, side_by_side
from fastemb._kernels.threads import Team, work_of
from fastemb._options import Options
from fastemb._store.batch import Gradients, join
from fastemb._store.stepping import (
    Started,
    evict,
    plan_step,
    report_failed_rules,
    scan_for_non_finite,
    start_step,
)
from fastemb._store.store import Store
from fastemb._store.turns import Turn, wait_to_write
from fastemb.optim._compile import Driver


class Trainable(Protocol):
    _store: Store
    _options: Options
    _driver: Driver | None


class Given(NamedTuple):
    """Gradients, with the name that errors call them by."""

    name: str
    gradients: Gradients
    is_checked: bool = False  # for NaN and infinity

    def require_finite(self, dim: int) -> None:
        batch, values, _ = self.gradients
        require_finite(self.name, values.reshape(*batch.shape, dim), " Nothing was changed.")


Work = Sequence[tuple[Trainable, list[Given]]]


def check_gradients(ids: Ids, grads: ArrayLike, dim: int, names: tuple[str, str]) -> Given:
    """Convert both arguments, whose `names` errors use, and check that their shapes agree."""
    batch = as_batch(names[0], ids)
    values = as_rows(names[1], grads, (*batch.shape, dim), "which is what lookup returns")
    return Given(names[1], Gradients(batch, values.ravel()))


def take_step(work: Work, learning_rate: Any) -> None:
    """Step each of the distinct tables once. None changes until nothing more can fail."""
    lines, sizes, queues = 0, [], []
    for table, parts in work:
        size = 0
        for part in parts:
            size += len(part.gradients.batch.keys)
        sizes.append(size)
        if table._driver and table._driver.every_row:
            size += table._store.rows.used
        lines += work_of(size, table._options.dim)
        queues.append(table._store.queue)
    with (turn := Turn()):
        wait_to_write(turn, *queues)
        with Team(lines) as threads:
            assigned = assign_threads(sizes, threads)
            steps = _start(work, learning_rate, assigned, threads)
            _finish(steps, _plan(steps, assigned, threads), threads)


def _start(work: Work, learning_rate: Any, assigned: list[int], threads: int) -> list[Started]:
    steps, non_finite = [], np.zeros(1, np.int64)
    for (table, parts), own in zip(work, assigned, strict=True):
        if table._driver is None:
            raise FastembError(
                f"{parts[0].name} is for a table with no optimizer, which takes no gradients; "
                "pass optimizer= or set table.optimizer"
            )
        update = table._driver.update(table._store.step + 1, learning_rate)
        whole = parts[0].gradients if len(parts) == 1 else join([p.gradients for p in parts])
        if table._options.check_finite and not parts[0].is_checked:
            scan_for_non_finite(whole.values, non_finite, own)
        steps.append(start_step(table._store, whole, update, own))
    if threads > 1:
        run_strands(assigned, threads)
    if non_finite[0]:
        for table, parts in work:
            for part in parts if table._options.check_finite else ():
                part.require_finite(table._options.dim)
    return steps


def _plan(steps: list[Started], assigned: list[int], threads: int) -> list[Call]:
    calls: list[Call] = []
    strands = []
    for step, own in zip(steps, assigned, strict=True):
        changes, launch = plan_step(step, threads, int(own))
        calls += changes
        if type(own) is Strand:
            strands.append([launch])
        else:
            calls.append(launch)
    if strands:
        calls.append(side_by_side(strands, threads))
    for step in steps:
        step[0].records.announce_change()
    return calls


def _finish(steps: list[Started], calls: list[Call], threads: int) -> None:
    try:
        calls.append(calls.clear)  # marks the step as taken, and lets go of the tables' memory
        commit(calls)
        for step in steps:
            evict(step[0], threads)
    except BaseException:
        # A Ctrl-C during the update lands here, and the step is not whole until it has evicted.
        for step in () if calls else steps:
            evict(step[0], threads)
        raise
    report_failed_rules(steps)
