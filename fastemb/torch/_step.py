"""One step of several tables, whole or not begun."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastemb import optim
from fastemb._door import tables as door
from fastemb._door.tables import is_bounded
from fastemb._errors import RowError
from fastemb.torch._gradient import Gradient
from fastemb.torch._parts import Gradients, in_order


class TableStep(NamedTuple):
    name: str
    gradient: Gradient
    learning_rate: float | None  # None for that of the table's optimizer


def step_tables(steps: Sequence[TableStep]) -> None:
    """Use up the gradients, in one call for the local tables and one for each set of Ray shards."""
    calls: dict[Any, list[TableStep]] = {}
    for step in steps:
        calls.setdefault(door.home_of(step.gradient.table), []).append(step)
    if len(calls) > 1:  # a later call's refusal could not undo an earlier one
        _require_acceptable(steps)
    for call in calls.values():
        changes = [(own.table, _for_engine(own), rate) for _, own, rate in call]
        try:
            door.take_step(changes)
        except ValueError:
            _require_acceptable(call)  # which can name the table
            raise
        except RowError:  # the step was taken
            _use_up(call)
            raise
        _use_up(call)


def _use_up(steps: Sequence[TableStep]) -> None:
    for step in steps:
        step.gradient.clear()


def _for_engine(gradient: Gradient) -> list[Gradients]:
    """Sums are all that is left after an exchange, and those that a norm needed save work."""
    table, dim = gradient.table, gradient.dim
    rule = table.optimizer if gradient.summed is not None and gradient.is_local else None
    sums_serve = gradient.exchanged is not None or (rule and rule.use_gradient_accumulation)
    if gradient.parts and not sums_serve:
        return [part.for_engine(dim) for part in in_order(gradient.parts)]
    return [gradient.sums().as_gradients()]


def _require_acceptable(steps: Sequence[TableStep]) -> None:
    for name, gradient, rate in steps:
        table, called = gradient.table, f"the table {name!r}" if name else "the table"
        # The one rate in range that a rule may have to divide by.
        if rate == 0 and (rule := table.optimizer) is not None:
            try:
                rule.coefficients(optim.Step(1, rate))
            except ValueError as error:
                raise ValueError(f"{called} cannot step: {error}") from None
        if table.check_finite and not all(map(is_bounded, _for_engine(gradient))):
            keys, grads, _ = gradient.sums()
            order = keys.argsort()
            place, column = divmod(int(np.abs(grads[order]).argmax()), gradient.dim)  # or a NaN
            raise ValueError(
                f"the gradient of the key {keys[order[place]]} in {called} is "
                f"{grads[order[place], column]:g}, but must be below 2**32 in size, so no table "
                "stepped. Skip the batch with zero_grad(); a GradScaler does that if it steps "
                "this optimizer"
            ) from None
