"""Reads a text file in any encoding and line ending as blocks of UTF-8 lines."""

import codecs
from collections.abc import Iterator

import numpy as np

from fastemb._clicks.errors import line_error
from fastemb._clicks.reading.inputs import Input

MAX_LINE_BYTES = 4 << 20
LINE_LIMIT = f"the limit of {MAX_LINE_BYTES >> 20} MiB"
_SAMPLE_BYTES = 1 << 16
_SAMPLE_LINES = 20

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class BadLine(Exception):
    """The line after those handed out cannot be read. The caller knows its number."""


def read_lines(file: Input, encoding: str | None, first_line: int) -> Iterator[bytes]:
    """Yield blocks of whole UTF-8 lines that each end in a line feed, from `first_line` on."""
    skip = first_line - 1
    try:
        for block in _all_lines(file, encoding):
            if skip:
                *skipped, block = block.split(b"\n", skip)
                skip -= len(skipped)
            if block:
                yield block
    except BadLine as cause:
        if skip:
            raise line_error(file.name, first_line - skip, str(cause)) from cause
        raise


def read_start(file: Input, encoding: str | None, first_line: int) -> bytes:
    """Return enough lines to guess from."""
    start = b""
    try:
        for block in read_lines(file, encoding, first_line):
            start += block
            if not start.strip(b"\n \t,;") and len(start) <= MAX_LINE_BYTES:
                continue
            if start.count(b"\n") >= _SAMPLE_LINES or len(start) > MAX_LINE_BYTES:
                break
    except BadLine as cause:
        raise line_error(file.name, first_line + start.count(b"\n"), str(cause)) from cause
    short = start[: start.rfind(b"\n", 0, _SAMPLE_BYTES) + 1]
    return short if len(short.split()) >= _SAMPLE_LINES <= short.count(b"\n") else start


def _all_lines(file: Input, encoding: str | None) -> Iterator[bytes]:
    rest, after_return = b"", False
    for chunk in _as_utf8(file.chunks(), encoding):
        if not chunk:
            continue
        if after_return:  # a CRLF may straddle two chunks
            chunk = chunk.removeprefix(b"\n")
        after_return = chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        end = chunk.rfind(b"\n") + 1
        if len(rest) + (chunk.find(b"\n") if end else len(chunk)) > MAX_LINE_BYTES:
            raise BadLine(f"longer than {LINE_LIMIT}")
        if end:
            yield from _checked(rest + memoryview(chunk)[:end], encoding)
        rest = chunk[end:] if end else rest + chunk
    if rest:
        yield from _checked(rest + b"\n", encoding)


def _as_utf8(chunks: Iterator[bytes], encoding: str | None) -> Iterator[bytes]:
    chunk = next(chunks, b"")
    encoding = encoding or _guess_encoding(chunk)
    if codecs.lookup(encoding).name in ("utf-8", "utf-8-sig"):
        yield chunk.removeprefix(codecs.BOM_UTF8)
        yield from chunks
        return
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        yield decoder.decode(chunk).encode().removeprefix(codecs.BOM_UTF8)
        for chunk in chunks:
            yield decoder.decode(chunk).encode()
        yield decoder.decode(b"", final=True).encode()
    except UnicodeError as error:
        # The decoder does not say where in the text it stopped, only that it was in this chunk.
        raise BadLine(
            f"the text at or after this line is not valid {encoding}; name the right --encoding"
        ) from error


def _guess_encoding(start: bytes) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as a zero beside each digit and separator.
    even, odd = start[0:2000:2], start[1:2000:2]
    for zeros, others, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros.count(0) > len(zeros) / 4 and others.count(0) < len(others) / 16:
            return encoding
    return "utf-8"


def _checked(block: bytes, encoding: str | None) -> Iterator[bytes]:
    """Yield the lines up to the first that is not text, then raise for that one."""
    bad, cause = block.find(b"\0"), "holds a NUL byte, so this is neither text nor Parquet"
    if bad < 0 and np.frombuffer(block, np.uint8).max() > 127:  # faster than isascii()
        try:
            block.decode()
        except UnicodeDecodeError as error:
            bad = error.start
            cause = (
                f"byte 0x{block[bad]:02x} is not valid {encoding or 'UTF-8'}; "
                "name the file's encoding, as in --encoding cp1252"
            )
    good = block if bad < 0 else block[: block.rfind(b"\n", 0, bad) + 1]
    if good:
        yield good
    if bad >= 0:
        raise BadLine(cause)
