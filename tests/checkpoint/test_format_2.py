"""Every version must open format_2/. Never write those files again: add a folder for a new format.

For each serving format they are a full checkpoint of two shards and a delta on it. expected.json
has the trainer's keys and rows when each link was saved, and what it read for an unseen key.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastemb
from fastemb._checkpoint.tools.inspect import inspect
from fastemb._checkpoint.tools.reshard import reshard
from tests.checkpoint.states import files_in
from tests.checkpoint.test_serving import tensor

FOLDER = Path(__file__).with_name("format_2")
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
ERRORS = {"float32": 0, "bfloat16": 2**-8, "float16": 2**-11, "int8": 1 / 255, "int4": 1.01 / 15}


def assert_holds(table, link, serving):
    keys, values = EXPECTED[link]["keys"], np.array(EXPECTED[link]["values"], np.float32)
    assert table.keys().tolist() == keys and table.step == EXPECTED[link]["step"]
    bound = ERRORS[serving] * np.abs(values).max(axis=1, keepdims=True)
    assert (np.abs(table.lookup(keys, missing="error") - values) <= bound).all()
    assert table.lookup(123456789).tolist() == EXPECTED["unseen"]
    gone = np.setdiff1d(EXPECTED["full"]["keys"], keys)
    assert not table.contains(gone).any() and len(gone) == 3 * (link == "delta")


@pytest.mark.parametrize("serving", ERRORS)
def test_it_opens_with_the_same_contents(serving):
    for link in ("full", "delta"):
        for mmap in (False, True):
            assert_holds(fastemb.load(FOLDER / serving / link, mmap=mmap), link, serving)
    assert inspect(FOLDER / serving / "delta", verify=True)["version"] == 2
    table = fastemb.load(FOLDER / serving / "full")
    fastemb.apply_delta(table, FOLDER / serving / "delta")
    assert_holds(table, "delta", serving)


@pytest.mark.parametrize("serving", ERRORS)
def test_the_same_bytes_are_written_today(serving):
    def checksums(folder):
        shards = json.loads(Path(folder, "manifest.json").read_text())["tables"]["table"]["shards"]
        return [shard["crc32"] for shard in shards]

    reshard(FOLDER / "float32" / "full", "again", serving=serving)
    assert checksums("again") == checksums(FOLDER / serving / "full")


def test_the_index_is_the_one_that_the_manual_specifies():
    table, rng = fastemb.Table(1), np.random.default_rng(0)
    table.assign(rng.integers(-(2**63), 2**63, 2000), np.zeros((2000, 1)))
    fastemb.save(table, "saved", serving="int8")
    buckets, bits = [[] for _ in range(-(-4 * 2000 // 17))], (2000).bit_length()
    for number, key in enumerate(table.keys().tolist()):
        h = key % 2**64
        for multiplier in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
            h = (h ^ h >> 33) * multiplier % 2**64
        h ^= h >> 33
        first = (h >> 32) * len(buckets) >> 32
        tried = (buckets[(first + n) % len(buckets)] for n in range(4))
        next((b for b in tried if len(b) < 8), []).append(h % 2**32 >> bits << bits | number)
    expected = [entry for b in buckets for entry in b + [2**32 - 1] * (8 - len(b))]
    assert_array_equal(tensor(files_in("saved")[0], "index", np.uint32), expected)
