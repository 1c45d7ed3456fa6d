"""Plain timings of each operation, to follow from commit to commit."""

import numpy as np

import fastemb

from ._data import DISTRIBUTIONS, gradients
from ._steps import (
    KEYS,
    ROWS,
    Benchmark,
    Steps,
    filled_table,
    key_batches,
    new_table,
    resident_batches,
    shared_table,
    sweep,
)

OPTIMIZERS = (
    *("Adam", "SGD", "Momentum", "Adagrad", "RowwiseAdagrad", "AdamW", "FTRL", "RMSProp"),
    *("Adadelta", "ProximalAdagrad", "AdagradMomentum", "ProximalYogi"),
)


class Lookup(Benchmark):
    params = (sweep(16, 64, 128), sweep(*DISTRIBUTIONS))
    param_names = ("dim", "keys")

    def setup(self, dim: int, keys: str) -> None:
        self.steps = Steps(shared_table(dim), resident_batches(keys))
        self.time_resident_keys(dim, keys)
        self.time_unseen_keys(dim, keys)

    def time_resident_keys(self, dim: int, keys: str) -> None:
        self.steps.table.lookup(self.steps.next_ids())

    def time_unseen_keys(self, dim: int, keys: str) -> None:
        self.steps.table.lookup(~self.steps.next_ids())


class Update(Benchmark):
    params = (sweep(*OPTIMIZERS), sweep(16, 128))
    param_names = ("optimizer", "dim")

    def setup(self, optimizer: str, dim: int) -> None:
        self.steps = Steps(shared_table(dim, optimizer), resident_batches("zipf"))
        self.time_apply_gradients(optimizer, dim)

    def time_apply_gradients(self, optimizer: str, dim: int) -> None:
        self.steps.update(self.steps.next_ids())


class Pooling(Benchmark):
    """Bags of 16 keys on average, with ragged lengths."""

    params = (sweep("sqrtn", "mean", "sum"), sweep(True, False))
    param_names = ("combiner", "weighted")

    def setup(self, combiner: str, weighted: bool) -> None:
        rng = np.random.default_rng(0)
        offsets = np.concatenate([[0], np.sort(rng.integers(0, KEYS, KEYS // 16 - 1)), [KEYS]])
        weights = rng.uniform(0.5, 2, KEYS).astype(np.float32) if weighted else None
        bags = [
            fastemb.Bags(keys, offsets, weights=weights, combiner=combiner)
            for keys in resident_batches("zipf")
        ]
        self.steps = Steps(shared_table(64), bags)
        self.steps()

    def time_lookup(self, combiner: str, weighted: bool) -> None:
        self.steps.table.lookup(self.steps.next_ids())

    def time_apply_gradients(self, combiner: str, weighted: bool) -> None:
        self.steps.update(self.steps.next_ids())


class _OneShot(Benchmark):
    """Work that uses its table up, so every sample needs its own `setup`."""

    number = 1
    warmup_time = 0
    repeat = 5


class Insert(_OneShot):
    params = (sweep(16, 128), sweep(True, False))
    param_names = ("dim", "grows")

    def setup(self, dim: int, grows: bool) -> None:
        self.batches, self.grads = list(key_batches(ROWS)), gradients(KEYS, dim)
        self.table = new_table(dim)
        self.time_new_keys(dim, grows)  # compiles
        self.table = new_table(dim, capacity=None if grows else ROWS)

    def time_new_keys(self, dim: int, grows: bool) -> None:
        for keys in self.batches:
            self.table.apply_gradients(keys, self.grads[: len(keys)])


class Remove(_OneShot):
    def setup(self) -> None:
        self.table = filled_table(16)
        first, *self.batches = key_batches(ROWS)
        self.table.remove(first)  # compiles

    def time_remove(self) -> None:
        for keys in self.batches:
            self.table.remove(keys)
