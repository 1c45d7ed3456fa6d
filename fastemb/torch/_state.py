"""A table as plain tensors in a ``state_dict``, which the default `torch.load` accepts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from fastemb import Rows

_USAGE = ("counts", "last_steps")
_WAITING = tuple(f"waiting.{name}" for name in ("keys", *_USAGE))


def entries_of(table: Any, prefix: str) -> dict[str, torch.Tensor]:
    rows = table.retrieve()
    arrays = {"keys": rows.keys, "values": rows.values, "step": np.array(rows.step, np.int64)}
    arrays |= {f"slots.{name}": slot for name, slot in rows.slots.items()}
    arrays |= {name: getattr(rows, name) for name in _USAGE}
    if rows.waiting is not None:
        arrays |= {name: getattr(rows.waiting, name.partition(".")[2]) for name in _WAITING}
    return {
        prefix + name: torch.from_numpy(np.require(array, requirements=["C", "W"]))
        for name, array in arrays.items()
        if array is not None
    }


def _slot_names(table: Any) -> list[str]:
    return [] if table.optimizer is None else [slot.name for slot in table.optimizer.slots()]


def is_from_torch(state: Mapping[str, Any], prefix: str) -> bool:
    """Say whether `state` has the weight of a `torch.nn.Embedding` in the table's place."""
    return f"{prefix}weight" in state and f"{prefix}keys" not in state


def entry_names(table: Any, state: Mapping[str, Any], prefix: str) -> tuple[list[str], list[str]]:
    """Return the entries that a strict load requires, and those of policies, which it allows."""
    if is_from_torch(state, prefix):
        return [f"{prefix}weight"], []
    required = ["keys", "values", "step", *(f"slots.{name}" for name in _slot_names(table))]
    return [prefix + name for name in required], [prefix + name for name in _USAGE + _WAITING]


def restore(table: Any, state: Mapping[str, Any], prefix: str) -> None:
    """Replace the table's contents, if `state` has its keys and values, or a weight."""
    entries = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
    if is_from_torch(state, prefix):
        weight = entries["weight"]
        entries = {"keys": np.arange(len(weight)), "values": weight, "step": 0}
    if "keys" not in entries or "values" not in entries:
        return
    waiting = None
    if "waiting.keys" in entries:
        keys = entries["waiting.keys"]
        usage = {name: entries.get(f"waiting.{name}") for name in _USAGE}
        waiting = Rows(keys=keys, values=np.empty((len(keys), 0)), **usage)
    slots = {name: entries.get(f"slots.{name}") for name in _slot_names(table)}
    rows = Rows(
        keys=entries["keys"],
        values=entries["values"],
        slots={name: slot for name, slot in slots.items() if slot is not None},
        step=entries.get("step"),
        waiting=waiting,
        **{name: entries.get(name) for name in _USAGE},
    )
    earlier = table.keys()
    if table.stats()["waiting"]:
        earlier = np.concatenate([earlier, table.retrieve().waiting.keys])
    table.load(rows)  # first, since it checks everything
    table.remove(np.setdiff1d(earlier, rows.keys, assume_unique=True))
    if waiting is not None and len(earlier):  # some of them were just removed
        table.load(Rows(keys=[], values=[], waiting=waiting))


class Snapshots:
    """Notices writes to the latest ``state_dict``. They would change a weight, but not a table."""

    def __init__(self) -> None:
        self._witnesses: dict[str, tuple[torch.Tensor, int]] = {}

    def follow(self, name: str, values: torch.Tensor) -> None:
        if not values.is_inference():
            witness = values.detach()  # shares the count of writes
            witness.data = values.new_empty(0)  # but need not keep the memory
            self._witnesses[name] = witness, witness._version

    def was_edited(self, name: str) -> bool:
        followed = self._witnesses.get(name)
        return followed is not None and followed[0]._version != followed[1]
