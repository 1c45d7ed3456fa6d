"""Explicit vectors of 16 lanes, with Python's operators, for kernels.

Numba vectorises short loops of unknown length poorly. These types compile to whatever vector
width the CPU has, and each operation is one IEEE or wrapping 32-bit operation a lane, so the bits
do not depend on that width. A scalar operand is converted and repeated in every lane.
"""

import operator
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from fastemb._jit.cpu import IS_X86
from fastemb._jit.internals import WORD, call_llvm
from fastemb._jit.pointers import LINE, reach

LANES = 16
Lanes: TypeAlias = Any
_INT32 = ir.IntType(32)


class _LanesType(types.Type):
    def __init__(self, scalar: Any) -> None:
        self.scalar = scalar
        super().__init__(f"lanes_of_{scalar}")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        element = manager.lookup(kind.scalar).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, LANES))


_FLOATS, _BITS, _MASK = map(_LanesType, (types.float32, types.uint32, types.boolean))


def _repeat(builder: Any, scalar: Any, count: int = LANES) -> Any:
    empty = ir.VectorType(scalar.type, count)(ir.Undefined)
    first = builder.insert_element(empty, scalar, _INT32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(_INT32, count)(None))


def _lanes_among(*kinds: Any) -> Any:
    found = {kind for kind in kinds if isinstance(kind, _LanesType)}
    return found.pop() if len(found) == 1 else None


def _widen(context: Any, builder: Any, kinds: Any, values: Any, lanes: Any) -> list[Any]:
    return [
        value
        if kind == lanes
        else _repeat(builder, context.cast(builder, value, kind, lanes.scalar))
        for kind, value in zip(kinds, values, strict=True)
    ]


def _define(operation: Any, on_floats: str, on_bits: str, comparison: str = "") -> None:
    @type_callable(operation)
    def infer(context: Any) -> Any:
        def result(left, right):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
            lanes = _lanes_among(left, right)
            return _MASK if lanes and comparison else lanes

        return result

    @lower_builtin(operation, _LanesType, _LanesType)
    @lower_builtin(operation, _LanesType, types.Number)
    @lower_builtin(operation, types.Number, _LanesType)
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = _lanes_among(*signature.args)
        operands = _widen(context, builder, signature.args, arguments, lanes)
        emit = getattr(builder, on_floats if lanes == _FLOATS else on_bits)
        return emit(comparison, *operands) if comparison else emit(*operands)


_define(operator.add, "fadd", "add")
_define(operator.sub, "fsub", "sub")
_define(operator.mul, "fmul", "mul")
_define(operator.truediv, "fdiv", "")
_define(operator.and_, "", "and_")
_define(operator.or_, "", "or_")
_define(operator.xor, "", "xor")
_define(operator.lshift, "", "shl")
_define(operator.rshift, "", "lshr")
_define(operator.lt, "fcmp_ordered", "icmp_unsigned", "<")
_define(operator.gt, "fcmp_ordered", "icmp_unsigned", ">")


def _conversion(source: Any, target: Any, instruction: str) -> Any:
    @intrinsic
    def convert(_: Any, lanes: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(arguments[0], context.get_value_type(target))

        return target(source), generate

    return convert


bits_of = _conversion(_FLOATS, _BITS, "bitcast")
from_bits = _conversion(_BITS, _FLOATS, "bitcast")
to_floats = _conversion(_BITS, _FLOATS, "sitofp")
truncate = _conversion(_FLOATS, _BITS, "fptosi")


@intrinsic
def fill(_: Any, value: Any) -> Any:
    """Return float lanes that all hold `value`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _repeat(builder, arguments[0])

    return _FLOATS(types.float32), generate


@intrinsic
def fill_bits(_: Any, value: Any) -> Any:
    """Return integer lanes that all hold the low 32 bits of `value`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _repeat(builder, arguments[0])

    return _BITS(types.uint32), generate


def _lane_numbers() -> Any:
    return ir.VectorType(_INT32, LANES)([_INT32(lane) for lane in range(LANES)])


@intrinsic
def lane_numbers(_: Any) -> Any:
    return _BITS(), lambda *unused: _lane_numbers()


@intrinsic
def where(_: Any, mask: Any, chosen: Any, other: Any) -> Any:
    lanes = _lanes_among(chosen, other)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        choices = _widen(context, builder, signature.args[1:], arguments[1:], lanes)
        return builder.select(arguments[0], *choices)

    return lanes(mask, chosen, other), generate


@intrinsic
def count_true(_: Any, mask: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(arguments[0], ir.IntType(LANES))
        return builder.zext(builder.ctpop(bits), WORD)

    return types.int64(_MASK), generate


@intrinsic
def multiply_add(_: Any, left: Any, right: Any, term: Any) -> Any:
    """Return ``left * right + term``, fused where the CPU can: so the bits depend on the CPU."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = _widen(context, builder, signature.args, arguments, _FLOATS)
        return call_llvm(builder, f"llvm.fmuladd.v{LANES}f32", operands[0].type, *operands)

    return _FLOATS(left, right, term), generate


@intrinsic
def add_lanes(_: Any, lanes: Any) -> Any:
    """Sum float lanes by halves: one fixed order on every CPU."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total, half = arguments[0], LANES // 2
        while half:
            picks = ir.VectorType(_INT32, LANES)([_INT32(lane ^ half) for lane in range(LANES)])
            total = builder.fadd(total, builder.shuffle_vector(total, total, picks))
            half //= 2
        return builder.extract_element(total, _INT32(0))

    return types.float32(_FLOATS), generate


@intrinsic
def least_lane(_: Any, lanes: Any) -> Any:
    """Return the least of some integer lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        least = call_llvm(builder, f"llvm.vector.reduce.umin.v{LANES}i32", _INT32, arguments[0])
        return builder.zext(least, WORD)

    return types.int64(_BITS), generate


def _access(context: Any, builder: Any, kind: Any, operands: Any, value: Any = None) -> Any:
    """Emit a load or, given `value`, a store that touches nothing at or past the width."""
    (pointer, column, width), element = operands[:3], context.get_value_type(kind.dtype)
    vector = ir.VectorType(element, LANES)
    item = WORD(kind.item_size)
    left = builder.sub(width, column)
    is_whole = builder.icmp_signed(">=", left, WORD(LANES))
    length = builder.mul(builder.select(is_whole, WORD(LANES), left), item)
    address = reach(builder, pointer, builder.mul(column, item), length)
    address = builder.bitcast(address, vector.as_pointer())
    suffix = f"v{LANES}{element.intrinsic_name}.p0"
    result = cgutils.alloca_once(builder, vector)
    with builder.if_else(is_whole) as (whole, part):
        with whole:
            if value is None:
                builder.store(builder.load(address, align=1), result)
            else:
                builder.store(value, address, align=1)
        with part:
            limit = _repeat(builder, builder.trunc(left, _INT32))
            mask = builder.icmp_signed("<", _lane_numbers(), limit)
            if value is None:
                masked = (address, _INT32(1), mask, vector(None))
                loaded = call_llvm(builder, f"llvm.masked.load.{suffix}", vector, *masked)
                builder.store(loaded, result)
            else:
                # AMD's masked stores are slow, and many rows and slots are one number wide.
                with builder.if_else(builder.icmp_signed("==", left, WORD(1))) as (one, several):
                    with one:
                        first = builder.extract_element(value, _INT32(0))
                        builder.store(first, builder.bitcast(address, element.as_pointer()), 1)
                    with several:
                        masked = (value, address, _INT32(1), mask)
                        call_llvm(builder, f"llvm.masked.store.{suffix}", ir.VoidType(), *masked)
    return builder.load(result)


@intrinsic
def load(_: Any, pointer: Any, column: Any, width: Any) -> Any:
    """Read float32 or unsigned lanes from `column` on; those past `width` are zero."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = _access(context, builder, pointer, arguments)
        is_narrow = pointer.item_size < 4
        return builder.zext(lanes, ir.VectorType(_INT32, LANES)) if is_narrow else lanes

    lanes = _FLOATS if pointer.dtype == types.float32 else _BITS
    return lanes(pointer, types.intp, types.intp), generate


@intrinsic
def store(_: Any, pointer: Any, column: Any, width: Any, lanes: Any) -> Any:
    """Write `lanes` from `column` on, up to `width`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        value = arguments[3]
        if pointer.item_size < 4:
            value = builder.trunc(value, ir.VectorType(ir.IntType(8 * pointer.item_size), LANES))
        _access(context, builder, pointer, arguments, value)

    return types.void(pointer, types.intp, types.intp, lanes), generate


@intrinsic
def stream(_: Any, pointer: Any, column: Any, lanes: Any) -> Any:
    """Write float lanes to one whole cache line, past the caches. `end_streams` must follow."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = reach(builder, arguments[0], builder.mul(arguments[1], WORD(4)), WORD(LINE))
        vector = builder.bitcast(address, arguments[2].type.as_pointer())
        write = builder.store(arguments[2], vector, align=LINE)
        write.set_metadata("nontemporal", builder.module.add_metadata([_INT32(1)]))

    return types.void(pointer, types.intp, lanes), generate


@intrinsic
def end_streams(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if IS_X86:  # LLVM's own fence does not order these stores
            call_llvm(builder, "llvm.x86.sse.sfence", ir.VoidType())

    return types.void(), generate


@intrinsic
def equal_words(_: Any, line: Any, word: Any) -> Any:
    """Compare the eight int64 of a cache line with `word`, giving one bit each."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector, address = ir.VectorType(WORD, 8), reach(builder, arguments[0], WORD(0), WORD(LINE))
        fields = builder.load(builder.bitcast(address, vector.as_pointer()), align=LINE)
        equal = builder.icmp_signed("==", fields, _repeat(builder, arguments[1], 8))
        return builder.zext(builder.bitcast(equal, ir.IntType(8)), WORD)

    return types.int64(line, types.int64), generate
