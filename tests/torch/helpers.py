"""Tables and their torch twins. Importing this skips a test file where torch is absent."""

import numpy as np
import pytest

from fastemb import Table, init, optim

torch = pytest.importorskip("torch")
ft = pytest.importorskip("fastemb.torch")

DIM, ROWS = 4, 30
SGD = optim.SGD(1.0)


def zero_table(optimizer=SGD, dim=1, **options):
    return Table(dim, optimizer=optimizer, initializer=init.Constant(0), **options)


def random_table(optimizer=SGD, **options):
    return Table(DIM, optimizer=optimizer, **options)


def as_key(rows):
    """Spread torch's row numbers over keys of both signs, far past 32 bits."""
    return (rows - ROWS // 2) * (2**58 + 1)


def weight_of(table):
    return torch.from_numpy(table.lookup(as_key(np.arange(ROWS))))


def column(table, keys):
    return table.lookup(keys)[:, 0].tolist()


def ids(*keys):
    return torch.tensor(keys, dtype=torch.int64)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)


def assert_same_state(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


class Handle:
    """Has an object's public attributes but not its class, as a Ray handle does. Logs the steps."""

    def __init__(self, inner):
        self._inner, self.calls = inner, []
        if hasattr(inner, "tables"):
            self.tables = {name: Handle(table) for name, table in inner.tables.items()}

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def lookup(self, batch):
        self.rows = self._inner.lookup(batch)
        return self.rows

    def apply_gradients(self, batch, grads, *, learning_rate=None):
        self.calls.append((batch, grads))
        self._inner.apply_gradients(batch, grads, learning_rate=learning_rate)
