"""What the text of a cell means as a name, a label or a number."""

import math
import re
import unicodedata

LABEL_FORMS = "0/1, -1/1, true/false or yes/no"

_LABEL_WORDS = {"true": 1, "yes": 1, "false": 0, "no": 0}
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "\\n"}
_PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII)
_GROUPED = r"[+-]?[1-9]\d{{0,2}}(?:{mark}\d{{3}})+(?:{point}\d*)?"


def fold(name: str) -> str:
    """Reduce a column's name so that ``Site ID``, ``site_id`` and ``siteId`` are equal."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name)).casefold()


def is_number(text: str) -> bool:
    return _PLAIN_NUMBER.fullmatch(_simplified(text).replace(",", ".")) is not None


def parse_label(text: str) -> int | None:
    """Return 1, 0 or -1, or None if ``text`` is not a label."""
    text = _simplified(text)
    if re.fullmatch(r"[+-]?0*[01]([.,]0*)?(e[+-]?0+)?", text):
        return int(float(text.replace(",", ".")))
    return _LABEL_WORDS.get(text)


def parse_number(text: str, decimal: str | None, *, doubt_points: bool) -> float:
    """Return the number in a cell, NaN if it is missing. Raise ValueError with the cause.

    ``decimal`` is the decimal mark, if known. Otherwise "1,234" is refused as ambiguous, and so
    is "1.234" if ``doubt_points``.
    """
    text = _simplified(text)
    if text in _MISSING:
        return math.nan
    readings = {point: _read(text, point) for point in decimal or ".,"}
    if not decimal and not doubt_points and "," not in text and readings["."] is not None:
        del readings[","]
    numbers = {number for number in readings.values() if number is not None}
    if len(numbers) > 1:
        raise ValueError("is ambiguous; name the decimal mark with --decimal . or --decimal ,")
    if not numbers or not math.isfinite(number := numbers.pop()):
        raise ValueError("is not a finite number; fix it, or leave the column out of --numeric")
    return number


def _simplified(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").strip().lower()


def _read(text: str, point: str) -> float | None:
    """Read a number whose decimal mark is ``point``, with or without marks between thousands."""
    other = "," if point == "." else "."
    for mark in (other, " ", "'"):
        if re.fullmatch(_GROUPED.format(mark=re.escape(mark), point=re.escape(point)), text):
            text = text.replace(mark, "")
    plain = text.replace(point, ".")
    return float(plain) if other not in text and _PLAIN_NUMBER.fullmatch(plain) else None
