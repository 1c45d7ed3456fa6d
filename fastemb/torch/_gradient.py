"""A table's gradient between ``backward()`` and ``step()``.

Torch's tools see a small tensor that has its norm. They read that, scale it, zero it or drop it,
and the gradient follows. The norm costs a pass over the batch, so it is computed only when asked.
"""

import math
from array import array
from collections.abc import Sequence

import numpy as np
import torch

from fastemb import FastembError, Table
from fastemb._door.tables import is_local, merge_sums, norms_of
from fastemb.torch._guard import Norm
from fastemb.torch._internals import as_plain_tensors
from fastemb.torch._parts import FeatureGradient, Sums, scale_sums, sum_parts

# The gradient is shown as (norm, _RATIO * norm). The second element is too small to add to the
# norm in float32, and only a scaling keeps the ratio, which is exact for a power of two.
_RATIO = -(2.0**-13)
_SMALLEST_NORMAL = 2.0**-126
_MOST_PARTS_WITH_NO_STEPPER = 1024  # each holds memory, where a weight's gradients add up in place

NOTHING_STEPS_IT = (
    "a table has a gradient, but nothing steps it, so no row trains. Step "
    "fastemb.torch.Optimizer(model, dense=your_optimizer), or freeze the table with "
    "requires_grad_(False)"
)


class Gradient:
    """What backward passes have left for one table, and what is known of those who use it.

    Parts are kept as they came, since policies count occurrences and some optimizers apply them
    one by one. `exchanged` is what the ranks of a ``DistributedDataParallel`` have averaged.
    """

    def __init__(self, table: Table) -> None:
        self.table, self.dim, self.is_local = table, table.dim, is_local(table)
        self.is_wanted = False  # the stand-in's requires_grad, which is slow to read
        self.was_frozen_or_thawed = False  # by the user
        self.has_stepper = False
        self.awaits_exchange = False
        self.dense_steppers: set[int] = set()  # the optimizers that have stepped ahead of the table
        self.refused_write: str | None = None
        self.clear()

    def clear(self) -> None:
        self._drop()
        self._shown: torch.Tensor | None = None
        self._norm = 0.0  # what `_shown` held when it last agreed with the gradient
        self.awaits_zero_grad = False

    def discard(self) -> None:
        """Follow ``zero_grad``, but keep a gradient whose step a dense optimizer has begun."""
        if not self.dense_steppers:
            self.clear()

    def _drop(self) -> None:
        self.parts: list[FeatureGradient] = []
        self.peers: Sequence[Gradient] = ()  # of the module call that gave the last part
        self.exchanged: Sums | None = None
        self.summed: Sums | None = None  # all of the above, once something has needed that
        self._summed_norm: float | None = None
        self.factors: list[float] = []  # the scalings since the last backward pass
        self._is_current, self._shows_all_ranks = True, False

    def is_empty(self) -> bool:
        return not self.parts and self.exchanged is None

    def add(self, part: FeatureGradient, peers: Sequence["Gradient"]) -> None:
        self.settle()
        if self.awaits_zero_grad:
            raise FastembError(
                "step() uses up a table's gradient, where a weight's would keep adding up; "
                "call zero_grad() after each step"
            )
        if not self.has_stepper and len(self.parts) >= _MOST_PARTS_WITH_NO_STEPPER:
            raise FastembError(NOTHING_STEPS_IT)
        self.parts.append(part)
        self.peers, self.summed, self._is_current, self.factors = peers, None, False, []

    def replace_parts(self, exchanged: Sums) -> None:
        self.parts, self.exchanged, self.summed, self._is_current = [], exchanged, None, False

    def scale(self, factor: float) -> None:
        self.parts = [part._replace(factor=part.factor * factor) for part in self.parts]
        self.exchanged = self.exchanged and scale_sums(self.exchanged, factor)
        self.summed, self._summed_norm = self.summed and scale_sums(self.summed, factor), None

    def sums(self) -> Sums:
        """Whoever asks for one table's nearly always asks for all, and one call is quicker."""
        if self.summed is None:
            due = [other for other in self.peers if other.summed is None and other.parts]
            due = list(dict.fromkeys([self, *due]))
            for gradient, own in zip(due, sum_parts([(g.parts, g.dim) for g in due]), strict=True):
                terms = [] if gradient.exchanged is None else [gradient.exchanged]
                if gradient.parts or not terms:
                    terms.append(own)
                gradient.summed, gradient._summed_norm = merge_sums(terms, gradient.dim), None
        assert self.summed is not None
        return self.summed

    def norm(self, power: float = 2) -> float:
        if power == 2:
            return self._two_norm()
        grads = self.sums().grads
        with np.errstate(all="ignore"):
            if power == math.inf:
                return float(np.abs(grads).max(initial=0))
            totals = np.power(np.abs(grads), power, dtype=np.float64).sum(axis=1)
            totals.sort()  # the order of the keys depends on the thread count
            return float(totals.sum() ** (1 / power))

    def _two_norm(self) -> float:
        """As with the sums, one call serves all the peers."""
        if self.summed is None or self._summed_norm is None:
            due = {self: self.sums()}
            due |= {g: g.summed for g in self.peers if g.summed and g._summed_norm is None}
            norms = norms_of([sums.grads for sums in due.values()])
            for gradient, norm in zip(due, norms, strict=True):
                gradient._summed_norm = norm
        assert self._summed_norm is not None
        return self._summed_norm

    def shown(self) -> torch.Tensor | None:
        """Return the stand-in's ``.grad``."""
        self.awaits_zero_grad = False  # zero_grad() only looks, when there is nothing to drop
        self.settle()
        if not self._is_current:
            self.show(self.norm())
        return self._shown

    def show(self, norm: float, of_all_ranks: bool = False) -> None:
        if torch.is_inference_mode_enabled():  # whose tensors could not be scaled outside it
            with torch.inference_mode(False):
                return self.show(norm, of_all_ranks)
        values = array("f", (norm, _RATIO * norm))  # unlike NumPy, it overflows without a warning
        tensor = torch.from_numpy(np.ndarray((1, 2), np.float32, values))
        if self._shown is None:
            self._shown = Norm.over(tensor, self)
        else:
            with as_plain_tensors():
                self._shown.data.copy_(tensor)
        self._norm, self._is_current, self._shows_all_ranks = values[0], True, of_all_ranks

    def is_shown_whole_by(self, tensor: torch.Tensor) -> bool:
        """Say whether `tensor` is the stand-in's ``.grad``, and stands for no more than is here."""
        shown = self.shown()
        is_alias = shown is not None and shown.data_ptr() == tensor.data_ptr()
        return is_alias and not self._shows_all_ranks

    def assign(self, grad: torch.Tensor) -> None:
        """Take `grad` for the changed value of what was shown."""
        if grad is not self.shown():
            self._shown = Norm.over(grad, self)

    def settle(self) -> None:
        """Take in what torch's tools have done to what was shown."""
        if self._shown is None:
            return
        with as_plain_tensors():
            ((first, second),) = self._shown.tolist()
        if first == self._norm and second == _RATIO * first:  # untouched, as it mostly is
            return
        if first == second == 0 and self._norm != 0:
            if not self.dense_steppers:  # as in `discard`
                self._drop()
        elif math.isfinite(self._norm):  # otherwise the step is skipped or refused
            self._require_scaling(first, second)
            if first != self._norm:
                self.factors.append(first / self._norm)
                self.scale(self.factors[-1])
        self._norm = first

    def _require_scaling(self, first: float, second: float) -> None:
        keeps_ratio = not abs(second - _RATIO * first) > _SMALLEST_NORMAL
        if keeps_ratio and (self._norm != 0 or not abs(first) > 0):
            return
        self.clear()  # so that the caller can go on, without this gradient
        raise FastembError(
            "the gradient of a table's stand-in was changed by other than a scaling, which cannot "
            "reach the table, so that gradient is dropped. To clip by value, give the table's "
            "optimizer clip_gradient_min and clip_gradient_max, and clip only dense parameters"
        )
