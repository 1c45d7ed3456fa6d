import pickle

import numba
import numpy as np
import pytest

import fastemb
from fastemb._keys import shard_of_key
from tests.keys.model import fmix64


@numba.njit
def shard_compiled(key, num_shards):
    return shard_of_key(key, num_shards)


@pytest.mark.parametrize("num_shards", [1, 2, 7, 2**40 + 1, 2**63 - 1])
def test_arrays_and_kernels_follow_the_formula(num_shards):
    keys = np.random.default_rng(0).integers(-(2**63), 2**63, 200)
    keys[:4] = 0, -1, 2**63 - 1, -(2**63)
    given = keys.tolist()
    expected = [fmix64(key) % num_shards for key in given]
    assert fastemb.shard_of(keys, num_shards).tolist() == expected
    assert keys.tolist() == given
    assert [shard_compiled(key, num_shards) for key in given] == expected


@pytest.mark.parametrize("shape", [(), (1,), (0, 2), (2, 3)])
def test_the_shape_is_kept(shape):
    shards = fastemb.shard_of(np.ones(shape, np.int32), 3)
    assert (shards.shape, shards.dtype) == (shape, np.int64)


@pytest.mark.parametrize(
    ("module", "name"), [("_sharding", "shard_of"), ("_hash_keys", "hash_keys")]
)
def test_released_pickles_of_the_functions_load(module, name):
    function = getattr(fastemb, name)
    assert pickle.loads(f"cfastemb.{module}\n{name}\n.".encode()) is function
    assert pickle.loads(pickle.dumps(function)) is function
