"""An optimizer, checked and fitted to one table: its slots, its kernel and each step's numbers."""

import functools
import inspect
import itertools
import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from fastemb._checks import MAX_FLOAT32, Float32s, check_real
from fastemb._engine.options import Options
from fastemb._engine.state import RuleSettings
from fastemb._engine.stepping.update import CompiledRule
from fastemb._jit.internals import CompileError
from fastemb._jit.rules import Shape, SlotShape, Visit, takes_visit, wrap_rule
from fastemb._records.formats import FORMATS, RowFormat
from fastemb._records.schema import Schema
from fastemb.optim import Optimizer, Slot, Step

_UNSET = object()
_custom_numbers = itertools.count()


class Rule:
    """`prepare` sets `coefficients`, `settings` and `compiled` for a step."""

    def __init__(self, optimizer: Optimizer, options: Options) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"optimizer must be an optim.Optimizer such as optim.SGD(0.1), got {optimizer!r}"
            )
        Optimizer.__post_init__(optimizer)  # a subclass may have replaced it
        dim, format = options.dim, FORMATS[options.dtype]
        self.optimizer, self._dim, self.name = optimizer, dim, type(optimizer).__name__
        self._rule = _rule_of(type(optimizer))
        slots = _slots_of(optimizer)
        if options.slot_dtype != "float32" and optimizer._needs_float32_slots:
            raise ValueError(
                f"the optimizer {optimizer!r} is unstable with slot_dtype={options.slot_dtype!r}; "
                "give it a table with float32 slots"
            )
        self.schema = schema = Schema(dim, format, {options.type_of(s): s.fill for s in slots})
        self._slot_shapes = tuple(
            SlotShape(slot.width, kind.dtype, schema.placed_slots.index(schema.slots[slot.name]))
            for slot, kind in zip(slots, schema.slot_types, strict=True)
        )
        self.is_built_in = type(optimizer).__module__ == "fastemb.optim"
        self.every_row = optimizer._updates_every_row
        self.settings = _settings(optimizer, format)
        self.coefficients = np.empty(0, np.float32)
        self.compiled: Any = None
        self._varies = not self.is_built_in or optimizer._depends_on_step_number
        self.prepared_for: Any = _UNSET  # the `learning_rate` for which `prepare` has nothing to do

    def prepare(self, number: int, learning_rate: Any) -> None:
        """Get ready for step `number`. A rule that cannot run fails here."""
        optimizer, self.prepared_for = self.optimizer, _UNSET
        rate = optimizer.learning_rate
        if learning_rate is not None:
            rate = check_real("learning_rate", learning_rate, low=0)
        step = Step(number, rate)
        values = self._as_array(optimizer.coefficients(step), step)
        if (
            optimizer.weight_decay_factor
            and optimizer.multiply_weight_decay_factor_by_learning_rate
        ):
            decay = optimizer.weight_decay_factor * rate
            self.settings.set(decay=check_real("weight_decay_factor * learning_rate", decay))
        if self.compiled is None or len(values) != len(self.coefficients):
            shape = Shape(len(values), self._slot_shapes)
            if not self.is_built_in:
                self._try_rule(values)
            compiled = _compile(self.name, self._rule, shape, self.is_built_in)
            vars(self).update(compiled=compiled, coefficients=values)
        self.coefficients[:] = values
        if not self._varies and (learning_rate is None or type(learning_rate) is float):
            self.prepared_for = learning_rate

    def _as_array(self, values: Any, step: Step) -> Float32s:
        try:
            # The sum is a quick first test, and is NaN if any value is.
            finite = isinstance(values, tuple | list) and (
                sum(map(abs, values)) <= MAX_FLOAT32 or all(abs(v) <= MAX_FLOAT32 for v in values)
            )
            if finite and (array := np.array(values, np.float32)).ndim == 1:
                return array
        except (TypeError, ValueError):
            pass
        raise ValueError(
            f"{self.name}.coefficients must return a tuple of numbers that are finite in float32; "
            f"got {values!r} for learning_rate {step.learning_rate}"
        )

    def _try_rule(self, coefficients: Float32s) -> None:
        """Run a user's rule on a spare row, with its indices checked."""
        slots = tuple(np.full(s.width, s.fill, s.dtype) for s in self.schema.slots.values())
        row = np.linspace(-1, 1, self._dim, dtype=np.float32)
        grad, values = row[::-1] + np.float32(0.25), tuple(coefficients)
        visit = [Visit(1, 1)] if takes_visit(self._rule) else []
        try:
            result = _with_checks(self._rule)(row, grad, slots, values, *visit)
        except CompileError as error:
            raise TypeError(f"{self.name}.update_row does not compile: {error}") from None
        except Exception as error:
            raise ValueError(
                f"{self.name}.update_row fails on a row of dim {self._dim}: {error!r}"
            ) from None
        if result is not None:
            raise TypeError(
                f"{self.name}.update_row must change row and slots in place, as in "
                f"row[:] -= ..., and return nothing; it returned a {type(result).__name__}"
            )


def fit(optimizer: Optimizer | None, options: Options) -> tuple[Rule | None, Schema]:
    """Check an optimizer, and return it with the schema that it gives a table."""
    if optimizer is None:
        return None, Schema(options.dim, FORMATS[options.dtype])
    rule = Rule(optimizer, options)
    return rule, rule.schema


def _rule_of(kind: type[Optimizer]) -> Callable[..., None]:
    rule = getattr(kind.update_row, "py_func", kind.update_row)
    if rule is Optimizer.update_row:
        raise TypeError(f"optimizer {kind.__name__} must define update_row")
    if not inspect.isfunction(rule) or rule.__code__.co_argcount not in (4, 5):
        raise TypeError(
            f"{kind.__name__}.update_row must be a staticmethod(row, grad, slots, coefficients), "
            "which may also take visit"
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
def _compile(name: str, rule: Callable[..., None], shape: Shape, built_in: bool) -> CompiledRule:
    label = f"{name if built_in else f'custom{next(_custom_numbers)}'}_{shape.label}"
    apply = wrap_rule(label, rule, shape, guarded=not built_in)
    # A user's rule may depend on any global or file, so it is never cached on disk.
    return CompiledRule(label, rule.__module__ if built_in else "", shape, apply)


def _settings(optimizer: Optimizer, format: RowFormat) -> RuleSettings:
    gradient = _limits(optimizer.clip_gradient_min, optimizer.clip_gradient_max)
    weight = _limits(optimizer.clip_weight_min, optimizer.clip_weight_max)
    unlimited, decay = _limits(None, None), np.float32(optimizer.weight_decay_factor or 0)
    inner = -format.round_down(-weight[0]), format.round_down(weight[1])
    settings = RuleSettings(
        one_by_one=not optimizer.use_gradient_accumulation,
        clips_or_decays=bool(gradient != unlimited or decay),
        clips_weights=bool(weight != unlimited),
        bounds_norm=optimizer._row_norm_limit is not None,
        decay=decay,
        max_norm=optimizer._row_norm_limit or 0,
    )
    settings.gradient_min, settings.gradient_max = gradient
    settings.weight_min, settings.weight_max = inner if inner[0] <= inner[1] else weight
    return settings


def _limits(low: float | None, high: float | None) -> tuple[np.float32, np.float32]:
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    return np.float32(low), np.float32(high)
