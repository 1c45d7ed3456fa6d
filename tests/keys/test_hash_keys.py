import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastemb import hash_keys

GOLDEN = [
    ("", 0, -1205034819632174695),
    ("a", 0, -3292477735350538661),
    ("user-7", 0, 2408840875241852157),
    ("68fd1e64", 0, 6718470718629228516),
    ("naïve ☃ 😀", 0, 3570076610185131096),
    ("x" * 100, 0, -7858536869340659564),
    ("a", 1, -2395144786285869370),
    ("a", 18446744073709551615, 6972758980737027682),
]
WORDS = ["a", "", "naïve", "☃ and 😀", "with\0nul", "a", "longer than twelve bytes", " x "]
WITH_GAPS = [None, *WORDS, None, "z"]


def one_by_one(words, seed=0):
    return np.array([hash_keys((word or "").encode(), seed=seed) for word in words], np.int64)


@pytest.mark.parametrize(("text", "seed", "key"), GOLDEN)
def test_values_never_change(text, seed, key):
    assert hash_keys([text], seed=seed).tolist() == [key]


@pytest.mark.parametrize("seed", [0, 1, 2**63, 2**64 - 1])
def test_every_length_matches_the_xxhash_library(seed):
    xxhash = pytest.importorskip("xxhash")
    rng = np.random.default_rng(0)
    blobs = [rng.bytes(length) for length in [*range(200), 100_003]]
    expected = [xxhash.xxh64_intdigest(blob, seed) for blob in blobs]
    assert hash_keys(blobs, seed=seed).view(np.uint64).tolist() == expected


def test_every_code_point_is_encoded_as_python_encodes_it():
    points = [*range(1, 0xD800, 7), *range(0xE000, 0x110000, 97), 0x7F, 0x80, 0x7FF, 0x800]
    words = [chr(point) + "." for point in [*points, 0xFFFF, 0x10000, 0x10FFFF]]
    expected = hash_keys([word.encode() for word in words])
    assert_array_equal(hash_keys(words), expected)
    assert_array_equal(hash_keys(np.array(words)), expected)


@pytest.mark.parametrize("dtype", ["U", ">U30", "S", object, np.dtypes.StringDType()])
def test_numpy_arrays_keep_their_shape(dtype):
    array = np.array([word.encode() for word in WORDS] if dtype == "S" else WORDS, dtype)
    array.flags.writeable = False
    expected = one_by_one(WORDS, seed=3)
    for view in (
        lambda a: a,
        lambda a: a[::-3],
        lambda a: a.reshape(2, 2, 2).T,
        lambda a: a[2:3].reshape(()),
        lambda a: a[:0].reshape(0, 3),
    ):
        assert_array_equal(hash_keys(view(array), seed=3), view(expected), strict=True)


def test_lists_may_nest_and_mix_text_with_bytes():
    keys = hash_keys([["é", b"\xc3\xa9"], (np.str_("é"), bytearray(b"\xc3\xa9"))])
    assert_array_equal(keys, np.full((2, 2), hash_keys("é")), strict=True)
    assert hash_keys([]).dtype == np.int64
    assert len(set(hash_keys(["a", "a\0"]).tolist())) == 2


@pytest.mark.parametrize(
    "strings",
    [
        ["a", None],
        ["a", float("nan")],
        np.array(["a", np.float32("nan")], object),
        np.array(["a", None], np.dtypes.StringDType(na_object=None)),
        np.array(["a", np.nan], np.dtypes.StringDType(na_object=np.nan)),
        np.ma.array(["a", "b"], mask=[False, True]),
    ],
)
def test_a_missing_value_is_the_empty_string(strings):
    assert_array_equal(hash_keys(strings, seed=5), hash_keys(["a", ""], seed=5))


@pytest.mark.parametrize(
    "kind", ["string", "large_string", "string_view", "binary", "large_binary", "binary_view"]
)
def test_arrow_arrays_whole_sliced_and_chunked(kind):
    pa = pytest.importorskip("pyarrow")
    array, expected = pa.array(WITH_GAPS * 2, getattr(pa, kind)()), one_by_one(WITH_GAPS * 2)
    for start in range(len(array) + 1):
        assert_array_equal(hash_keys(array[start:]), expected[start:], strict=True)
    assert_array_equal(hash_keys(pa.chunked_array([array[:3], array[3:3], array[3:]])), expected)
    assert hash_keys(pa.chunked_array([], array.type)).shape == (0,)


def test_arrow_dictionaries_fixed_widths_and_nulls():
    pa = pytest.importorskip("pyarrow")
    for nulls in ("mask", "encode"):
        array = pa.array(WITH_GAPS).dictionary_encode(null_encoding=nulls)
        assert_array_equal(hash_keys(array[3:]), one_by_one(WITH_GAPS[3:]))
    assert_array_equal(hash_keys(pa.array([b"ab", None], pa.binary(2))), hash_keys(["ab", ""]))
    assert_array_equal(hash_keys(pa.nulls(2)), hash_keys(["", ""]))
    with pytest.raises(TypeError, match="Arrow's int64"):
        hash_keys(pa.array([1]))


def test_arrow_bytes_under_a_null_are_ignored_and_bad_offsets_are_refused():
    pa = pytest.importorskip("pyarrow")

    def build(offsets):
        buffers = map(pa.py_buffer, (b"\x01", np.array(offsets, np.int32), b"ab"))
        return pa.Array.from_buffers(pa.string(), 2, list(buffers))

    assert_array_equal(hash_keys(build([0, 1, 2])), hash_keys(["a", ""]))
    with pytest.raises(ValueError, match="offsets"):
        hash_keys(build([0, 2**30, 2]))


@pytest.mark.parametrize("dtype", [None, object, "string[python]", "string[pyarrow]", "category"])
def test_pandas_columns(dtype):
    pd = pytest.importorskip("pandas")
    column, expected = pd.Series(WITH_GAPS, dtype=dtype), one_by_one(WITH_GAPS)
    for strings in (column, column.array, pd.Index(column)):
        assert_array_equal(hash_keys(strings[1:]), expected[1:])
    assert_array_equal(hash_keys(pd.DataFrame({"a": column})), expected[:, None])
    assert_array_equal(hash_keys(pd.Series([np.nan])), hash_keys([""]))


@pytest.mark.parametrize("kind", ["String", "Categorical", "Binary"])
@pytest.mark.parametrize("has_arrow", [True, False])
def test_polars_columns(kind, has_arrow, monkeypatch):
    pl = pytest.importorskip("polars")
    column = pl.Series(WITH_GAPS).cast(getattr(pl, kind))
    pytest.importorskip("pyarrow")
    if not has_arrow:
        monkeypatch.delitem(sys.modules, "pyarrow")
    twice = pl.concat([column, column], rechunk=False)
    assert_array_equal(hash_keys(twice[2:]), one_by_one(WITH_GAPS * 2)[2:])


@pytest.mark.parametrize(
    "strings", [[1], ["a", 1.5], [True], np.arange(3), np.ones(2), [["a"], ["b", "c"]], {"a"}]
)
def test_other_values_are_refused(strings):
    with pytest.raises(TypeError, match="strings must hold str"):
        hash_keys(strings)


@pytest.mark.parametrize("build", [list, np.array])
def test_a_lone_surrogate_is_refused_by_position(build):
    with pytest.raises(ValueError, match="position 2"):
        hash_keys(build(["é", "", "\ud800x"]))


@pytest.mark.parametrize(
    ("seed", "error"), [(-1, ValueError), (2**64, ValueError), (1.0, TypeError), (True, TypeError)]
)
def test_bad_seeds_are_refused(seed, error):
    with pytest.raises(error, match="seed"):
        hash_keys(["a"], seed=seed)


def test_polars_objects_are_hashed_by_value():
    pl = pytest.importorskip("polars")
    column = pl.Series(["a", None, b"b"], dtype=pl.Object)
    assert_array_equal(hash_keys(column), hash_keys(["a", "", "b"]))


def test_an_arrow_column_of_nans_is_missing():
    pa = pytest.importorskip("pyarrow")
    assert_array_equal(hash_keys(pa.array([np.nan, None])), hash_keys(["", ""]))
    with pytest.raises(TypeError, match="float64"):
        hash_keys(pa.array([np.nan, 1.5]))
