"""A table's gradient between ``backward()`` and ``step()``."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from fastemb import Bags, FastembError, Table
from fastemb._checks import Float32s, Int64s
from fastemb._engine.backend import InProcess
from fastemb._grouping.distinct import Grouper, Sums
from fastemb._memory.buffers import Buffers
from fastemb._records.batch import Batch, Gradients
from fastemb._tables.inputs import as_gradients

OwnIds: TypeAlias = Int64s | Bags | Batch  # whose keys no caller can reach

buffers = Buffers()
_grouper = Grouper()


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
        count_users = getattr(torch._C, "_storage_Use_Count", None)  # not in every build
        if count_users is None or count_users(storage._cdata) > own_users:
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


class Part(NamedTuple):
    """The gradient of one feature in one forward call."""

    order: tuple[int, int]  # the feature's place among those of its table, then the call's number
    ids: OwnIds  # 1-D, unless bags
    output: OutputGradient
    columns: slice | None  # this feature's share of an output that has several
    factor: float = 1.0

    def grads(self, dim: int) -> Float32s:
        array = self.output.array()
        array = array.reshape(-1, dim) if self.columns is None else array[:, self.columns]
        return array if self.factor == 1 else _times(array, self.factor)

    def for_engine(self, dim: int) -> Gradients:
        return as_gradients("ids", self.ids, "grads", self.grads(dim), dim)


def _times(grads: Float32s, factor: float) -> Float32s:
    with np.errstate(all="ignore"):  # the step names a key whose gradient is not finite
        return np.multiply(grads, np.float32(factor), out=buffers.empty(grads.shape, np.float32))


def in_order(parts: list[Part]) -> list[Part]:
    """Backward passes deliver parts last first, but some optimizers apply them one by one."""
    return parts if len(parts) == 1 else sorted(parts, key=lambda part: part.order)


def sum_parts(parts: list[Part], dim: int) -> Sums:
    return _grouper.sum_by_key([part.for_engine(dim) for part in in_order(parts)], dim)


def sums_for_engine(sums: Sums, dim: int) -> Gradients:
    """The engine takes these as already checked for NaN."""
    return Gradients("grads", Batch(sums.keys, sums.keys.shape), sums.grads, dim, sums.occurrences)


def merge_sums(terms: Sequence[Sums], dim: int) -> Sums:
    """Add gradients in the order of `terms`, and their occurrences."""
    if len(terms) == 1:
        return terms[0]
    return _grouper.sum_by_key([sums_for_engine(term, dim) for term in terms], dim)


def scale_sums(sums: Sums, factor: float) -> Sums:
    return sums._replace(grads=_times(sums.grads, factor))


class Gradient:
    """What backward passes have left for one table.

    Parts are kept as they came, since policies count occurrences and some optimizers apply them
    one by one. `exchanged` is what the ranks of a ``DistributedDataParallel`` have averaged.
    """

    def __init__(self, table: Any) -> None:
        self.table, self.dim = table, table.dim
        self.is_local = isinstance(table, Table) and isinstance(table._backend, InProcess)
        self.parts: list[Part] = []
        self.exchanged: Sums | None = None
        self.summed: Sums | None = None  # all of the above, once something has needed that
        self.has_stepper = False
        self.unstepped_passes: set[int] = set()

    def is_empty(self) -> bool:
        return not self.parts and self.exchanged is None

    def add(self, part: Part) -> None:
        self.parts.append(part)
        self.summed = None

    def clear(self) -> None:
        self.parts, self.exchanged, self.summed = [], None, None

    def scale(self, factor: float) -> None:
        self.parts = [part._replace(factor=part.factor * factor) for part in self.parts]
        self.exchanged = self.exchanged and scale_sums(self.exchanged, factor)
        self.summed = self.summed and scale_sums(self.summed, factor)

    def sums(self) -> Sums:
        if self.summed is not None:
            return self.summed
        terms = [] if self.exchanged is None else [self.exchanged]
        if self.parts or not terms:
            terms.append(sum_parts(self.parts, self.dim))
        return merge_sums(terms, self.dim)

    def settle(self) -> None:
        """Take in what torch's tools have done to the gradient. They reach only a stand-in's."""

    def mark_stepped(self) -> None:
        self.clear()
        self.unstepped_passes.clear()
