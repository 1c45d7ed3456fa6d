"""Shrink data to 64 bytes with the same CRC-32, by carry-less multiplication.

The method is that of Gopal et al., "Fast CRC Computation for Generic Polynomials Using PCLMULQDQ
Instruction" (Intel, 2009). It is about ten times as fast as zlib's tables.
"""

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fastemb._jit.internals import WORD, call_llvm, cpu_features
from fastemb._jit.kernels import kernel
from fastemb._jit.pointers import BytePtr, advance, reach

BLOCK = 64
_PAIR = ir.VectorType(ir.IntType(64), 2)
_ONE_BLOCK_ON = (0x154442BD4, 0x1C6E41596)  # x**544 and x**480 modulo the polynomial, reflected


@functools.cache
def can_fold() -> bool:
    return "+pclmul" in cpu_features()


@intrinsic
def _absorb(_: Any, state: Any, block: Any) -> Any:
    """Move the 64 bytes of `state` one block on, and add `block`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        blocks = [reach(builder, pointer, WORD(0), WORD(BLOCK)) for pointer in arguments]
        pairs = [builder.bitcast(address, _PAIR.as_pointer()) for address in blocks]
        for lane in range(BLOCK // 16):
            held, given = (builder.gep(pointer, [ir.IntType(32)(lane)]) for pointer in pairs)
            factors = builder.load(held, align=1), _PAIR(_ONE_BLOCK_ON)
            total = builder.load(given, align=1)
            for halves in map(ir.IntType(8), (0x00, 0x11)):
                product = call_llvm(builder, "llvm.x86.pclmulqdq", _PAIR, *factors, halves)
                total = builder.xor(total, product)
            builder.store(total, held, align=1)

    return types.void(state, block), generate


@kernel
def fold(state: BytePtr, data: BytePtr, blocks: int) -> None:
    """Fold into `state` the `blocks` of `data` that follow it. Needs `can_fold`."""
    for number in range(blocks):
        _absorb(state, advance(data, number * BLOCK))
