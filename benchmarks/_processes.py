"""Fresh interpreters, their resident memory, and a cap on it."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import fastemb

from ._steps import require

_STATUS = Path("/proc/self/status")


def run_python(arguments: list[str], **variables: str) -> str:
    """Run Python on the fastemb that this process imported, and return what it prints."""
    # In this order, because under asv the benchmarks' checkout is not the commit being measured.
    roots = Path(fastemb.__file__).parents[1], Path(__file__).parents[1]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, roots))} | variables
    command = [sys.executable, "-P", *arguments]
    return subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, check=True
    ).stdout.decode()


def call_in_child(function: Callable[..., Any], *arguments: Any, **variables: str) -> Any:
    """Call a module-level function in a new process. Arguments and result must suit JSON."""
    code = (
        f"import json; from {function.__module__} import {function.__name__} as function; "
        f"print(json.dumps(function(*{arguments!r})))"
    )
    return json.loads(run_python(["-c", code], **variables))


def require_memory_readings() -> None:
    require(_STATUS.exists(), "resident memory is read from Linux's /proc")


def resident_bytes(*, peak: bool = False) -> int:
    return 1024 * int(re.search(rf"Vm{'HWM' if peak else 'RSS'}:\s*(\d+)", _STATUS.read_text())[1])


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def _parent_cgroup() -> Path:
    if chosen := os.environ.get("FASTEMB_BENCH_CGROUP"):
        return Path(chosen)
    groups = dict(re.findall(r"\d+:(.*?):(.*)", Path("/proc/self/cgroup").read_text()))
    if "memory" in groups:
        return Path(f"/sys/fs/cgroup/memory{groups['memory']}")
    return Path(f"/sys/fs/cgroup{groups.get('', '')}")


@contextlib.contextmanager
def memory_cgroup(limit: int) -> Iterator[Path]:
    """Make a cgroup below this process's own that caps RAM, page cache included, or skip."""
    with contextlib.ExitStack() as cleanup:
        try:
            group = Path(tempfile.mkdtemp(prefix="fastemb-", dir=_parent_cgroup()))
            cleanup.callback(group.rmdir)
            version_1 = group / "memory.limit_in_bytes"
            with (version_1 if version_1.exists() else group / "memory.max").open("r+") as setting:
                setting.write(str(limit))
        except OSError as error:
            require(False, f"set FASTEMB_BENCH_CGROUP to a cgroup that you may add to ({error})")
        yield group
