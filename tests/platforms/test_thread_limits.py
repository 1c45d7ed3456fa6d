"""How many cores a call uses under a CPU quota, OpenMP's setting and multiprocessing."""

import os
import subprocess
import sys
from pathlib import Path

import numba
import pytest

from fastemb._jit import threads

CORES = 64
LOOK_UP = """
import numpy as np
from fastemb import Table
from fastemb._jit.crew import pool

pool.credit, pool.resting_until = 1 << 50, 0  # on a busy machine, calls would choose to run alone
Table(16).lookup(np.arange(100_000))
print(pool.parallel_calls > 0, flush=True)
"""
IN_A_WORKER = """
import multiprocessing, sys

context = multiprocessing.get_context(sys.argv[1])
if sys.argv[1] == "forkserver":
    context.set_forkserver_preload(sys.argv[3:])
worker = context.Process(target=exec, args=(sys.argv[2], {}))
worker.start()
worker.join()
sys.exit(worker.exitcode)
"""

needs_two_cores = pytest.mark.skipif(
    sys.platform != "linux"
    or len(os.sched_getaffinity(0)) < 2
    or 1 in threads.cpu_quotas(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")),
    reason="needs Linux and two cores",
)


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100_000}


@pytest.fixture
def default_threads(tmp_path, monkeypatch):
    """Return the thread count on an imitated machine, given its control groups' files."""
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", CORES)
    monkeypatch.setattr(threads, "_PROCESSES", tmp_path)
    monkeypatch.setattr(threads, "_CGROUPS", tmp_path)
    for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)

    def count(membership, files):
        for name, content in {"self/cgroup": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        return threads._default_threads.__wrapped__()

    return count


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("5:memory:/job\n4:cpu,cpuacct:/job\n0::/", v1("cpu,cpuacct/job", 300_000), 3),
        ("4:cpu:/a/b", v1("cpu/a", 200_000) | v1("cpu/a/b", -1), 2),
        ("4:cpu:/docker/abc", v1("cpu", 150_000), 2),  # a container sees its group as the root
        ("4:cpuset:/job\n3:cpu:/", v1("cpuset/job", 100_000) | v1("cpu", -1), CORES),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "max 100000"}, 4),
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "100000 50000"}, 2),
        ("0::/a", {"a/cpu.max": "max 100000", "b/cpu.max": "100000 100000"}, CORES),
        ("0::/", {"cpu.max": "9900000 100000"}, CORES),
        ("not a group", {}, CORES),
    ],
)
def test_the_tightest_quota_above_the_process_holds(membership, files, expected, default_threads):
    assert default_threads(membership, files) == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"OMP_NUM_THREADS": "3,2"}, 3),
        ({"OMP_NUM_THREADS": "16"}, 8),
        ({"OMP_NUM_THREADS": "0"}, 8),
        ({"OMP_NUM_THREADS": "many"}, 8),
        ({"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": str(CORES)}, CORES),
    ],
)
def test_settings_under_a_quota(variables, expected, default_threads, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert default_threads("0::/", {"cpu.max": "800000 100000"}) == expected


def goes_parallel(*source_and_arguments, **variables):
    kept = {name: value for name, value in os.environ.items() if "_NUM_THREADS" not in name}
    done = subprocess.run(
        [sys.executable, "-c", *source_and_arguments],
        cwd=Path(__file__).parents[2],
        env=kept | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return {"True\n": True, "False\n": False}[done.stdout]


@needs_two_cores
def test_one_openmp_thread_holds_unless_numbas_variable_says_otherwise():
    assert not goes_parallel(LOOK_UP, OMP_NUM_THREADS="1")
    assert goes_parallel(LOOK_UP, OMP_NUM_THREADS="1", NUMBA_NUM_THREADS="2")


def test_numbas_function_overrides_openmp_too():
    # Numba cannot tell a count of all the cores from its default, so imitate a third core.
    three_cores = "import os; os.sched_getaffinity = lambda _: {0, 1, 2}\n"
    two_threads = "import numba; numba.set_num_threads(2)\n"
    assert goes_parallel(three_cores + two_threads + LOOK_UP, OMP_NUM_THREADS="1")


@needs_two_cores
@pytest.mark.parametrize("preloaded", [[], ["fastemb"]], ids=["bare", "preloaded"])
def test_a_fork_servers_worker_uses_the_cores(preloaded):
    assert goes_parallel(IN_A_WORKER, "forkserver", LOOK_UP, *preloaded)


@needs_two_cores
def test_a_forked_worker_runs_alone_even_if_it_imports_fastemb_itself():
    assert not goes_parallel(IN_A_WORKER, "fork", LOOK_UP)
