"""Local tables under ``DistributedDataParallel``: a copy on each rank, all with the same bits."""

import math
import warnings
import weakref
import zlib
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from fastemb import FastembError
from fastemb._grouping.distinct import Sums
from fastemb.torch import _state
from fastemb.torch._base import Trained, trained_tables
from fastemb.torch._compiler import profiler_range
from fastemb.torch._gradient import merge_sums, scale_sums, sum_parts
from fastemb.torch._lookup import after_backward
from fastemb.torch._stand_in import ShownGradient, StandIn

_NO_GRADIENT = -1


def replicate_tables(parallel: Any, model: torch.nn.Module) -> None:
    """Give every rank the rows of rank 0, and have each later backward pass exchange gradients."""
    tables = [trained for trained in trained_tables(model) if trained.gradients()[0].is_local]
    missed = [
        trained.name
        for trained in tables
        if any(module._requires_grad for module in trained.modules_without_stand_in())
    ]
    if missed:
        warnings.warn(
            f"DistributedDataParallel misses the tables {missed}, so each rank trains its own; "
            "make their modules with as_parameter=True",
            stacklevel=2,
        )
    if any(isinstance(parameter, StandIn) for parameter in model.parameters()):
        _copy_rank_0([t for t in tables if t.stand_in() is not None], parallel.process_group)
        parallel.register_forward_pre_hook(_Exchange(model).before_forward)


def _copy_rank_0(tables: list[Trained], group: Any) -> None:
    for trained in tables:
        table, entries = trained.table, _state.entries_of(trained.table, "")
        if not table.optimizer.use_gradient_accumulation:
            raise FastembError(
                f"the table {trained.name!r} has use_gradient_accumulation=False, but ranks "
                "exchange only the sum of a key's gradients"
            )
        checksums = [zlib.crc32(entry.numpy().data) for entry in entries.values()]
        shapes = {name: (entry.shape, entry.dtype) for name, entry in entries.items()}
        ranks: list[Any] = [None] * group.size()
        dist.all_gather_object(ranks, (_settings_of(table), shapes, checksums), group)
        for rank, (settings, *_) in enumerate(ranks):
            if differing := [name for name in settings if settings[name] != ranks[0][0][name]]:
                raise FastembError(
                    f"the table {trained.name!r} must be the same on every rank, but its "
                    f"{differing[0]} on rank {rank} is not that on rank 0"
                )
        if any(other != ranks[0] for other in ranks):
            if group.rank() != 0:
                entries = {n: torch.empty(s, dtype=t) for n, (s, t) in ranks[0][1].items()}
            for entry in entries.values():
                dist.broadcast(entry, group=group, group_src=0)
            if group.rank() != 0:
                _state.restore(table, entries, "")
        stand_in = trained.stand_in()
        assert stand_in is not None
        stand_in.stamp()


def _settings_of(table: Any) -> dict[str, str]:
    names = "dim", "dtype", "seed", "initializer", "admission", "eviction", "optimizer"
    return {name: repr(getattr(table, name)) for name in names}


class _Exchange:
    """Ends each backward pass that ``DistributedDataParallel`` synchronizes.

    It hooks every parameter, since a rank whose batch reads no table must still take part.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._parameters = list(model.parameters())
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._hooked: set[int] = set()
        self._is_queued = False
        self._group: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {"_parameters": self._parameters}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()

    def before_forward(self, parallel: Any, _: Any) -> None:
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
                torch.Tensor.register_hook(parameter, _Hook(self))  # a stand-in's own refuses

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


def _average(gradients: list[ShownGradient], group: Any) -> None:
    """Replace each rank's new parts by the mean over the ranks, which are added in rank order."""
    mine = [sum_parts(g.parts, g.dim) if g.parts else None for g in gradients]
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


def _layout(gradients: list[ShownGradient], counts: Any) -> tuple[int, list[tuple[int, int, int]]]:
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


def _agree_on_norms(gradients: list[ShownGradient], group: Any) -> None:
    """Ray's shards add the ranks' gradients themselves, but all ranks must clip by one factor."""
    norms = np.array(_all_gather(np.array([gradient.norm() for gradient in gradients]), group))
    for gradient, norm in zip(gradients, np.linalg.norm(norms, axis=0).tolist(), strict=True):
        gradient.show(norm)
