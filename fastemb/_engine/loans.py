"""Lend a block of rows as plain arrays, and take them back as one step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastemb._checks import Int64s, check_real
from fastemb._engine.engine import Engine
from fastemb._engine.linking import link_features, link_loan
from fastemb._engine.locking import Blocked, Hold, let_waiters_pass, locked, may_be_paused
from fastemb._engine.state import RuleSettings, StepPlan
from fastemb._engine.stepping import training
from fastemb._engine.stepping.lent_rows import LentSlot, load_kernel
from fastemb._engine.stepping.phases import take_steps
from fastemb._engine.stepping.update import CompiledRule
from fastemb._errors import FastembError
from fastemb._grouping.finite import is_finite
from fastemb._grouping.groups import Groups
from fastemb._jit import threads_for, work_of
from fastemb._keys.names import Named, label
from fastemb._records.batch import bare_feature
from fastemb._records.formats import BFLOAT16, INT64
from fastemb._records.schema import Column, Schema
from fastemb._records.writing import side_by_side

_PART = 512  # rows


class Loan:
    """One table's part of a borrow. `slots` has one slot after another, each for `slot_rows`."""

    def __init__(self, engine: Engine, keys: Int64s, named: Named | None) -> None:
        self.engine, self.named = engine, named
        self.rule: CompiledRule | None = None
        self.settings, self.coefficients = RuleSettings(), np.empty(0, np.float32)
        self.keys, self.occurrences, self.index = engine.grouper.distinct(keys)
        self.slot_rows = len(self.keys) + len(self.keys) % 2  # so that int64 slots are aligned

    def take_rule(self, learning_rate: Any) -> None:
        """Copy what `Block.update` needs, which must not change under a block that is kept."""
        engine, rule = self.engine, self.engine.rule
        if rule is None:
            if learning_rate is not None:
                check_real("learning_rate", learning_rate, low=0)
            return
        if rule.every_row:
            raise FastembError(
                "a table under non-lazy Adam cannot be borrowed, since its step changes every "
                "row; use lazy_adam=True, or lookup and apply_gradients"
            )
        engine.prepare_rule(learning_rate)
        self.rule, self.coefficients = rule.compiled, rule.coefficients.copy()
        self.settings = RuleSettings.from_buffer_copy(rule.settings)

    def read(self) -> None:
        """Copy the rows out. Until they are given back, the hold keeps their numbers valid."""
        engine, count = self.engine, len(self.keys)
        schema, empty = engine.schema, engine.grouper.buffers.empty
        self.values = empty((count, schema.dim), np.float32)
        floats = sum(slot.floats for slot in schema.placed_slots)
        self.slots = empty((self.slot_rows * floats,), np.float32)
        self.work, self.step_number = work_of(count, schema.dim + floats), engine.step + 1
        starts = np.append(np.arange(0, count, _PART), count)
        groups = Groups(parts=len(starts) - 1, starts=starts, sizes=np.diff(starts))
        groups.set(keys=self.keys, rows=empty((count,), np.int64), occurrences=self.occurrences)
        self.step = StepPlan(engine.state, groups=groups)
        lent_slots = _layout(schema, self.slot_rows)
        self.step.set(
            values=self.values,
            slots=self.slots,
            lent_slots=side_by_side([*lent_slots.values()]),
            slot_count=len(lent_slots),
        )
        self.named_slots = {
            name: self._view(slot, lent_slots[slot].start) for name, slot in schema.slots.items()
        }
        link_loan(self.step)
        load_kernel(engine.format).over(groups.parts, threads_for(self.work), self.step, grain=1)
        engine.require_intact()

    def _view(self, slot: Column, start: int) -> NDArray[Any]:
        own = self.slots[start : start + len(self.keys) * slot.floats]
        return own.view(slot.dtype).reshape(len(self.keys), slot.width)

    def require_finite(self) -> None:
        named = {
            f"slots[{name!r}]": slot
            for name, slot in self.named_slots.items()
            if slot.dtype == np.float32
        }
        for name, array in ({"values": self.values} | named).items():
            if self.engine.options.check_finite and not is_finite(array):
                row, column = np.unravel_index(np.isfinite(array).argmin(), array.shape)
                key = int(self.keys[row])
                shown = label(key, None if self.named is None else self.named.name_of(key))
                raise ValueError(
                    f"block.{name}[{row}, {column}] is {array[row, column]}, for the key "
                    f"{shown}: a block must stay finite in float32. Nothing was changed."
                )


def _layout(schema: Schema, rows: int) -> dict[Column, LentSlot]:
    layout, start = {}, 0
    for slot in schema.placed_slots:
        kind = {"is_half": slot.format is BFLOAT16, "is_integer": slot.format is INT64}
        offset = slot.offset - schema.slots_offset
        layout[slot] = LentSlot(offset=offset, start=start, floats=slot.floats, **kind)
        start += rows * slot.floats
    return layout


def lend(loans: Sequence[Loan], learning_rate: Any, hold: Hold) -> None:
    """Fill the loans, and keep other writes off their tables until `hold` is over."""
    engines = [loan.engine for loan in loans]

    @may_be_paused
    def claim() -> None:
        for loan in loans:
            if loan.engine.refusal:
                loan.engine.refuse()
            if loan.engine.borrow:
                raise Blocked(loan.engine.borrow)
            loan.take_rule(learning_rate)
        for engine in engines:
            engine.borrow = hold

    let_waiters_pass(engines)
    locked(engines, True, claim)
    for loan in loans:
        locked([loan.engine], False, loan.read)


def give_back(loans: Sequence[Loan]) -> None:
    """Take one step of each table, which stores its loan."""

    @may_be_paused
    def store() -> None:
        for loan in loans:
            if loan.engine.refusal:  # in a child that was forked meanwhile
                loan.engine.refuse()
            if loan.engine.file is not None:
                loan.engine.file.announce_change()
            if loan.named is not None:
                loan.step.set(naming=loan.engine.rows.naming(loan.named))
        steps, work = [(loan.engine, loan.step) for loan in loans], sum(loan.work for loan in loans)
        features = b"".join(bare_feature(loan.step.address, loan.keys) for loan in loans)
        status = take_steps.on_structs(threads_for(work), features, len(loans))
        training.provide(steps, features, work, status)
        training.report(steps)

    for loan in loans:
        loan.require_finite()
    if len(loans) > 1:
        link_features(loans[0].step)
    if loans:
        locked([loan.engine for loan in loans], True, store)
