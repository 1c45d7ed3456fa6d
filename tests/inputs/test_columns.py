"""Whatever a library holds is read exactly, or refused with its cause."""

import decimal
import subprocess
import sys
import uuid

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastemb import Table, hash_keys
from fastemb._checks import as_floats, as_keys
from tests.inputs.containers import COLUMNS, FRAMES, LIST_COLUMNS, over, pa, pd, pl, sliced

KEYS = [2**53 + 1, -(2**63), 0, 2**63 - 1, 2**53 + 1]
ROWS = np.array([[1, 2], [3, 4], [5, 6]], np.float32)


@over(COLUMNS)
def test_a_column_is_read_exactly(hold):
    for keys in KEYS, []:
        assert_array_equal(as_keys("ids", hold(keys)), np.array(keys, np.int64), strict=True)
    assert_array_equal(as_floats("values", hold([1, -2])), np.float32([1, -2]), strict=True)


@over(COLUMNS)
@pytest.mark.parametrize("read", [as_keys, as_floats])
def test_a_missing_value_is_named(hold, read):
    with pytest.raises(ValueError, match=r"ids has masked or missing entries, first ids\[2\]"):
        read("ids", hold([2**53 + 1, 4, None, 5, None]))
    with pytest.raises(ValueError, match=r"first ids\[0\]"):
        read("ids", hold([None]))


@over(LIST_COLUMNS)
def test_a_column_of_lists_is_a_matrix(hold):
    assert as_keys("ids", hold([KEYS, KEYS[::-1]])).tolist() == [KEYS, KEYS[::-1]]
    assert as_keys("ids", hold([[], []])).shape == (2, 0)
    table = Table(2)
    table.assign([7, 8, 9], hold(ROWS.astype(int).tolist()))
    table.assign([], hold([]))
    assert_array_equal(table.lookup([7, 8, 9]), ROWS)


@over(LIST_COLUMNS)
def test_gaps_in_a_column_of_lists_are_named(hold):
    with pytest.raises(ValueError, match=r"missing entries, first ids\[1, 0\]"):
        as_keys("ids", hold([[1, 2], [None, 3]]))
    with pytest.raises(ValueError, match=r"missing entries, first values\[1, 0\]"):
        as_floats("values", hold([[1, 2], None]))
    with pytest.raises(ValueError, match=r"lengths from 1 to 2\. fastemb.Bags.from_lists"):
        as_keys("ids", hold([[1, 2], [3]]))


@pytest.mark.parametrize(
    "values",
    [
        sliced(ROWS.tolist(), pa.list_(pa.float32(), 2)),
        pa.FixedSizeListArray.from_arrays(ROWS.ravel().astype(np.float16), 2),
        pa.FixedShapeTensorArray.from_numpy_ndarray(ROWS),
        pl.Series(ROWS),
        pd.Series(list(ROWS)),
        pd.DataFrame(ROWS, dtype="Float64"),
        pd.DataFrame(ROWS).astype({0: "Int8", 1: pd.SparseDtype(float)}),
        pl.DataFrame(ROWS, orient="row").cast(pl.Decimal(5, 2)),
        [[decimal.Decimal(1), 2.0], np.array([3, 4]), range(5, 7)],
    ],
)
def test_rows_of_floats(values):
    assert_array_equal(as_floats("values", values), ROWS, strict=True)


def test_deeper_nesting_and_empty_columns_keep_their_shape():
    cube = np.arange(12).reshape(3, 2, 2)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(cube)
    for held in pa.array(cube.tolist()), pl.Series(cube), pd.Series(list(cube)), tensors:
        assert_array_equal(as_keys("ids", held), cube, strict=True)
    for held in pa.array([], pa.list_(pa.int64(), 2)), pl.Series(cube[:0, 0]):
        assert as_keys("ids", held).shape == (0, 2)


@over(FRAMES)
def test_each_column_of_a_frame_keeps_its_own_dtype(hold):
    frame = hold(pa.table({"a": np.uint64([2**64 - 1, 2**53 + 1]), "b": [-(2**53) - 1, 3]}))
    assert as_keys("ids", frame).tolist() == [[-1, -(2**53) - 1], [2**53 + 1, 3]]
    assert as_floats("values", frame).tolist() == [[2.0**64, -(2.0**53)], [2.0**53, 3]]


@over(FRAMES)
@pytest.mark.parametrize(
    ("column", "error", "message"),
    [
        ([1.5], TypeError, r"ids\['b'\] must be integers, got float64"),
        ([True], TypeError, r"ids\['b'\] must be integers, got bool"),
        (["x"], TypeError, r"ids\['b'\] must be integers, got 'x'.*hash_keys"),
        ([decimal.Decimal(1)], TypeError, "Cast the column to int64"),
        (np.array([1], "M8[ns]"), TypeError, r"ids\['b'\] must be integers"),
        (pa.array([None], pa.int64()), (TypeError, ValueError), "missing"),
        ([[1, 2]], ValueError, "columns hold lists"),
    ],
)
def test_a_wrong_column_of_a_frame_is_named(hold, column, error, message):
    with pytest.raises(error, match=message):
        as_keys("ids", hold(pa.table({"a": [1], "b": column})))


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_frame_of_values_may_have_flags(make):
    frame = make({"a": [True, False], "b": [1.5, 2.0]})
    assert as_floats("values", frame).tolist() == [[1, 1.5], [0, 2]]


def test_lists_of_arrays_of_different_dtypes_are_not_rounded():
    rows = [np.uint64([2**64 - 1]), np.int64([2**53 + 1]), [np.int8(-3)], (np.array(4),)]
    assert as_keys("ids", rows).tolist() == [[-1], [2**53 + 1], [-3], [4]]
    index = pd.MultiIndex.from_arrays([np.uint64([2**63]), [2**53 + 1]])
    assert as_keys("ids", index).tolist() == [[-(2**63), 2**53 + 1]]


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        (list(np.ma.masked_equal([[3, 5, 0]], 0)), ValueError, r"masked.*ids\[0, 2\]"),
        (np.ma.masked, ValueError, "masked"),
        (pd.Series([1, None]), TypeError, r"float64. It has a missing value \(NaN\)"),
        (pd.Series(["a"], dtype="category"), TypeError, "hash_keys"),
        (pl.Series(["a"], dtype=pl.Categorical), TypeError, "hash_keys"),
        (pl.Series([2**64], dtype=pl.Int128), ValueError, "must fit in 64 bits"),
        (pl.LazyFrame({"a": [1]}), TypeError, "collect"),
        ([uuid.UUID(int=1)], TypeError, "hash_keys"),
        ([pd.Series([True]), [2]], TypeError, "got True"),
        ([np.array([1], "m8[ns]"), [2]], TypeError, "timedelta"),
        ([[1], 2], ValueError, "2 among its lists"),
        ({1: 2}.keys(), TypeError, "Make a list"),
    ],
)
def test_a_refusal_gives_the_cause_and_the_way_out(ids, error, message):
    with pytest.raises(error, match=message):
        Table(1).lookup(ids)


def test_a_sparse_matrix_points_to_bags():
    sparse = pytest.importorskip("scipy.sparse")
    with pytest.raises(TypeError, match=r"ids is a sparse matrix.*from_lists"):
        Table(1).lookup(sparse.eye(2, dtype=int))


@over(FRAMES)
def test_text_in_frames(hold):
    frame = hold(pa.table({"a": ["x", None], "b": [b"y", b"z"]}))
    assert_array_equal(hash_keys(frame), hash_keys([["x", "y"], ["", "z"]]), strict=True)


def test_a_uuid_is_its_usual_text():
    ids = [uuid.UUID(int=2**127 + 0xABC), None]
    expected = hash_keys(["80000000-0000-0000-0000-000000000abc", ""], seed=2)
    arrow = pa.array([ids[0].bytes, None], pa.uuid())
    in_pandas = (
        pd.Series(ids),
        pd.Series(ids, dtype="category"),
        pd.arrays.ArrowExtensionArray(arrow),
    )
    for held in ids, arrow, pa.table([arrow], ["id"]), pl.Series(ids, dtype=pl.Object), *in_pandas:
        assert_array_equal(hash_keys(held, seed=2).ravel(), expected)
    assert hash_keys(ids[0], seed=2) == expected[0]


@pytest.mark.parametrize("hold", [list, pd.Series, pl.Series, pa.array])
def test_lists_of_text(hold):
    expected = hash_keys(["a", "", "é", "b"]).reshape(2, 2)
    assert_array_equal(hash_keys(hold([["a", None], ["é", "b"]])), expected, strict=True)
    for ragged in [["a"], ["b", "c"]], [["a"], None]:
        with pytest.raises(TypeError, match=r"Bags\.from_lengths"):
            hash_keys(hold(ragged))


def test_masked_text_in_a_list_is_missing():
    rows = list(np.ma.masked_equal([["a", "pad"]], "pad"))
    assert_array_equal(hash_keys(rows), hash_keys([["a", ""]]))


def test_a_long_polars_column_is_hashed_in_pieces(monkeypatch):
    monkeypatch.delitem(sys.modules, "pyarrow")
    texts = ["é" * size for size in (0, 300_000, 1, 700_000, 0, 2, 600_000, 0)]
    assert_array_equal(hash_keys(pl.Series(texts)), hash_keys(texts))
    assert hash_keys(pl.Series([], dtype=pl.String)).shape == (0,)


@pytest.mark.parametrize(
    "setup",
    [
        "import polars as pl; frame = pl.DataFrame({'k': [[1], [2]], 't': ['a', None]})",
        "import pyarrow.json, io; "
        """frame = pyarrow.json.read_json(io.BytesIO(b'{"k": [1], "t": "a"} {"k": [2]}'))""",
    ],
    ids=["polars", "pyarrow"],
)
def test_reading_one_library_imports_no_other(setup):
    code = f"""{setup}
import sys, fastemb
before = set(sys.modules)
fastemb.shard_of(frame['k'], 2), fastemb.Bags.from_lists(frame['k']), fastemb.hash_keys(frame['t'])
print({{'pandas', 'polars', 'pyarrow'}} & (set(sys.modules) - before))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
