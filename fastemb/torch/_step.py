"""One step of several tables, whole or not begun."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fastemb import Bags, optim
from fastemb._checks import Float32s
from fastemb._grouping.distinct import Sums
from fastemb._grouping.joining import is_finite
from fastemb._records.batch import Gradients
from fastemb._tables import together
from fastemb.torch._base import Trained
from fastemb.torch._collection import EmbeddingCollection
from fastemb.torch._gradient import Gradient, Part, in_order, merge_sums, sums_for_engine
from fastemb.torch._pooling import shares
from fastemb.torch._stand_in import StandIn


class TableStep(NamedTuple):
    trained: Trained
    gradients: list[Gradient]
    stand_in: StandIn | None
    learning_rate: float | None  # None for that of the table's optimizer

    def parts(self) -> list[Part]:
        return in_order([part for gradient in self.gradients for part in gradient.parts])

    def sums(self) -> Sums:
        return merge_sums([g.sums() for g in self.gradients], self.gradients[0].dim)


def step_tables(steps: Sequence[TableStep]) -> None:
    """Step the local tables in one call, and then each handle, and use up their gradients."""
    local = [step for step in steps if step.gradients[0].is_local]
    calls = _handle_calls([step for step in steps if not step.gradients[0].is_local])
    calls += [_LocalCall(local)] if local else []
    if len(calls) > 1:
        for call in calls:
            call.check_learning_rates()
        # A call that will be refused goes first, so that no table changes.
        calls.sort(key=lambda call: (call.is_finite(), not isinstance(call, _LocalCall)))
    for call in calls:
        try:
            call.run()
        except ValueError as error:
            call.check_learning_rates()
            call.name_non_finite_key(error)
            raise
        for step in call.steps:
            for gradient in step.gradients:
                gradient.mark_stepped()


class _Call:
    def __init__(self, steps: list[TableStep]) -> None:
        self.steps = steps

    def run(self) -> None:
        raise NotImplementedError

    def is_finite(self) -> bool:
        return all(is_finite(p.output.array()) for s in self.steps for p in s.parts())

    def check_learning_rates(self) -> None:
        for trained, *_, rate in self.steps:
            if rate == 0:  # the one rate in range that a rule may have to divide by
                try:
                    trained.table.optimizer.coefficients(optim.Step(1, rate))
                except ValueError as error:
                    raise ValueError(f"{_describe(trained)} cannot step: {error}") from None

    def name_non_finite_key(self, cause: ValueError) -> None:
        for step in self.steps if "finite" in str(cause) else ():
            keys, grads, _ = step.sums()
            if (wrong := np.argwhere(~np.isfinite(grads))).size:
                place, column = wrong[keys[wrong[:, 0]].argmin()]
                raise ValueError(
                    f"the gradient of the key {keys[place]} in {_describe(step.trained)} is "
                    f"{grads[place, column]}, so no table stepped. Skip the batch with "
                    "zero_grad(); a GradScaler does that if it steps this optimizer"
                ) from None


def _describe(trained: Trained) -> str:
    return f"the table {trained.name!r}" if trained.name else "the table"


class _LocalCall(_Call):
    def run(self) -> None:
        steps = [(s.trained.table, self._gradients(s), s.learning_rate) for s in self.steps]
        together.take_step(steps)

    @staticmethod
    def _gradients(step: TableStep) -> list[Gradients]:
        first = step.gradients[0]
        if _steps_with_sums(step.gradients):
            summed = sums_for_engine(step.sums(), first.dim)
            if first.table._backend.options.check_finite and not is_finite(summed.values):
                summed.occurrences = None  # which makes the engine look, and refuse
            return [summed]
        parts = [part.for_engine(first.dim) for part in step.parts()]
        return parts or [sums_for_engine(step.sums(), first.dim)]


def _steps_with_sums(gradients: list[Gradient]) -> bool:
    """Sums are all that is left after an exchange, and those that a norm needed save work."""
    if len(gradients) > 1:
        return any(gradient.exchanged is not None for gradient in gradients)
    (only,) = gradients
    return only.exchanged is not None or (
        only.summed is not None and only.table.optimizer.use_gradient_accumulation
    )


class _HandleCall(_Call):
    """One `apply_gradients` call on a handle to a table, or to some of a collection's tables."""

    def __init__(self, owner: Any, steps: list[TableStep]) -> None:
        super().__init__(steps)
        self._owner = owner

    def run(self) -> None:
        ids: Any = {}
        grads: Any = {}
        for step in self.steps:
            feature = _first_feature(step.trained)[1]
            ids[feature], grads[feature] = _join(step.parts(), step.gradients[0].dim)
        if self._owner is self.steps[0].trained.table:
            ids, grads = ids[feature], grads[feature]
        self._owner.apply_gradients(ids, grads, learning_rate=self.steps[0].learning_rate)


def _handle_calls(steps: list[TableStep]) -> list[_Call]:
    """Make one call for each lone table, and for each collection and learning rate."""
    calls: dict[tuple[int, float | None], _Call] = {}
    for step in steps:
        owner = _first_feature(step.trained)[0]
        calls.setdefault((id(owner), step.learning_rate), _HandleCall(owner, [])).steps.append(step)
    return list(calls.values())


def _first_feature(trained: Trained) -> tuple[Any, str]:
    """Return the first collection that holds the table and its feature, or else the table."""
    for module, feature in trained.readers:
        if isinstance(module, EmbeddingCollection):
            return module.collection, feature
    return trained.table, ""


def _join(parts: list[Part], dim: int) -> tuple[Any, Float32s]:
    """Return the arguments of one `apply_gradients` call."""
    if not parts:
        return np.empty(0, np.int64), np.empty((0, dim), np.float32)
    if len(parts) == 1:
        return parts[0].ids, parts[0].grads(dim)
    grads = np.concatenate([part.grads(dim) for part in parts])
    return _join_ids([part.ids for part in parts]), grads


def _join_ids(parts: list[Any]) -> Any:
    keys = np.concatenate([part.keys if isinstance(part, Bags) else part for part in parts])
    combiners = {part.combiner for part in parts if isinstance(part, Bags)}
    if not combiners:
        return keys
    combiner: Any = combiners.pop() if len(combiners) == 1 else "sum"
    all_bags = [_as_bags(part, combiner) for part in parts]
    weights = None
    if any(bags.weights is not None for bags in all_bags):
        weights = np.concatenate([_weights_of(bags) for bags in all_bags])
    lengths = np.concatenate([np.diff(bags.offsets) for bags in all_bags])
    return Bags.from_lengths(keys, lengths, weights=weights, combiner=combiner)


def _as_bags(ids: Any, combiner: str) -> Bags:
    """Return bags that mean the same as `ids` when pooled by `combiner`."""
    if not isinstance(ids, Bags):
        return Bags(ids, np.arange(len(ids) + 1))
    if ids.combiner == combiner:
        return ids
    weights = shares(torch.tensor(ids.offsets), torch.tensor(_weights_of(ids)), ids.combiner)
    return Bags(ids.keys, ids.offsets, weights=weights)


def _weights_of(bags: Bags) -> Float32s:
    return np.ones(len(bags.keys), np.float32) if bags.weights is None else bags.weights
