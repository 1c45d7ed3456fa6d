"""Which columns are the label and the features, and where each file keeps them."""

import re
from dataclasses import dataclass
from itertools import pairwise

from fastemb.cli._errors import CommandError, shown
from fastemb.cli._reading.source import Source
from fastemb.cli._reading.values import fold, parse_label

LABEL_NAMES = ("label", "click", "clicked", "is_click", "target", "y")
_LISTED_COLUMNS = 60


@dataclass(frozen=True, kw_only=True)
class Choice:
    """The columns as the flags give them: names, numbers, lists and ranges."""

    label: str | None = None
    ignore: str | None = None
    numeric: str | None = None

    def names(self) -> list[str]:
        """Return the words that a header may hold."""
        words = ",".join(filter(None, (self.label, self.ignore, self.numeric))).split(",")
        named = [word for word in words if not re.fullmatch(r"[\d\s-]*", word)]
        return named if self.label else [*named, *LABEL_NAMES]


@dataclass(frozen=True, kw_only=True)
class Schema:
    """The columns of the first training file. It is saved with the model."""

    width: int
    names: list[str] | None
    label: int
    features: list[int]
    numeric: list[int]

    def describe(self, column: int) -> str:
        name = self.names[column] if self.names else ""
        return f"column {shown(name) if name else column}"


@dataclass(frozen=True)
class Positions:
    """Where one file keeps the schema's columns."""

    label: int | None
    features: list[int]
    unknown: list[str]  # names that the schema lacks


def choose_schema(source: Source, width: int, choice: Choice) -> Schema:
    """Resolve ``choice`` against the first ``width`` columns of a file."""
    names = source.names and source.names[:width]
    if width < 2:
        raise CommandError(
            f"{source.path} has one column, but a label and a feature are needed; "
            "if it has more, pass --delimiter"
        )
    finder = _Finder(source.path, names, width)
    labels = (
        finder.find("--label", choice.label) if choice.label else [_guess_label(source, finder)]
    )
    if len(labels) != 1:
        raise CommandError(f"--label takes one column, but {choice.label!r} names {len(labels)}")
    ignored = finder.find("--ignore", choice.ignore or "")
    numeric = finder.find("--numeric", choice.numeric or "")
    for flag, columns in (("--ignore", ignored), ("--numeric", numeric)):
        if labels[0] in columns:
            raise CommandError(f"{flag} includes the label, which is column {labels[0]}")
    if 0 not in numeric and _starts_with_row_numbers(source):
        ignored.append(0)
    features = sorted(set(range(width)) - {*labels, *ignored})
    if not features:
        raise CommandError(f"no column of {source.path} is left as a feature")
    numeric = sorted(set(numeric) - set(ignored))
    return Schema(width=width, names=names, label=labels[0], features=features, numeric=numeric)


def check_choice(choice: Choice, schema: Schema, path: str) -> None:
    """Refuse flags that disagree with the columns of the model saved at ``path``."""
    finder = _Finder(path, schema.names, schema.width)
    unused = set(range(schema.width)) - {schema.label, *schema.features}
    for flag, words, expected, either in (
        ("--label", choice.label, {schema.label}, set()),
        ("--numeric", choice.numeric, set(schema.numeric), unused),
        ("--ignore", choice.ignore, set(), unused),
    ):
        if words and set(finder.find(flag, words)) - either != expected:
            raise CommandError(f"{flag} {words} differs from how {path} was trained; leave it out")


def locate(schema: Schema, source: Source, *, needs_label: bool) -> Positions:
    """Match a file to the schema: by name if both have a header, otherwise by position."""
    if schema.names and source.names:
        positions = _locate_by_name(schema, schema.names, source, source.names, needs_label)
    else:
        positions = _locate_by_position(schema, source, needs_label)
    for column in (positions.label, *positions.features):
        if column is not None and (kind := source.unreadable(column)):
            name = shown((source.names or [])[column])
            raise CommandError(f"{source.path}: column {name} holds {kind}; pass it to --ignore")
    return positions


def _locate_by_name(
    schema: Schema, wanted: list[str], source: Source, names: list[str], needs_label: bool
) -> Positions:
    found, expected = list(map(fold, names)), list(map(fold, wanted))
    if found[: schema.width] == expected:
        label, features = schema.label, schema.features
    elif not needs_label and found == expected[: schema.label] + expected[schema.label + 1 :]:
        label, features = -1, [c - (c > schema.label) for c in schema.features]
    else:
        finder = _Finder(source.path, names, source.width)
        label = finder.named(wanted[schema.label]) if needs_label else -1
        features = [finder.named(wanted[column]) for column in schema.features]
    known = {"", *map(fold, wanted)}
    unknown = [name for name in names if fold(name) not in known]
    return Positions(label if needs_label else None, features, unknown)


def _locate_by_position(schema: Schema, source: Source, needs_label: bool) -> Positions:
    width, used = source.width, source.used_width()
    fits = used <= schema.width <= width
    fits_without_label = not needs_label and used <= schema.width - 1 <= width
    if fits and fits_without_label:  # an empty last column, or a trailing delimiter?
        cells = (row[schema.label] for row in source.sample)
        fits = all(not cell or parse_label(cell) is not None for cell in cells)
    if fits:
        return Positions(schema.label if needs_label else None, schema.features, [])
    if fits_without_label:
        return Positions(None, [c - (c > schema.label) for c in schema.features], [])
    without = "" if needs_label else f", or {schema.width - 1} without the label"
    raise CommandError(
        f"{source.path} has {used} columns, but the first training file has {schema.width}{without}"
    )


def _guess_label(source: Source, finder: "_Finder") -> int:
    usual = set(map(fold, LABEL_NAMES))
    found = [column for column, name in enumerate(source.names or ()) if fold(name) in usual]
    if len(found) == 1:
        return found[0]
    if not found and all(parse_label(row[0]) is not None for row in source.sample[:3]):
        return 0
    raise CommandError(f"name the label of {source.path} with --label; {finder.listing()}")


def _starts_with_row_numbers(source: Source) -> bool:
    """Spot the index that pandas and R write: a first column of row numbers with no name."""
    cells = [row[0] for row in source.sample]
    unnamed = bool(source.names) and (source.names or [])[0] in ("", "Unnamed: 0")
    if not unnamed or not all(cell.isdecimal() and len(cell) < 20 for cell in cells):
        return False
    # After pandas.concat the numbers start again.
    in_order = sum(int(after) == int(cell) + 1 for cell, after in pairwise(cells))
    return len(set(cells)) == len(cells) or 2 * in_order > len(cells)


class _Finder:
    """Finds the columns that a flag means."""

    def __init__(self, path: str, names: list[str] | None, width: int) -> None:
        self._path, self._names, self._width = path, names or [], width
        self._folded: dict[str, list[int]] = {}
        for column, name in enumerate(self._names):
            self._folded.setdefault(fold(name), []).append(column)

    def listing(self) -> str:
        if not self._names:
            return f"no header was found, so its columns are numbered 0-{self._width - 1}"
        listed = ", ".join(name[:40] or '""' for name in self._names[:_LISTED_COLUMNS])
        more = len(self._names) - _LISTED_COLUMNS
        return f"its columns are {listed}" + (f" and {more} more" if more > 0 else "")

    def find(self, flag: str, words: str) -> list[int]:
        """Resolve a list of names, numbers and ranges."""
        if "," in words and (whole := self._by_name(words)) is not None:
            return [whole]
        items = filter(None, (word.strip() for word in words.split(",")))
        return [column for item in items for column in self._find_item(flag, item)]

    def named(self, name: str) -> int:
        if (column := self._by_name(name)) is None:
            raise CommandError(f"{self._path} has no column {shown(name)}; {self.listing()}")
        return column

    def _find_item(self, flag: str, item: str) -> range:
        only_numbers = re.fullmatch(r"\d*-\d+", item) and item not in self._names
        if not only_numbers and (column := self._one(item)) is not None:
            return range(column, column + 1)
        for dash in re.finditer("-", item):
            first, last = self._one(item[: dash.start()]), self._one(item[dash.end() :])
            if first is not None and last is not None:
                if first > last:
                    raise CommandError(f"{flag}: the range {shown(item)} runs backwards")
                return range(first, last + 1)
        raise CommandError(f"{flag}: {self._path} has no column {shown(item)}; {self.listing()}")

    def _one(self, word: str) -> int | None:
        word = word.strip()
        if re.fullmatch(r"[0-9]{1,9}", word) and int(word) < self._width:
            return int(word)
        return self._by_name(word) if word else None

    def _by_name(self, name: str) -> int | None:
        found = self._folded.get(fold(name), [])
        if len(found) > 1:
            found = [column for column in found if self._names[column] == name] or found
        if len(found) > 1:
            numbers = " and ".join(map(str, found))
            raise CommandError(f"{self._path}: columns {numbers} are both named {shown(name)}")
        return found[0] if found else None
