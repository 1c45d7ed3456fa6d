"""What the modules share: their tables, and torch's module protocol for them."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, Self, TypeAlias, cast

import torch

from fastemb import FastembError
from fastemb._checks import check_bool, check_choice
from fastemb.torch import _state
from fastemb.torch._gradient import Gradient, Part
from fastemb.torch._lookup import ANCHOR, Reader
from fastemb.torch._stand_in import StandIn, stand_in_for
from fastemb.torch._watch import DenseWatch

Missing: TypeAlias = Literal["init", "zeros", "error"]

# The backward passes after which a table that has not stepped warns. With an optimizer it may
# be accumulating.
_PATIENCE_WITHOUT_STEPPER, _PATIENCE_WITH_STEPPER = 2, 256
_NOT_COPIED = (
    "_stand_ins",
    "_gradients",
    "_places",
    "_trainable",
    "_warned",
    "_watch",
    "_snapshots",
)


class TableModule(Reader):
    """A module over tables, or over anything with their methods, such as Ray handles.

    `tables` is keyed by each table's prefix in `state_dict`, and `features` gives those prefixes.
    """

    def __init__(
        self,
        tables: Mapping[str, Any],
        features: Mapping[str, str],
        as_parameter: bool,
        missing: Missing,
    ) -> None:
        super().__init__()
        self.missing = check_choice("missing", missing, ("init", "zeros", "error"))
        self._tables, self._features = dict(tables), dict(features)
        self._requires_grad = True  # a stand-in has its own
        self._dtype = torch.float32
        self._stand_in_names: dict[str, str] = {}
        for prefix in tables if check_bool("as_parameter", as_parameter) else ():
            name = f"{prefix}stand_in".replace(".", "_")
            while name in self._parameters:
                name += "_"
            self.register_parameter(name, stand_in_for(tables[prefix]))
            self._stand_in_names[prefix] = name
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Set what a copy does not inherit."""
        names = self._stand_in_names
        self._stand_ins = {
            prefix: cast(StandIn, self._parameters[names[prefix]]) for prefix in names
        }
        self._gradients: dict[str, Gradient] = {}
        for prefix, table in self._tables.items():
            stand_in = self._stand_ins.get(prefix)
            self._gradients[prefix] = Gradient(table) if stand_in is None else stand_in.gradient
        prefixes = list(self._features.values())
        self._places = {f: prefixes[:n].count(prefixes[n]) for n, f in enumerate(self._features)}
        self._trainable: set[str] = set()
        self._warned: set[str] = set()
        self._watch: DenseWatch | None = None
        self._snapshots = _state.Snapshots()

    @property
    def as_parameter(self) -> bool:
        return bool(self._stand_in_names)

    def _gradient_of(self, feature: str) -> Gradient:
        return self._gradients[self._features[feature]]

    def _has_optimizer(self, feature: str) -> bool:
        prefix = self._features[feature]
        if self._gradients[prefix].is_local:
            return self._tables[prefix].optimizer is not None
        # Remembered, since asking a Ray handle takes a round trip.
        if prefix not in self._trainable and self._tables[prefix].optimizer is not None:
            self._trainable.add(prefix)
        return prefix in self._trainable

    def _anchor(self, feature: str) -> torch.Tensor | None:
        """Return the tensor that ties the feature's rows to autograd, or None if it is frozen."""
        stand_in = self._stand_ins.get(self._features[feature])
        if stand_in is None:
            return ANCHOR if self._requires_grad else None
        return stand_in if stand_in.requires_grad else None

    def _training_anchor(self, feature: str) -> torch.Tensor | None:
        """As `_anchor`, but a table with no optimizer is frozen too. No graph may ask that."""
        anchor = self._anchor(feature)
        if anchor is None or not self._has_optimizer(feature):
            self._check_frozen(feature)
            return None
        return anchor

    def _collect(self, feature: str, part: Part, backward_pass: int) -> None:
        gradient = self._gradient_of(feature)
        gradient.add(part)
        gradient.unstepped_passes.add(backward_pass)
        patience = _PATIENCE_WITH_STEPPER if gradient.has_stepper else _PATIENCE_WITHOUT_STEPPER
        if len(gradient.unstepped_passes) > patience:
            gradient.unstepped_passes.clear()
            self._warn_once(
                "a table keeps getting gradients, but nothing steps it, so no row trains. Step "
                "fastemb.torch.Optimizer(model, dense=your_optimizer), or freeze the table with "
                "requires_grad_(False)"
            )

    def _check_frozen(self, feature: str) -> None:
        """A table that began without an optimizer needs both one and thawing."""
        stand_in = self._stand_ins.get(self._features[feature])
        if stand_in is None or not stand_in.began_without_optimizer:
            return
        if stand_in.requires_grad:
            self._warn_once("a table with no optimizer does not train; set table.optimizer")
        elif stand_in.gradient.is_local and self._has_optimizer(feature):
            self._warn_once(
                "a table that had no optimizer when its module was made is frozen; "
                "call requires_grad_() to train it"
            )

    def _check_for_lost_writes(self, feature: str) -> None:
        """Look for writes that were meant for the rows."""
        prefix = self._features[feature]
        if self._snapshots.was_edited(prefix):
            self._warn_once(
                "a table's tensor in a state_dict() was changed in place. It is a copy, so the "
                "table changes only by load_state_dict"
            )
        stand_in = self._stand_ins.get(prefix)
        if stand_in is None:
            return
        if stand_in is not self._parameters[self._stand_in_names[prefix]]:
            raise FastembError(
                "a table's stand-in was replaced by another tensor, as FSDP and functional_call "
                "do; leave it out of those"
            )
        if stand_in.was_overwritten():
            self._warn_once(
                "a table's stand-in was overwritten, as by initializing or averaging parameters, "
                "which does not reach its rows. Set them with table.assign or load_state_dict"
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    def _cast(self, rows: torch.Tensor) -> torch.Tensor:
        return rows if self._dtype is rows.dtype else rows.to(self._dtype)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or thaw this module's tables."""
        self._requires_grad = check_bool("requires_grad", requires_grad)
        return super().requires_grad_(self._requires_grad)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the pending gradients of this module's tables."""
        for gradient in self._gradients.values():
            gradient.clear()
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
        # Stand-ins stay float32, which a scaling factor needs.
        stand_ins = {name: self._parameters[name] for name in self._stand_in_names.values()}
        self._parameters.update(dict.fromkeys(stand_ins))
        try:
            return cast(Self, super()._apply(fn, recurse))
        finally:
            self._parameters.update(stand_ins)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._stand_in_names.values():  # so one state fits with and without them
            del destination[prefix + name]
        for feature in self._features:
            self._check_for_lost_writes(feature)
        for name, table in self._tables.items():
            destination.update(_state.entries_of(table, prefix + name))
            self._snapshots.follow(name, destination[f"{prefix}{name}values"])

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
        unsaved = [prefix + name for name in self._stand_in_names.values()]
        missing_keys[:] = [key for key in missing_keys if key not in unsaved]
        self._snapshots = _state.Snapshots()
        for name, table in self._tables.items():
            required, optional = _state.entry_names(table, state_dict, prefix + name)
            missing_keys += [key for key in required if key not in state_dict]
            unexpected_keys[:] = [key for key in unexpected_keys if key not in required + optional]
            try:
                _state.restore(table, state_dict, prefix + name)
            except (TypeError, ValueError) as error:
                error_msgs.append(f'While loading the table "{prefix + name}*": {error}')
            if (stand_in := self._stand_ins.get(name)) is not None:
                stand_in.stamp()

    def __getstate__(self) -> dict[str, Any]:
        """Like a parameter's ``.grad``, pending gradients stay out of copies."""
        state = super().__getstate__()
        return {name: value for name, value in state.items() if name not in _NOT_COPIED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Older pickles lack the options, and have an empty `_pending`."""
        super().__setstate__({"missing": "init", "_stand_in_names": {}} | state)
        vars(self).pop("_pending", None)
        self._start_afresh()


class Trained(NamedTuple):
    """A table, and every feature of every module that reads it. Pickles hold it by this name."""

    name: str
    table: Any
    readers: list[tuple[TableModule, str]]

    def gradients(self) -> list[Gradient]:
        """Modules with a stand-in share one; each of the others has its own."""
        return list(dict.fromkeys(module._gradient_of(name) for module, name in self.readers))

    def stand_in(self) -> StandIn | None:
        for module, feature in self.readers:
            if (stand_in := module._stand_ins.get(module._features[feature])) is not None:
                return stand_in
        return None

    def is_frozen(self) -> bool:
        return all(module._anchor(feature) is None for module, feature in self.readers)

    def modules_without_stand_in(self) -> list[TableModule]:
        return [module for module, _ in self.readers if not module.as_parameter]


def check_modules(model: Any) -> torch.nn.Module:
    """Return a module, or several as one."""
    if isinstance(model, torch.nn.Module):
        return model
    parts = list(model) if isinstance(model, Iterable) else [model]
    for part in parts:
        if not isinstance(part, torch.nn.Module):
            raise TypeError(
                f"model must be a torch.nn.Module or a list of them, got {type(part).__name__}. "
                "Tables are found through their modules, so pass the model itself"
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
