"""fastemb, through its public API."""

import time

import numpy as np

import fastemb

from .._data import scramble
from ._contender import Contender
from ._workload import LEARNING_RATE, Batch, Cell, Shape

_OPTIMIZERS = {"sgd": "SGD", "adagrad": "Adagrad", "rowwise": "RowwiseAdagrad", "adam": "Adam"}


def _new_table(shape: Shape, **options: int) -> "fastemb.Table":
    optimizer = getattr(fastemb.optim, _OPTIMIZERS[shape.optimizer])(LEARNING_RATE)
    return fastemb.Table(shape.dim, optimizer=optimizer, **options)


class Fastemb(Contender):
    """One table with default options, on random 64-bit keys."""

    def __init__(self, shape: Shape, *, train: bool = True, **options: bool) -> None:
        super().__init__(shape, train=train)
        self.table = _new_table(shape, **options)
        for rows in self.chunks():
            self.table.assign(scramble(rows), shape.first_values(rows))

    def prepare(self, batches: list[Batch], grads: np.ndarray, cell: Cell) -> None:
        self.keys = [scramble(batch.rows) for batch in batches]
        self.offsets = batches[0].offsets if cell.bag > 1 else None
        self.grads = grads

    def _ids(self, batch: int) -> "np.ndarray | fastemb.Bags":
        # A user builds Bags for every batch, so their checks are timed.
        keys = self.keys[batch]
        return keys if self.offsets is None else fastemb.Bags(keys, self.offsets)

    def forward(self, batch: int) -> np.ndarray:
        return self.table.lookup(self._ids(batch))

    def step(self, batch: int) -> None:
        ids = self._ids(batch)
        self.table.lookup(ids)
        self.table.apply_gradients(ids, self.grads)

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self.table.lookup(scramble(rows), missing="error")


class FastembInTorchLoop(Fastemb):
    """The same, feeding a network that torch trains on all cores. Only the two verbs are timed."""

    features = 32

    def __init__(self, shape: Shape) -> None:
        import torch

        super().__init__(shape)
        self._torch = torch
        torch.manual_seed(0)
        layers = torch.nn.Linear(self.features * shape.dim, 256), torch.nn.Linear(256, 1)
        self._network = torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1])
        self._optimizer = torch.optim.Adam(self._network.parameters())
        self._labels = torch.rand(shape.keys // self.features, 1).round()

    def timed(self, batch: int) -> float:
        start = time.perf_counter()
        rows = self.table.lookup(self.keys[batch])
        looked_up = time.perf_counter()
        inputs = self._torch.from_numpy(rows).requires_grad_()
        logits = self._network(inputs.view(len(self._labels), -1))
        loss = self._torch.nn.functional.binary_cross_entropy_with_logits(logits, self._labels)
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()
        grads = inputs.grad.numpy()
        resumed = time.perf_counter()
        self.table.apply_gradients(self.keys[batch], grads)
        return looked_up - start + time.perf_counter() - resumed

    def check(self) -> None:
        # The gradients are the network's own, which the plain model does not know.
        rows = self._batches[0].rows[:256]
        values = self.read(rows)
        if not np.isfinite(values).all() or np.array_equal(values, self.shape.first_values(rows)):
            raise AssertionError("the torch loop did not train the table")


class FastembCollection(Contender):
    """A `Collection` with one feature a table."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        tables = {f"table{t}": _new_table(shape, seed=t) for t in range(shape.tables)}
        for table, rows in zip(tables.values(), self._split(np.arange(shape.rows)), strict=True):
            table.assign(scramble(rows), shape.first_values(rows))
        self._tables = tables
        self._collection = fastemb.Collection(tables)

    def _split(self, array: np.ndarray) -> list[np.ndarray]:
        return np.split(array, self.shape.tables)

    def _by_name(self, array: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(self._tables, self._split(array), strict=True))

    def prepare(self, batches: list[Batch], grads: np.ndarray, cell: Cell) -> None:
        self._ids = [self._by_name(scramble(batch.rows)) for batch in batches]
        self._named_grads = self._by_name(grads)

    def forward(self, batch: int) -> dict[str, np.ndarray]:
        return self._collection.lookup(self._ids[batch])

    def step(self, batch: int) -> None:
        self._collection.lookup(self._ids[batch])
        self._collection.apply_gradients(self._ids[batch], self._named_grads)

    def pooled(self, batch: int) -> np.ndarray:
        return np.concatenate(list(self.forward(batch).values()))

    def read(self, rows: np.ndarray) -> np.ndarray:
        # A key lives in one table, and reads as zeros in the others.
        return sum(table.lookup(scramble(rows), missing="zeros") for table in self._tables.values())
