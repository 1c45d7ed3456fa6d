"""Pin the floating-point mode while a kernel runs.

Hosts such as JAX turn on flush-to-zero for some threads and not for others, which would make
results depend on the thread. Outside x86 the mode is left as it is.
"""

import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastemb._kernels.pointers import call_llvm

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_IEEE_MODE = 0x1F80
_FLUSHING_MODE = _IEEE_MODE | 0x8040
_WORD = ir.IntType(32)


def _set_mode(builder: Any, mode: Any) -> None:
    slot = cgutils.alloca_once_value(builder, mode)
    call_llvm(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)


@intrinsic
def enter_float_mode(_: Any, flush_subnormals: Any) -> Any:
    """Set the mode and return the one it replaces."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        previous = cgutils.alloca_once_value(builder, _WORD(0))
        if IS_X86:
            call_llvm(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), previous)
            mode = builder.select(arguments[0], _WORD(_FLUSHING_MODE), _WORD(_IEEE_MODE))
            _set_mode(builder, mode)
        return builder.load(previous)

    return types.uint32(types.boolean), generate


@intrinsic
def leave_float_mode(_: Any, previous: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if IS_X86:
            _set_mode(builder, arguments[0])

    return types.void(types.uint32), generate
