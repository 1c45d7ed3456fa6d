import math

import numpy as np
import pytest

from fastemb import Bags, Table, init, optim, policies
from fastemb._door import tables as door
from tests import reference
from tests.support import random_grads, run_python, state

DIM = 5


def key_batches(rng):
    yield np.empty(0, np.int64)
    yield rng.integers(-9, 9, 40)
    yield rng.permutation(np.repeat(np.arange(6), [1, 2, 255, 256, 257, 513]))
    yield rng.permutation(np.repeat(np.arange(60), np.arange(240, 300)))  # too many to all be hot
    yield np.where(rng.random(9000) < 0.6, 7, rng.integers(4000, size=9000))
    yield rng.permutation(9000)


def gradients(keys, grads):
    return door.as_gradients("ids", keys, "grads", grads, grads.shape[1])


def assert_sums_are(sums, keys, grads):
    expected = reference.sum_by_key(keys, grads)
    order, (distinct, counts) = sums.keys.argsort(), np.unique(keys, return_counts=True)
    assert sums.keys[order].tolist() == distinct.tolist()
    assert sums.occurrences[order].tolist() == counts.tolist()
    assert sums.grads[order].tobytes() == b"".join(expected[k].tobytes() for k in distinct.tolist())


def check_sums():
    rng = np.random.default_rng(0)
    cases = [(k, random_grads(rng, len(k), dim)) for dim in (DIM, 16) for k in key_batches(rng)]
    tables = [([gradients(*case)], case[1].shape[1]) for case in cases]
    together = door.sum_by_key(tables * 4)
    for case, table, sums in zip(cases, tables, together, strict=False):
        assert_sums_are(sums, *case)
        assert_sums_are(*door.sum_by_key([table]), *case)


def test_tables_are_summed_in_blocks_alone_or_together():
    check_sums()


@pytest.mark.thorough
def test_so_they_are_on_four_threads():
    source = """
        from fastemb._jit.crew import pool
        from tests.grouping.test_sums import check_sums
        pool.clock = 0  # so that the threads are used however busy the machine is
        check_sums()
        print(pool.parallel_calls)
    """
    assert int(run_python(source, NUMBA_NUM_THREADS="4", OMP_WAIT_POLICY="passive")) >= 6


def test_a_table_with_no_parts_has_no_sums():
    ((keys, grads, occurrences),) = door.sum_by_key([([], DIM)])
    assert (keys.shape, grads.shape, occurrences.shape) == ((0,), (0, DIM), (0,))


@pytest.mark.parametrize("admission", [None, policies.MinCount(3)])
def test_a_step_on_sums_is_the_step_on_their_terms(admission):
    rng = np.random.default_rng(1)
    options = {"optimizer": optim.Adagrad(0.1), "admission": admission, "seed": 0}
    plain, summed = Table(DIM, **options), Table(DIM, **options)
    for keys in key_batches(rng):
        offsets = np.unique([*range(0, len(keys), 3), len(keys)])
        bags = Bags(keys, offsets, weights=rng.random(len(keys)), combiner="mean")
        parts = [
            gradients(bags, random_grads(rng, len(offsets) - 1, DIM)),
            gradients(keys[:7], random_grads(rng, len(keys[:7]), DIM)),
        ]
        door.take_step([(plain, parts, None)])
        (sums,) = door.sum_by_key([(parts, DIM)])
        door.take_step([(summed, [sums.as_gradients()], None)])
        assert state(summed) == state(plain)


def test_a_step_checks_sums_and_groups_two_of_them():
    table = Table(1, optimizer=optim.SGD(1), initializer=init.Constant(0))
    (sums,) = door.sum_by_key([([gradients([3, 3, 4], np.float32([[1], [2], [5]]))], 1)])
    door.take_step([(table, [sums.as_gradients()] * 2, None)])
    assert table.retrieve().values.tolist() == [[-6], [-10]]
    sums.grads[0] = np.inf
    with pytest.raises(ValueError, match="Nothing was changed"):
        door.take_step([(table, [sums.as_gradients()], None)])


@pytest.mark.parametrize("scale", [1e-20, 1, 1e15])
def test_the_norm_does_not_depend_on_the_order_of_rows(scale):
    rng = np.random.default_rng(2)
    grads = random_grads(rng, 30_000, 17) * np.float32(scale * rng.random((30_000, 1)) ** 4)
    (norm,) = door.norms_of([grads])
    assert norm == pytest.approx(np.linalg.norm(grads.astype(float)), rel=1e-4, abs=0)
    assert [norm] == door.norms_of([rng.permutation(grads)])


def test_the_norm_of_what_is_empty_or_not_finite():
    matrices = np.empty((0, 3)), [[1], [-np.inf]], [[np.inf], [np.nan]], [[3, 4]]
    norms = door.norms_of([np.float32(matrix) for matrix in matrices])
    np.testing.assert_array_equal(norms, [0, math.inf, math.nan, 5])


def test_matrices_measured_together_have_the_norms_that_they_have_alone():
    rng = np.random.default_rng(3)
    shapes = zip(rng.choice([0, 1, 1023, 1024, 5000], 30), rng.integers(1, 40, 30), strict=True)
    matrices = [random_grads(rng, rows, dim) for rows, dim in shapes]
    norms = door.norms_of(matrices)
    assert norms == [door.norms_of([matrix])[0] for matrix in matrices]
    assert norms == pytest.approx([np.linalg.norm(matrix.astype(float)) for matrix in matrices])
