import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastemb._grouping.distinct import Grouper
from fastemb._grouping.few_keys import FEW
from tests.support import EDGE_KEYS, run_python


def batches():
    rng = np.random.default_rng(0)
    for size in 0, 1, 2, 63, 64, 65, 2047, 2049, 16_385, 100_003, 5 * FEW:
        yield np.zeros(size, np.int64)
        yield rng.choice(EDGE_KEYS, size)
        yield np.arange(size) << 40
        yield np.arange(size) // 3
        yield rng.integers(size // 2 + 1, size=size)
        yield rng.zipf(1.2, size) * -0x2545F4914F6CDD1D


def check_every_batch():
    grouper = Grouper()
    for given in batches():
        keys, counts, index = grouper.distinct(given)
        _, firsts, occurrences = np.unique(given, return_index=True, return_counts=True)
        assert_array_equal(keys, given[np.sort(firsts)])
        assert_array_equal(counts, occurrences[firsts.argsort()])
        assert_array_equal(keys[index], given)


def test_keys_are_numbered_in_order_of_first_occurrence():
    threads = numba.get_num_threads()
    numba.set_num_threads(1)
    try:
        check_every_batch()
    finally:
        numba.set_num_threads(threads)


@pytest.mark.thorough
def test_chunks_are_joined_in_order():
    source = """
        from fastemb._jit.crew import pool
        from tests.grouping.test_distinct import check_every_batch
        pool.clock = 0  # so that the threads are used however busy the machine is
        check_every_batch()
        print(pool.parallel_calls)
    """
    assert int(run_python(source, NUMBA_NUM_THREADS="4", OMP_WAIT_POLICY="passive")) >= 6
