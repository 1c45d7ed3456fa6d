"""Whichever allocation fails, the operation raises MemoryError and nothing has changed."""

import copy
import itertools

import numpy as np
import pytest

from fastemb import Table, optim, policies
from fastemb._memory import region
from tests.support import state

KEYS = np.arange(3000).repeat(2)
OPERATIONS = {
    "step": lambda table: table.apply_gradients(KEYS, np.ones((len(KEYS), 3))),
    "assign": lambda table: table.assign(KEYS, np.ones((len(KEYS), 3))),
    "optimizer": lambda table: setattr(table, "optimizer", optim.Adam(0.1)),
    "compact": Table.compact,
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_running_out_of_memory_changes_nothing(name, monkeypatch):
    options = {"admission": policies.MinCount(2), "eviction": policies.LFU(50)}
    start, operation = Table(3, optimizer=optim.SGD(0.1), **options), OPERATIONS[name]
    start.assign(np.arange(-2000, 0), np.ones((2000, 3)))
    operation(end := copy.deepcopy(start))
    round_up = region._round_up  # every map is sized by it
    for allowed in itertools.count():
        table, calls = copy.deepcopy(start), itertools.count()

        def limited(size, calls=calls, allowed=allowed):
            if next(calls) >= allowed:
                raise MemoryError
            return round_up(size)

        try:
            with monkeypatch.context() as patch:
                patch.setattr(region, "_round_up", limited)
                operation(table)
            break
        except MemoryError:
            assert state(table) == state(start)
            operation(table)
            assert state(table) == state(end)
    assert allowed > 0 and state(table) == state(end)
