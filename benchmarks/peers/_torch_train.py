"""What `fastemb train` does on a Criteo-shaped file, in PyTorch.

Run as python -m benchmarks.peers._torch_train FILE STYLE THREADS FACTORS. Arrow reads the whole
file into memory on all cores and numbers the keys, so the training loop does no hashing.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ._click_log import CATEGORICAL, NUMERIC

_BATCH, _RATE, _EPSILON = 256, 0.05, 1e-10
Step = Callable[[Any, Any], None]


def _read(path: str) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the labels, each cell's row number, and the number of rows to make."""
    import pyarrow as pa
    import pyarrow.csv as csv

    names = [str(column) for column in range(1 + NUMERIC + CATEGORICAL)]
    kinds = [pa.int32()] * (1 + NUMERIC) + [pa.dictionary(pa.int32(), pa.string())] * CATEGORICAL
    columns = csv.read_csv(
        path,
        csv.ReadOptions(column_names=names, block_size=16 << 20),
        csv.ParseOptions(delimiter="\t"),
        csv.ConvertOptions(column_types=dict(zip(names, kinds, strict=True))),
    ).columns
    labels = columns.pop(0).to_numpy().astype(np.float32)
    ids, total = np.empty((len(columns), len(labels)), np.int32), 0
    for feature in range(len(ids)):
        column = columns.pop(0).combine_chunks()
        if feature < NUMERIC:
            values = column.fill_null(-2).to_numpy()  # the file holds nothing under -1
            buckets = np.log(np.maximum(values, 1), dtype=float) ** 2
            codes = np.where(values > 2, buckets.astype(np.int32) + 5, values + 2)
        else:
            codes = column.indices.to_numpy()
        ids[feature] = codes + total
        total += int(codes.max()) + 1
    return labels, ids.T, total


def _logits(rows: Any, bias: Any) -> Any:
    if rows.shape[2] == 1:
        return bias + rows.sum((1, 2))
    sums = rows.sum(1)
    return bias + sums[:, 0] + (sums * sums - (rows * rows).sum(1))[:, 1:].sum(1) / 2


def _with_autograd(table: Any, bias: Any) -> Step:
    """The usual way: sparse embedding gradients and torch.optim.Adagrad."""
    import torch
    from torch.nn import functional

    parameters = [table.requires_grad_(), bias.requires_grad_()]
    optimizer = torch.optim.Adagrad(parameters, _RATE, initial_accumulator_value=1, eps=_EPSILON)

    def step(ids: Any, labels: Any) -> None:
        optimizer.zero_grad()
        logits = _logits(functional.embedding(ids, table, sparse=True), bias)
        functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum").backward()
        optimizer.step()

    return step


def _by_hand(table: Any, bias: Any) -> Step:
    """No autograd, no optimizer object and no sorting: fastemb's algebra in tensor operations."""
    import torch
    from torch.nn import functional

    squares, bias_squares = torch.ones_like(table), torch.ones_like(bias)
    marks = torch.empty(len(table), dtype=torch.int64)

    @torch.no_grad()
    def step(ids: Any, labels: Any) -> None:
        # One occurrence of each key wins its mark, which finds the distinct keys without a sort.
        flat, places = ids.view(-1), torch.arange(ids.numel())
        winners = marks.scatter_(0, flat, places).index_select(0, flat)
        wins = winners == places
        distinct = flat.masked_select(wins)
        positions = wins.cumsum(0).sub_(1).index_select(0, winners).view_as(ids)

        rows = table.index_select(0, distinct)
        terms = rows.clone()
        terms[:, 0] -= rows[:, 1:].square().sum(1) / 2
        sums = functional.embedding_bag(positions, terms, mode="sum")
        errors = (bias + sums[:, 0] + sums[:, 1:].square().sum(1) / 2).sigmoid_().sub_(labels)
        sums[:, 0] = 1
        each = sums.mul_(errors[:, None]).T.repeat_interleave(ids.shape[1], 1)
        grads = torch.zeros(rows.shape[::-1]).scatter_add_(
            1, positions.view(1, -1).expand_as(each), each
        )
        grads = grads.T.contiguous()
        grads[:, 1:].addcmul_(grads[:, :1], rows[:, 1:], value=-1)

        accumulated = squares.index_select(0, distinct).addcmul_(grads, grads)
        squares.index_copy_(0, distinct, accumulated)
        rows.addcdiv_(grads, accumulated.sqrt_().add_(_EPSILON), value=-_RATE)
        table.index_copy_(0, distinct, rows)
        error = errors.sum()
        bias.addcdiv_(error, bias_squares.add_(error * error).sqrt() + _EPSILON, value=-_RATE)

    return step


STYLES = {"autograd": _with_autograd, "by-hand": _by_hand}


def _train(path: str, style: str, threads: int, factors: int) -> dict[str, float]:
    import torch

    torch.set_num_threads(threads)
    torch.manual_seed(0)
    torch.sparse.check_sparse_tensor_invariants.disable()
    labels, ids, size = _read(path)
    training = len(labels) * 4 // 5
    table, bias = torch.empty(size, 1 + factors).normal_(0, 0.01 * bool(factors)), torch.zeros(1)
    step = STYLES[style](table, bias)

    def ids_of(start: int, end: int) -> Any:
        return torch.from_numpy(ids[start:end].astype(np.int64, order="C"))

    started = time.perf_counter()
    for start in range(0, training, _BATCH):
        end = min(start + _BATCH, training)
        step(ids_of(start, end), torch.from_numpy(labels[start:end]))
    loop_seconds = time.perf_counter() - started

    seen = np.zeros(size, bool)
    for column in ids[:training].T:
        seen[column] = True
    with torch.no_grad():
        table.mul_(torch.from_numpy(seen)[:, None])
        batches = (ids_of(start, start + 1024) for start in range(training, len(labels), 1024))
        logits = torch.cat([_logits(torch.embedding(table, b), bias) for b in batches]).numpy()
    clicked = labels[training:] == 1
    others = np.sort(logits[~clicked])
    wins = sum(others.searchsorted(logits[clicked], side).mean() for side in ("left", "right")) / 2
    return {
        "auc": float(wins / len(others)),
        "log_loss": float(np.logaddexp(0, np.where(clicked, -logits, logits)).mean(dtype=float)),
        "keys": int(seen.sum()),
        "loop_seconds": loop_seconds,
    }


if __name__ == "__main__":
    print(json.dumps(_train(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))))
