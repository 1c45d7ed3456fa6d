"""Call an optimizer's `update_row` from a kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numba
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastemb._kernels.pointers import Pointer, inline


class Shape(NamedTuple):
    """What a rule is compiled for."""

    coefficients: int
    slot_widths: tuple[int | None, ...]  # None: as wide as the row

    @property
    def label(self) -> str:
        return "_".join(map(str, (self.coefficients, *self.slot_widths)))


_VECTOR = types.Array(types.float32, 1, "C")


def _make_vector(context: Any, builder: Any, address: Any, size: Any) -> Any:
    vector, item = context.make_array(_VECTOR)(context, builder), size.type(4)
    context.populate_array(
        vector, data=address, shape=[size], strides=[item], itemsize=item, meminfo=None
    )
    return vector._getvalue()


@intrinsic
def _as_vector(_: Any, pointer: Any, size: Any) -> Any:
    """View `size` floats as an array that owns nothing."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _make_vector(context, builder, *arguments)

    return _VECTOR(pointer, types.intp), generate


def _unpackers(shape: Shape) -> tuple[Any, Any]:
    """Make the two tuples that a rule takes, whose lengths are fixed at compile time."""
    slots_type = types.Tuple([_VECTOR] * len(shape.slot_widths))
    coefficients_type = types.Tuple([types.float32] * shape.coefficients)

    @intrinsic
    def slots_at(_: Any, pointer: Any, dim: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            (address, size), slots = arguments, []
            for width in shape.slot_widths:
                length = size if width is None else size.type(width)
                slots.append(_make_vector(context, builder, address, length))
                address = builder.gep(address, [length])
            return context.make_tuple(builder, slots_type, slots)

        return slots_type(pointer, types.intp), generate

    @intrinsic
    def coefficients_at(_: Any, pointer: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            places = (cgutils.gep(builder, arguments[0], i) for i in range(shape.coefficients))
            return context.make_tuple(builder, coefficients_type, list(map(builder.load, places)))

        return coefficients_type(pointer), generate

    return slots_at, coefficients_at


def wrap_rule(name: str, rule: Callable[..., None], shape: Shape, *, guarded: bool) -> Any:
    """Return a function of pointers that runs `rule` on one row and says whether it finished.

    A `guarded` rule may allocate, and has its indices checked. The checks vanish from plain loops
    over the row, since the arrays are made in the same function from one `dim`.
    """
    slots_at, coefficients_at = _unpackers(shape)
    inlined = numba.njit(inline="always")(rule)

    def run(row: Pointer, grad: Pointer, slots: Pointer, dim: int, coefficients: Pointer) -> bool:
        vectors = _as_vector(row, dim), _as_vector(grad, dim)
        inlined(vectors[0], vectors[1], slots_at(slots, dim), coefficients_at(coefficients))
        return True

    run.__name__ = run.__qualname__ = f"{name}_{shape.label}"
    if not guarded:
        return inline(run)
    options = {"_nrt": True, "forceinline": True, "error_model": "numpy", "fastmath": False}
    checked = numba.njit(boundscheck=True, **options)(run)

    @numba.njit(**options)
    def attempt(row: Pointer, grad: Pointer, slots: Pointer, dim: int, values: Pointer) -> bool:
        try:  # an exception on a worker thread would be lost, with the rest of its rows
            return checked(row, grad, slots, dim, values)
        except Exception:
            return False

    return attempt
