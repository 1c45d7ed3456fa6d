"""Shrink data to 64 bytes with the same CRC-32, by carry-less multiplication.

The method is that of Gopal et al., "Fast CRC Computation for Generic Polynomials Using PCLMULQDQ
Instruction" (Intel, 2009). It is about ten times as fast as zlib's tables.
"""

import functools
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from fastemb._kernels.launch import kernel
from fastemb._kernels.pointers import Pointer, advance, call_llvm

BLOCK = 64
_PAIR = ir.VectorType(ir.IntType(64), 2)
_ONE_BLOCK_ON = (0x154442BD4, 0x1C6E41596)  # x**544 and x**480 modulo the polynomial, reflected


@functools.cache
def can_fold() -> bool:
    chosen = numba.config.CPU_FEATURES
    return "+pclmul" in (get_host_cpu_features() if chosen is None else chosen).split(",")


@intrinsic
def _absorb(_: Any, state: Any, block: Any) -> Any:
    """Move the 64 bytes of `state` one block on, and add `block`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pairs = [builder.bitcast(pointer, _PAIR.as_pointer()) for pointer in arguments]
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
def fold(task: int, state: Pointer, data: Pointer, blocks: int) -> None:
    """Fold into `state` the `blocks` of `data` that follow it. Needs `can_fold`."""
    for number in range(blocks):
        _absorb(state, advance(data, number * BLOCK))
