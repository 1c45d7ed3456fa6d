"""The backend of a table that owns its rows, in this process."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fastemb._checks import Float32s, Int64s
from fastemb._engine.backend import TableGradients
from fastemb._engine.compaction import compact_section
from fastemb._engine.listing import backwards, pieces_of
from fastemb._engine.locking import locked, may_be_paused
from fastemb._engine.options import Options
from fastemb._engine.rows import Rows
from fastemb._engine.rule import Rule
from fastemb._engine.stepping.phases import take_steps
from fastemb._engine.stepping.training import step_with_gradients
from fastemb._engine.store import Store
from fastemb._engine.writing import transfer
from fastemb._engine.writing.sections import SectionWrite
from fastemb._engine.writing.tables import TableWrite, write_tables
from fastemb._index.inversion import invert
from fastemb._jit import at_once
from fastemb._keys.names import Named, copy_names
from fastemb._records.batch import MAX_BATCH
from fastemb._records.schema import ABSENT, ROWS, WAITING, Schema
from fastemb._records.writing import encode, replace_slots
from fastemb._search.search import Pieces
from fastemb.optim import Optimizer


class Engine(Store):
    """Each method locks the table."""

    # Reading

    def size(self) -> int:
        return locked([self], False, getattr, self.rows, "size")

    def keys(self) -> Int64s:
        keys = locked([self], False, lambda: self.rows.index.entries(self.rows.size)[0].copy())
        keys.sort()
        return keys

    def pieces(self) -> Pieces:
        pieces = pieces_of(self.rows)
        return backwards(pieces) if self.schema.slots and self.file is None else pieces

    def retrieve(self, num_shards: int, shard_id: int, keys: Int64s | None) -> Rows:
        return locked([self], False, transfer.retrieve, self, num_shards, shard_id, keys)

    def stats(self) -> dict[str, int]:
        return locked([self], False, self._stats)

    def _stats(self) -> dict[str, int]:
        schema, rows, waiting = self.schema, self.rows, self.state.waiting
        waiting_bytes = waiting.index_bytes + waiting.policy_bytes if waiting else 0
        sizes = {
            "row_bytes": rows.used * schema.slots_offset,
            "slot_bytes": rows.used * (schema.stride - schema.slots_offset),
            "index_bytes": rows.index_bytes,
            "policy_bytes": rows.policy_bytes + waiting_bytes,
        }
        if rows.names:
            sizes["name_bytes"] = 8 * rows.used + rows.names.used
        counts = {"rows": rows.size, "step": self.step, "nbytes": sum(sizes.values())}
        counts |= sizes | {"waiting": waiting.size if waiting else 0}
        return counts | self.totals() | self.counted_lookups()

    def describe(self) -> str:
        rule = f"optimizer {self.rule.name}" if self.rule else "no optimizer"
        kind = "read-only, for serving" if self.serving else rule
        shape = f"{self.rows.size:,} rows, dim {self.options.dim}, {self.format.name}"
        return f"of {shape}, step {self.step}, {kind}"

    def packed(self) -> dict[str, Any]:
        return locked([self], False, self._packed)

    def _packed(self) -> dict[str, Any]:
        keys, stride = self.keys(), self.schema.stride
        records = self.rows.records.data.array[: self.rows.used * stride].reshape(-1, stride)
        values = records[self.rows.finder.rows_of(keys), : self.schema.values.size]
        names = self.names_of(keys) if self.options.named else None
        return {
            "keys": keys,
            "values": values,
            "names": names,
            "step": self.step,
            "totals": self.totals(),
        }

    def pickled(self) -> dict[str, Any]:
        return locked([self], False, self._pickled)

    def _pickled(self) -> dict[str, Any]:
        options = {**vars(self.options), "optimizer": self.optimizer}
        return {"options": options, "rows": self.retrieve(1, 0, None), "totals": self.totals()}

    # Changing

    def _change(self, action: Callable[..., Any], *arguments: Any) -> Any:
        def change() -> Any:
            self.begin_change()
            return action(*arguments)

        return self.refuse() if self.refusal else locked([self], True, change)

    def take_step(self, changes: Sequence[TableGradients]) -> None:
        locked(changes, True, step_with_gradients, changes)

    def assign(self, keys: Int64s, values: Float32s, named: Named | None) -> None:
        distinct = self.grouper.distinct(keys)
        if len(distinct.keys) < len(keys):
            places = np.empty_like(distinct.keys)
            places[distinct.places] = np.arange(len(keys))  # the last repeat wins
            values = values[places]
        stored, saturated = self.refuse() if self.refusal else encode(values, self.format)
        sections = {
            ROWS: SectionWrite(distinct.keys, {"values": stored}, keeps_the_rest=True, named=named),
            WAITING: SectionWrite(removed=distinct.keys),
        }
        self._change(write_tables, [TableWrite(self, sections, more={"saturated": saturated})])

    def add_names(self, named: Named) -> int:
        def add_names() -> int:
            keys = self.grouper.distinct(named.keys).keys
            rows = self.rows.finder.rows_of(keys)
            keys, rows = keys[rows != ABSENT], rows[rows != ABSENT]
            if len(unnamed := keys[self.rows.names.spans.array[rows] == 0]):
                change = SectionWrite(unnamed, keeps_the_rest=True, named=named)
                write_tables([TableWrite(self, {ROWS: change})])
            return len(keys)

        return int(self._change(add_names))

    def load(self, rows: Rows) -> None:
        self._change(transfer.load, self, rows)

    def restore(
        self, rows: Rows, options: Options | None = None, totals: Mapping[str, int] | None = None
    ) -> None:
        """With `totals`, the table is a copy of one that had them."""
        self._change(transfer.restore, self, rows, options, totals or {})

    def set_options(self, options: Options) -> None:
        self._change(write_tables, [TableWrite(self, options=options)])

    def remove(self, keys: Int64s) -> int:
        gone = SectionWrite(removed=self.grouper.distinct(keys).keys)

        def remove() -> int:
            before = self.rows.size
            write_tables([TableWrite(self, {ROWS: gone, WAITING: gone})])
            return before - self.rows.size

        return int(self._change(remove))

    def compact(self) -> None:
        def compact() -> None:
            self.wait_for_save()
            self.drop_workspace()
            self.buffers.clear()
            self.grouper.clear()
            for section in self.sections.values():
                compact_section(section)

        self._change(compact)

    def set_optimizer(self, optimizer: Optimizer | None) -> None:
        self._change(self._replace_slots, *self.fit(optimizer))

    def _replace_slots(self, rule: Rule | None, schema: Schema) -> None:
        """Within one class of optimizer, the leading slots that match stay."""
        kept, rows, actions = schema.slots_offset, self.rows, []
        is_same_class = type(rule and rule.optimizer) is type(self.optimizer)
        for old, new in zip(self.schema.placed_slots, schema.placed_slots, strict=False):
            if not is_same_class or old._replace(fill=new.fill) != new:
                break
            kept = new.offset + new.size
        keeps_all = schema.slot_types == self.schema.slot_types and (
            is_same_class or not schema.slots
        )
        if rows.used and not keeps_all:
            self.wait_for_save()
            rows.reserve(0, schema.stride)
            fresh = schema.fresh_slots[kept - schema.slots_offset :]
            actions = [replace_slots.action(rows.records, rows.used, kept, fresh, fresh.nbytes)]
            actions += rows.changes.stamp_all(rows.used) if rows.changes else []
        if not (rule and rule.is_built_in and rule.optimizer == self.optimizer):
            actions.append(partial(setattr, self, "revision", object()))
        at_once(actions + self.adopting(rule, schema))

    def warm_up(self) -> None:
        super().warm_up()
        if not self.refusal:
            locked([self], True, self._warm_up_step)

    def warm_up_search(self) -> None:
        super().warm_up_search()
        invert.symbol()

    @may_be_paused
    def _warm_up_step(self) -> None:
        if self.rule is not None:
            self.prepare_rule(None)
            for keys in (0, MAX_BATCH):
                self.link_step(keys)
            self.link_features()
            take_steps.symbol()
            self.rows.index.compile_growth()
            if self.options.named:
                copy_names.symbol()
