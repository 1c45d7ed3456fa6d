"""Single instructions that Python has no word for, and the floating-point mode.

Hosts such as JAX turn on flush-to-zero for some threads and not for others, which would make
results depend on the thread. So every native call sets the mode, and restores it afterwards.
"""

import platform
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastemb._jit.internals import ADDRESS, WORD, call_llvm

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
IS_ARM = platform.machine().lower() in ("aarch64", "arm64")

IEEE_MODE = 0x1F80 if IS_X86 else 0
FLUSHING_MODE = IEEE_MODE | 0x8040 if IS_X86 else 1 << 24
"""Subnormal numbers are read and written as zero."""

_INT32 = ir.IntType(32)


def _emit_assembly(builder: Any, text: str, constraints: str, result: Any, *operands: Any) -> Any:
    binding.initialize_native_asmparser()  # Numba does not, and LLVM aborts without it
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.asm(kind, text, constraints, operands, True)


@intrinsic
def float_mode(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if IS_ARM:
            return _emit_assembly(builder, "mrs $0, fpcr", "=r", WORD)
        mode = cgutils.alloca_once_value(builder, _INT32(0))
        if IS_X86:
            address = builder.bitcast(mode, ADDRESS)
            call_llvm(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), address)
        return builder.zext(builder.load(mode), WORD)

    return types.int64(), generate


@intrinsic
def set_float_mode(_: Any, mode: Any) -> Any:
    """The compiler may move arithmetic across this, so leave that to functions called later."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        if IS_ARM:
            _emit_assembly(builder, "msr fpcr, $0", "r,~{memory}", ir.VoidType(), values[0])
        elif IS_X86:
            slot = cgutils.alloca_once_value(builder, builder.trunc(values[0], _INT32))
            address = builder.bitcast(slot, ADDRESS)
            call_llvm(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), address)

    return types.void(types.int64), generate


@intrinsic
def pause(_: Any) -> Any:
    """Tell the core that this loop only waits."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        if IS_X86:
            call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), generate


@intrinsic
def trailing_zeros(_: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], cgutils.false_bit)

    return types.int64(types.int64), generate


@intrinsic
def multiply_high(_: Any, left: Any, right: Any) -> Any:
    """Return the high 64 bits of the unsigned product."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(*(builder.zext(value, wide) for value in values))
        return builder.trunc(builder.lshr(product, wide(64)), WORD)

    return types.int64(types.int64, types.int64), generate


@intrinsic
def call_c(_: Any, function: Any, first: Any, second: Any) -> Any:
    """Call the C function at an address with an integer and a pointer, and drop its result."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = ir.FunctionType(_INT32, [WORD, ADDRESS]).as_pointer()
        operands = [values[1], builder.extract_value(values[2], 0)]
        builder.call(builder.inttoptr(values[0], kind), operands)

    return types.void(types.int64, types.int64, second), generate
