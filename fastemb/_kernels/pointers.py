"""Raw pointers, prefetches and atomics for kernels."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

Pointer: TypeAlias = Any
"""A flat array outside a kernel, and the address of its first element inside one."""

LINE = 64
_Function = TypeVar("_Function", bound=Callable[..., Any])
_WORD = ir.IntType(32)
_OPTIONS = {"_nrt": False, "error_model": "numpy", "fastmath": False, "boundscheck": False}


def inline(function: _Function) -> _Function:
    """Make `function` callable from kernels, at no cost for the call."""
    register_jitable(forceinline=True, **_OPTIONS)(function)
    return function


def out_of_line(function: _Function) -> _Function:
    """Make `function` callable from kernels, without a copy of it in each place."""
    register_jitable(**_OPTIONS)(function)
    return function


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def pointer_type(kind: Any) -> Any:
    if isinstance(kind, types.Array):
        return types.CPointer(kind.dtype)
    if isinstance(kind, types.BaseTuple):
        members = [pointer_type(member) for member in kind]
        return types.BaseTuple.from_types(members, getattr(kind, "instance_class", None))
    return kind


def _pointer_value(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    if isinstance(kind, types.Array):
        return context.make_array(kind)(context, builder, value).data
    if isinstance(kind, types.BaseTuple):
        members = [
            _pointer_value(context, builder, member, builder.extract_value(value, position))
            for position, member in enumerate(kind)
        ]
        return context.make_tuple(builder, pointer_type(kind), members)
    return value


@intrinsic
def as_pointers(_: Any, value: Any) -> Any:
    """Replace an array, or each array in nested tuples, by the address of its data."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _pointer_value(context, builder, value, arguments[0])

    return pointer_type(value)(value), generate


@intrinsic
def on_stack(_: Any, value: Any) -> Any:
    """Copy `value` to the calling function's frame and return its address."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        slot = cgutils.alloca_once(builder, context.get_data_type(value))
        context.pack_value(builder, value, arguments[0], slot)
        return slot

    return types.CPointer(value)(value), generate


@intrinsic(prefer_literal=True)
def floats_on_stack(_: Any, count: Any) -> Any:
    """Return room for a constant number of floats in the calling function's frame."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        slot = cgutils.alloca_once(builder, ir.ArrayType(ir.FloatType(), count.literal_value))
        slot.align = LINE
        return builder.bitcast(slot, ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(count), generate


@intrinsic
def advance(_: Any, pointer: Any, count: Any) -> Any:
    """Return the address `count` elements on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.gep(arguments[0], [arguments[1]])

    return pointer(pointer, types.intp), generate


@intrinsic
def address_of(_: Any, pointer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(arguments[0], ir.IntType(64))

    return types.int64(pointer), generate


@intrinsic
def words_at(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], ir.IntType(64).as_pointer())

    return types.CPointer(types.int64)(types.int64), generate


@intrinsic
def cast(_: Any, pointer: Any, dtype: Any) -> Any:
    kind = types.CPointer(dtype.instance_type)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(kind))

    return kind(pointer, dtype), generate


def _prefetch(builder: Any, pointer: Any, offset: Any) -> None:
    address = builder.gep(builder.bitcast(pointer, cgutils.voidptr_t), [offset])
    read, keep, data = _WORD(0), _WORD(3), _WORD(1)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, keep, data)


def _prefetch_span(builder: Any, pointer: Any, size: Any, may_straddle: Any) -> None:
    # Emitted in place: as a function it is unrolled before its size is known, and stays a loop.
    with cgutils.for_range_slice(builder, size.type(0), size, size.type(LINE)) as (offset, _):
        _prefetch(builder, pointer, offset)
    with builder.if_then(may_straddle):
        _prefetch(builder, pointer, builder.sub(size, size.type(1)))


@intrinsic
def prefetch(_: Any, pointer: Any, count: Any) -> Any:
    """Start loading the cache line of ``pointer[count]``. Any address is safe."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _prefetch(builder, builder.gep(arguments[0], [arguments[1]]), _WORD(0))

    return types.void(pointer, types.intp), generate


@intrinsic
def prefetch_record(_: Any, base: Any, row: Any, stride: Any, size: Any) -> Any:
    """Prefetch the first `size` bytes of a record, with no branch that depends on `row`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        base, row, stride, size = arguments
        uneven = cgutils.is_not_null(builder, builder.and_(stride, stride.type(LINE - 1)))
        _prefetch_span(builder, builder.gep(base, [builder.mul(row, stride)]), size, uneven)

    return types.void(base, types.intp, types.intp, types.intp), generate


@intrinsic
def prefetch_floats(_: Any, values: Any, start: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values, start, count = arguments
        size = builder.mul(count, count.type(4))
        # Callers' arrays rarely begin a line.
        _prefetch_span(builder, builder.gep(values, [start]), size, cgutils.true_bit)

    return types.void(values, types.intp, types.intp), generate


@intrinsic
def move_bytes(_: Any, target: Any, source: Any, size: Any) -> Any:
    """Copy `size` bytes; the two ranges may overlap."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        cgutils.raw_memmove(builder, *arguments, 1)

    return types.void(target, source, types.intp), generate


def _atomic(operation: str) -> Any:
    @intrinsic
    def apply(_: Any, pointer: Any, operand: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.atomic_rmw(operation, *arguments, "monotonic")

        return pointer.dtype(pointer, pointer.dtype), generate

    return apply


# Each changes ``pointer[0]`` atomically and returns what it held before.
fetch_add = _atomic("add")
fetch_or = _atomic("or")
