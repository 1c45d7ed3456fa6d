"""The gradients that backward passes deliver, and their sums by key."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from fastemb import Bags, FastembError
from fastemb._checks import Float32s, Int64s
from fastemb._door.tables import Batch, Buffers, Gradients, Sums, as_batch, sum_by_key
from fastemb.torch._internals import count_storage_users

OwnIds: TypeAlias = Int64s | Bags | Batch  # whose keys no caller can reach

buffers = Buffers()


class OutputGradient:
    """The tensor that autograd gave for one output of a module, kept without a copy."""

    __slots__ = ("_array", "_tensor", "_version")

    def __init__(self, grad: torch.Tensor) -> None:
        grad = grad.to_dense() if grad.is_sparse else grad
        self._keep((grad.detach() if grad.requires_grad else grad).contiguous())

    def _keep(self, tensor: torch.Tensor) -> None:
        self._tensor, self._version = tensor, _version_of(tensor)
        self._array: Float32s | None = None

    def unshare(self) -> None:
        """Copy the tensor if autograd also gave its memory to, say, a parameter's ``.grad``."""
        tensor = self._tensor
        storage = tensor.untyped_storage()
        own_users = 2 if tensor._base is None else 3  # `storage`, `tensor` and its base
        if count_storage_users(storage._cdata) > own_users:
            self._keep(tensor.clone())

    def array(self) -> Float32s:
        if _version_of(self._tensor) != self._version:
            raise FastembError(
                "a gradient was changed in place between backward() and step(); fastemb keeps "
                "the tensor that backward() was given, so pass it a clone"
            )
        if self._array is None:
            self._array = self._tensor.numpy()
        return self._array


def _version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class FeatureGradient(NamedTuple):
    """The gradient of one feature in one forward call."""

    order: tuple[int, int]  # the feature's place among those of its table, then the call's number
    ids: OwnIds  # 1-D, unless bags
    output: OutputGradient
    columns: slice | None  # this feature's share of an output that has several
    factor: float = 1.0

    def for_engine(self, dim: int) -> Gradients:
        array = self.output.array()
        if self.columns is None:
            array, pitch = array.reshape(-1, dim), dim
        else:
            array, pitch = array[:, self.columns], array.shape[1]
        if self.factor != 1:
            array, pitch = _times(array, self.factor), dim
        batch = as_batch("ids", self.ids)
        assert array.shape == (*batch.shape, dim) and array.itemsize == 4  # autograd sees to that
        return Gradients("grads", batch, array, pitch)


def _times(grads: Float32s, factor: float) -> Float32s:
    with np.errstate(all="ignore"):  # the step names a key whose gradient is not finite
        return np.multiply(grads, np.float32(factor), out=buffers.empty(grads.shape, np.float32))


def in_order(parts: list[FeatureGradient]) -> list[FeatureGradient]:
    """Backward passes deliver parts last first, but some optimizers apply them one by one."""
    return parts if len(parts) == 1 else sorted(parts, key=lambda part: part.order)


def sum_parts(tables: Sequence[tuple[list[FeatureGradient], int]]) -> list[Sums]:
    """Sum each table's (parts, dim), in one call."""
    return sum_by_key(
        [([p.for_engine(dim) for p in in_order(parts)], dim) for parts, dim in tables]
    )


def scale_sums(sums: Sums, factor: float) -> Sums:
    return sums._replace(grads=_times(sums.grads, factor))
