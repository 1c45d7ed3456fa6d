"""The language that kernels are written in, and the only user of Numba's internals."""

from fastemb._jit.compiling import array_kernel, call
from fastemb._jit.crew import Crew, Task, share
from fastemb._jit.kernels import GRAIN, Kernel, kernel
from fastemb._jit.pointers import (
    LINE,
    BytePtr,
    FloatPtr,
    Int32Ptr,
    Int64Ptr,
    Pointer,
    UInt16Ptr,
    UInt32Ptr,
    advance,
    cast,
    data_of,
    exchange,
    fetch_add,
    fetch_or,
    inline,
    limited,
    move_bytes,
    null,
    on_stack,
    prefetch,
    prefetch_span,
)
from fastemb._jit.structs import (
    Action,
    FloatArray,
    Int64Array,
    Struct,
    address_of,
    at_once,
    cell,
    item,
    new,
    struct,
    struct_at,
)
from fastemb._jit.threads import threads_for, work_of

__all__ = [
    "GRAIN", "LINE", "Action", "BytePtr", "Crew", "FloatArray", "FloatPtr", "Int32Ptr", "Int64Array", "Int64Ptr", "Kernel", "Pointer", "Struct", "Task", "UInt16Ptr", "UInt32Ptr", "address_of", "advance", "array_kernel", "at_once", "call", "cast", "cell", "data_of", "exchange", "fetch_add", "fetch_or", "inline", "item", "kernel", "limited", "move_bytes", "new", "null", "on_stack", "prefetch", "prefetch_span", "share", "struct", "struct_at", "threads_for", "work_of",
]
