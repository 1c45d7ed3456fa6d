"""Take any library's column apart, one level of nesting at a time."""

import collections
import itertools
import numbers
import operator
import sys
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastemb._columns import arrow

Bools = NDArray[np.bool_]

_MISSING = {"NoneType", "NAType", "NaTType", "MaskedConstant"}  # by name: pandas is not imported
_SCALARS = (numbers.Number, np.generic, str, bytes, bytearray)
_LISTS = (list, tuple, np.ndarray)


class RaggedError(ValueError):
    """Nested lists that make no rectangle. The caller knows the way out, and adds it."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(name, cause)
        self.name, self.cause = name, cause

    def __str__(self) -> str:
        return f"{self.name} cannot be read as a rectangular array: {self.cause}"


class Level(NamedTuple):
    """The entries of a column that are not missing."""

    items: Any  # a NumPy array of them, or if they are lists, a column of their items end to end
    missing: Bools | None = None  # over all entries; None if none is
    lengths: NDArray[np.int64] | None = None  # of the lists
    fixed_length: int | None = None  # where the column's type has one

    def shape(self, name: str) -> tuple[int, ...]:
        """Return the number of lists and their common length."""
        assert self.lengths is not None
        if not len(self.lengths):
            return (0,) if self.fixed_length is None else (0, self.fixed_length)
        shortest, longest = int(self.lengths.min()), int(self.lengths.max())
        if shortest != longest:
            raise RaggedError(name, f"its lists have lengths from {shortest} to {longest}")
        return len(self.lengths), longest


def is_a(value: Any, module: str, *names: str) -> bool:
    """Test for classes of a library without importing the library."""
    library = sys.modules.get(module)
    return library is not None and any(isinstance(value, getattr(library, n, ())) for n in names)


def is_sparse(value: Any) -> bool:
    return is_a(value, "scipy.sparse", "sparray", "spmatrix")


def columns_of(value: Any) -> list[tuple[Any, Any]] | None:
    """Return the labels and columns of a data frame, or None for anything else."""
    if is_a(value, "pandas", "DataFrame"):
        return list(value.items())
    if is_a(value, "pandas", "MultiIndex"):
        return [(level, value.get_level_values(level)) for level in range(value.nlevels)]
    if is_a(value, "polars", "DataFrame"):
        return list(zip(value.columns, value.get_columns(), strict=True))
    if is_a(value, "pyarrow", "Table", "RecordBatch"):
        return list(zip(value.schema.names, value.columns, strict=True))
    if is_a(value, "polars", "Series") and str(value.dtype).startswith("Struct"):
        return columns_of(value.struct.unnest())
    return None


def unwrap(name: str, value: Any) -> Any:
    """Return a NumPy array, which may be masked, or else a column for `peel`."""
    if isinstance(value, list | tuple | collections.deque):
        return value
    if hasattr(value, "detach") and hasattr(value, "is_floating_point"):  # a torch tensor
        value = value.detach()
        if value.is_floating_point():
            value = value.float()
    elif is_a(value, "numpy.ma", "MaskedArray") or is_a(value, "polars", "Series"):
        return value
    elif is_a(value, "pandas", "Series", "Index"):
        if not isinstance(value.dtype, np.dtype):
            return unwrap(name, value.array)
    elif is_a(value, "pandas.arrays", "ArrowExtensionArray"):
        return arrow.as_one_array(value.__arrow_array__())
    elif is_a(value, "pandas.api.extensions", "ExtensionArray"):
        if not is_a(value, "pandas.arrays", "NumpyExtensionArray"):
            return value
    elif is_a(value, "pyarrow", "Array", "ChunkedArray"):
        return arrow.as_one_array(value)
    elif is_a(value, "pyarrow", "Scalar"):
        return unwrap(name, value.as_py())
    elif is_a(value, "polars", "LazyFrame", "Expr") or is_a(value, "pyarrow", "RecordBatchReader"):
        raise TypeError(
            f"{name} is a {type(value).__name__}, which holds no values yet: pass the result of "
            "collect(), select() or read_all()"
        )
    elif is_sparse(value):
        raise TypeError(
            f"{name} is a sparse matrix: fastemb.Bags.from_lists reads its columns as keys, "
            "and its toarray() gives its values"
        )
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        kind = ValueError if isinstance(error, ValueError) else TypeError
        raise kind(f"{name} cannot be read as a rectangular CPU array: {error}") from error


def peel(name: str, column: Any) -> Level:
    """Take apart a column from `unwrap`. A NumPy array must be 1-D."""
    if isinstance(column, list | tuple | collections.deque):
        return _peel_objects(name, column)
    if isinstance(column, np.ndarray):
        if column.dtype.kind == "O":
            return _peel_objects(name, column.tolist())  # masked entries become None
        if column.dtype.names or not is_a(column, "numpy.ma", "MaskedArray"):
            return Level(np.asarray(column))
        missing = np.ma.getmaskarray(column)
        return Level(np.asarray(column)[~missing], _if_any(missing))
    if is_a(column, "pyarrow", "Array"):
        return _peel_arrow(column)
    if is_a(column, "polars", "Series"):
        return _peel_polars(name, column)
    missing = np.asarray(column.isna())  # pandas gives exact values once these are gone
    if not missing.any():
        return peel(name, np.asarray(column))
    return peel(name, np.asarray(column[~missing]))._replace(missing=missing)


def _peel_arrow(array: Any) -> Level:
    missing = _if_any(arrow.nulls(array))
    present: Any = slice(None) if missing is None else ~missing
    if not arrow.is_list(array.type):
        return Level(arrow.numbers(array)[present], missing)
    lengths = arrow.list_lengths(array)[present]
    return Level(array.flatten(), missing, lengths, getattr(array.type, "list_size", None))


def _peel_polars(name: str, series: Any) -> Level:
    kind, missing = series.dtype, None
    is_list = str(kind).startswith(("List", "Array"))
    # Polars has no exact way to NumPy for wider integers, text, decimals and so on.
    is_plain = (kind.is_integer() and "128" not in str(kind)) or kind.is_float()
    if not (is_list or is_plain or str(kind) == "Boolean"):
        return _peel_objects(name, series.to_list())
    if series.null_count():
        missing, series = series.is_null().to_numpy(), series.drop_nulls()
    if not is_list:
        return Level(series.to_numpy(), missing)
    lists = series.list if str(kind).startswith("List") else series.arr
    lengths = lists.len().to_numpy().astype(np.int64)
    # Whether an empty list explodes into a null depends on the version of Polars.
    filled = series if lengths.all() else series.filter(lists.len() > 0)
    items = filled.explode() if len(filled) else []
    return Level(items, missing, lengths, getattr(kind, "size", None))


def _peel_objects(name: str, items: Any) -> Level:
    kinds = set(map(type, items))
    odd = {kind for kind in kinds - {list, tuple, NoneType} if not issubclass(kind, _SCALARS)}
    if odd:
        items = [_plain(name, item) if type(item) in odd else item for item in items]
        kinds = set(map(type, items))
    has_lists, missing = any(issubclass(kind, _LISTS) for kind in kinds), None
    if has_lists and float in kinds:  # pandas puts NaN for a missing list
        items = [None if type(item) is float and item != item else item for item in items]
        kinds = set(map(type, items))
    if NoneType in kinds:
        missing = np.fromiter(map(operator.is_, items, itertools.repeat(None)), bool, len(items))
        items = [item for item in items if item is not None]
        kinds.remove(NoneType)
    if not has_lists:
        return Level(_scalars(items, kinds), missing)
    if not all(issubclass(kind, _LISTS) for kind in kinds):
        single = next(item for item in items if not isinstance(item, _LISTS))
        raise RaggedError(name, f"it has {single!r} among its lists")
    return Level(_end_to_end(items, kinds), missing, np.fromiter(map(len, items), np.int64))


def _plain(name: str, item: Any) -> Any:
    """Return an entry as None, a scalar, a list or a plain array with at least one axis."""
    if type(item) is np.ndarray:
        return item if item.ndim else _plain(name, item[()])
    if type(item).__name__ in _MISSING:
        return None
    if isinstance(item, (list, tuple, *_SCALARS)):
        return item
    if is_a(item, "pyarrow", "Scalar"):
        return item.as_py()
    column = unwrap(name, item)
    if type(column) is np.ndarray:
        return column if column.ndim else column[()]
    for method in ("to_pylist", "to_list", "tolist"):  # these keep missing values
        if hasattr(column, method):
            return getattr(column, method)()
    return list(column)


def _end_to_end(lists: Any, kinds: set[type]) -> Any:
    if kinds == {np.ndarray}:
        filled = [array for array in lists if len(array)] or lists
        if len({(array.dtype, array.shape[1:]) for array in filled}) == 1:
            return np.concatenate(filled)
    if np.ndarray in kinds:  # as Python's numbers, which no mix of dtypes can round
        lists = [_as_list(item) if type(item) is np.ndarray else item for item in lists]
    return list(itertools.chain.from_iterable(lists))


def _as_list(array: NDArray[Any]) -> list[Any]:
    return list(array) if array.ndim > 1 or array.dtype.kind in "mM" else array.tolist()


def _scalars(items: Any, kinds: set[type]) -> NDArray[Any]:
    """Make a typed array where that is faithful: NumPy would turn [-1, 2**63] into floats."""
    try:
        if kinds <= {int, float}:
            return np.array(items, np.float64 if float in kinds else np.int64)
        if kinds <= {bool, np.bool_} or (len(kinds) == 1 and isinstance(items[0], np.number)):
            return np.array(items)
    except OverflowError:
        pass
    return np.fromiter(items, object, len(items))


def _if_any(missing: Bools) -> Bools | None:
    return missing if missing.any() else None
