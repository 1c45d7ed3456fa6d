"""A table from a serving checkpoint. Stored pickles name this class, so it must not move."""

from typing import Any

import numpy as np

from fastemb._checkpoint.format.spec import ROWS
from fastemb._checkpoint.live.mapped import Mapped
from fastemb._engine.engine import Engine
from fastemb._engine.options import Options
from fastemb._engine.snapshots import Snapshot, with_snapshots
from fastemb._engine.updates import Update, apply_updates
from fastemb._engine.upsert import Upsert
from fastemb._records.formats import FORMATS
from fastemb._tables.table import Table


class ServingTable(Table):
    """Its copies keep the rows packed: the trainer's dtype might not hold their decoded values."""

    def __getstate__(self) -> dict[str, Any]:
        backend = self._backend
        if isinstance(backend, Mapped):
            keys, (values,) = backend.entries(backend.spec.sections[ROWS])
            contents = {"keys": keys, "values": values, "step": backend.step}
            contents |= {"serving": backend.spec.serving, "totals": backend.totals()}
        else:
            assert isinstance(backend, Engine)
            contents = with_snapshots({backend: None}, lambda frozen: _contents(frozen[0]))
        return {"options": dict(vars(backend.options)), **contents}

    def __setstate__(self, state: dict[str, Any]) -> None:
        engine = Engine(Options(**state["options"]), serving=FORMATS[state["serving"]])
        rows = {ROWS: Upsert(state["keys"], {"values": state["values"]})}
        apply_updates([Update(engine, rows, step=state["step"], totals=state["totals"])])
        self._backend = engine


def _contents(snapshot: Snapshot) -> dict[str, Any]:
    section, schema = snapshot.sections[ROWS], snapshot.schema
    keys = np.empty(section.size, np.int64)
    values, start = np.empty((section.size, schema.values.size), np.uint8), 0
    for some, rows in section.in_key_order():
        keys[start : start + len(some)] = some
        section.read(rows, {"values": values[start : start + len(some)]})
        start += len(some)
    contents = {"keys": keys, "values": values, "step": snapshot.step}
    return contents | {"serving": schema.format.name, "totals": snapshot.totals}
