import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastemb import combine_keys, shard_of
from tests.keys.model import fmix64, signed

GOLDEN = [
    (0, 0, 7175312947680778460),
    (0, 1, -8249902840341504684),
    (1, 0, -4107313548078227474),
    (-1, -1, 5187739780965042474),
    (2**63 - 1, -(2**63), -2399528288763897885),
    (12345, 678, 7943028039080027815),
]


@numba.njit
def combine_compiled(a, b):
    return combine_keys(a, b)


@pytest.mark.parametrize(("a", "b", "key"), GOLDEN)
def test_values_never_change(a, b, key):
    assert combine_keys(a, b) == combine_compiled(a, b) == key
    assert type(combine_keys(a, b)) is np.int64


def test_the_documented_formula():
    a, b = np.random.default_rng(0).integers(-(2**63), 2**63, (2, 500)).tolist()
    expected = [fmix64(fmix64(x + 0x9E3779B97F4A7C15) + y) for x, y in zip(a, b, strict=True)]
    assert combine_keys(a, b).tolist() == list(map(signed, expected))


@pytest.mark.parametrize("shapes", [((3, 1), (4,)), ((), (2, 2)), ((0, 3), (3,)), ((1,), (1, 1))])
def test_broadcasting(shapes):
    a, b = (np.arange(np.prod(shape, dtype=int)).reshape(shape) - 2 for shape in shapes)
    expected = np.vectorize(combine_compiled, otypes=[np.int64])(a, b)
    assert_array_equal(combine_keys(a, b), expected, strict=True)
    assert_array_equal(combine_keys(a.astype(np.int8), np.asfortranarray(b)), expected)


@pytest.mark.parametrize(
    ("value", "key"),
    [(np.int32(-1), -1), (np.uint32(2**32 - 1), 2**32 - 1), (np.uint64(2**64 - 1), -1)],
)
def test_a_key_counts_by_its_value_whatever_its_dtype(value, key):
    assert combine_keys(value, value) == combine_compiled(value, value) == combine_keys(key, key)


def test_small_ids_give_distinct_keys_that_spread_over_shards():
    ids = np.arange(-50, 50)
    pairs = combine_keys(ids[:, None], ids)
    nested = [
        combine_keys(pairs[..., None], ids[45:55]),
        combine_keys(ids[45:55], pairs[..., None]),
    ]
    keys = np.concatenate([part.ravel() for part in (ids, pairs, *nested)])
    assert len(np.unique(keys)) == len(keys)
    assert np.ptp(np.bincount(shard_of(pairs.ravel(), 4))) < 200


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="b must be integers, got float64"):
        combine_keys([1], [1.0])
    with pytest.raises(ValueError, match=r"a and b must broadcast.*\(2,\) and \(3,\)"):
        combine_keys([1, 2], [1, 2, 3])
    for wrong in 1.0, True, np.arange(2):
        with pytest.raises(numba.TypingError, match="combine_keys takes two integers"):
            combine_compiled(1, wrong)
