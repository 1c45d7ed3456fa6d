"""soak.py runs in a process of its own, whose memory is then fastemb's alone."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

KINDS = ("steps", "lookups", "checkpoints", "replicas", "forks", "interrupts")
# A table keeps a mark for each save, since any of them may become the base of a delta.
OBJECTS_A_CHECKPOINT = 10
# OpenMP gives the main thread its team whenever that first wins the pool.
NOISE = {"bytes": 24 << 20, "objects": 500, "files": 0, "threads": os.cpu_count() - 1}


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")
@pytest.mark.parametrize("rounds", [6, pytest.param(100, marks=pytest.mark.slow)])
def test_all_that_was_seen_equals_a_replay_and_memory_stays_flat(rounds, tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.platforms.soak", tmp_path, str(rounds)],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    checked, used = json.loads(done.stdout).values()
    assert all(checked[kind] >= rounds for kind in KINDS)

    allowed = NOISE | {"objects": NOISE["objects"] + OBJECTS_A_CHECKPOINT * checked["checkpoints"]}
    middle, last = used[rounds // 3 : 2 * rounds // 3], used[2 * rounds // 3 :]
    for name, growth in allowed.items():
        assert min(each[name] for each in last) <= max(each[name] for each in middle) + growth, name
