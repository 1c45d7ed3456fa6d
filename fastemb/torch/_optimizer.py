"""The torch optimizer that steps a model's tables."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from fastemb import FastembError
from fastemb._checks import check_real
from fastemb.torch._base import Trained, check_modules, outside_graphs, trained_tables
from fastemb.torch._modules import EmbeddingCollection
from fastemb.torch._pending import Pending, join


class Optimizer(torch.optim.Optimizer):
    """Steps every table in `model` by the table's own rule.

    Each table has one entry in `param_groups`, with its ``"name"`` and an ``"lr"`` that starts at
    its optimizer's learning rate. Slots and step counts are in the model's ``state_dict``.

    Parameters
    ----------
    model : torch.nn.Module, or a list of them

    Examples
    --------
    >>> import torch
    >>> from fastemb import Table, init, optim
    >>> from fastemb.torch import Embedding
    >>> model = Embedding(Table(1, optimizer=optim.SGD(0.5), initializer=init.Constant(0)))
    >>> optimizer = Optimizer(model)
    >>> model(torch.tensor([7, 7])).sum().backward()
    >>> optimizer.step()
    >>> model.table.lookup([7]).tolist()
    [[-1.0]]
    """

    # GradScaler then announces itself to `step`, which can refuse it.
    _step_supports_amp_scaling = True

    def __init__(self, model: torch.nn.Module | Iterable[torch.nn.Module]) -> None:
        tables = trained_tables(check_modules(model))
        if not tables:
            raise ValueError("model has no fastemb.torch module whose table has an optimizer")
        rates = [trained.table.optimizer.learning_rate for trained in tables]
        groups = [
            # torch wants a tensor in each group.
            {"params": [torch.empty(0)], "name": trained.name, "lr": rate}
            for trained, rate in zip(tables, rates, strict=True)
        ]
        super().__init__(groups, {"lr": rates[0]})
        self._tables, self._first_rates = tables, rates

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_tables"):
            raise FastembError(
                "this optimizer steps only the tables of its model; "
                "give dense parameters to one of torch.optim's"
            )
        super().add_param_group(param_group)

    @outside_graphs
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the pending gradients."""
        for trained in self._tables:
            trained.drop_pending()

    @outside_graphs
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step of each table that is not frozen, which uses up its pending gradients."""
        if hasattr(self, "grad_scale"):
            raise FastembError(
                "GradScaler cannot unscale a table's gradients; use bfloat16, which needs none"
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        calls = self._plan()
        if len(calls) > 1:  # a call that will be refused goes first, so that no table changes
            calls.sort(key=_Call.is_finite)
        for call in calls:
            call.run()
        return loss

    def _plan(self) -> list["_Call"]:
        """Make one call for each lone table, and for each collection and learning rate."""
        calls: dict[tuple[int, float | None], tuple[Any, list[Trained]]] = {}
        for trained, first, group in zip(
            self._tables, self._first_rates, self.param_groups, strict=True
        ):
            if any(module._requires_grad for module, _ in trained.readers):
                rate = check_real(f"the lr of the table {trained.name!r}", group["lr"], low=0)
                owner = _owner_of(trained)
                # Tables left at their own rates share a call, even if those differ.
                key = id(owner), None if rate == first else rate
                calls.setdefault(key, (owner, []))[1].append(trained)
        return [_Call(owner, tables, rate) for (_, rate), (owner, tables) in calls.items()]

    def __getstate__(self) -> dict[str, Any]:
        own = {"_tables": self._tables, "_first_rates": self._first_rates}
        return super().__getstate__() | own


def _owner_of(trained: Trained) -> Any:
    """Return the first collection that holds the table, or else the table."""
    for module, _ in trained.readers:
        if (collection := _collection_of(module)) is not None:
            return collection
    return trained.table


def _collection_of(module: torch.nn.Module) -> Any:
    return module.collection if isinstance(module, EmbeddingCollection) else None


class _Call:
    """One `apply_gradients` call on a table, or on some of a collection's tables."""

    def __init__(self, owner: Any, tables: list[Trained], learning_rate: float | None) -> None:
        self._owner, self._tables, self._learning_rate = owner, tables, learning_rate
        self._ids: dict[str, Any] = {}
        self._grads: dict[str, Any] = {}
        for trained in tables:
            for feature, pending in self._by_feature(trained).items():
                self._ids[feature], self._grads[feature] = join(pending, trained.table.dim)

    def _by_feature(self, trained: Trained) -> dict[str, list[Pending]]:
        """Gradients that reached the table by another way join the owner's first feature."""
        own = [f for module, f in trained.readers if _collection_of(module) is self._owner]
        first = own[0] if own else ""
        parts: dict[str, list[Pending]] = {}
        for module, feature in trained.readers:
            if pending := module._pending.get(feature):
                parts.setdefault(feature if feature in own else first, []).extend(pending)
        return parts or {first: []}

    def is_finite(self) -> bool:
        pending = (p for trained in self._tables for p in trained.pending())
        return all(p.grad.sum().isfinite() for p in pending)

    def run(self) -> None:
        ids: Any = self._ids
        grads: Any = self._grads
        if self._owner is self._tables[0].table:
            ids, grads = ids[""], grads[""]
        self._owner.apply_gradients(ids, grads, learning_rate=self._learning_rate)
        for trained in self._tables:
            trained.drop_pending()
