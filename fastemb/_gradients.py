"""Check gradients against their ids, and take a step of one or more tables at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import ArrayLike

from fastemb._bags import Ids, as_batch
from fastemb._checks import as_rows, require_finite
from fastemb._errors import FastembError
from fastemb._kernels.launch import commit
from fastemb._kernels.threads import Team, work_of
from fastemb._options import Options
from fastemb._store.batch import Gradients, join
from fastemb._store.stepping import finish_step, is_finite, plan_step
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

    def require_finite(self, dim: int, threads: int) -> None:
        batch, values, _ = self.gradients
        if not is_finite(values, threads):
            require_finite(self.name, values.reshape(*batch.shape, dim), " Nothing was changed.")


def check_gradients(ids: Ids, grads: ArrayLike, dim: int, names: tuple[str, str]) -> Given:
    """Convert both arguments, whose `names` errors use, and check that their shapes agree."""
    batch = as_batch(names[0], ids)
    values = as_rows(names[1], grads, (*batch.shape, dim), "which is what lookup returns")
    return Given(names[1], Gradients(batch, values.reshape(-1)))


def take_step(work: Sequence[tuple[Trainable, list[Given]]], learning_rate: Any) -> None:
    """Step each of the distinct tables once. None changes until nothing more can fail."""
    lines = 0
    for table, parts in work:
        for part in parts:
            lines += work_of(len(part.gradients.batch.keys), table._options.dim)
    with (turn := Turn()):
        wait_to_write(turn, *[table._store.queue for table, _ in work])
        with Team(lines) as threads:
            updates, calls = [], []
            for table, parts in work:
                store, options = table._store, table._options
                if table._driver is None:
                    raise FastembError(
                        "the table has no optimizer, so it takes no gradients; "
                        "pass optimizer= or set table.optimizer"
                    )
                update = table._driver.update(store.step + 1, learning_rate)
                if options.check_finite:
                    for part in parts:
                        part.require_finite(options.dim, threads)
                calls += plan_step(store, join([part.gradients for part in parts]), update, threads)
                updates.append((store, update))
            for store, _ in updates:
                store.records.announce_change()
            commit(calls)
            for store, update in updates:
                finish_step(store, update, threads)
