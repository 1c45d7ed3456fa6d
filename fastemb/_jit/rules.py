"""Call an optimizer's `update_row`, which takes arrays, from a kernel, which has pointers."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fastemb._jit.inlining import OPTIONS, inline
from fastemb._jit.internals import WORD, call_llvm
from fastemb._jit.pointers import Pointer, PointerType, make_pointer, reach, reach_item

_VECTOR = types.Array(types.float32, 1, "C")
_COUNTS = types.Array(types.int64, 1, "C", aligned=False)  # records lie on multiples of 4
_FLOAT = ir.FloatType()
_inline_once = functools.cache(inline)  # a rule is wrapped for each shape


class Visit(NamedTuple):
    """A rule's fifth argument."""

    step: int
    occurrences: int


class SlotShape(NamedTuple):
    width: int | None  # None: as wide as the row
    dtype: str  # as it is stored; a rule gets float32 for bfloat16
    place: int  # among the slots of a record


class Shape(NamedTuple):
    """What a rule is compiled for."""

    coefficients: int
    slots: tuple[SlotShape, ...]

    @property
    def label(self) -> str:
        slots = (f"{slot.width}{slot.dtype[0]}" for slot in self.slots)
        return "_".join([str(self.coefficients), *slots])

    def values_of(self, *dtypes: str) -> tuple[int, int]:
        """Return how many such slots are as wide as the row, and the values in the others."""
        widths = [slot.width for slot in self.slots if slot.dtype in dtypes]
        return widths.count(None), sum(width or 0 for width in widths)


def _make_vector(
    context: Any, builder: Any, pointer: Any, start: Any, size: Any, kind: Any = _VECTOR
) -> Any:
    """View `size` items, which begin `start` bytes on, as an array that owns nothing."""
    vector, item = context.make_array(kind)(context, builder), WORD(kind.dtype.bitwidth // 8)
    address = reach(builder, pointer, start, builder.mul(size, item))
    data = builder.bitcast(address, context.get_data_type(kind.dtype).as_pointer())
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
def known_late(_: Any, width: Any, unknown: Any) -> Any:
    """Return `width`, but hide a constant until LLVM is about to vectorise.

    Before that it would unroll a rule's short loop into scalars, which it cannot put together
    again. `unknown` is any integer that the compiler cannot know.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        never = call_llvm(builder, "llvm.is.constant.i64", ir.IntType(1), values[1])
        return builder.select(never, values[1], values[0])

    return types.int64(types.int64, types.int64), generate


@intrinsic
def spare_row(_: Any, dim: Any) -> Any:
    """Return room for `dim` floats on the stack, until the calling function returns."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        room = builder.alloca(_FLOAT, values[0])
        return make_pointer(builder, room, builder.mul(values[0], WORD(4)))

    return PointerType(types.float32)(types.intp), generate


def _unpackers(shape: Shape) -> tuple[Any, Any]:
    """Make the two tuples that a rule takes, whose lengths are fixed at compile time."""
    kinds = [_COUNTS if slot.dtype == "int64" else _VECTOR for slot in shape.slots]
    slots_type = types.Tuple(kinds)
    coefficients_type = types.Tuple([types.float32] * shape.coefficients)

    @intrinsic
    def slots_at(_: Any, pointer: Any, dim: Any, row: Any, rows: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            (base, dim, row, rows), start, vectors = values, WORD(0), {}
            for slot, kind in sorted(
                zip(shape.slots, kinds, strict=True), key=lambda s: s[0].place
            ):
                width = dim if slot.width is None else WORD(slot.width)
                size = builder.mul(width, WORD(kind.dtype.bitwidth // 8))
                own = builder.add(start, builder.mul(row, size))
                vectors[slot] = _make_vector(context, builder, base, own, width, kind)
                start = builder.add(start, builder.mul(rows, size))
            return context.make_tuple(builder, slots_type, [vectors[s] for s in shape.slots])

        return slots_type(pointer, types.intp, types.intp, types.intp), generate

    @intrinsic
    def coefficients_at(_: Any, pointer: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            numbers = map(WORD, range(shape.coefficients))
            places = (reach_item(context, builder, pointer, values[0], i) for i in numbers)
            return context.make_tuple(builder, coefficients_type, list(map(builder.load, places)))

        return coefficients_type(pointer), generate

    return slots_at, coefficients_at


def takes_visit(rule: Callable[..., None]) -> bool:
    return bool(getattr(rule, "py_func", rule).__code__.co_argcount == 5)


def wrap_rule(name: str, rule: Callable[..., None], shape: Shape, *, guarded: bool) -> Any:
    """Return a function of pointers that runs `rule` on one row and says whether it finished.

    `slots` has one slot after another, by their `place`, each for `rows` rows. This is row `i`.

    A `guarded` rule may allocate, and has its indices checked. The checks vanish from plain loops
    over the row, since the arrays are made in the same function from one `dim`.
    """
    slots_at, coefficients_at = _unpackers(shape)
    paste = numba.njit(inline="always") if guarded else _inline_once
    inlined = paste(rule)

    def without_visit(row: Any, grad: Any, slots: Any, coefficients: Any, visit: Visit) -> None:
        inlined(row, grad, slots, coefficients)

    visiting = inlined if takes_visit(rule) else paste(without_visit)

    def run(
        row: Pointer,
        grad: Pointer,
        dim: int,
        slots: Pointer,
        i: int,
        rows: int,
        numbers: Pointer,
        visit: Visit,
    ) -> bool:
        weights, gradient = _as_vector(row, dim), _as_vector(grad, dim)
        own_slots, coefficients = slots_at(slots, dim, i, rows), coefficients_at(numbers)
        visiting(weights, gradient, own_slots, coefficients, visit)
        return True

    run.__name__ = run.__qualname__ = name
    if not guarded:
        return inline(run)
    options = OPTIONS | {"_nrt": True, "forceinline": True}
    checked = numba.njit(**options | {"boundscheck": True})(run)

    @numba.njit(**options)
    def attempt(
        row: Pointer,
        grad: Pointer,
        dim: int,
        slots: Pointer,
        i: int,
        rows: int,
        numbers: Pointer,
        visit: Visit,
    ) -> bool:
        try:  # an exception on a worker thread would be lost, with the rest of its rows
            return checked(row, grad, dim, slots, i, rows, numbers, visit)
        except Exception:
            return False

    return attempt
