"""Reads a text file in any compression, encoding and line ending as blocks of UTF-8 lines."""

import bz2
import codecs
import gzip
import lzma
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastemb.cli._errors import CommandError, require

MAX_LINE_BYTES = 4 << 20
LINE_LIMIT = f"the limit of {MAX_LINE_BYTES >> 20} MiB"
BLOCK_BYTES = 1 << 20

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "is a zip archive or an Excel workbook; unpack it or save it as CSV",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook; save it as CSV",
}


class BadLine(Exception):
    """The line after those handed out cannot be read. The caller knows its number."""


def open_bytes(path: str) -> Any:
    """Open a file for reading, unpacking it if its first bytes say that it is compressed."""
    with open(path, "rb") as file:
        start = file.read(10)
    if start.startswith(b"\x1f\x8b"):
        return gzip.open(path)
    if start.startswith(b"BZh") and start[4:] == b"1AY&SY":
        return bz2.open(path)
    if start.startswith(b"\xfd7zXZ\0"):
        return lzma.open(path)
    if start.startswith(b"\x28\xb5\x2f\xfd"):
        arrow = require("pyarrow", extra="cli", purpose="reading a file")
        return arrow.input_stream(path, compression="zstd")
    if start[:4] in _NOT_TEXT:
        raise CommandError(f"{path} {_NOT_TEXT[start[:4]]}")
    return open(path, "rb")


def read_chunks(path: str) -> Iterator[bytes]:
    """Yield the unpacked bytes of a file."""
    with open_bytes(path) as file:
        try:
            while chunk := file.read(BLOCK_BYTES):
                yield chunk
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise CommandError(f"{path} is damaged or cut short: {error}") from error


def read_lines(path: str, encoding: str | None) -> Iterator[bytes]:
    """Yield blocks of whole UTF-8 lines that each end in a line feed."""
    rest, after_return = b"", False
    for chunk in _as_utf8(read_chunks(path), encoding):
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
    bad, cause = block.find(b"\0"), "holds a NUL byte, so this is not a CSV, TSV or Parquet file"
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
