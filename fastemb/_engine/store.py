"""One table's state in this process: its sections, its optimizer, and its part in saves."""

import ctypes
import os
import weakref
from functools import partial
from typing import Any

import numpy as np

from fastemb._checks import Int64s
from fastemb._engine.backend import InProcess
from fastemb._engine.linking import link_change_log, link_features, link_training
from fastemb._engine.locking import Blocked, Hold
from fastemb._engine.marks import Mark
from fastemb._engine.names import RowNames
from fastemb._engine.options import Options
from fastemb._engine.rule import Rule, fit
from fastemb._engine.section import Section
from fastemb._engine.state import TOTALS, State, StepPlan
from fastemb._grouping.distinct import Grouper, check_batch_size
from fastemb._grouping.groups import Groups
from fastemb._grouping.joining import Joined
from fastemb._grouping.parts import Parts
from fastemb._grouping.runs import GradientRun
from fastemb._index.changes import net_effect
from fastemb._index.eviction import Order
from fastemb._jit import Action, at_once
from fastemb._keys.names import Names, label
from fastemb._memory.region import FileRegion, Region
from fastemb._memory.workspace import Workspace
from fastemb._records.batch import MAX_BATCH
from fastemb._records.first_values import FIRST_VALUE_FIELDS
from fastemb._records.formats import FLOAT32, FORMATS, RowFormat
from fastemb._records.gather import Field
from fastemb._records.reading import Reader, reader_by_row
from fastemb._records.schema import LAST_STEP, ROWS, WAITING, Column, Records, Schema
from fastemb.optim import Optimizer

_INHERITED = (
    "this table was made before the process forked, so changes here would never reach the parent. "
    "Change it there, or work on copy.deepcopy(table)"
)
_SERVING = (
    "this table is read-only, because it was loaded from a serving checkpoint, which has no "
    "optimizer state. Move it on with fastemb.apply_delta, or train from an ordinary checkpoint"
)

_stores: "weakref.WeakSet[Store]" = weakref.WeakSet()


class Store(InProcess):
    """Its methods are for callers who have locked it. `Engine` adds those that lock.

    With `serving`, rows are stored in that format with no slots or counters, and only
    `write_tables` changes them.
    """

    def __init__(
        self,
        options: Options,
        optimizer: Optimizer | None = None,
        *,
        path: str | None = None,
        capacity: int = 0,
        serving: RowFormat | None = None,
    ) -> None:
        super().__init__(options)
        self._serving, self.format = serving, serving or FORMATS[options.dtype]
        self.refusal = _SERVING if serving else None
        self.rule, self.schema = self.fit(optimizer)
        self.save: Hold | None = None
        self.marks = {}
        self.revision = object()  # replaced with the optimizer or the options
        self.grouper, self.is_inherited = Grouper(), False
        self.linked_below = 0  # keys in a step
        self.takes_features = False  # as in `link_features`
        self._readers: dict[Column, Reader] = {}
        self.file = None if path is None else FileRegion(path)
        try:
            self._build(options)
            self.rows.reserve(capacity)
        except BaseException:
            self.discard()
            raise
        _stores.add(self)

    def _build(self, options: Options) -> None:
        admission, policy = (None, None) if self.serving else (options.admission, options.eviction)
        records = Records(data=Region(np.uint8) if self.file is None else self.file)
        order = policy._order() if policy else None
        self.rows = Section(records, has_usage=bool(admission or policy), order=order)
        if options.named:
            self.rows.names = RowNames()
        self.sections = {ROWS: self.rows}
        if admission:
            order = Order.by(LAST_STEP, max_rows=admission.max_keys)
            self.sections[WAITING] = Section(Records(), has_usage=True, order=order)
        first_values = options.initializer._first_values(options.signed_seed)
        field = Field(records=records, dim=options.dim, first_values=first_values)
        self.reader = Reader(self.rows.finder, field, self.format, FORMATS[options.dtype])
        self.state = State(
            rows=self.rows,
            waiting=self.sections.get(WAITING),
            reader=self.reader,
            workspace=Workspace(),
            dim=options.dim,
            check_finite=options.check_finite,
            min_count=admission.n if admission else 0,
        )
        groups = Groups(joined=Joined(dim=options.dim))
        self.training = StepPlan(self.state, groups=groups, parts=Parts(), idle=GradientRun())
        at_once(self.adopting(self.rule, self.schema))

    def discard(self) -> None:
        """Delete the table's file, if it has one, without waiting for the garbage collector."""
        if self.file is not None:
            self.file.discard()

    @property
    def serving(self) -> RowFormat | None:
        return self._serving

    @property
    def step(self) -> int:
        return self.state.step

    @property
    def optimizer(self) -> Optimizer | None:
        return None if self.rule is None else self.rule.optimizer

    def names_of(self, keys: Int64s) -> Names:
        return self.rows.names.of_rows(self.rows.finder.rows_of(keys))

    def label(self, key: int) -> str:
        return label(key, self.names_of(np.array([key])).item() if self.options.named else None)

    def section_sizes(self) -> dict[str, int]:
        return {name: section.size for name, section in self.sections.items()}

    def totals(self) -> dict[str, int]:
        return {name: getattr(self.state, name) for name in TOTALS}

    def reader_of(self, column: Column) -> Reader:
        """Return a reader of a column of the records, whose keys are row numbers."""
        if column not in self._readers:
            assert column.format is not None
            format = FLOAT32 if column.format.as_is else column.format  # which copies any bits
            self._readers[column] = reader_by_row(
                self.rows.records, column.offset, column.floats, format
            )
        return self._readers[column]

    def has_changed_since(self, mark: Mark) -> bool:
        for section, position in zip(self.sections.values(), mark.positions, strict=False):
            if section.changes.position != position:
                events = section.changes.events_since(position)
                if events is None or any(map(len, net_effect(*events))):
                    return True
        return self.step != mark.step

    def begin_change(self) -> None:
        """Call first, with the table locked for writing."""
        if self.is_inherited:
            self.refuse()
        if self.borrow:
            raise Blocked(self.borrow)
        self.borrow = None
        if self.file is not None:
            self.file.announce_change()

    def wait_for_save(self) -> None:
        """Call before a change that a running save could not set aside."""
        if self.save:
            raise Blocked(self.save)
        for section in self.sections.values():
            section.set(aside=None)

    def fit(self, optimizer: Optimizer | None) -> tuple[Rule | None, Schema]:
        """Check an optimizer, and return it with the schema that this table would have."""
        if self.serving:
            return None, Schema(self.options.dim, self.serving)
        return fit(optimizer, self.options)

    def adopting(self, rule: Rule | None, schema: Schema) -> list[Action]:
        """Return the actions that switch to a rule and its schema, without touching a record."""
        return [
            partial(vars(self).update, rule=rule, schema=schema, linked_below=0),
            *self.state.setters(
                slots_offset=schema.slots_offset,
                fresh_slots=schema.fresh_slots,
                widened_floats=schema.widened_floats,
            ),
            *self.rows.records.setters(stride=schema.stride),
            *self.rows.setters(capacity=0),
        ]

    def redefining(self, options: Options) -> list[Action]:
        """Return the actions that switch to other first values or limits."""
        new, names = options.initializer._first_values(options.signed_seed), FIRST_VALUE_FIELDS
        actions = self.reader.field.first_values.setters(**{n: getattr(new, n) for n in names})
        if not self.serving:
            for name, limit in options.row_limits.items():
                actions += self.sections[name].order.setters(max_rows=limit)
        return [*actions, partial(vars(self).update, options=options, revision=object())]

    def marking(self, step: int, revision: object) -> tuple[Mark, list[Action]]:
        """Return a mark for the table as it will be, and the actions that complete it."""
        for section in self.sections.values():
            link_change_log(section)
            section.track_changes()
        mark = Mark(self.rows.changes.epoch, step, revision)
        actions: list[Action] = [partial(setattr, self, "revision", revision)]
        for number, section in enumerate(self.sections.values()):
            source = section.changes.address + section.changes.native_fields["position"][0]
            actions.append(
                partial(ctypes.memmove, ctypes.byref(mark.positions, 8 * number), source, 8)
            )
            actions += section.changes.setters(epoch=mark.epoch + 1)
        return mark, actions

    def prepare_rule(self, learning_rate: Any) -> None:
        assert self.rule is not None
        limit, self.linked_below = self.linked_below, 0
        self.rule.prepare(self.state.step + 1, learning_rate)
        if self.rule.coefficients is self.training.coefficients:
            self.linked_below = limit

    def link_step(self, keys: int) -> None:
        """Link the step for the present rule, and for batches of this size."""
        check_batch_size(keys)
        assert self.rule is not None
        self.linked_below = min(link_training(self.training, self.rule, keys), MAX_BATCH + 1)

    def link_features(self) -> None:
        link_features(self.training)
        self.takes_features = True

    def grow_workspace(self, keys: int) -> None:
        if keys > self.reader.finder.capacity:
            self.reader.finder.make_room(keys + keys // 8)
        self.state.workspace.grow(keys)

    def drop_workspace(self) -> None:
        self.state.workspace.clear()
        self.reader.finder.make_room(0)
        self.state.small_steps = 0


def _after_fork_in_child() -> None:
    for store in _stores:
        store.is_inherited, store.refusal = True, _INHERITED
        if (file := store.file) is not None:
            store.is_stale_copy = lambda file=file: not file.is_intact()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
