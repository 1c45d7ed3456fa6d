"""Gradients between ``backward()`` and ``step()``."""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
import torch

from fastemb import Bags, FastembError
from fastemb._checks import Float32s, Int64s

OwnIds: TypeAlias = Int64s | Bags  # whose keys no caller can reach


class Pending:
    """The gradient of one feature in one forward call. `order` numbers the calls."""

    __slots__ = ("_grad", "_version", "ids", "order")

    def __init__(self, order: int, ids: OwnIds, grad: torch.Tensor) -> None:
        self.order, self.ids = order, ids
        self._keep(grad.detach().contiguous() if grad.requires_grad else grad.contiguous())

    def _keep(self, grad: torch.Tensor) -> None:
        self._grad, self._version = grad, _version_of(grad)

    def unshare(self) -> None:
        """Copy the gradient if autograd also gave its memory to, say, a parameter's ``.grad``."""
        grad = self._grad
        storage = grad.untyped_storage()
        own_users = 2 if grad._base is None else 3  # `storage`, `grad` and its base
        if torch._C._storage_Use_Count(storage._cdata) > own_users:
            self._keep(grad.clone())

    def scale(self, factor: float) -> None:
        self._keep(self.grad * factor)

    @property
    def grad(self) -> torch.Tensor:
        if _version_of(self._grad) != self._version:
            raise FastembError(
                "a gradient was changed in place between backward() and step(); fastemb keeps "
                "the tensor that backward() was given, so pass it a clone"
            )
        return self._grad


def _version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def join(pending: Iterable[Pending], dim: int) -> tuple[OwnIds, Float32s]:
    """Return the arguments of one `apply_gradients` call, in the order of the forward calls.

    Nothing is summed, since policies count occurrences and some optimizers apply them one by one.
    """
    parts = sorted(pending, key=lambda part: part.order)
    grads = [part.grad.numpy().reshape(-1, dim) for part in parts]
    if not parts:
        return np.empty(0, np.int64), np.empty((0, dim), np.float32)
    ids = [part.ids if isinstance(part.ids, Bags) else part.ids.reshape(-1) for part in parts]
    if len(parts) == 1:
        return ids[0], grads[0]
    return _join_ids(ids), np.concatenate(grads)


def _join_ids(parts: list[OwnIds]) -> OwnIds:
    keys = np.concatenate([part.keys if isinstance(part, Bags) else part for part in parts])
    combiners = {part.combiner for part in parts if isinstance(part, Bags)}
    if not combiners:
        return keys
    combiner = combiners.pop() if len(combiners) == 1 else "sum"
    all_bags = [_as_bags(part, combiner) for part in parts]
    weights = None
    if any(bags.weights is not None for bags in all_bags):
        weights = np.concatenate([_weights_of(bags) for bags in all_bags])
    lengths = np.concatenate([np.diff(bags.offsets) for bags in all_bags])
    return Bags.from_lengths(keys, lengths, weights=weights, combiner=combiner)  # type: ignore[arg-type]


def _as_bags(ids: OwnIds, combiner: str) -> Bags:
    """Return bags that mean the same as `ids` when pooled by `combiner`."""
    if not isinstance(ids, Bags):
        return Bags(ids, np.arange(len(ids) + 1))
    if ids.combiner == combiner:
        return ids
    return Bags(ids.keys, ids.offsets, weights=shares(ids, torch.tensor(_weights_of(ids))))


def _weights_of(bags: Bags) -> Float32s:
    return np.ones(len(bags.keys), np.float32) if bags.weights is None else bags.weights


def shares(bags: Bags, weights: torch.Tensor) -> torch.Tensor:
    """Divide each key's weight by its bag's divisor, differentiably."""
    if bags.combiner == "sum":
        return weights
    bag_of = torch.from_numpy(np.repeat(np.arange(len(bags)), np.diff(bags.offsets)))
    wide = weights.double()  # squares of float32 weights may overflow or vanish
    terms = wide if bags.combiner == "mean" else wide.square()
    totals = wide.new_zeros(len(bags)).index_add(0, bag_of, terms)
    is_void = totals == 0
    totals = totals.masked_fill(is_void, 1)
    divisors = totals if bags.combiner == "mean" else totals.sqrt()
    return (wide / divisors[bag_of]).masked_fill(is_void[bag_of], 0).to(weights.dtype)
