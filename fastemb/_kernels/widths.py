"""Kernels that are compiled again for one row width and format, where that pays."""

import functools
from collections.abc import Callable
from typing import Any

from fastemb._kernels.launch import Kernel

ANY_FORMAT = -1
MAX_FIXED_DIM = 256  # past this, loop overhead no longer shows
_LEAST_VALUES = 1 << 15  # in a call; smaller calls would never repay the compilation

Factory = Callable[[int, int], Callable[..., None]]
KernelFor = Callable[[int, int, int], Kernel]


def by_width(
    *, name: str = "", every_format: bool = True, **options: Any
) -> Callable[[Factory], KernelFor]:
    """Decorate a function of (dim, format) that returns a task body. Both give the same bits.

    The result takes (keys, dim, format) and returns the kernel for such a call. The general body
    is made with a dim of 0 and, if `every_format`, with ANY_FORMAT.
    """

    def decorate(factory: Factory) -> KernelFor:
        label = name or factory.__name__

        @functools.cache
        def build(dim: int, format: int) -> Kernel:
            body = factory(dim, format)
            body.__name__ = f"{label}_{dim}_{format + 1}"
            return Kernel(body, label=label, **options)

        def kernel_for(keys: int, dim: int, format: int) -> Kernel:
            if dim <= MAX_FIXED_DIM and keys * max(dim, 16) >= _LEAST_VALUES:
                return build(dim, format)
            return build(0, ANY_FORMAT if every_format else format)

        return kernel_for

    return decorate
