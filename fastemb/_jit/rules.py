"""Call an optimizer's `update_row`, which takes arrays, from a kernel, which has pointers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fastemb._jit.internals import WORD
from fastemb._jit.pointers import (
    OPTIONS,
    Pointer,
    PointerType,
    inline,
    make_pointer,
    reach,
    reach_item,
)

_VECTOR = types.Array(types.float32, 1, "C")
_FLOAT = ir.FloatType()


class Shape(NamedTuple):
    """What a rule is compiled for."""

    coefficients: int
    slot_widths: tuple[int | None, ...]  # None: as wide as the row

    @property
    def label(self) -> str:
        return "_".join(map(str, (self.coefficients, *self.slot_widths)))


def _make_vector(context: Any, builder: Any, pointer: Any, start: Any, size: Any) -> Any:
    """View `size` floats as an array that owns nothing."""
    vector, item = context.make_array(_VECTOR)(context, builder), WORD(4)
    address = reach(builder, pointer, builder.mul(start, item), builder.mul(size, item))
    data = builder.bitcast(address, _FLOAT.as_pointer())
    context.populate_array(
        vector, data=data, shape=[size], strides=[item], itemsize=item, meminfo=None
    )
    return vector._getvalue()


@intrinsic
def _as_vector(_: Any, pointer: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _make_vector(context, builder, values[0], WORD(0), values[1])

    return _VECTOR(pointer, types.intp), generate


@intrinsic
def spare_row(_: Any, dim: Any) -> Any:
    """Return room for `dim` floats on the stack, until the calling function returns."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        room = builder.alloca(_FLOAT, values[0])
        return make_pointer(builder, room, builder.mul(values[0], WORD(4)))

    return PointerType(types.float32)(types.intp), generate


def _unpackers(shape: Shape) -> tuple[Any, Any]:
    """Make the two tuples that a rule takes, whose lengths are fixed at compile time."""
    slots_type = types.Tuple([_VECTOR] * len(shape.slot_widths))
    coefficients_type = types.Tuple([types.float32] * shape.coefficients)

    @intrinsic
    def slots_at(_: Any, pointer: Any, dim: Any, row: Any, rows: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            (base, dim, row, rows), start, slots = values, WORD(0), []
            for width in shape.slot_widths:
                size = dim if width is None else WORD(width)
                place = builder.add(start, builder.mul(row, size))
                slots.append(_make_vector(context, builder, base, place, size))
                start = builder.add(start, builder.mul(rows, size))
            return context.make_tuple(builder, slots_type, slots)

        return slots_type(pointer, types.intp, types.intp, types.intp), generate

    @intrinsic
    def coefficients_at(_: Any, pointer: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            numbers = map(WORD, range(shape.coefficients))
            places = (reach_item(context, builder, pointer, values[0], i) for i in numbers)
            return context.make_tuple(builder, coefficients_type, list(map(builder.load, places)))

        return coefficients_type(pointer), generate

    return slots_at, coefficients_at


def wrap_rule(name: str, rule: Callable[..., None], shape: Shape, *, guarded: bool) -> Any:
    """Return a function of pointers that runs `rule` on one row and says whether it finished.

    `slots` has one slot after another, each for `rows` rows, of which this is number `i`.

    A `guarded` rule may allocate, and has its indices checked. The checks vanish from plain loops
    over the row, since the arrays are made in the same function from one `dim`.
    """
    slots_at, coefficients_at = _unpackers(shape)
    inlined = numba.njit(inline="always")(rule)

    def run(
        row: Pointer, grad: Pointer, dim: int, slots: Pointer, i: int, rows: int, numbers: Pointer
    ) -> bool:
        vectors = _as_vector(row, dim), _as_vector(grad, dim)
        inlined(vectors[0], vectors[1], slots_at(slots, dim, i, rows), coefficients_at(numbers))
        return True

    run.__name__ = run.__qualname__ = name
    if not guarded:
        return inline(run)
    options = OPTIONS | {"_nrt": True, "forceinline": True}
    checked = numba.njit(**options | {"boundscheck": True})(run)

    @numba.njit(**options)
    def attempt(
        row: Pointer, grad: Pointer, dim: int, slots: Pointer, i: int, rows: int, numbers: Pointer
    ) -> bool:
        try:  # an exception on a worker thread would be lost, with the rest of its rows
            return checked(row, grad, dim, slots, i, rows, numbers)
        except Exception:
            return False

    return attempt
