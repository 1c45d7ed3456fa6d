"""Compiles the commands' own kernels, which stay apart from the library's private ones."""

import functools
import pickle
from collections.abc import Callable
from typing import Any

from numba import njit


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use, without the GIL, and cache on disk where that is possible.

    Numba checks only the kernel's own file for changes, so its callees must live there too.
    """
    build = functools.partial(njit, function, nogil=True, error_model="numpy")
    compiled = None

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        nonlocal compiled
        if compiled is None:
            try:
                compiled = build(cache=True)
                return compiled(*args)
            except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):
                # No writable cache folder, a full disk or a damaged cache file.
                compiled = build()
        return compiled(*args)

    return call
