"""The sides of the torchrec benchmark. torch is imported late, since asv imports every module."""

from typing import Any

import numpy as np

import fastemb

from .._data import scramble
from ._contender import Contender
from ._row_numbers import RowNumbers
from ._workload import EPSILON, INITIAL_ACCUMULATOR, LEARNING_RATE, Batch, Cell, Shape


class _OnJaggedTensors(Contender):
    """A module from a ``KeyedJaggedTensor`` to a ``KeyedTensor``, with one feature a table."""

    module: Any

    def __init__(self, shape: Shape) -> None:
        import torch
        import torchrec

        super().__init__(shape)
        self.torch, self.torchrec = torch, torchrec
        self.names = [f"table{number}" for number in range(shape.tables)]
        self.share = shape.rows // shape.tables
        self.configs = [
            torchrec.EmbeddingBagConfig(self.share, shape.dim, name, feature_names=[name])
            for name in self.names
        ]

    def rows_by_table(self) -> list[np.ndarray]:
        return np.split(np.arange(self.shape.rows), self.shape.tables)

    def ids_of(self, rows: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def prepare(self, batches: list[Batch], grads: np.ndarray, cell: Cell) -> None:
        tensor = self.torch.tensor
        self._values = [tensor(self.ids_of(batch.rows)) for batch in batches]
        self._offsets = tensor(batches[0].offsets).int()
        self._lengths = self._offsets.diff()
        by_sample = grads.reshape(self.shape.tables, -1, self.shape.dim).swapaxes(0, 1)
        self.output_grads = tensor(np.ascontiguousarray(by_sample)).flatten(1)

    def timed(self, batch: int) -> float:
        """Each step gets a new batch, as from a loader that has worked out all its offsets."""
        self.features = self._features(batch)
        return super().timed(batch)

    def _features(self, batch: int) -> Any:
        given = {"lengths": self._lengths, "offsets": self._offsets}
        return self.torchrec.KeyedJaggedTensor(self.names, self._values[batch], **given).sync()

    def pooled(self, batch: int) -> np.ndarray:
        with self.torch.no_grad():
            by_sample = self.module(self._features(batch)).values().numpy()
        by_table = by_sample.reshape(-1, self.shape.tables, self.shape.dim).swapaxes(0, 1)
        return by_table.reshape(-1, self.shape.dim)


class FusedTorchrec(_OnJaggedTensors):
    """What ``fuse_embedding_optimizer`` makes, with no bounds check, on int32 row numbers."""

    def __init__(self, shape: Shape, *, threads: int | None = None) -> None:
        super().__init__(shape)
        from fbgemm_gpu.split_table_batched_embeddings_ops_training import BoundsCheckMode
        from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

        self._threads = threads or self.torch.get_num_threads()
        settings = {
            "lr": LEARNING_RATE,
            "eps": EPSILON["adagrad"],
            "stochastic_rounding": False,
            "bounds_check_mode": BoundsCheckMode.NONE,
        }
        self.module = FusedEmbeddingBagCollection(self.configs, self.torch.optim.Adagrad, settings)
        tables = self.module._emb_modules[0]._emb_module
        self._weights = tables.weights_host.detach().numpy().reshape(shape.rows, shape.dim)
        for rows in self.rows_by_table():
            self._weights[rows] = shape.first_values(rows)
        tables.momentum1_host.detach().fill_(INITIAL_ACCUMULATOR)

    def ids_of(self, rows: np.ndarray) -> np.ndarray:
        return (rows % self.share).astype(np.int32)

    def burst(self, seconds: float, steps: int) -> float:
        threads = self.torch.get_num_threads()
        self.torch.set_num_threads(self._threads)
        try:
            return super().burst(seconds, steps)
        finally:
            self.torch.set_num_threads(threads)

    def step(self, batch: int) -> None:
        self.module(self.features).values().backward(self.output_grads)

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self._weights[rows]


class FusedTorchrecFromKeys(FusedTorchrec):
    """The same, given 64-bit keys."""

    def __init__(self, shape: Shape, *, threads: int | None = None) -> None:
        super().__init__(shape, threads=threads)
        self._row_numbers = RowNumbers(shape.rows, self.share)

    def prepare(self, batches: list[Batch], grads: np.ndarray, cell: Cell) -> None:
        super().prepare(batches, grads, cell)
        self._keys = [self._row_numbers.keys_of(batch.rows) for batch in batches]

    def step(self, batch: int) -> None:
        self.features.values().copy_(self._row_numbers(self._keys[batch]))
        super().step(batch)


class FastembBags(_OnJaggedTensors):
    """Our module on random 64-bit keys. `clips` adds torch's own clipping, which never bites."""

    def __init__(self, shape: Shape, *, clips: bool = False) -> None:
        from fastemb.torch import EmbeddingBagCollection, Optimizer

        super().__init__(shape)
        self.module = EmbeddingBagCollection(
            self.configs, optimizer=fastemb.optim.Adagrad(LEARNING_RATE)
        )
        self._tables = [bag.table for bag in self.module.embedding_bags.values()]
        for table, rows in zip(self._tables, self.rows_by_table(), strict=True):
            table.assign(scramble(rows), shape.first_values(rows))
        self._optimizer, self._clips = Optimizer(self.module), clips

    def ids_of(self, rows: np.ndarray) -> np.ndarray:
        return scramble(rows)

    def step(self, batch: int) -> None:
        self._optimizer.zero_grad()
        self.module(self.features).values().backward(self.output_grads)
        if self._clips:
            self.torch.nn.utils.clip_grad_norm_(self.module.parameters(), 1e30)
        self._optimizer.step()

    def read(self, rows: np.ndarray) -> np.ndarray:
        # A key lives in one table, and reads as zeros in the others.
        return sum(table.lookup(scramble(rows), missing="zeros") for table in self._tables)
