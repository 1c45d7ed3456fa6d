"""Turn an optimizer into a layout for its slots and, each step, the update kernel's arguments."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from fastemb._checks import MAX_FLOAT32, Float32s, check_real
from fastemb._kernels.half import BFLOAT16, FLOAT32
from fastemb._kernels.rules import Shape, wrap_rule
from fastemb._kernels.update import Settings, build_update
from fastemb._kernels.widths import KernelFor
from fastemb._store.layout import Layout
from fastemb._store.stepping import Update
from fastemb.optim._base import Optimizer, Slot, Step


class Driver:
    """One optimizer, checked and fitted to rows of one width and format."""

    def __init__(self, optimizer: Optimizer, dim: int, format: int) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"optimizer must be an optim.Optimizer such as optim.SGD(0.1), got {optimizer!r}"
            )
        Optimizer.__post_init__(optimizer)  # a subclass may have replaced it
        self.optimizer, self._dim, self._name = optimizer, dim, type(optimizer).__name__
        self._rule = _rule_of(type(optimizer))
        slots = _slots_of(optimizer)
        self._widths = tuple(slot.width for slot in slots)
        self.layout = Layout(dim, format, [(s.name, s.width or dim, s.fill) for s in slots])
        self._is_built_in = type(optimizer).__module__ == "fastemb.optim"
        self.every_row = optimizer._updates_every_row
        self._settings = _settings(optimizer, format)
        self._kernel_for: dict[int, KernelFor] = {}
        self._last: tuple[Any, Update] | None = None

    def update(self, number: int, learning_rate: Any) -> Update:
        """Prepare step `number`. A rule that cannot run fails here."""
        optimizer, settings = self.optimizer, self._settings
        rate = optimizer.learning_rate
        if learning_rate is not None:
            rate = check_real("learning_rate", learning_rate, low=0)
        step = Step(number, rate)
        values = optimizer.coefficients(step)
        if self._is_built_in and self._last and self._last[0] == (rate, values):
            return self._last[1]
        coefficients = self._as_array(values, step)
        if settings.decay and optimizer.multiply_weight_decay_factor_by_learning_rate:
            decay = (optimizer.weight_decay_factor or 0) * rate
            decay = check_real("weight_decay_factor * learning_rate", decay)
            settings = settings._replace(decay=np.float32(decay))
        count = len(coefficients)
        if count not in self._kernel_for:
            shape = Shape(count, self._widths)
            if not self._is_built_in:
                self._try_rule(shape, coefficients)
            self._kernel_for[count] = _kernels(self._name, self._rule, shape, self._is_built_in)
        update = Update(self._name, self._kernel_for[count], coefficients, settings, self.every_row)
        self._last = (rate, values), update
        return update

    def _as_array(self, values: Any, step: Step) -> Float32s:
        try:
            finite = isinstance(values, tuple | list) and all(abs(v) <= MAX_FLOAT32 for v in values)
            if finite and (array := np.array(values, np.float32)).ndim == 1:
                return array
        except (TypeError, ValueError):
            pass
        raise ValueError(
            f"{self._name}.coefficients must return a tuple of numbers that are finite in float32; "
            f"got {values!r} for learning_rate {step.learning_rate}"
        )

    def _try_rule(self, shape: Shape, coefficients: Float32s) -> None:
        """Run a user's rule on a spare row, with its indices checked."""
        slots = tuple(self.layout.fresh_slot(name).copy() for name in self.layout.slots)
        row = np.linspace(-1, 1, self._dim, dtype=np.float32)
        grad, values = row[::-1] + np.float32(0.25), tuple(coefficients)
        try:
            result = _with_checks(self._rule)(row, grad, slots, values)
            _kernels(self._name, self._rule, shape, False)
        except numba.core.errors.NumbaError as error:
            raise TypeError(f"{self._name}.update_row does not compile: {error}") from None
        except Exception as error:
            raise ValueError(
                f"{self._name}.update_row fails on a row of dim {self._dim}: {error!r}"
            ) from None
        if result is not None:
            raise TypeError(
                f"{self._name}.update_row must change row and slots in place, as in "
                f"row[:] -= ..., and return nothing; it returned a {type(result).__name__}"
            )


def _rule_of(kind: type[Optimizer]) -> Callable[..., None]:
    rule = getattr(kind.update_row, "py_func", kind.update_row)
    if rule is Optimizer.update_row:
        raise TypeError(f"optimizer {kind.__name__} must define update_row")
    if not inspect.isfunction(rule) or rule.__code__.co_argcount != 4:
        raise TypeError(
            f"{kind.__name__}.update_row must be a staticmethod(row, grad, slots, coefficients)"
        )
    return rule


def _slots_of(optimizer: Optimizer) -> tuple[Slot, ...]:
    slots, name = optimizer.slots(), type(optimizer).__name__
    if not isinstance(slots, tuple | list) or not all(isinstance(slot, Slot) for slot in slots):
        raise TypeError(f"{name}.slots must return a tuple of optim.Slot, got {slots!r}")
    if len({slot.name for slot in slots}) < len(slots):
        raise ValueError(f"{name}.slots must have distinct names, got {slots!r}")
    return tuple(slots)


@functools.cache
def _with_checks(rule: Callable[..., None]) -> Any:
    return numba.njit(boundscheck=True, error_model="numpy")(rule)


@functools.cache
def _kernels(name: str, rule: Callable[..., None], shape: Shape, built_in: bool) -> KernelFor:
    # A user's rule may depend on any global or file, so it is never cached on disk.
    label = name if built_in else f"custom_{id(rule)}"
    apply_rule = wrap_rule(label, rule, shape, guarded=not built_in)
    return build_update(label, apply_rule, shape, cache=built_in)


def _settings(optimizer: Optimizer, format: int) -> Settings:
    gradient = _limits(optimizer.clip_gradient_min, optimizer.clip_gradient_max)
    weight = _limits(optimizer.clip_weight_min, optimizer.clip_weight_max)
    unlimited, decay = _limits(None, None), np.float32(optimizer.weight_decay_factor or 0)
    inner = -_round_down(-weight[0], format), _round_down(weight[1], format)
    return Settings(
        not optimizer.use_gradient_accumulation,
        bool(gradient != unlimited or decay),
        *gradient,
        decay,
        weight != unlimited,
        *(inner if inner[0] <= inner[1] else weight),
    )


def _limits(low: float | None, high: float | None) -> tuple[np.float32, np.float32]:
    return np.float32(-math.inf if low is None else low), np.float32(
        math.inf if high is None else high
    )


def _round_down(limit: np.float32, format: int) -> np.float32:
    """Return the largest number in `format` up to `limit`, which rounding then cannot cross."""
    if format == FLOAT32 or not abs(limit) < 2.0**127:
        return limit
    digits, least = (8, -133) if format == BFLOAT16 else (11, -24)
    spacing = 2.0 ** max(math.frexp(limit)[1] - digits, least)
    return np.float32(math.floor(float(limit) / spacing) * spacing)
