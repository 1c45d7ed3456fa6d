"""Local tables under ``DistributedDataParallel``: a copy on each rank, all with the same bits."""

import functools
import math
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from fastemb import FastembError, Table
from fastemb._door import tables as door
from fastemb._door.flat_form import yield_seed
from fastemb._door.tables import merge_sums
from fastemb.torch import _state
from fastemb.torch._compiler import outside_graphs, profiler_range
from fastemb.torch._gradient import Gradient, is_local
from fastemb.torch._internals import after_backward, as_plain_tensors
from fastemb.torch._parts import Sums, scale_sums, sum_parts
from fastemb.torch._stand_in import StandIn

_KEYS_AT_ONCE = 2**16
_NO_GRADIENT = -1


@functools.cache
def watch_wrappers(tables_of: Callable[[torch.nn.Module], list[tuple[str, Table]]]) -> None:
    """Torch tells a model nothing when it is wrapped, so every new submodule has to be seen."""

    def on_new_submodule(parent: Any, name: str, model: Any) -> None:
        is_wrapping = name == "module" and isinstance(parent, DistributedDataParallel)
        if is_wrapping and (tables := tables_of(model)):
            for table_name, table in tables:
                if is_local(table):
                    _copy_rank_0(table_name, table, parent.process_group)
            parent.forward = _Exchange(parent, model)  # a hook would miss a call of forward()

    torch.nn.modules.module.register_module_module_registration_hook(on_new_submodule)


def _copy_rank_0(name: str, table: Table, group: Any) -> None:
    if table.optimizer is not None and not table.optimizer.use_gradient_accumulation:
        raise FastembError(
            f"the table {name!r} has use_gradient_accumulation=False, but ranks exchange only the "
            "sum of a key's gradients"
        )
    yield_seed(table, _from_each_rank(table.seed, group)[0])
    settings, is_read_only = _settings_of(table), door.is_read_only(table)
    if is_read_only:
        settings["content, which is read-only,"] = str(_checksum_of_rows(table))
    ranks = _from_each_rank(settings, group)
    for rank, own in enumerate(ranks):
        if differing := [key for key in own | ranks[0] if own.get(key) != ranks[0].get(key)]:
            raise FastembError(
                f"the table {name!r} must be the same on every rank, but its {differing[0]} on "
                f"rank {rank} is not that on rank 0"
            )
    entries = {} if is_read_only else _state.entries_of(table)
    summary = {key: (e.shape, e.dtype, zlib.crc32(e.numpy().data)) for key, e in entries.items()}
    first, *others = _from_each_rank(summary, group)
    if any(other != first for other in others):
        if group.rank() != 0:
            entries = {key: torch.empty(shape, dtype=t) for key, (shape, t, _) in first.items()}
        for entry in entries.values():
            dist.broadcast(entry, group=group, group_src=0)
        if group.rank() != 0:
            _state.restore(table, entries)


def _from_each_rank(own: Any, group: Any) -> list[Any]:
    gathered: list[Any] = [None] * group.size()
    dist.all_gather_object(gathered, own, group)
    return gathered


def _checksum_of_rows(table: Table) -> int:
    """A piece at a time, since a mapped table may not fit in memory."""
    keys = table.keys()
    checksum = zlib.crc32(keys.data)
    for start in range(0, len(keys), _KEYS_AT_ONCE):
        checksum = zlib.crc32(table.lookup(keys[start : start + _KEYS_AT_ONCE]).data, checksum)
    return checksum


def _settings_of(table: Table) -> dict[str, str]:
    names = (
        "dim",
        "dtype",
        "slot_dtype",
        "named",
        "seed",
        "initializer",
        "admission",
        "eviction",
        "optimizer",
    )
    return {name: repr(getattr(table, name)) for name in names}


class _Exchange:
    """The wrapper's `forward`, which arranges an exchange after each backward pass that it syncs.

    It hooks every parameter, since a rank whose batch reads no table must still take part.
    """

    def __init__(self, parallel: Any, model: torch.nn.Module) -> None:
        self._parallel = weakref.ref(parallel)  # its hooks must end as soon as it is dropped
        self._parameters = list(model.parameters())
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._hooked: set[int] = set()
        self._is_queued = False
        self._group: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {"_parameters": self._parameters, "parallel": self._parallel()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._parameters = state["_parameters"]
        self._parallel = weakref.ref(state.get("parallel", self))
        self._start_afresh()

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        parallel: Any = self._parallel()
        self.before_forward(parallel)
        return type(parallel).forward(parallel, *inputs, **options)

    @outside_graphs
    def before_forward(self, parallel: Any, *_: Any) -> None:
        """Older pickles of a wrapper have this as a hook, and no `parallel` in their state."""
        if parallel._join_config.enable:
            raise FastembError("tables cannot follow join(); give every rank the same batch count")
        if not torch.is_grad_enabled():
            return
        self._group, self._is_queued = parallel.process_group, False
        self._gradients = [p.gradient for p in self._parameters if isinstance(p, StandIn)]
        for gradient in self._gradients:
            gradient.awaits_exchange = parallel.require_backward_grad_sync
        for place, parameter in enumerate(self._parameters):
            if parameter.requires_grad and place not in self._hooked:
                self._hooked.add(place)
                with as_plain_tensors():  # a stand-in refuses hooks
                    parameter.register_hook(_Hook(self))

    def on_gradient(self) -> None:
        if not self._is_queued and any(g.awaits_exchange for g in self._gradients):
            self._is_queued = True
            after_backward(self._run)

    def _run(self) -> None:
        self._is_queued = False
        with profiler_range("fastemb.exchange"):
            for gradient in self._gradients:
                gradient.settle()
            if local := [gradient for gradient in self._gradients if gradient.is_local]:
                _average(local, self._group)
            if handles := [gradient for gradient in self._gradients if not gradient.is_local]:
                _agree_on_norms(handles, self._group)


@torch.utils.hooks.unserializable_hook
class _Hook:
    """Outlives the wrapper on the model's parameters, and then does nothing."""

    def __init__(self, exchange: _Exchange) -> None:
        self._exchange = weakref.ref(exchange)

    def __call__(self, _: torch.Tensor | None) -> None:
        if (exchange := self._exchange()) is not None:
            exchange.on_gradient()


def _all_gather(array: Any, group: Any) -> list[Any]:
    mine = torch.from_numpy(array)
    gathered = [torch.empty_like(mine) for _ in range(group.size())]
    dist.all_gather(gathered, mine, group)
    return [tensor.numpy() for tensor in gathered]


def _average(gradients: list[Gradient], group: Any) -> None:
    """Replace each rank's new parts by the mean over the ranks, which are added in rank order."""
    summed = sum_parts([(g.parts, g.dim) for g in gradients])
    mine = [sums if g.parts else None for g, sums in zip(gradients, summed, strict=True)]
    counts = _all_gather(np.array([len(s.keys) if s else _NO_GRADIENT for s in mine]), group)
    layouts = [_layout(gradients, own) for own in counts]
    message = np.zeros(max(size for size, _ in layouts), np.int64)
    for sums, places in zip(mine, layouts[group.rank()][1], strict=True):
        if sums is not None:
            room = _read(message, *places)
            room.keys[:], room.grads[:], room.occurrences[:] = sums
    messages = _all_gather(message, group)
    for table, gradient in enumerate(gradients):
        terms = [
            _read(messages[rank], *places[table])
            for rank, (_, places) in enumerate(layouts)
            if counts[rank][table] != _NO_GRADIENT
        ]
        if terms:
            mean = scale_sums(merge_sums(terms, gradient.dim), 1 / group.size())
            earlier = [] if gradient.exchanged is None else [gradient.exchanged]
            gradient.replace_parts(merge_sums([*earlier, mean], gradient.dim))


def _layout(gradients: list[Gradient], counts: Any) -> tuple[int, list[tuple[int, int, int]]]:
    """Return a message's size in int64s, and the start, key count and dim of each table in it."""
    size, places = 0, []
    for gradient, count in zip(gradients, counts.clip(0).tolist(), strict=True):
        places.append((size, count, gradient.dim))
        size += 2 * count + math.ceil(count * gradient.dim / 2)
    return size, places


def _read(message: Any, start: int, count: int, dim: int) -> Sums:
    keys, occurrences = message[start : start + 2 * count].reshape(2, count)
    grads = message[start + 2 * count :].view(np.float32)[: count * dim]
    return Sums(keys, grads.reshape(count, dim), occurrences)


def _agree_on_norms(gradients: list[Gradient], group: Any) -> None:
    """Ray's shards add the ranks' gradients themselves, but all ranks must clip by one factor."""
    norms = np.array(_all_gather(np.array([gradient.norm() for gradient in gradients]), group))
    for gradient, norm in zip(gradients, np.linalg.norm(norms, axis=0).tolist(), strict=True):
        gradient.show(norm, of_all_ranks=True)
