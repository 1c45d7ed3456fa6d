"""Every way in which the tests hold a column of numbers, a column of lists, or a frame."""

import numpy as np
import pytest

pd, pl, pa = map(pytest.importorskip, ("pandas", "polars", "pyarrow"))


def sliced(items, kind):
    """An Arrow array that starts in the middle of its buffers and of its null bitmap's byte."""
    return pa.array([None, *items[:2], *items, None], kind)[1 + len(items[:2]) : -1]


def chunked(items, kind):
    return pa.chunked_array([sliced(items[:1], kind), [], sliced(items[1:], kind)], kind)


def masked(items):
    gaps = [item is None for item in items]
    return np.ma.array([item or 0 for item in items], np.int64, mask=gaps)


def objects(items):
    return np.fromiter(items, object, len(items))


INT = pa.int64()
COLUMNS = {
    "list": list,
    "objects": objects,
    "masked": masked,
    "masked items": lambda items: list(masked(items)),
    "pandas Int64": lambda items: pd.Series(items, dtype="Int64"),
    "pandas items": lambda items: list(pd.array(items, dtype="Int64")),
    "pandas index": lambda items: pd.Index(pd.array(items, dtype="Int64")),
    "pandas objects": lambda items: pd.Series(items, dtype=object),
    "pandas category": lambda items: pd.Series(items, dtype="Int64").astype("category"),
    "pandas Arrow": lambda items: pd.Series(pd.arrays.ArrowExtensionArray(chunked(items, INT))),
    "Polars": lambda items: pl.Series(items, dtype=pl.Int64),
    "Polars Int128": lambda items: pl.Series(items, dtype=pl.Int128),
    "Polars objects": lambda items: pl.Series(items, dtype=pl.Object),
    "Arrow": lambda items: sliced(items, INT),
    "Arrow chunks": lambda items: chunked(items, INT),
    "Arrow items": lambda items: list(pa.array(items, INT)),
    "Arrow dictionary": lambda items: chunked(items, INT).dictionary_encode("encode"),
    "Arrow runs": lambda items: pytest.importorskip("pyarrow.compute").run_end_encode(
        pa.array(items, INT)
    ),
}


def each(make, lists):
    return [None if items is None else make(items) for items in lists]


def arrays(lists):
    return each(lambda items: objects(items) if None in items else np.array(items), lists)


LIST_COLUMNS = {
    "lists": list,
    "tuples": lambda lists: tuple(each(tuple, lists)),
    "arrays": arrays,
    "masked rows": lambda lists: each(masked, lists),
    "objects": objects,
    "pandas lists": lambda lists: pd.Series(lists, dtype=object),
    "pandas arrays": lambda lists: pd.Series(objects(arrays(lists))).fillna(np.nan),
    "pandas rows": lambda lists: each(COLUMNS["pandas Int64"], lists),
    "pandas Arrow": lambda lists: pd.Series(lists, dtype=pd.ArrowDtype(pa.list_(INT))),
    "Polars": lambda lists: pl.Series([[1], *lists], dtype=pl.List(pl.Int64))[1:],
    "Polars rows": lambda lists: each(COLUMNS["Polars"], lists),
    "Arrow": lambda lists: sliced(lists, pa.list_(INT)),
    "Arrow large": lambda lists: chunked(lists, pa.large_list(INT)),
    "Arrow views": lambda lists: sliced(lists, pa.list_view(INT)),
    "Arrow rows": lambda lists: list(pa.array(lists, pa.list_(INT))),
}
FRAMES = {
    "pandas": lambda table: table.to_pandas(),
    "pandas Arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "Polars": pl.from_arrow,
    "Polars struct": lambda table: pl.from_arrow(table).to_struct(),
    "Arrow": lambda table: table,
    "Arrow batch": lambda table: table.to_batches()[0],
}


def over(containers):
    return pytest.mark.parametrize("hold", containers.values(), ids=containers)
