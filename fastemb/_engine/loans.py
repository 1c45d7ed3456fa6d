"""Lend a block of rows as plain arrays, and take them back as one step."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastemb._checks import Int64s, check_real
from fastemb._engine import training
from fastemb._engine.engine import Engine
from fastemb._engine.locking import Blocked, Hold, let_waiters_pass, locked
from fastemb._engine.state import Settings, Step, noise_of_step
from fastemb._engine.step import take_steps
from fastemb._engine.transfer import read_columns
from fastemb._errors import FastembError
from fastemb._grouping.groups import Groups
from fastemb._grouping.joining import is_finite
from fastemb._jit import (
    LINE,
    Kernel,
    advance,
    cell,
    fetch_add,
    move_bytes,
    prefetch_span,
    threads_for,
)
from fastemb._keys.mixing import mix
from fastemb._records.batch import Batch, pack_feature
from fastemb._records.formats import RowFormat
from fastemb._records.reading import read
from fastemb._records.schema import ABSENT, rows_ahead

_PART = 512  # rows


class Loan:
    """One table's part of a borrow. `slots` has one slot after another, each for all the keys."""

    def __init__(self, engine: Engine, keys: Int64s) -> None:
        self.engine = engine
        self.keys, self._counts, self.index = engine.grouper.distinct(keys)

    def take_rule(self, learning_rate: Any) -> None:
        """Copy what `Block.update` needs, which must not change under a block that is kept."""
        engine, rule = self.engine, self.engine.rule
        self.rule, self.settings, self.coefficients = None, Settings(), np.empty(0, np.float32)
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
        self.settings = Settings.from_buffer_copy(rule.settings)

    def read(self) -> None:
        engine, count = self.engine, len(self.keys)
        schema, empty = engine.schema, engine.grouper.buffers.empty
        self._rows = engine.rows.finder.rows_of(self.keys)
        self.values = empty((count, schema.dim), np.float32)
        self.slots = empty((count * len(schema.fresh_slots),), np.float32)
        self.named_slots, start = {}, 0
        for name, slot in schema.slots.items():
            self.named_slots[name] = self.slots[start : start + count * slot.width].reshape(
                count, slot.width
            )
            start += count * slot.width
        outs = {schema.slots[name]: array for name, array in self.named_slots.items()}
        read_columns(engine, self._rows, {schema.values: self.values} | outs)
        absent = np.flatnonzero(self._rows == ABSENT)
        self._absent = len(absent)
        engine.reader.count(count - len(absent), 0)
        if len(absent):
            first = empty((len(absent), schema.dim), np.float32)
            read(
                [(engine.reader, Batch(self.keys[absent], absent.shape), first, schema.dim)], False
            )
            self.values[absent] = first
            for column, array in outs.items():
                array[absent] = column.fill

    def require_finite(self) -> None:
        named = {f"slots[{name!r}]": slot for name, slot in self.named_slots.items()}
        for name, array in ({"values": self.values} | named).items():
            if self.engine.options.check_finite and not is_finite(array):
                row, column = np.unravel_index(np.isfinite(array).argmin(), array.shape)
                raise ValueError(
                    f"block.{name}[{row}, {column}] is {array[row, column]}, for the key "
                    f"{self.keys[row]}: a block must stay finite in float32. Nothing was changed."
                )

    def as_step(self) -> Step:
        engine, starts = self.engine, np.append(np.arange(0, len(self.keys), _PART), len(self.keys))
        engine.compile_limits()
        groups = Groups(
            parts=len(starts) - 1, starts=starts, sizes=np.diff(starts), absent=self._absent
        )
        groups.set(keys=self.keys, rows=self._rows, occurrences=self._counts)
        widths = np.array([*(slot.width for slot in engine.schema.slots.values()), 0], np.int64)
        write = _store_kernel(engine.format).address
        return Step(
            engine.state,
            groups=groups,
            write=write,
            values=self.values,
            slots=self.slots,
            slot_widths=widths,
        )


def lend(loans: Sequence[Loan], learning_rate: Any, hold: Hold) -> None:
    """Fill the loans, and keep other writes off their tables until `hold` is over."""
    engines = [loan.engine for loan in loans]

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

    def store() -> None:
        for loan in loans:
            if loan.engine.refusal:  # in a child that was forked meanwhile
                loan.engine.refuse()
            if loan.engine.file is not None:
                loan.engine.file.announce_change()
        steps = [(loan.engine, loan.as_step()) for loan in loans]
        counts = [len(loan.keys) for loan in loans]
        work = sum(len(loan.keys) * (2 + loan.engine.schema.stride // LINE) for loan in loans)
        packed = [
            pack_feature(s.address, 0, n, *[0] * 9, 1)
            for (_, s), n in zip(steps, counts, strict=True)
        ]
        features = b"".join(packed)
        training.provide(
            steps, features, work, take_steps.on_structs(threads_for(work), features, len(steps))
        )
        training.report(steps)

    for loan in loans:
        loan.require_finite()
    if loans:
        locked([loan.engine for loan in loans], True, store)


@functools.cache
def _store_kernel(format: RowFormat) -> Kernel:
    store_updated = format.store_updated

    def store(step: Step, groups: Groups, part: int, worker: int) -> None:
        table, rows, count = step.table, groups.rows, groups.starts[groups.parts]
        records, stride, dim = table.rows.records.data, table.rows.records.stride, table.dim
        first, last = groups.starts[part], groups.starts[part + 1]
        ahead, noise, saturated = rows_ahead(stride), noise_of_step(table), 0
        for i in range(first - ahead, last):
            if i + ahead < last:
                prefetch_span(records, rows[i + ahead] * stride, stride, stride % LINE != 0)
            if i < first or rows[i] == ABSENT:
                continue
            record, row = advance(records, rows[i] * stride), advance(step.values, i * dim)
            saturated += store_updated(record, row, dim, mix(noise ^ groups.keys[i]))
            slot = before = 0
            while width := step.slot_widths[slot]:
                target = advance(record, table.slots_offset + 4 * before)
                move_bytes(target, advance(step.slots, before * count + i * width), 4 * width)
                slot, before = slot + 1, before + width
        fetch_add(cell(table, "saturated"), saturated)

    return Kernel(store, variant=format.name)
