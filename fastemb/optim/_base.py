"""The optimizer base class and the value types that its hooks use."""

import dataclasses
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

from fastemb._checks import (
    MAX_DIM,
    Float32s,
    check_bool,
    check_choice,
    check_int,
    check_real,
    dtype_name,
)

Vector: TypeAlias = Float32s
Slots: TypeAlias = tuple[Any, ...]  # vectors of float32 or int64
Floats: TypeAlias = tuple[float, ...]


ADDED = {"is_added": True}
"""Marks a setting that files leave out at its default, so that earlier releases read them."""


def bounded(default: Any = dataclasses.MISSING, **limits: Any) -> Any:
    """Declare a real-valued setting, with the limits that `check_real` takes."""
    return dataclasses.field(default=default, metadata={"limits": limits})


@dataclass(frozen=True)
class Slot:
    """State that an optimizer keeps with each row.

    Parameters
    ----------
    name : str
        Its name in `Rows.slots` and in checkpoints.
    width : int or None
        Values for each row; by default the table's `dim`.
    fill : float
        Their value in a new row.
    dtype : "float32" or "int64"
        Integers are exact, for counts and steps. Floats of the default width are stored in the
        table's `slot_dtype`.

    Examples
    --------
    >>> from fastemb import optim
    >>> optim.RowwiseAdagrad(0.1).slots()
    (Slot(name='accumulators', width=1, fill=0.0, dtype='float32'),)
    """

    name: str
    _: KW_ONLY
    width: int | None = None
    fill: float = 0.0
    dtype: str = "float32"

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"a slot's name must be a string, got {self.name!r}")
        if not self.name:
            raise ValueError("a slot's name must not be empty")
        width = None if self.width is None else check_int("width", self.width, low=1, high=MAX_DIM)
        dtype = check_choice("dtype", dtype_name(self.dtype), ("float32", "int64"))
        if dtype == "int64":
            fill: float = check_int("fill", 0 if self.fill == 0 else self.fill, low=-(2**63))
        else:
            fill = check_real("fill", self.fill)
        vars(self).update(width=width, fill=fill, dtype=dtype)


@dataclass(frozen=True)
class Step:
    """The step about to be taken, as `Optimizer.coefficients` sees it.

    Parameters
    ----------
    number : int
        Counts from 1.
    learning_rate : float
        The step's own rate if it was given one, else the optimizer's.

    Examples
    --------
    >>> from fastemb import optim
    >>> optim.SGD(0.5).coefficients(Step(number=1, learning_rate=0.25))
    (0.25,)
    """

    number: int
    learning_rate: float


@dataclass(frozen=True)
class Optimizer:
    """Settings that all optimizers share, and the three hooks that make one.

    For each distinct key, a step sums its gradients, clips the sum, decays the row, calls
    `update_row`, clips the row and bounds its norm.

    Parameters
    ----------
    learning_rate : float
        Used by steps that are not given their own.
    use_gradient_accumulation : bool
        If false, a key's gradients are not summed but applied one by one, in batch order.
    clip_weight_min, clip_weight_max : float or None
        Limits for each element of an updated row.
    clip_gradient_min, clip_gradient_max : float or None
        Limits for each element of the summed gradient.
    weight_decay_factor : float or None
        ``w -= weight_decay_factor * w`` before the rule, on updated rows only.
    multiply_weight_decay_factor_by_learning_rate : bool
        Scale that factor by the step's learning rate.
    max_norm : float or None
        Scale an updated row down to this 2-norm, if it is longer.

    Examples
    --------
    >>> from fastemb import Table, init
    >>> class SignDescent(Optimizer):
    ...     def slots(self):
    ...         return ()
    ...
    ...     def coefficients(self, step):
    ...         return (step.learning_rate / step.number,)
    ...
    ...     @staticmethod
    ...     def update_row(row, grad, slots, coefficients):
    ...         for j in range(row.size):
    ...             row[j] -= coefficients[0] if grad[j] > 0 else -coefficients[0]
    >>> table = Table(2, optimizer=SignDescent(0.5), initializer=init.Constant(0))
    >>> table.apply_gradients([7], [[3, -1]])
    >>> table.lookup(7).tolist()
    [-0.5, 0.5]
    """

    learning_rate: float = bounded(low=0)
    _: KW_ONLY
    use_gradient_accumulation: bool = True
    clip_weight_min: float | None = bounded(None, infinite=True)
    clip_weight_max: float | None = bounded(None, infinite=True)
    clip_gradient_min: float | None = bounded(None, infinite=True)
    clip_gradient_max: float | None = bounded(None, infinite=True)
    weight_decay_factor: float | None = bounded(None, low=0)
    multiply_weight_decay_factor_by_learning_rate: bool = False
    max_norm: float | None = dataclasses.field(
        default=None, metadata={"limits": {"above": 0}, **ADDED}
    )

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name, None)
            if "limits" in field.metadata and not (value is None and field.default is None):
                vars(self)[field.name] = check_real(field.name, value, **field.metadata["limits"])
            elif isinstance(value, str) and "words" in field.metadata:
                if value not in (words := field.metadata["words"]):
                    raise TypeError(f"{field.name} must be a bool or one of {words}, got {value!r}")
            elif isinstance(field.default, bool):
                vars(self)[field.name] = check_bool(field.name, value)
        _check_range("clip_weight", self.clip_weight_min, self.clip_weight_max)
        _check_range("clip_gradient", self.clip_gradient_min, self.clip_gradient_max)
        clips = self.clip_gradient_min is not None or self.clip_gradient_max is not None
        if clips and not self.use_gradient_accumulation:
            raise ValueError(
                "clip_gradient_min and clip_gradient_max act on a key's summed gradient, "
                "so they need use_gradient_accumulation=True"
            )

    def slots(self) -> tuple[Slot, ...]:
        """Return the state to keep with each row."""
        return ()

    def coefficients(self, step: Step) -> Floats:
        """Return the numbers that `update_row` needs. Runs in Python, once a step.

        Parameters
        ----------
        step : Step
        """
        return (step.learning_rate,)

    @staticmethod
    def update_row(row: Vector, grad: Vector, slots: Slots, coefficients: Floats) -> None:
        """Update `row` and its `slots` in place. Numba compiles this.

        It may take a fifth argument, `visit`. That has two int64s: the table's ``step``, which
        counts from 1, and the key's ``occurrences`` in the gradient.

        Parameters
        ----------
        row, grad : vector of `dim` floats
        slots : tuple of vectors
            In the order of `slots`: float32, or int64 where a slot says so.
        coefficients : tuple of float
            What `coefficients` returned for this step.
        """
        raise NotImplementedError

    @property
    def _row_norm_limit(self) -> float | None:
        """A subclass with a `max_norm` field of its own gives that its own meaning."""
        own, shared = (kind.__dataclass_fields__["max_norm"] for kind in (type(self), Optimizer))
        return self.max_norm if own is shared else None

    @property
    def _needs_float32_slots(self) -> bool:
        return False

    @property
    def _updates_every_row(self) -> bool:
        return False

    @property
    def _depends_on_step_number(self) -> bool:
        """If not, a built-in optimizer's `coefficients` is called only when the rate changes."""
        return False


def _check_range(name: str, low: float | None, high: float | None) -> None:
    if low == float("inf") or high == float("-inf"):
        raise ValueError(f"{name}_min ({low}) and {name}_max ({high}) leave no finite value")
    if low is not None and high is not None and low > high:
        raise ValueError(f"{name}_min ({low}) must not be above {name}_max ({high})")
