"""The one rule: a use of a stand-in, or of its gradient, that cannot reach the table raises.

Each is two numbers in the place of a matrix. So only the torch functions listed here take them:
those whose effect on the two numbers says what they would have done to the matrix.
"""

import functools
import threading
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from fastemb import FastembError, Table
from fastemb.torch._compiler import outside_graphs
from fastemb.torch._internals import as_plain_tensors

# Names are without their underscores, so that one stands for all the forms of a function.
_DESCRIBING = {
    *("backward", "dim", "dir", "hash", "len", "ndimension", "nelement", "numel", "size", "stride"),
    *("data_ptr", "element_size", "get_device", "requires_grad", "storage_offset"),
    *("base", "untyped_storage"),
}
_ALIASING = {"data", "detach", "get"}
_COPYING = {"cat", "clone", "contiguous", "copy", "cpu", "double", "float", "to"}
_RESHAPING = {"flatten", "ravel", "reshape", "view"}
_SCALING = {"div", "idiv", "imul", "itruediv", "mul", "neg", "rmul", "truediv", "zero"}
_CLAMPING = {"clamp", "clamp_max", "clamp_min", "clip"}  # `Gradient.settle` sees if they bit
_TESTING = {"any", "isfinite", "isinf", "isnan", "amp_foreach_non_finite_check_and_unscale"}
_NORMS = {"norm", "linalg_vector_norm"}
_SEQUENCES = list, tuple


class _DenseStep(threading.local):
    is_running = False


dense_step = _DenseStep()
"""An optimizer may do as it likes with the stand-ins that it holds, since their tables step too."""


class GuardedGradient(Protocol):
    """What these tensors need of a table's `Gradient`."""

    table: Table
    refused_write: str | None

    def is_shown_whole_by(self, tensor: Tensor, /) -> bool: ...

    def norm(self, power: float, /) -> float: ...


class Guarded(Tensor):
    """A tensor that takes the place of a table's rows or of their gradient."""

    gradient: GuardedGradient
    _kept: set[str]  # the functions whose result takes that place too
    _way_out: str

    @classmethod
    @outside_graphs
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        with as_plain_tensors():
            if _only_describes(name):
                return func(*args, **kwargs)
            # A penalty in the optimizer's closure is no part of its update.
            if dense_step.is_running and not (torch.is_grad_enabled() and _has_leaf(args)):
                return func(*args, **kwargs)
            found = _guarded_among([*args, *kwargs.values()])
            first = next((tensor for tensor in found if isinstance(tensor, Values)), found[0])
            if name not in first._kept:
                return first._answer(name, func, args, kwargs)
            result = func(*args, **kwargs)
            return first._guard(result) if type(result) is Tensor else result

    def _guard(self, result: Tensor) -> Tensor:
        raise NotImplementedError

    def _answer(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise FastembError(f"{name} cannot reach a table through {self._way_out}")

    @classmethod
    def over(cls, tensor: Tensor, gradient: GuardedGradient) -> Self:
        with as_plain_tensors():
            guarded = tensor.as_subclass(cls)
        guarded.gradient = gradient
        return guarded


class Values(Guarded):
    """A stand-in, or an alias of one. Nothing may read or write it."""

    _kept = _ALIASING
    _way_out = (
        "its stand-in, a parameter that does not hold the rows. Keep this code to dense "
        "parameters, for which type(p) is nn.Parameter. Rows are set by the table's initializer "
        "or by module.weight = ..., read by table.lookup, and penalized or hooked through the "
        "module's output or the weight_decay_factor of the table's optimizer"
    )

    def _guard(self, result: Tensor) -> Tensor:
        return Values.over(result, self.gradient)

    def _answer(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.__name__.endswith("_") and not func.__name__.startswith("__"):  # in place
            self.gradient.refused_write = name
        return super()._answer(name, func, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Stand-in for {self.gradient.table!r}"


class Norm(Guarded):
    """A stand-in's gradient, which has the 2-norm of the table's. It may be scaled or measured."""

    _kept = _ALIASING | _COPYING | _RESHAPING | _SCALING | _CLAMPING | {"set data"}
    _way_out = (
        "the gradient of its stand-in, which can only be scaled, dropped or asked for a norm. "
        "Keep this code to dense parameters, for which type(p) is nn.Parameter, or hook the "
        "module's output. To average over ranks, use DistributedDataParallel"
    )

    def _guard(self, result: Tensor) -> Tensor:
        return Norm.over(result, self.gradient)

    def _answer(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        power = args[1] if len(args) > 1 else kwargs.get("ord", kwargs.get("p"))
        is_square = name == "square" or (name == "pow" and power == 2)
        if name in _TESTING or is_square:
            return func(*args, **kwargs)
        if name not in _NORMS or not args or len(args) > 2 or kwargs.get("dim") is not None:
            return super()._answer(name, func, args, kwargs)
        if power in (None, 2, "fro"):
            return func(*args, **kwargs)
        given = args[0]
        if isinstance(given, Tensor):
            return func(_with_norm(given, power), *args[1:], **kwargs)
        return func([_with_norm(tensor, power) for tensor in given], *args[1:], **kwargs)

    def _plain(self) -> Tensor:
        with as_plain_tensors():
            return self.clone()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._plain()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)  # which any torch.load takes

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Stand-in gradient of norm {self._plain().norm():.4g}"


@functools.cache
def _only_describes(name: str) -> bool:
    return name in _DESCRIBING or name.startswith(("is_", "new_")) or name.endswith("_like")


@functools.lru_cache
def _name_of(func: Any) -> str:
    name = str(func.__name__).removeprefix("_foreach").strip("_")
    if name == "set":  # of an attribute, of which only `data` changes the values
        return "set data" if func.__self__.__name__ == "data" else "requires_grad"
    return "base" if name == "get" and func.__self__.__name__ == "_base" else name


def _guarded_among(arguments: Any) -> list[Guarded]:
    found = []
    for argument in arguments:
        if isinstance(argument, Guarded):
            found.append(argument)
        elif isinstance(argument, _SEQUENCES):
            found += _guarded_among(argument)
    return found


def _has_leaf(arguments: Any) -> bool:
    return any(tensor.requires_grad for tensor in _guarded_among(arguments))


def _with_norm(tensor: Tensor, power: float) -> Tensor:
    """Return a tensor that has the `power`-norm of what `tensor` stands for."""
    if not isinstance(tensor, Norm):
        return tensor
    if not (power > 0 and tensor.gradient.is_shown_whole_by(tensor)):
        raise FastembError(
            f"this tensor has only the 2-norm of a table's gradient, not the {power}-norm. Another "
            "norm above 0 needs the stand-in's own .grad, and under DistributedDataParallel a "
            "local table"
        )
    return torch.full((1, 1), tensor.gradient.norm(power), dtype=torch.float32, device="cpu")
