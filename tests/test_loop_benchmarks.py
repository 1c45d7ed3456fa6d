"""The whole-loop benchmarks run, and fastemb's sides learn what the peers do. No time is judged."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.thorough


def run_small(job):
    command = [sys.executable, "-m", "benchmarks.peers.loops", "--small", "--repeats", "1"]
    return subprocess.check_output([*command, "--jobs", job], cwd=ROOT, text=True, timeout=900)


@pytest.mark.parametrize(("job", "peer"), [("skip-gram", "gensim"), ("users", "implicit")])
def test_the_scores_are_level_with_the_peers(job, peer):
    pytest.importorskip(peer)
    rows = re.findall(r"^\| (\w+).*x +\| (0\.\d+) ", run_small(job), re.MULTILINE)
    ours, theirs = ([float(auc) for n, auc in rows if n == name] for name in ("fastemb", peer))
    assert len(ours) == 2 and min(ours) > min(theirs) - 0.03


def test_block_update_leaves_the_rows_of_the_loop_by_hand():
    assert run_small("update").count("at most 1.3") == 3  # it exits if the rows differ
