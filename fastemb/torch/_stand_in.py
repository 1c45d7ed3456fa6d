"""The parameter that stands for a table, so that torch's own tools reach it.

Its ``.grad`` has the norm of the table's summed gradient. Tools read it, scale it, zero it or drop
it, and the table's gradient follows. The norm costs a pass over the batch, so it is computed only
when something reads ``.grad``.
"""

import copy
import math
import warnings
import weakref
from typing import Any

import numpy as np
import torch

from fastemb import FastembError
from fastemb._checks import Float32s
from fastemb._grouping.distinct import Sums
from fastemb.torch._compiler import outside_graphs
from fastemb.torch._gradient import Gradient, Part

# The gradient is shown as (norm, _RATIO * norm). The second element is too small to add to the
# norm in float32, and only a scaling keeps the ratio, which is exact for a power of two.
_RATIO = -(2.0**-13)
_SMALLEST_NORMAL = 2.0**-126

_autograds_own = torch.Tensor.__base__.__dict__["grad"]


class _ShownNorm(torch.Tensor):
    """Notices the uses of a stand-in's gradient that would otherwise go wrong unseen."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "all_reduce":
            raise FastembError(
                "all_reduce cannot average a table's gradient through its stand-in; "
                "wrap the model in DistributedDataParallel"
            )
        if name in ("norm", "linalg_vector_norm", "_foreach_norm"):
            order = args[1] if len(args) > 1 else kwargs.get("ord", kwargs.get("p"))
            if order not in (None, 2, "fro"):
                warnings.warn(
                    f"a table's stand-in has only the 2-norm of its gradient, not the {order}-norm;"
                    " use fastemb.torch.clip_grad_norm_",
                    stacklevel=2,
                )
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)  # a plain tensor, which any torch.load takes


class ShownGradient(Gradient):
    """A table's gradient, kept in step with the small tensor that torch's tools see."""

    def __init__(self, table: Any) -> None:
        super().__init__(table)
        self._shown: torch.Tensor | None = None
        self._norm = 0.0  # what `_shown` held when it last agreed with the gradient
        self._is_current = True
        self.factors: list[float] = []  # the scalings since the last backward pass
        self.was_ever_shown = False
        self.awaits_zero_grad = False
        self.awaits_exchange = False

    def add(self, part: Part) -> None:
        if self._shown is not None:
            self.settle()
        if self.awaits_zero_grad:
            self.awaits_zero_grad = False
            warnings.warn(
                "step() uses up a table's gradient, where a weight's would keep adding up; "
                "call zero_grad() after each step",
                stacklevel=2,
            )
        super().add(part)
        self._is_current, self.factors = False, []

    def clear(self) -> None:
        super().clear()
        self._shown, self._norm, self._is_current, self.factors = None, 0.0, True, []
        self.awaits_zero_grad = False

    def scale(self, factor: float) -> None:
        super().scale(factor)
        self._is_current = False

    def sums(self) -> Sums:
        self.summed = super().sums()  # the step need not sum again
        return self.summed

    def replace_parts(self, exchanged: Sums) -> None:
        self.parts, self.exchanged, self.summed, self._is_current = [], exchanged, None, False

    def norm(self) -> float:
        grads = self.sums().grads
        with np.errstate(all="ignore"):
            squares = np.einsum("ij,ij->i", grads, grads)
        squares.sort()  # the order of the keys depends on the thread count
        return math.sqrt(squares.sum(dtype=np.float64))

    def shown(self) -> torch.Tensor | None:
        """Return the stand-in's ``.grad``."""
        self.awaits_zero_grad = False  # zero_grad() only looks, when there is nothing to drop
        self.settle()
        if not self._is_current:
            self.show(self.norm())
        return self._shown

    def show(self, norm: float) -> None:
        with np.errstate(all="ignore"):
            values = np.array([[norm, _RATIO * norm]], np.float32)
        self._norm = values.item(0)
        with torch.inference_mode(False):
            if self._shown is None:
                self._shown = torch.from_numpy(values).as_subclass(_ShownNorm)
            else:
                self._shown.data.copy_(torch.from_numpy(values))
        self._is_current = self.was_ever_shown = True

    def assign(self, grad: torch.Tensor) -> None:
        """Take `grad` for the changed value of what was shown."""
        self.shown()
        self._shown = grad

    def settle(self) -> None:
        if self._shown is None:
            return
        with torch._C.DisableTorchFunctionSubclass():
            ((first, second),) = self._shown.tolist()
        if first == second == 0 and self._norm != 0:
            Gradient.clear(self)
            self._is_current, self.factors = True, []
        elif math.isfinite(self._norm):  # otherwise the step is skipped or refused
            self._require_scaling(first, second)
            if first != self._norm:
                self.factors.append(first / self._norm)
                Gradient.scale(self, self.factors[-1])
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

    def mark_stepped(self) -> None:
        super().mark_stepped()
        self.awaits_exchange = False


class StandIn(torch.nn.Parameter):
    """Stands for one table in every module that has it. Its value takes no part in the model."""

    gradient: ShownGradient
    began_without_optimizer: bool
    _stamp: float
    _memory: Float32s
    _address = 0

    @property
    @outside_graphs
    def grad(self) -> torch.Tensor | None:
        return self.gradient.shown()

    @grad.setter
    @outside_graphs
    def grad(self, grad: torch.Tensor | None) -> None:
        if grad is None:
            self.gradient.clear()
            _autograds_own.__set__(self, None)
        elif grad.shape != self.shape:
            raise ValueError(f"a stand-in's grad must have shape (1, 2), got {tuple(grad.shape)}")
        else:
            self.gradient.assign(grad)

    def register_hook(self, hook: Any) -> Any:
        """Autograd hands a stand-in nothing, so `hook` could neither see nor change anything."""
        warnings.warn(
            "a hook on a table's stand-in is never called; hook the module's output instead",
            stacklevel=2,
        )
        return super().register_hook(torch.utils.hooks.unserializable_hook(lambda _: None))

    def stamp(self) -> None:
        """Follow the table's step count, so that averaging into an earlier copy changes that."""
        gradient = self.gradient
        self._stamp = float(1 + (gradient.table.step % 2**23 if gradient.is_local else 0))
        if self.data_ptr() != self._address:  # someone has set `data`
            self._memory, self._address = self.detach().numpy(), self.data_ptr()
        self._memory.fill(self._stamp)  # several times faster than torch's, and not a counted write

    def was_overwritten(self) -> bool:
        """A dense optimizer does overwrite it, harmlessly, but only after reading its gradient."""
        return not self.gradient.was_ever_shown and self.tolist() != [[self._stamp] * 2]

    def took_part_in_loss(self) -> bool:
        """Lookups give it no gradient of autograd's own, but a penalty on parameters does."""
        grad = _autograds_own.__get__(self)
        if grad is None:
            return False
        _autograds_own.__set__(self, None)
        return bool(grad.any())

    def __deepcopy__(self, memo: dict[int, Any]) -> "StandIn":
        return stand_in_for(copy.deepcopy(self.gradient.table, memo), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return stand_in_for, (self.gradient.table, self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Stand-in for {self.gradient.table!r}"


# A stand-in keeps its table alive, so no other object can take the id.
_by_table_id: weakref.WeakValueDictionary[int, StandIn] = weakref.WeakValueDictionary()


def stand_in_for(table: Any, requires_grad: bool = True) -> StandIn:
    """Return the table's stand-in. A new one is frozen if the table has no optimizer.

    Pickles call this by name.
    """
    stand_in = _by_table_id.get(id(table))
    if stand_in is None:
        has_optimizer = table.optimizer is not None
        with torch.inference_mode(False):
            values = torch.empty(1, 2, dtype=torch.float32, device="cpu")
            stand_in = StandIn(values, requires_grad and has_optimizer)
        stand_in.gradient = ShownGradient(table)
        stand_in.began_without_optimizer = not has_optimizer
        stand_in.stamp()
        _by_table_id[id(table)] = stand_in
    return stand_in
