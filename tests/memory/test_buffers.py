"""Working memory follows the calls: it is reused while they are large, and then given back."""

import numpy as np

from fastemb import Table, optim


def held(table):
    engine = table._backend
    results = sum(buffer.size for buffer in engine.buffers._buffers)
    return results + engine.state.workspace.size + 16 * engine.reader.finder.capacity


def test_results_of_varying_size_share_few_buffers_which_small_calls_release():
    table, rng, keys = Table(16), np.random.default_rng(0), np.zeros(200_000, np.int64)
    for size in rng.integers(10_000, len(keys), 100):
        table.lookup(keys[:size])
        assert held(table) < 2 * 64 * len(keys)
    assert held(table)
    for _ in range(300):
        table.lookup(keys[:100])
    assert held(table) == 0


def test_a_result_that_is_kept_is_never_reused():
    table, keys = Table(16), np.arange(20_000)
    results = [table.lookup(keys + shift)[5:] for shift in range(6)]
    assert [rows[0].tobytes() for rows in results] == [
        table.lookup(5 + s).tobytes() for s in range(6)
    ]


def test_the_workspace_of_a_large_step_is_released_by_small_ones():
    table = Table(1, optimizer=optim.SGD(1.0))
    table.apply_gradients(np.arange(200_000), np.ones((200_000, 1)))
    large = held(table)
    for _ in range(200):
        table.apply_gradients([1], [[1]])
    assert held(table) < large / 50
