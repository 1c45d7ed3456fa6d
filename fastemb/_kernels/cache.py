"""Compile through Numba's disk cache where that works, and in memory where it does not."""

import contextlib
import functools
import hashlib
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

_PREFIX = "fastemb_"


@functools.cache
def _source_digest() -> str:
    package = Path(__file__).parent.parent
    digest = hashlib.sha256()
    for path in sorted([*package.glob("_kernels/*.py"), *package.glob("optim/*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def cache_name(label: str) -> str:
    """Name a build. Numba keys its cache on the name, but not on options or callees' source."""
    return f"{_PREFIX}{_source_digest()}_{label}"


def compile_once(function: Callable[..., Any], signature: Any, cache: bool, **options: Any) -> Any:
    """Compile `function` for `signature` alone."""
    if cache:
        # No writable folder, a full disk or a damaged cache file.
        with contextlib.suppress(RuntimeError, OSError, EOFError, pickle.UnpicklingError):
            compiled = numba.njit(signature, cache=True, **options)(function)
            if compiled.stats.cache_misses:
                _prune(Path(compiled.stats.cache_path))
            return compiled
    return numba.njit(signature, **options)(function)


def _prune(folder: Path) -> None:
    for path in folder.glob(f"*.{_PREFIX}*.nb[ic]"):
        if _source_digest() not in path.name:
            with contextlib.suppress(OSError):
                path.unlink()
