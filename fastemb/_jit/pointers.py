"""Typed pointers for kernels, with prefetches and atomics.

A pointer has no bounds, no negative indices and no reference count. Reading an integer gives an
int64, whatever its width. With ``FASTEMB_CHECK_BOUNDS=1`` a pointer also carries the bytes left
after it: an access outside them goes to a spare area, and the call raises when it returns.
"""

import operator
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import (
    intrinsic,
    lower_builtin,
    models,
    register_model,
    type_callable,
)

from fastemb._jit.checking import CHECKED, STRAY_ACCESS, emit_fault, faults_in
from fastemb._jit.internals import ADDRESS, WORD, call_llvm

LINE = 64
_INT32 = ir.IntType(32)


class PointerType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype, self.item_size = dtype, dtype.bitwidth // 8
        is_narrow = isinstance(dtype, types.Integer) and dtype.bitwidth < 64
        self.item = types.int64 if is_narrow else dtype
        super().__init__(f"{dtype}_pointer")


@register_model(PointerType)
class _PointerModel(models.StructModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        members = [("address", types.voidptr), *[("size", types.int64)] * CHECKED]
        super().__init__(manager, kind, members)


Pointer: TypeAlias = Any
BytePtr: TypeAlias = Annotated[Any, PointerType(types.uint8)]
UInt16Ptr: TypeAlias = Annotated[Any, PointerType(types.uint16)]
Int32Ptr: TypeAlias = Annotated[Any, PointerType(types.int32)]
UInt32Ptr: TypeAlias = Annotated[Any, PointerType(types.uint32)]
Int64Ptr: TypeAlias = Annotated[Any, PointerType(types.int64)]
FloatPtr: TypeAlias = Annotated[Any, PointerType(types.float32)]


def make_pointer(builder: Any, address: Any, size: Any) -> Any:
    members = [builder.bitcast(address, ADDRESS), *[size] * CHECKED]
    return cgutils.make_anonymous_struct(builder, members)


def parts_of(builder: Any, pointer: Any) -> tuple[Any, Any]:
    """Return a pointer's address and the bytes after it, which are 0 unless they are checked."""
    size = builder.extract_value(pointer, 1) if CHECKED else WORD(0)
    return builder.extract_value(pointer, 0), size


def reach(builder: Any, pointer: Any, offset: Any, length: Any) -> Any:
    """Return the address for an access to `length` bytes at `offset`. All accesses come here."""
    base, size = parts_of(builder, pointer)
    address = builder.gep(base, [offset])
    if not CHECKED:
        return address
    outside = builder.or_(
        builder.icmp_signed("<", builder.or_(offset, length), WORD(0)),
        builder.icmp_signed(">", builder.add(offset, length), size),
    )
    outside = builder.and_(outside, cgutils.is_not_null(builder, length))
    emit_fault(builder, outside, STRAY_ACCESS)
    spare = builder.add(builder.ptrtoint(faults_in(builder), WORD), WORD(2 * LINE))
    spare = builder.and_(spare, WORD(-LINE))
    return builder.select(outside, builder.inttoptr(spare, ADDRESS), address)


def reach_item(context: Any, builder: Any, kind: Any, pointer: Any, index: Any) -> Any:
    size = WORD(kind.item_size)
    address = reach(builder, pointer, builder.mul(index, size), size)
    return builder.bitcast(address, context.get_value_type(kind.dtype).as_pointer())


@type_callable(operator.getitem)
def _type_read(context: Any) -> Any:
    def result(pointer, index):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        fits = isinstance(pointer, PointerType) and isinstance(index, types.Integer)
        return pointer.item if fits else None

    return result


@lower_builtin(operator.getitem, PointerType, types.Integer)
def _read(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    kind, index = signature.args[0], context.cast(builder, values[1], signature.args[1], types.intp)
    item = builder.load(reach_item(context, builder, kind, values[0], index), align=1)
    return context.cast(builder, item, kind.dtype, kind.item)


@type_callable(operator.setitem)
def _type_write(context: Any) -> Any:
    def result(pointer, index, item):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        fits = isinstance(pointer, PointerType) and isinstance(index, types.Integer)
        return types.none if fits else None

    return result


@lower_builtin(operator.setitem, PointerType, types.Integer, types.Any)
def _write(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    kind, index = signature.args[0], context.cast(builder, values[1], signature.args[1], types.intp)
    item = context.cast(builder, values[2], signature.args[2], kind.dtype)
    builder.store(item, reach_item(context, builder, kind, values[0], index), align=1)
    return context.get_dummy_value()


def define_truth(kind: type, address_of: Callable[[Any, Any], Any]) -> None:
    """Make values of `kind` false where they are null."""
    type_callable(bool)(lambda _: lambda value: types.boolean if isinstance(value, kind) else None)

    @lower_builtin(bool, kind)
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return cgutils.is_not_null(builder, address_of(builder, values[0]))


define_truth(PointerType, lambda builder, pointer: builder.extract_value(pointer, 0))


@intrinsic
def advance(_: Any, pointer: Any, count: Any) -> Any:
    """Return the pointer `count` items on."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, size = parts_of(builder, values[0])
        offset = builder.mul(values[1], WORD(pointer.item_size))
        is_before = builder.icmp_signed("<", offset, WORD(0))
        left = builder.select(is_before, WORD(0), builder.sub(size, offset))
        return make_pointer(builder, builder.gep(address, [offset]), left)

    return pointer(pointer, types.intp), generate


@intrinsic
def limited(_: Any, pointer: Any, count: Any) -> Any:
    """Return the same pointer, good for `count` items only."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, size = parts_of(builder, values[0])
        wanted = builder.mul(values[1], WORD(pointer.item_size))
        fits = builder.icmp_signed("<", wanted, size)
        return make_pointer(builder, address, builder.select(fits, wanted, size))

    return pointer(pointer, types.intp), generate


@intrinsic
def cast(_: Any, pointer: Any, dtype: Any) -> Any:
    return PointerType(dtype.instance_type)(pointer, dtype), lambda *emitting: emitting[3][0]


@intrinsic
def null(_: Any, dtype: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return make_pointer(builder, ADDRESS(None), WORD(0))

    return PointerType(dtype.instance_type)(dtype), generate


@intrinsic
def data_of(_: Any, array: Any) -> Any:
    """Return a pointer to the items of a C-ordered array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        fields = context.make_array(array)(context, builder, values[0])
        return make_pointer(builder, fields.data, builder.mul(fields.nitems, fields.itemsize))

    return PointerType(array.dtype)(array), generate


@intrinsic(prefer_literal=True)
def on_stack(_: Any, dtype: Any, count: Any) -> Any:
    """Return room for a constant number of items in the calling function's frame."""
    if not isinstance(count, types.IntegerLiteral):
        return None
    kind = PointerType(dtype.instance_type)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        item = context.get_value_type(kind.dtype)
        with builder.goto_entry_block():  # not alloca_once, which would zero it on every call
            room = builder.alloca(ir.ArrayType(item, count.literal_value))
        room.align = LINE
        return make_pointer(builder, room, WORD(count.literal_value * kind.item_size))

    return kind(dtype, count), generate


def _prefetch(builder: Any, address: Any, offset: Any) -> None:
    read, keep, data = _INT32(0), _INT32(3), _INT32(1)
    target = builder.gep(address, [offset])
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), target, read, keep, data)


@intrinsic
def prefetch(_: Any, pointer: Any, index: Any) -> Any:
    """Start loading the cache line of ``pointer[index]``. Any index is safe."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        offset = builder.mul(values[1], WORD(pointer.item_size))
        _prefetch(builder, parts_of(builder, values[0])[0], offset)

    return types.void(pointer, types.intp), generate


@intrinsic
def prefetch_span(_: Any, pointer: Any, index: Any, count: Any, may_straddle: Any) -> Any:
    """Prefetch `count` items from `index` on: one line more if they may begin inside one."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        # Emitted in place: as a function it is unrolled before its size is known, and stays a loop.
        offset, size = (builder.mul(value, WORD(pointer.item_size)) for value in values[1:3])
        start = builder.gep(parts_of(builder, values[0])[0], [offset])
        with cgutils.for_range_slice(builder, WORD(0), size, WORD(LINE)) as (line, _):
            _prefetch(builder, start, line)
        with builder.if_then(values[3]):
            _prefetch(builder, start, builder.sub(size, WORD(1)))

    return types.void(pointer, types.intp, types.intp, types.boolean), generate


@intrinsic
def move_bytes(_: Any, target: Any, source: Any, size: Any) -> Any:
    """Copy `size` bytes; the two ranges may overlap."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        ends = [reach(builder, pointer, WORD(0), values[2]) for pointer in values[:2]]
        length = values[2]
        if CHECKED:
            for end, pointer in zip(ends, values, strict=False):
                is_inside = builder.icmp_unsigned("==", end, parts_of(builder, pointer)[0])
                length = builder.select(is_inside, length, WORD(0))  # the spare area is small
        cgutils.raw_memmove(builder, *ends, length, 1)

    return types.void(target, source, types.intp), generate


def _atomic(operation: str) -> Any:
    @intrinsic
    def apply(_: Any, pointer: Any, operand: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            address = reach_item(context, builder, pointer, values[0], WORD(0))
            before = builder.atomic_rmw(operation, address, values[1], "acq_rel")
            return context.cast(builder, before, pointer.dtype, pointer.item)

        return pointer.item(pointer, pointer.dtype), generate

    return apply


# Each changes ``pointer[0]`` atomically and returns what it held before.
fetch_add = _atomic("add")
fetch_or = _atomic("or")
exchange = _atomic("xchg")


@intrinsic
def watch(_: Any, pointer: Any) -> Any:
    """Read an int64 that another thread writes, and see all that it wrote before."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = reach_item(context, builder, pointer, values[0], WORD(0))
        return builder.load_atomic(address, "acquire", 8)

    return types.int64(pointer), generate
