"""What a checkpoint says about a table apart from its contents, and the tensors that implies."""

import dataclasses
from typing import Any, NamedTuple, Self

from fastemb import init, policies
from fastemb._checks import MAX_DIM, check_choice
from fastemb._engine.options import Options
from fastemb._errors import CheckpointError
from fastemb._format import json_codec
from fastemb._format.hash_index import BUCKET_ENTRIES
from fastemb._format.json_codec import BUILT_IN, Classes, Json, count, member
from fastemb._lazy import cached_property
from fastemb._records.formats import FORMATS, SLOT_FORMATS, RowFormat
from fastemb._records.schema import COUNTERS, LEAST, ROWS, WAITING, Column, Schema, SlotType
from fastemb.optim import Optimizer

_ITEM_SIZES = {"I64": 8, "F32": 4, "U32": 4, "BF16": 2, "F16": 2, "U8": 1}
_ADDED_OPTIONS = {"slot_dtype": "float32", "named": False}
_CLASSES = {
    "initializer": json_codec.classes_of(init),
    "admission": json_codec.classes_of(policies),
    "eviction": json_codec.classes_of(policies),
}


class Tensor(NamedTuple):
    """A tensor, less its length: its name, its safetensors dtype and the shape of one entry."""

    name: str
    code: str = "I64"
    shape: tuple[int, ...] = ()
    least: int | None = None  # of a counter

    @classmethod
    def of(cls, column: Column) -> "Tensor":
        """Return the tensor that holds a column of a table's records."""
        assert column.format is not None
        code = column.format.tensor_type
        return cls(column.name, code, (column.size // _ITEM_SIZES[code],))

    @property
    def field(self) -> str:
        """Its name within its section, by which a table knows it."""
        return self.name.removeprefix(f"{WAITING}.")

    @property
    def size(self) -> int:
        return _ITEM_SIZES[self.code] * (self.shape[0] if self.shape else 1)


INDEX = Tensor("index", "U32", (BUCKET_ENTRIES,))
NAMES, NAME_TEXT = Tensor("names"), Tensor("names.text", "U8")
"""The spans and the text of `_keys.names`. Outside a file, either stands for an array of names."""


class SectionTensors(NamedTuple):
    """Sorted keys with a column for each thing they own, and the keys that have gone."""

    name: str
    keys: Tensor
    removed: Tensor
    usage: tuple[Tensor, ...]
    record: tuple[Tensor, ...]  # the values, and then the slots
    names: tuple[Tensor, ...] = ()  # just NAMES, in a named table's rows

    @property
    def columns(self) -> tuple[Tensor, ...]:
        return self.usage + self.record

    @property
    def stored_names(self) -> tuple[Tensor, ...]:
        """The tensors that hold `names` in a file."""
        return (NAMES, NAME_TEXT) if self.names else ()

    @property
    def entry_size(self) -> int:
        return self.keys.size + sum(column.size for column in self.columns)


@dataclasses.dataclass(frozen=True)
class Spec:
    options: Options
    optimizer: Json | None
    slots: tuple[SlotType, ...]
    step: int
    serving: str | None = None  # the format of the rows, in a checkpoint that has nothing else
    limit_shards: int = 1  # how many shards each had the whole of the row limits

    @classmethod
    def of(cls, options: Options, optimizer: Optimizer | None, step: int, num_shards: int) -> Self:
        """Describe a table that lives in `num_shards` shards."""
        encoded, slots = _encode_optimizer(optimizer), _slots(optimizer, options)
        return cls(options, encoded, slots, step, None, num_shards if options.row_limits else 1)

    @classmethod
    def from_json(cls, record: Json, serving: str | None) -> Self:
        plain = {"dim": int, "dtype": str, "seed": int, "check_finite": bool}
        options = {name: member(record, name, kind) for name, kind in plain.items()}
        options |= {name: record.get(name, usual) for name, usual in _ADDED_OPTIONS.items()}
        for name, classes in _CLASSES.items():
            options[name] = json_codec.decode(member(record, name, dict, None), classes)
        if (optimizer := member(record, "optimizer", dict, None)) is not None:
            for name, kind in (("class", str), ("settings", dict), ("custom", bool)):
                member(optimizer, name, kind)
        slots = tuple(
            SlotType(
                member(slot, "name", str),
                count(slot, "width", low=1, high=MAX_DIM),
                check_choice("a slot's dtype", slot.get("dtype", "float32"), SLOT_FORMATS),
            )
            for slot in member(record, "slots", list)
        )
        if len({slot.name for slot in slots}) < len(slots):
            raise ValueError("two slots have one name")
        if serving and (optimizer or slots):
            raise ValueError("a serving checkpoint cannot have an optimizer")
        step, shards = (
            count(record, "step"),
            count({"limit_shards": 1, **record}, "limit_shards", low=1),
        )
        return cls(Options(**options), optimizer, slots, step, serving, shards)

    def options_for(self, num_shards: int) -> Options:
        """Return the options of each of `num_shards` shards. Fewer shards get higher limits."""
        limits = {
            section: max(limit, -(-limit * self.limit_shards // num_shards))
            for section, limit in self.options.row_limits.items()
        }
        return self.options.with_row_limits(limits)

    def for_serving(self, serving: str) -> Self:
        options = dataclasses.replace(self.options, slot_dtype="float32")
        return dataclasses.replace(self, options=options, optimizer=None, slots=(), serving=serving)

    def to_json(self) -> Json:
        options = _less(vars(self.options), _ADDED_OPTIONS)
        return {
            **{name: value for name, value in options.items() if name not in _CLASSES},
            **{name: json_codec.encode(options[name]) for name in _CLASSES},
            "optimizer": self.optimizer,
            "slots": [_less(slot._asdict(), {"dtype": "float32"}) for slot in self.slots],
            "step": self.step,
            **({"limit_shards": self.limit_shards} if self.options.row_limits else {}),
        }

    @property
    def needs_format_3(self) -> bool:
        dtypes = {self.options.slot_dtype, *(slot.dtype for slot in self.slots)}
        return self.options.named or dtypes != {"float32"}

    @property
    def row_format(self) -> RowFormat:
        return FORMATS[self.serving or self.options.dtype]

    @cached_property
    def _record(self) -> tuple[Tensor, ...]:
        schema = Schema(self.options.dim, self.row_format, dict.fromkeys(self.slots, 0.0))
        return tuple(map(Tensor.of, schema.columns.values()))

    @property
    def values(self) -> Tensor:
        return self._record[0]

    @cached_property
    def sections(self) -> dict[str, SectionTensors]:
        options = self.options
        rows = _section(ROWS, "", options.has_counters and not self.serving, self._record)
        sections = {ROWS: rows._replace(names=(NAMES,) * options.named)}
        if options.admission is not None and not self.serving:
            sections[WAITING] = _section(WAITING, "waiting.", True, ())
        return sections

    @cached_property
    def tensors(self) -> list[tuple[SectionTensors, Tensor]]:
        """A file's tensors in order. Wide items come first, so that all are aligned."""
        rows, sections = self.sections[ROWS], self.sections.values()
        integers = [(s, column) for s in sections for column in (s.keys, *s.usage, s.removed)]
        index = (INDEX,) if self.serving else ()  # in whole buckets of 32 bytes
        record = sorted((*rows.record[1:], self.values), key=lambda one: -_ITEM_SIZES[one.code])
        others = *index, *rows.names, *record, *(NAME_TEXT,) * self.options.named
        return integers + [(rows, tensor) for tensor in others]

    def lacks_class(self, custom: Classes) -> bool:
        saved = self.optimizer
        return saved is not None and saved["custom"] and saved["class"] not in custom

    def build_optimizer(self, custom: Classes, source: str) -> Optimizer | None:
        """Make the optimizer from a built-in or `custom` class. Errors name the file `source`."""
        saved, optimizer = self.optimizer or {"class": None}, None
        slots: tuple[SlotType, ...] = ()
        if self.lacks_class(custom):
            raise CheckpointError(
                f"{source}: the optimizer {saved['class']} is not one of fastemb's; "
                f"pass its class, as in optimizers=[{saved['class']}]"
            )
        if self.optimizer is not None:
            try:
                optimizer = json_codec.decode(saved, custom if saved["custom"] else BUILT_IN)
                slots = _slots(optimizer, self.options)
            except (TypeError, ValueError, ArithmeticError, RecursionError) as error:
                raise CheckpointError(f"{source}: cannot make the optimizer: {error}") from None
        if slots != self.slots:
            raise CheckpointError(
                f"{source}: the slots are {_described(self.slots)}, by name and width, but the "
                f"optimizer {saved['class']} has {_described(slots)}"
            )
        return optimizer


def check_serving(serving: Any) -> str | None:
    return None if serving is None else check_choice("serving", serving, tuple(FORMATS))


def _section(name: str, prefix: str, has_usage: bool, record: tuple[Tensor, ...]) -> SectionTensors:
    counters = COUNTERS if has_usage else ()
    usage = tuple(Tensor(prefix + counter, least=LEAST[counter]) for counter in counters)
    return SectionTensors(name, Tensor(f"{prefix}keys"), Tensor(f"{prefix}removed"), usage, record)


def _slots(optimizer: Optimizer | None, options: Options) -> tuple[SlotType, ...]:
    return () if optimizer is None else tuple(map(options.type_of, optimizer.slots()))


def _described(slots: tuple[SlotType, ...]) -> dict[str, int | str]:
    return {s.name: s.width if s.dtype == "float32" else f"{s.width} of {s.dtype}" for s in slots}


def _less(record: Json, defaults: Json) -> Json:
    """Leave out the members of format 3 that have their defaults."""
    return {key: value for key, value in record.items() if (key, value) not in defaults.items()}


def _encode_optimizer(optimizer: Optimizer | None) -> Json | None:
    if (record := json_codec.encode(optimizer)) is None:
        return None
    kind = type(optimizer)
    custom = BUILT_IN.get(kind.__name__) is not kind
    if custom:  # find out now, not when the checkpoint is needed
        try:
            is_faithful = (
                json_codec.encode(json_codec.decode(record, {kind.__name__: kind})) == record
            )
        except (TypeError, ValueError):
            is_faithful = False
        if not is_faithful:
            raise TypeError(
                f"the optimizer {kind.__name__} cannot be saved, because calling the class with "
                "its dataclass fields does not give the same optimizer again"
            )
    return {**record, "custom": custom}
