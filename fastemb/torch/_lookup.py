"""A module's lookup as one autograd node, or under `torch.compile` as two opaque operators."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastemb._checks import Float32s, Int64s, as_keys
from fastemb.torch._compiler import outside_graphs, profiler_range, refuse_tracers
from fastemb.torch._internals import after_backward, is_differentiating_every_leaf, will_run_node
from fastemb.torch._parts import FeatureGradient, OutputGradient, buffers
from fastemb.torch._stand_in import SHAPE

Inputs = Sequence[Tensor | None]

_calls = itertools.count()
_handles = itertools.count()
_readers: weakref.WeakValueDictionary[int, "LookupModule"] = weakref.WeakValueDictionary()


class Read(NamedTuple):
    """The ids of one feature, and where its rows go among a call's outputs."""

    module: Any  # a `TableModule`
    feature: str
    ids: Any
    output: int = 0
    columns: slice | None = None
    missing: Any = None  # in place of the module's


class LookupModule(torch.nn.Module):
    """A module that looks up rows.

    An operator takes only tensors and numbers, so a call is described by its `inputs` and a
    `form`, whose meaning is the subclass's own, and the module is found by `_handle`.
    """

    def _take_handle(self) -> None:
        _readers[number := next(_handles)] = self
        with torch.inference_mode(False):  # as a tensor, it makes no graph specific to this module
            self._handle = torch.tensor(number, device="cpu")

    def _plan(self, form: Sequence[int], inputs: Inputs) -> list[Read]:
        """Check the inputs and turn them into ids of our own."""
        raise NotImplementedError

    def _fetch(self, reads: list[Read]) -> list[Float32s]:
        """Return the call's outputs."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_handle"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._take_handle()


def own_keys(name: str, ids: Any) -> Int64s:
    """Return a copy, since the caller may refill its tensor before the step."""
    keys = as_keys(name, ids)
    own = buffers.empty(keys.shape, np.int64)
    own[...] = keys
    return own


def as_key_tensor(name: str, ids: Any) -> Tensor:
    refuse_tracers(ids)
    return ids if isinstance(ids, Tensor) else _copy_to_tensor(name, ids)


@outside_graphs
def _copy_to_tensor(name: str, ids: Any) -> Tensor:
    return torch.from_numpy(own_keys(name, ids))


@outside_graphs
def look_up(reader: LookupModule, form: Sequence[int], inputs: Inputs) -> Sequence[Tensor]:
    """Return a call's outputs in float32, tracking the gradients of the tables that train."""
    return look_up_planned(reader, reader._plan(form, inputs))


def look_up_planned(reader: LookupModule, reads: list[Read]) -> Sequence[Tensor]:
    rows = _fetch(reader, reads)
    if torch.is_grad_enabled():
        anchors = [read.module._stand_in_to_train(read.feature) for read in reads]
        tracked = [read for read, anchor in zip(reads, anchors, strict=True) if anchor is not None]
        if tracked:
            return _Collect.apply(tracked, rows, *(a for a in anchors if a is not None))
    return [_as_tensor(array) for array in rows]


def _fetch(reader: LookupModule, reads: list[Read]) -> list[Float32s]:
    for read in reads:
        read.module._refuse_lost_writes(read.feature)
    with profiler_range("fastemb.lookup"):
        return reader._fetch(reads)


def _as_tensor(rows: Float32s) -> Tensor:
    return torch.from_numpy(rows if rows.flags.writeable else rows.copy())


class _Collect(torch.autograd.Function):
    """Wraps the rows that a module looked up, and hands it their gradients."""

    @staticmethod
    def forward(
        ctx: Any, reads: list[Read], rows: list[Float32s], *anchors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.call, ctx.reads = next(_calls), reads
        outputs, tracked = tuple(map(_as_tensor, rows)), {read.output for read in reads}
        ctx.mark_non_differentiable(*(o for n, o in enumerate(outputs) if n not in tracked))
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, ...]:
        reads = ctx.reads
        if not is_differentiating_every_leaf():
            nodes = [node for node, _ in ctx.next_functions]
            reads = [read for read, node in zip(reads, nodes, strict=True) if will_run_node(node)]
        outputs = [None if grad is None else OutputGradient(grad) for grad in grads]
        _deliver(ctx.call, reads, outputs)

        def unshare() -> None:
            for output in filter(None, outputs):
                output.unshare()

        # Only when the whole pass has ended is it known who else holds these tensors.
        after_backward(unshare)
        return (None,) * (2 + len(ctx.reads))


def _deliver(call: int, reads: list[Read], outputs: Sequence[OutputGradient | None]) -> None:
    gradients = [read.module._gradient_of(read.feature) for read in reads]
    for (module, feature, ids, place, columns, _), gradient in zip(reads, gradients, strict=True):
        if (output := outputs[place]) is not None:
            flat = ids.reshape(-1) if isinstance(ids, np.ndarray) else ids
            part = FeatureGradient((module._places[feature], call), flat, output, columns)
            gradient.add(part, gradients)


def look_up_in_graph(
    reader: LookupModule,
    form: Sequence[int],
    inputs: Inputs,
    anchors: Sequence[Tensor | None],
    shapes: Sequence[tuple[int, int]],
) -> Sequence[Tensor]:
    """As `look_up`, for `torch.compile`, which must be told the outputs' 2-D `shapes`."""
    sizes = [size for shape in shapes for size in shape]
    present = [anchor for anchor in anchors if anchor is not None]
    *outputs, _ = _lookup_operator(reader._handle, list(form), list(inputs), present, sizes)
    return outputs


@torch.library.custom_op("fastemb::lookup", mutates_args=())
def _lookup_operator(
    handle: Tensor,
    form: list[int],
    inputs: list[Tensor | None],
    anchors: list[Tensor],
    sizes: list[int],
) -> list[Tensor]:
    """Return the outputs, and then the number of the call."""
    reader = _readers[int(handle)]
    rows = _fetch(reader, reader._plan(form, inputs))
    shapes = zip(sizes[::2], sizes[1::2], strict=True)
    outputs = [_as_tensor(array.reshape(shape)) for array, shape in zip(rows, shapes, strict=True)]
    return [*outputs, torch.tensor(next(_calls), device="cpu")]


@_lookup_operator.register_fake
def _(handle: Tensor, form: Any, inputs: Any, anchors: Any, sizes: list[int]) -> list[Tensor]:
    shapes = zip(sizes[::2], sizes[1::2], strict=True)
    outputs = [handle.new_empty(shape, dtype=torch.float32) for shape in shapes]
    return [*outputs, torch.empty_like(handle)]


@torch.library.custom_op("fastemb::collect", mutates_args=())
def _collect_operator(
    handle: Tensor,
    form: list[int],
    inputs: list[Tensor | None],
    grads: list[Tensor],
    call: Tensor,
    place_in_graph: int,
) -> Tensor:
    """Return a gradient for the anchors, without which the compiler would drop this call.

    `place_in_graph` stops it from merging two calls whose other arguments are the same.
    """
    reads = _readers[int(handle)]._plan(form, inputs)
    tracked = [read for read in reads if read.module._stand_in_to_train(read.feature) is not None]
    # The compiler reuses its buffers.
    _deliver(int(call), tracked, [OutputGradient(grad.clone()) for grad in grads])
    return handle.new_zeros(SHAPE, dtype=torch.float32)


@_collect_operator.register_fake
def _(handle: Tensor, *_: Any) -> Tensor:
    return handle.new_empty(SHAPE, dtype=torch.float32)


def _remember_inputs(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    handle, ctx.form, tensors, anchors, _ = inputs
    ctx.save_for_backward(handle, output[-1], *tensors)
    ctx.anchors = len(anchors)


_places_in_graphs = itertools.count()


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    handle, call, *inputs = ctx.saved_tensors
    zeros = _collect_operator(handle, ctx.form, inputs, grads[:-1], call, next(_places_in_graphs))
    needs = ctx.needs_input_grad
    no_grads = [[None] * len(need) if isinstance(need, list) else None for need in needs]
    return (*no_grads[:3], [zeros.clone() for _ in range(ctx.anchors)], no_grads[4])


_lookup_operator.register_autograd(_differentiate, setup_context=_remember_inputs)
