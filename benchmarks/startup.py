"""From the import to the end of a first step, in a fresh process."""

import statistics
import tempfile
from pathlib import Path

from ._processes import run_python
from ._steps import ROUNDS, SMALL, Benchmark, median_ratio, sweep
from ._targets import tracked

_FIRST_STEP = """
import numpy as np
import fastemb

keys = np.arange({keys})
table = fastemb.Table(16, optimizer=fastemb.optim.Adagrad(0.01))
table.apply_gradients(keys, table.lookup(keys))
"""

_TRIVIAL_KERNEL = """
import numba
import numpy as np

@numba.njit(parallel={parallel}, cache=True)
def double(values):
    for i in numba.prange(len(values)):
        values[i] *= 2
"""
_CALL_KERNEL = "double(np.ones(1000))"


def _write_timer(path: Path, code: str, setup: str = "") -> list[str]:
    """Write a script that prints how long `code` takes, and return Python's arguments for it."""
    lines = "import time", setup, "start = time.perf_counter()", code
    path.write_text("\n".join([*lines, "print(time.perf_counter() - start)"]))
    return [str(path)]


def _warm(script: list[str]) -> float:
    # An installed package has its bytecode, so let a checkout keep its own.
    return float(run_python(script, PYTHONDONTWRITEBYTECODE=""))


def _cold(script: list[str]) -> float:
    with tempfile.TemporaryDirectory() as cache:
        seconds = float(run_python(script, NUMBA_CACHE_DIR=cache))
        if not any(path.is_file() for path in Path(cache).rglob("*")):
            raise AssertionError("nothing was compiled into the empty cache, so it was not used")
    return seconds


class FirstStep(Benchmark):
    """A step of 256 keys takes the serial kernels, and one of 131,072 the parallel ones."""

    params = (sweep(256, 131_072),)
    param_names = ("keys",)

    def setup(self, keys: int) -> None:
        self.folder = tempfile.TemporaryDirectory()
        self.ours = _write_timer(Path(self.folder.name, "ours.py"), _FIRST_STEP.format(keys=keys))
        self.bare_path = Path(self.folder.name, "bare.py")

    def teardown(self, keys: int) -> None:
        self.folder.cleanup()

    @tracked("x a bare cached kernel", at_most=1.5)
    def track_warm(self, keys: int) -> float:
        kernel = _TRIVIAL_KERNEL.format(parallel=keys > 256)
        bare = _write_timer(self.bare_path, kernel + _CALL_KERNEL)
        return median_ratio(lambda: _warm(self.ours), lambda: _warm(bare), rounds=min(ROUNDS, 5))

    @tracked("x compiling a trivial parallel kernel", at_most=15)
    def track_cold(self, keys: int) -> float:
        """fastemb's time includes its imports; the bare kernel's is its first call alone."""
        bare = _write_timer(self.bare_path, _CALL_KERNEL, _TRIVIAL_KERNEL.format(parallel=True))
        return statistics.median(_cold(self.ours) / _cold(bare) for _ in range(1 if SMALL else 3))


class Seconds(Benchmark):
    number = 1
    repeat = 3
    rounds = 1

    def timeraw_import(self) -> str:
        return "import fastemb"

    def timeraw_cold_first_step(self) -> tuple[str, str]:
        empty_cache = (
            "import os, tempfile; cache = tempfile.TemporaryDirectory(); "
            "os.environ['NUMBA_CACHE_DIR'] = cache.name"
        )
        return _FIRST_STEP.format(keys=256), empty_cache
