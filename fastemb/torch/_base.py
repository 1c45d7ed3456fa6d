"""What the modules share: the lookup as an autograd node, and torch's module protocol."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self, TypeVar, cast

import torch

from fastemb import FastembError
from fastemb._checks import Float32s, check_bool
from fastemb.torch import _state
from fastemb.torch._pending import OwnIds, Pending

_Function = TypeVar("_Function", bound=Callable[..., Any])
_calls = itertools.count()

# Autograd records a node only if an input needs a gradient, and keys cannot. This is not a
# parameter, so dense optimizers and DistributedDataParallel never meet it.
with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


def outside_graphs(function: _Function) -> _Function:
    """Make `torch.compile` break its graph around `function`, and run that as it is."""
    options = {}
    if "reason" in inspect.signature(torch.compiler.disable).parameters:
        options["reason"] = "a fastemb table lives outside the graph; compile without fullgraph"
    return cast(_Function, torch.compiler.disable(function, **options))


class _Collect(torch.autograd.Function):
    """Wraps the rows that a module looked up, and hands it their gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        anchor: torch.Tensor,
        module: "TableModule",
        batch: dict[str, OwnIds],
        rows: Mapping[str, Float32s],
    ) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.call = next(_calls), module, batch
        return tuple(_as_tensor(rows[feature]) for feature in batch)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[None, ...]:
        order, module, batch = ctx.call
        arrived = {
            feature: Pending(order, ids, grad.to_dense() if grad.is_sparse else grad)
            for (feature, ids), grad in zip(batch.items(), grads, strict=True)
            if grad is not None
        }

        def collect() -> None:
            for feature, pending in arrived.items():
                pending.unshare()
                module._pending.setdefault(feature, []).append(pending)

        # Only when the whole pass has ended is it known who else holds these tensors.
        torch.autograd.Variable._execution_engine.queue_callback(collect)
        return None, None, None, None


def _as_tensor(rows: Float32s) -> torch.Tensor:
    return torch.from_numpy(rows if rows.flags.writeable else rows.copy())


class TableModule(torch.nn.Module):
    """A module over tables, or over anything with their methods, such as Ray handles.

    `tables` is keyed by each table's prefix in `state_dict`, and `features` gives those prefixes.
    """

    def __init__(self, tables: Mapping[str, Any], features: Mapping[str, str]) -> None:
        super().__init__()
        self._tables, self._features = dict(tables), dict(features)
        self._pending: dict[str, list[Pending]] = {}
        self._trainable: set[str] = set()
        self._requires_grad = True
        self._dtype = torch.float32

    def _lookup(self, batch: dict[str, OwnIds]) -> Mapping[str, Float32s]:
        raise NotImplementedError

    def _has_optimizer(self, feature: str) -> bool:
        prefix = self._features[feature]
        # Remembered, since asking a Ray handle takes a round trip.
        if prefix not in self._trainable and self._tables[prefix].optimizer is not None:
            self._trainable.add(prefix)
        return prefix in self._trainable

    def _read(self, batch: dict[str, OwnIds]) -> dict[str, torch.Tensor]:
        """Look up `batch` in float32, tracking the gradients of the tables that train."""
        rows, tracked = self._lookup(batch), {}
        if self._requires_grad and torch.is_grad_enabled():
            trained = {f: i for f, i in batch.items() if self._has_optimizer(f)}
            if trained:
                outputs = _Collect.apply(_ANCHOR, self, trained, rows)
                tracked = dict(zip(trained, outputs, strict=True))
        return {f: tracked[f] if f in tracked else _as_tensor(rows[f]) for f in batch}

    def _cast(self, rows: torch.Tensor) -> torch.Tensor:
        return rows if self._dtype is rows.dtype else rows.to(self._dtype)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or thaw this module's tables."""
        self._requires_grad = check_bool("requires_grad", requires_grad)
        return super().requires_grad_(requires_grad)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop this module's pending gradients."""
        self._pending.clear()
        super().zero_grad(set_to_none)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        probe = fn(torch.zeros(1, dtype=self._dtype, device="cpu"))
        if probe.device.type != "cpu":
            raise FastembError(
                f"a table cannot move to {probe.device}: it lives in CPU memory. Move the dense "
                "modules alone, and this module's output in forward()"
            )
        if probe.is_shared():
            raise FastembError(
                "a table cannot be put in shared memory; to train one from several processes, "
                "use fastemb.ray"
            )
        self._dtype = probe.dtype
        return cast(Self, super()._apply(fn, recurse))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, table in self._tables.items():
            destination.update(_state.entries_of(table, prefix + name))

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        for name, table in self._tables.items():
            required, optional = _state.entry_names(table, prefix + name)
            missing_keys += [key for key in required if key not in state_dict]
            unexpected_keys[:] = [key for key in unexpected_keys if key not in required + optional]
            try:
                _state.restore(table, state_dict, prefix + name)
            except (TypeError, ValueError) as error:
                error_msgs.append(f'While loading the table "{prefix + name}*": {error}')

    def __getstate__(self) -> dict[str, Any]:
        """Like a parameter's ``.grad``, pending gradients stay out of copies."""
        return {**super().__getstate__(), "_pending": {}, "_trainable": set()}


class Trained(NamedTuple):
    """A table, and every feature of every module that reads it."""

    name: str
    table: Any
    readers: list[tuple[TableModule, str]]

    def pending(self) -> list[Pending]:
        return [p for module, name in self.readers for p in module._pending.get(name, ())]

    def drop_pending(self) -> None:
        for module, feature in self.readers:
            module._pending.pop(feature, None)


def check_modules(model: Any) -> torch.nn.Module:
    """Return a module, or several as one."""
    if isinstance(model, torch.nn.Module):
        return model
    parts = list(model) if isinstance(model, Iterable) else [model]
    for part in parts:
        if not isinstance(part, torch.nn.Module):
            raise TypeError(
                f"model must be a torch.nn.Module or a list of them, got {type(part).__name__}. "
                "Tables are not among model.parameters(), so pass the model itself"
            )
    return torch.nn.ModuleList(parts)


def trained_tables(model: torch.nn.Module) -> list[Trained]:
    """List the distinct tables in `model` that have an optimizer."""
    found: dict[int, Trained] = {}
    for path, module in model.named_modules():
        if isinstance(module, TableModule):
            for feature, prefix in module._features.items():
                if module._has_optimizer(feature):
                    name, table = f"{path}.{prefix}".strip("."), module._tables[prefix]
                    trained = found.setdefault(id(table), Trained(name, table, []))
                    trained.readers.append((module, feature))
    return list(found.values())
