"""For a `Backend` whose rows live in other processes, each of which holds an `Engine`.

It checks and boils down a call here, as a local table would, and has the engines do the rest.
"""

from dataclasses import replace

from fastemb._checks import Float32s
from fastemb._engine.backend import Backend, Read, TableGradients
from fastemb._engine.engine import Engine
from fastemb._engine.locking import locked
from fastemb._engine.options import Options
from fastemb._engine.rows import Rows
from fastemb._engine.rule import fit
from fastemb._engine.state import TOTALS
from fastemb._engine.writing.transfer import check_fit, require_trainable
from fastemb._grouping.distinct import Grouper
from fastemb._grouping.finite import require_bounded
from fastemb._grouping.sums import Summer
from fastemb._jit.rules import takes_visit
from fastemb._records.batch import CHECKED, DISTINCT, Batch
from fastemb._records.formats import FLOAT32
from fastemb._records.reading import read_array, reader_by_row
from fastemb._records.schema import COUNTERS, Records
from fastemb._search.neighbors import Neighbors, merge_neighbors
from fastemb._search.search import Search
from fastemb._tables.seeds import count_table
from fastemb._tables.table import Table
from fastemb.optim import Optimizer

__all__ = [
    "CHECKED",
    "COUNTERS",
    "DISTINCT",
    "TOTALS",
    "Backend",
    "Engine",
    "Grouper",
    "Neighbors",
    "Options",
    "Read",
    "Search",
    "Summer",
    "TableGradients",
    "count_table",
    "locked",
    "merge_neighbors",
    "require_bounded",
    "require_trainable",
    "takes_visit",
]


def backend_of(table: Table) -> Backend:
    return table._backend


def check_optimizer(options: Options, optimizer: Optimizer | None) -> None:
    fit(optimizer, options)


def checked_rows(
    rows: Rows, options: Options, optimizer: Optimizer | None, grouper: Grouper
) -> Rows:
    """Refuse rows that such a table would, or return them with keys that no caller can change."""
    _, schema = fit(optimizer, options)
    admits = options.admission is not None
    keys, waiting_keys = check_fit(rows, schema, options, grouper)
    waiting = replace(rows.waiting, keys=waiting_keys) if admits and rows.waiting else None
    return replace(rows, keys=keys, waiting=waiting)


def expand(rows: Float32s, batch: Batch, out: Float32s) -> None:
    """Look up a batch whose keys are places in `rows`, to the bits of a table's lookup."""
    read_array(rows, rows.shape[1], FLOAT32, batch, out)


def warm_up_expanding(dim: int) -> None:
    reader_by_row(Records(), 0, dim, FLOAT32).compile_all()
