"""A table in Keras's files: its options in the config, and its rows among the weights."""

import dataclasses
import json
import warnings
import weakref
from typing import Any, ClassVar, Self

import keras
import numpy as np

from fastemb import FastembError, Rows, Table, init, optim, policies
from fastemb.keras._steps import Pending

_PLAIN_OPTIONS = ("dim", "seed", "dtype", "check_finite")
_RULES = {"optimizer": optim, "initializer": init, "admission": policies, "eviction": policies}
_TALLIES = ("counts", "last_steps")


@keras.saving.register_keras_serializable("fastemb")
class SharedTable(keras.layers.Layer):
    """The sublayer of all layers over one table, so that Keras saves and rebuilds it once."""

    _by_table: ClassVar[weakref.WeakValueDictionary[int, Any]] = weakref.WeakValueDictionary()

    def __init__(self, table: Table) -> None:
        super().__init__(name="table")
        self.pending = Pending(table)
        self.built = True

    @classmethod
    def of(cls, table: Table) -> Self:
        shared: Self = cls._by_table.setdefault(id(table), cls(table))
        return shared

    def get_config(self) -> dict[str, Any]:
        table = self.pending.table
        rules = {name: _describe(getattr(table, name), module) for name, module in _RULES.items()}
        return {name: getattr(table, name) for name in _PLAIN_OPTIONS} | rules

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        rules = {name: _rebuild(config[name], module) for name, module in _RULES.items()}
        return cls.of(Table(**{name: config[name] for name in _PLAIN_OPTIONS}, **rules))

    def save_own_variables(self, store: Any) -> None:
        rows = self.pending.table.retrieve()
        arrays = {"keys": rows.keys, "values": rows.values, "step": np.array(rows.step)}
        arrays |= {f"slot_{place}": slot for place, slot in enumerate(rows.slots.values())}
        arrays |= {name: getattr(rows, name) for name in _TALLIES}
        if rows.waiting is not None:
            arrays |= {f"waiting_{n}": getattr(rows.waiting, n) for n in ("keys", *_TALLIES)}
        about = {"slots": list(rows.slots), **self._origin()}
        arrays["about"] = np.frombuffer(json.dumps(about).encode(), np.uint8)
        for name, array in arrays.items():
            if array is not None:
                store[name] = array

    def load_own_variables(self, store: Any) -> None:
        table, origin = self.pending.table, self._origin()
        arrays = {name: np.asarray(store[name]) for name in store.keys()}  # noqa: SIM118
        if "about" not in arrays:
            raise ValueError("the file holds no fastemb table for this layer")
        about = json.loads(arrays["about"].tobytes())
        slots = {name: arrays[f"slot_{place}"] for place, name in enumerate(about["slots"])}
        same_rule = about["optimizer"] == origin["optimizer"]
        _replace_rows(table, _rows_from(arrays, slots if same_rule else {}))
        if not same_rule and table.optimizer is not None:
            warnings.warn(
                f"the saved table had the optimizer {about['optimizer']}, so the slots of this "
                f"one's {origin['optimizer']} start fresh",
                stacklevel=1,
            )
        if about["first_values"] != origin["first_values"]:
            warnings.warn(
                f"the saved table started rows from {about['first_values']}, and this one does "
                f"from {origin['first_values']}, so unseen keys read differently; make the table "
                "with the same initializer and seed, or use load_model",
                stacklevel=1,
            )

    def _origin(self) -> dict[str, Any]:
        """What gives the slots their meaning, and unseen keys their values."""
        table = self.pending.table
        initializer = table.initializer
        seed = "" if isinstance(initializer, init.Constant) else f", seed {table.seed}"
        return {
            "optimizer": table.optimizer and type(table.optimizer).__name__,
            "first_values": f"{type(initializer).__name__}{dataclasses.astuple(initializer)}{seed}",
        }

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> Any:
        """TensorFlow calls this to write its own formats, which would lack the table."""
        raise FastembError(
            "a SavedModel or tf.train.Checkpoint cannot hold a fastemb table: use model.save with "
            "a .keras file, or save_weights"
        )


def _describe(rule: Any, module: Any) -> dict[str, Any] | None:
    if rule is None:
        return None
    kind = type(rule)
    built_in = getattr(module, kind.__name__, None) is kind
    settings = {f.name: getattr(rule, f.name) for f in dataclasses.fields(rule) if f.init}
    return {
        "class": kind.__name__ if built_in else keras.saving.get_registered_name(kind),
        "built_in": built_in,
        "settings": keras.saving.serialize_keras_object(settings),
    }


def _rebuild(description: dict[str, Any] | None, module: Any) -> Any:
    """Only fastemb's classes and registered optimizers can be made: no file names code to run."""
    if description is None:
        return None
    name = description["class"]
    if description["built_in"] and name in module.__all__:
        kind = getattr(module, name)
    else:
        kind = keras.saving.get_registered_object(name)
        if not (isinstance(kind, type) and issubclass(kind, optim.Optimizer)):
            raise ValueError(
                f"the table uses the class {name!r}, which is not one of fastemb's: pass it to "
                "load_model in custom_objects"
            )
    return kind(**keras.saving.deserialize_keras_object(description["settings"]))


def _rows_from(arrays: dict[str, Any], slots: dict[str, Any]) -> Rows:
    waiting = None
    if (keys := arrays.get("waiting_keys")) is not None:
        tallies: dict[str, Any] = {name: arrays.get(f"waiting_{name}") for name in _TALLIES}
        waiting = Rows(keys=keys, values=np.empty((len(keys), 0)), **tallies)
    return Rows(
        keys=arrays["keys"],
        values=arrays["values"],
        slots=slots,
        step=int(arrays["step"]),
        counts=arrays.get("counts"),
        last_steps=arrays.get("last_steps"),
        waiting=waiting,
    )


def _replace_rows(table: Table, rows: Rows) -> None:
    """Leave the table with exactly `rows`, or as it was if they do not fit."""
    before = table.retrieve()
    try:
        _remove(table, before)
        table.load(rows)
    except BaseException:
        _remove(table, rows)
        table.load(before)
        raise


def _remove(table: Table, rows: Rows) -> None:
    table.remove(rows.keys)
    if rows.waiting is not None:
        table.remove(rows.waiting.keys)
