"""Notes about what the reader guessed, and about columns that it may have been told wrongly."""

from collections.abc import Iterator

from fastemb._clicks.errors import shown
from fastemb._clicks.reading import sparse, values
from fastemb._clicks.reading.columns import Choice, Schema
from fastemb._clicks.reading.layout import Format
from fastemb._clicks.reading.positions import Positions
from fastemb._clicks.reading.source import Source

_TELLING_CELLS = 20
_LARGE_REAL = 100
_ADVICE = {
    "list": "cells such as {cell} each made one key; to give each item its own, pass --multi",
    "real": "numbers such as {cell} each made a key of their own; pass --real or --numeric",
    "rare": "values hardly ever recur, so nothing can be learned from them; pass --ignore for ids, "
    "--real or --numeric for numbers, or --multi for lists",
    "large": "--real suits numbers near 1, not {cell}; scale them, or pass --numeric instead",
}


def about_label(choice: Choice, schema: Schema) -> Iterator[str]:
    if not choice.label and schema.names:
        name = schema.names[schema.label]
        if values.fold(name) not in map(values.fold, choice.label_names()):
            yield f"took {shown(name)} as the label; name another with --label"


def about_file(
    source: Source, positions: Positions, schema: Schema, stated: Format, kept: str | None
) -> Iterator[str]:
    path = source.path
    if source.title_lines:
        yield f"{path}: skipped {source.title_lines} title line(s)"
    if source.delimiter and stated.header is None:
        numbers = list(map(str, range(source.width)))
        if source.names and not schema.names:
            row = f"the row that starts {shown(source.names[0])}"
            yield f"{path}: took {row} as a header; if it is data, pass --no-header"
        elif not source.names and len(numbers) > 2 and source.sample[:1] == [numbers]:
            row = f"the row {','.join(numbers)}"
            yield f"{path}: took {row} as data; if it is a header, pass --header"
    if source.names and schema.names:
        known = {"", *map(values.fold, [*schema.names, *(kept or "").split(",")])}
        if unknown := [shown(name) for name in source.names if values.fold(name) not in known]:
            yield f"{path}: ignored columns new to the model: {', '.join(unknown[:10])}"
    if positions.label is not None and schema.weight is not None and positions.weight is None:
        yield f"{path} lacks {schema.describe(schema.weight)}, so each of its rows weighs 1"


def about_columns(
    source: Source, positions: Positions, schema: Schema, rare: list[int]
) -> Iterator[str]:
    """Give one note for each kind of doubt. `rare` are the features that hardly ever recur."""
    if source.format in sparse.TITLES:
        if 0 in rare:
            yield "the features hardly ever recur; write numbers as NAME:VALUE, and leave ids out"
        return
    found: dict[str, list[tuple[int, str]]] = {}
    for feature, (column, place) in enumerate(
        zip(schema.features, positions.features, strict=True)
    ):
        cells = [row[place] for row in source.sample if not values.is_missing(row[place])]
        if doubt := _doubt(cells, column, schema) or (feature in rare and ("rare", "")):
            found.setdefault(doubt[0], []).append((column, doubt[1]))
    for kind, columns in found.items():
        advice = _ADVICE[kind].format(cell=shown(columns[0][1]))
        yield f"{list_columns(schema, [column for column, _ in columns])}: {advice}"


def list_columns(schema: Schema, columns: list[int]) -> str:
    more = f" and {len(columns) - 10} more" if len(columns) > 10 else ""
    return ", ".join(map(schema.describe, columns[:10])) + more


def _doubt(cells: list[str], column: int, schema: Schema) -> tuple[str, str] | None:
    """Return what a column's first cells suggest, with one of them to show."""
    if column in schema.numeric or column in schema.multi or len(cells) < _TELLING_CELLS:
        return None
    numbers = [cell for cell in cells if values.is_number(cell)]
    if column in schema.real:
        large = [cell for cell in numbers if _magnitude(cell) > _LARGE_REAL]
        return ("large", large[0]) if 4 * len(large) > len(cells) else None
    lists = [cell for cell in cells if schema.separator in cell.strip(schema.separator)]
    if 10 * len(lists) >= len(cells):
        return "list", lists[0]
    fractions = dict.fromkeys(cell for cell in numbers if "." in cell or "," in cell)
    return ("real", next(iter(fractions))) if 2 * len(fractions) > len(cells) else None


def _magnitude(number: str) -> float:
    try:
        return abs(float(number.replace(",", ".")))
    except ValueError:  # a spelling that only `values` knows
        return 0
