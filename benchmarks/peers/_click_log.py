"""Write a click log shaped like Criteo's: python -m benchmarks.peers._click_log FILE ROWS FORMAT.

FORMAT is tsv or vw. Both hold the same rows, but in vw the integers are already in their buckets.
"""

import string
import sys
from typing import Any

import numpy as np

NUMERIC, CATEGORICAL = 13, 26

# Roughly the Kaggle Criteo set's distinct values a column, and its share of empty cells.
_SIZES = (
    *(1460, 583, 10_000_000, 2_200_000, 305, 24, 12_500, 633, 3, 93_000, 5683, 8_300_000, 3194),
    *(27, 15_000, 5_400_000, 10, 5652, 2173, 4, 7_000_000, 18, 15, 286_000, 105, 142_000),
)
_EMPTY = {1: 0.45, 3: 0.21, 4: 0.22, 6: 0.22, 10: 0.45, 12: 0.77, 13: 0.22, 16: 0.03, 17: 0.03}
_EMPTY |= {19: 0.12, 32: 0.44, 33: 0.44, 35: 0.76, 38: 0.44, 39: 0.44}
_LOG_MEANS = (0.7, 2, 2, 1.5, 7.3, 3.4, 1.5, 2, 3.5, 0.2, 0.8, 0.3, 1.5)
_ZIPF = 1.2
_CHUNK = 100_000


def write_click_log(path: str, rows: int, format: str) -> None:
    """Write a label, 13 integers and 26 hexadecimal ids a row, with tabs and no header."""
    import pyarrow as pa
    import pyarrow.csv

    rng = np.random.default_rng(0)
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with open(path, "wb") as file:
        for start in range(0, rows, _CHUNK):
            size = min(_CHUNK, rows - start)
            columns, logits = [], np.full(size, -1.3)
            for column in range(1, 1 + NUMERIC + CATEGORICAL):
                empty = rng.random(size) < _EMPTY.get(column, 0)
                if column <= NUMERIC:
                    values = rng.lognormal(_LOG_MEANS[column - 1], 1.5, size).astype(np.int64)
                    effect = np.cos(np.log1p(values) + column)
                    cells = pa.array(values - (column == 2), mask=empty)
                else:
                    ranks = _zipf(rng, _SIZES[column - NUMERIC - 1], size)
                    ids = ((ranks + (column << 24)) * 0x9E3779B1).astype(">u4")
                    effect = np.cos(ids)
                    text = np.frombuffer(ids.tobytes().hex().encode(), "S8")
                    cells = pa.array(text, pa.string(), mask=empty)
                logits += np.where(empty, 0, 0.25 * effect)
                columns.append(cells)
            columns.insert(0, pa.array((rng.logistic(size=size) < logits).astype(np.int8)))
            if format == "vw":
                columns = [_as_vowpal_wabbit(columns)]
            names = [str(column) for column in range(len(columns))]
            pyarrow.csv.write_csv(pa.table(columns, names=names), file, options)


def _as_vowpal_wabbit(columns: list[Any]) -> Any:
    """Return lines in one namespace, with a letter for each column: the least text to parse."""
    import pyarrow as pa
    import pyarrow.compute as pc

    words = [pc.if_else(pc.equal(columns[0], 1), "1 |", "-1 |")]
    for letter, cells in zip(string.ascii_letters, columns[1:], strict=False):
        if pa.types.is_integer(cells.type):
            values = cells.fill_null(0).to_numpy()
            buckets = 3 + (np.log(np.maximum(values, 1)) ** 2).astype(int)
            empty = cells.is_null().to_numpy(zero_copy_only=False)
            cells = pa.array(np.where(values > 2, buckets, values), mask=empty).cast(pa.string())
        words.append(pc.binary_join_element_wise(letter, cells.fill_null(""), ""))
    return pc.binary_join_element_wise(*words, " ")


def _zipf(rng: np.random.Generator, values: int, size: int) -> np.ndarray:
    """Draw ranks from 1 to ``values`` by inverting a power law."""
    top = (values + 1) ** (1 - _ZIPF)
    return ((1 + rng.random(size) * (top - 1)) ** (1 / (1 - _ZIPF))).astype(np.int64)


if __name__ == "__main__":
    write_click_log(sys.argv[1], int(sys.argv[2]), sys.argv[3])
