"""FBGEMM and PyTorch. Both are handed row numbers, unless they are to start `from_keys`."""

import numpy as np

from ._contender import Contender
from ._row_numbers import RowNumbers
from ._workload import EPSILON, INITIAL_ACCUMULATOR, LEARNING_RATE, Batch, Cell, Shape


class _OnTorch(Contender):
    """Holds `weights`, a ``(rows, dim)`` view of the library's own storage."""

    weights: np.ndarray

    def __init__(self, shape: Shape, share: int, *, train: bool, from_keys: bool) -> None:
        import torch

        super().__init__(shape, train=train)
        self.torch, self._share = torch, share  # rows in each of the library's tables
        self._row_numbers = RowNumbers(shape.rows, share) if from_keys else None

    def keep_inputs(self, batches: list[Batch]) -> None:
        mapping = self._row_numbers
        ids = [mapping.keys_of(b.rows) if mapping else b.rows % self._share for b in batches]
        self._inputs = [
            (self.tensor(own), self.tensor(b.offsets)) for own, b in zip(ids, batches, strict=True)
        ]

    def inputs(self, batch: int) -> tuple[object, object]:
        ids, offsets = self._inputs[batch]
        return self._row_numbers(ids) if self._row_numbers else ids, offsets

    def fill(self) -> None:
        for rows in self.chunks():
            self.weights[rows[0] : rows[-1] + 1] = self.shape.first_values(rows)

    def tensor(self, array: np.ndarray) -> object:
        """Copy to torch's allocator, which aligns and asks for huge pages."""
        return self.torch.from_numpy(np.ascontiguousarray(array)).clone()

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self.weights[rows]


class Fbgemm(_OnTorch):
    """FBGEMM's table-batched embedding bags, with the optimizer fused and no bounds check.

    Only its row-wise Adagrad updates in parallel; pooled Adagrad and SGD just sort so. Several
    small tables are sometimes faster, so `split` cuts one into several. Each bag must then stay
    within one: the same keys are dealt into the same number of bags, table by table.
    """

    def __init__(
        self,
        shape: Shape,
        *,
        train: bool = True,
        split: int = 1,
        threads: int | None = None,
        from_keys: bool = False,
    ) -> None:
        self._split, self._tables = split, split * shape.tables
        super().__init__(shape, shape.rows // self._tables, train=train, from_keys=from_keys)
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        self._threads = threads or self.torch.get_num_threads()
        optimizer = {
            "sgd": ops.OptimType.EXACT_SGD,
            "adagrad": ops.OptimType.EXACT_ADAGRAD,
            "rowwise": ops.OptimType.EXACT_ROWWISE_ADAGRAD,
        }[shape.optimizer if train else "sgd"]
        table = self._share, shape.dim, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU
        self._module = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [table] * self._tables,
            optimizer=optimizer,
            learning_rate=LEARNING_RATE,
            eps=EPSILON[shape.optimizer],
            stochastic_rounding=False,
            bounds_check_mode=ops.BoundsCheckMode.NONE,
        )
        self.weights = self._module.weights_host.detach().numpy().reshape(shape.rows, shape.dim)
        self.fill()
        if optimizer == ops.OptimType.EXACT_ADAGRAD:
            self._module.momentum1_host.detach().fill_(INITIAL_ACCUMULATOR)

    def arrange(self, batch: Batch) -> Batch:
        if self._split == 1:
            return batch
        tables = (batch.rows // self._share).astype(np.uint8)
        edges = np.concatenate([[0], np.cumsum(np.bincount(tables, minlength=self._tables))])
        places = np.linspace(0, self._tables, len(batch.offsets))
        offsets = np.interp(places, np.arange(self._tables + 1), edges).round().astype(np.int64)
        return Batch(batch.rows[np.argsort(tables, kind="stable")], offsets)

    def prepare(self, batches: list[Batch], grads: np.ndarray, cell: Cell) -> None:
        self.keep_inputs(batches)
        by_sample = grads.reshape(self._tables, -1, self.shape.dim).swapaxes(0, 1)
        self._output_grads = self.tensor(by_sample).flatten(1)

    def burst(self, seconds: float, steps: int) -> float:
        threads = self.torch.get_num_threads()
        self.torch.set_num_threads(self._threads)
        try:
            return super().burst(seconds, steps)
        finally:
            self.torch.set_num_threads(threads)

    def forward(self, batch: int) -> object:
        with self.torch.no_grad():
            return self._module(*self.inputs(batch))

    def step(self, batch: int) -> None:
        self._module(*self.inputs(batch)).backward(self._output_grads)

    def pooled(self, batch: int) -> np.ndarray:
        by_sample = super().pooled(batch).reshape(-1, self._tables, self.shape.dim)
        return by_sample.swapaxes(0, 1).reshape(-1, self.shape.dim)


class Pytorch(_OnTorch):
    """``EmbeddingBag(sparse=True)`` with ``Adagrad`` or ``SparseAdam``."""

    def __init__(self, shape: Shape, *, from_keys: bool = False) -> None:
        super().__init__(shape, shape.rows, train=True, from_keys=from_keys)
        torch = self.torch
        torch.sparse.check_sparse_tensor_invariants.disable()
        weight = torch.empty(shape.rows, shape.dim)
        self.weights = weight.numpy()
        self.fill()
        self._module = torch.nn.EmbeddingBag.from_pretrained(
            weight, freeze=False, mode="sum", sparse=True, include_last_offset=True
        )
        settings = {"lr": LEARNING_RATE, "eps": EPSILON[shape.optimizer]}
        if shape.optimizer == "adam":
            self._optimizer = torch.optim.SparseAdam(self._module.parameters(), **settings)
        else:
            self._optimizer = torch.optim.Adagrad(
                self._module.parameters(), initial_accumulator_value=INITIAL_ACCUMULATOR, **settings
            )

    def prepare(self, batches: list[Batch], grads: np.ndarray, cell: Cell) -> None:
        self.keep_inputs(batches)
        self._output_grads = self.tensor(grads)

    def forward(self, batch: int) -> object:
        with self.torch.no_grad():
            return self._module(*self.inputs(batch))

    def step(self, batch: int) -> None:
        self._module(*self.inputs(batch)).backward(self._output_grads)
        self._optimizer.step()
        self._optimizer.zero_grad()
