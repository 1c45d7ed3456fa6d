"""A `Block` as a user's ``@njit`` function sees it, and `Block.update` in native code."""

import functools
import os
from typing import Any

import numpy as np
from numba import TypingError, types
from numba.extending import (
    NativeValue,
    make_attribute_wrapper,
    models,
    overload_method,
    register_model,
    unbox,
)

from fastemb._engine.state import RuleSettings
from fastemb._engine.stepping.update import CompiledRule, after_rule, before_rule
from fastemb._jit import (
    BytePtr,
    FloatPtr,
    Int64Ptr,
    Kernel,
    Pointer,
    advance,
    data_of,
    inline,
    item,
)
from fastemb._jit.cache import source_digest
from fastemb._jit.inlining import OPTIONS
from fastemb._jit.rules import Visit, spare_row

BAD_INDEX, BAD_LENGTH, FAILED_RULE = 1, 2, 3
"""The kinds of fault that `update` records, since it cannot raise."""

NO_OPTIMIZER = "block.update needs an optimizer; pass the table one, or write to block.values"

# In the order of `Block._native`.
_MEMBERS = ("index", "keys", "values", "_slots", "_coefficients", "_settings", "_visits", "_faults")

# A type is pickled into the cache of a user's function, so it holds only the name of its rule.
_rules: dict[str, tuple[CompiledRule | None, bool]] = {}


class _BlockType(types.Type):
    def __init__(self, label: str, index_axes: int) -> None:
        self.label, floats = label, types.float32[::1]
        self.arrays = (
            types.Array(types.int32, index_axes, "C"),
            types.int64[::1].copy(readonly=True),
            *(types.float32[:, ::1], floats, floats, types.uint8[::1]),
            *(types.int64[::1], types.int64[::1]),
        )
        super().__init__(f"Block_{label}_{index_axes}")


@functools.cache
def type_for(rule: CompiledRule | None, is_plain: bool, index_axes: int) -> Any:
    """Return the type of blocks with this rule. One that `is_plain` neither clips nor decays.

    Numba keys the cache of a user's function on the type, so its name must change with the code
    that `update` stands for. That of a user's rule is new in every process.
    """
    digest = source_digest([__name__, *([rule.module] if rule else [])])
    label = f"{rule.label if rule else 'none'}_{is_plain}_{digest or os.urandom(6).hex()}"
    _rules[label] = rule, is_plain
    return _BlockType(label, index_axes)


@register_model(_BlockType)
class _BlockModel(models.StructModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        names = [member.lstrip("_") for member in _MEMBERS]  # Numba hides fields with one
        super().__init__(manager, kind, list(zip(names, kind.arrays, strict=True)))


for _member in _MEMBERS:
    make_attribute_wrapper(_BlockType, _member.lstrip("_"), _member)


@unbox(_BlockType)
def _unbox_block(kind: Any, block: Any, boxer: Any) -> Any:
    arrays = boxer.pyapi.object_getattr_string(block, "_native")
    unboxed = boxer.unbox(types.Tuple(kind.arrays), arrays)
    boxer.pyapi.decref(arrays)
    return NativeValue(unboxed.value, is_error=unboxed.is_error)


@functools.cache
def _row_updater(rule: CompiledRule, is_plain: bool) -> Any:
    """Return `Block.update` on pointers. Unless it `is_plain`, that changes the gradient."""
    apply_rule = rule.apply

    def update_row(
        rows: int,
        dim: int,
        values: Pointer,
        slots: Pointer,
        coefficients: Pointer,
        settings: Pointer,
        visits: Pointer,
        faults: Pointer,
        i: int,
        gradient: Pointer,
    ) -> None:
        row = advance(values, i * dim)
        if not is_plain:
            before_rule(item(settings, RuleSettings, 0), row, gradient, dim)
        visit = Visit(visits[rows], visits[i])
        if not apply_rule(row, gradient, dim, slots, i, rows + rows % 2, coefficients, visit):
            faults[0], faults[1] = FAILED_RULE, i
        if not is_plain:
            after_rule(item(settings, RuleSettings, 0), row, dim)

    update_row.__name__ = update_row.__qualname__ = f"update_row_{rule.label}_{is_plain}"
    return inline(update_row)


@functools.cache
def update_kernel(rule: CompiledRule) -> Kernel:
    """Return the kernel behind a call from Python."""
    update_row = _row_updater(rule, False)

    def update(
        rows: int,
        dim: int,
        values: FloatPtr,
        slots: FloatPtr,
        coefficients: FloatPtr,
        settings: BytePtr,
        visits: Int64Ptr,
        faults: Int64Ptr,
        i: int,
        gradient: FloatPtr,
    ) -> None:
        update_row(rows, dim, values, slots, coefficients, settings, visits, faults, i, gradient)

    return Kernel(update, variant=rule.label, sources=[rule.module])


@overload_method(_BlockType, "update", jit_options=OPTIONS | {"_nrt": False, "forceinline": True})
def _update_in_numba(block, i, grad):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    rule, is_plain = _rules[block.label]
    if rule is None:
        raise TypingError(NO_OPTIMIZER)
    is_vector = isinstance(grad, types.Array) and grad.ndim == 1
    if not (is_vector and isinstance(grad.dtype, types.Float | types.Integer)):
        raise TypingError(f"block.update takes grad as a 1-D array of numbers, got {grad}")
    if not isinstance(i, types.Integer):
        raise TypingError(f"block.update takes i as an integer, got {i}")
    update_row = _row_updater(rule, is_plain)
    # Clipping writes to the gradient, and so may a user's rule.
    in_place = is_plain and bool(rule.module) and grad.dtype == types.float32 and grad.layout == "C"
    gradient_of = _as_it_is if in_place else _copied

    def update(block, i, grad):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        (rows, dim), faults, row = block.values.shape, data_of(block._faults), np.int64(i)
        if not 0 <= row < rows:
            faults[0], faults[1] = BAD_INDEX, row
        elif len(grad) != dim:
            faults[0], faults[1] = BAD_LENGTH, len(grad)
        else:
            gradient = gradient_of(grad, spare_row(0 if in_place else dim))
            values, slots = data_of(block.values), data_of(block._slots)
            numbers, settings = data_of(block._coefficients), data_of(block._settings)
            visits = data_of(block._visits)
            update_row(rows, dim, values, slots, numbers, settings, visits, faults, row, gradient)

    return update


@inline
def _as_it_is(grad: Any, spare: Pointer) -> Pointer:
    return data_of(grad)


@inline
def _copied(grad: Any, spare: Pointer) -> Pointer:
    for column in range(len(grad)):
        spare[column] = grad[column]
    return spare
