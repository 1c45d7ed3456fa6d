"""Read and write manifest.json. docs/format.md specifies it."""

import contextlib
import dataclasses
import io
import json
import os
import re
import reprlib
import stat
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from fastemb._checkpoint.format.json_codec import Json, count, member
from fastemb._checkpoint.format.spec import Spec
from fastemb._errors import CheckpointError

VERSION = 1
FILE_NAME = "manifest.json"
OPENING = b'{\n "format": "fastemb",'
PART_NAME = re.compile(r"[0-9]{3,9}-[0-9]{3,9}-[0-9a-f]{16}\.safetensors")
ONLY_TABLE = "table"
"""The name of a table that is saved on its own."""

_MAX_BYTES = 64 << 20
_TOTALS = ("admitted", "evicted", "saturated")
_CLOSING = b',\n "crc32": "%08x"\n}\n'


class FileError(CheckpointError, OSError):
    """The system refused to read or write a file. It keeps the `errno`."""

    def __str__(self) -> str:
        return f"{self.filename}: {self.strerror}"


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Report the system's errors as checkpoint errors about `path`."""
    try:
        yield
    except FileError:
        raise
    except OSError as error:
        raise FileError(error.errno, error.strerror or str(error), path) from None


def open_regular(path: str) -> io.FileIO:
    """Open a file to read, without hanging on a pipe."""
    with naming(path):
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise CheckpointError(f"{path}: not a regular file")
        return io.FileIO(path)


def check_folder(name: str, path: Any) -> str:
    """Return an argument as an absolute path with no symbolic links."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"{name} must be a folder's path, got {reprlib.repr(path)}")
    if not (text := os.fsdecode(path)) or "\0" in text:
        raise ValueError(f"{name} must be a folder's path, got {text!r}")
    return os.path.realpath(text)


class Counts(NamedTuple):
    """One section of one file."""

    stored: int
    removed: int
    total: int  # in this shard of the table, once the whole chain is applied


@dataclasses.dataclass(frozen=True)
class Entry:
    """The file that holds one shard of one table."""

    file: str
    counts: dict[str, Counts]
    totals: dict[str, int]
    crc32: dict[str, int]

    @classmethod
    def from_json(cls, record: Json, spec: Spec) -> Self:
        if not PART_NAME.fullmatch(file := member(record, "file", str)):
            raise ValueError(f"{reprlib.repr(file)} is not the name of a file in this folder")
        counts, checksums, saved = {}, {}, member(record, "crc32", dict)
        for name, section in spec.sections.items():
            numbers = member(record, name, dict)
            counts[name] = Counts(*(count(numbers, field) for field in Counts._fields))
            for column in (section.keys, section.removed, *section.columns):
                checksums[column.name] = int(member(saved, column.name, str), 16)
        return cls(file, counts, {name: count(record, name) for name in _TOTALS}, checksums)

    def to_json(self) -> Json:
        counts = {name: numbers._asdict() for name, numbers in self.counts.items()}
        checksums = {name: f"{crc:08x}" for name, crc in self.crc32.items()}
        return {"file": self.file, **counts, **self.totals, "crc32": checksums}


class SavedTable(NamedTuple):
    spec: Spec
    shards: list[Entry]

    @classmethod
    def from_json(cls, record: Json) -> Self:
        spec = Spec.from_json(record)
        return cls(spec, [Entry.from_json(entry, spec) for entry in member(record, "shards", list)])

    def to_json(self) -> Json:
        return {**self.spec.to_json(), "shards": [entry.to_json() for entry in self.shards]}

    def sum(self, section: str) -> Counts:
        counts = [entry.counts.get(section, (0, 0, 0)) for entry in self.shards]
        return Counts(*map(sum, zip(*counts, strict=True)))

    def totals(self, shard_id: int = 0, num_shards: int = 1) -> dict[str, int]:
        """Return a shard's share of the totals. The shares add up for any number of shards."""
        entries = self.shards[shard_id::num_shards]
        return {name: min(sum(e.totals[name] for e in entries), 2**63 - 1) for name in _TOTALS}


class Base(NamedTuple):
    path: str  # relative to the delta's folder
    id: str


@dataclasses.dataclass(frozen=True)
class Manifest:
    folder: str
    id: str
    base: Base | None
    features: dict[str, str] | None  # None for a table on its own
    tables: dict[str, SavedTable]
    metadata: Json
    version: int = VERSION

    @property
    def path(self) -> str:
        return os.path.join(self.folder, FILE_NAME)

    @property
    def num_shards(self) -> int:
        return len(next(iter(self.tables.values())).shards)

    @property
    def files(self) -> list[str]:
        return [entry.file for table in self.tables.values() for entry in table.shards]

    def to_bytes(self) -> bytes:
        record = {
            "format": "fastemb",
            "version": self.version,
            "id": self.id,
            "base": self.base and self.base._asdict(),
            "features": self.features,
            "tables": {name: table.to_json() for name, table in self.tables.items()},
            "metadata": self.metadata,
        }
        text = seal(record)
        if len(text) > _MAX_BYTES:
            raise ValueError(
                f"the manifest would take {len(text):,} bytes, over the limit of {_MAX_BYTES:,}; "
                "keep large metadata in a file of its own"
            )
        return text


def seal(record: Json) -> bytes:
    """Return JSON whose last member is the checksum of all that comes before it."""
    body = json.dumps(record, indent=1).removesuffix("\n}").encode()
    return body + _CLOSING % zlib.crc32(body)


def read_manifest(folder: str) -> Manifest:
    path = os.path.join(folder, FILE_NAME)
    if not os.path.isdir(folder):
        cause = "a checkpoint is a folder" if os.path.exists(folder) else "no such folder"
        raise CheckpointError(f"{folder} is not a checkpoint: {cause}")
    if not os.path.lexists(path):
        raise CheckpointError(f"{folder} is not a checkpoint: {FILE_NAME} is missing")
    with open_regular(path) as file, naming(path):
        if os.fstat(file.fileno()).st_size > _MAX_BYTES:
            raise CheckpointError(f"{path}: over {_MAX_BYTES:,} bytes, too large for a manifest")
        text = file.readall()
    try:
        return _parse(folder, _unseal(path, text))
    except (TypeError, ValueError, ArithmeticError, RecursionError) as error:
        raise CheckpointError(f"{path}: damaged manifest: {error}") from None


def _unseal(path: str, text: bytes) -> Json:
    record = json.loads(text.decode())
    if not isinstance(record, dict) or record.get("format") != "fastemb":
        raise CheckpointError(f"{path}: not the manifest of a fastemb checkpoint")
    if (version := count(record, "version", low=1)) > VERSION:
        raise CheckpointError(
            f"{path}: format version {version} is newer than this fastemb reads "
            f"(up to {VERSION}); upgrade fastemb"
        )
    body = text[: -len(_CLOSING % 0)]
    if text != body + _CLOSING % zlib.crc32(body):
        raise ValueError("its checksum does not match, so it was changed after it was saved")
    return record


def _parse(folder: str, record: Json) -> Manifest:
    tables = {n: SavedTable.from_json(t) for n, t in member(record, "tables", dict).items()}
    shard_counts = {len(table.shards) for table in tables.values()}
    if len(shard_counts) != 1 or 0 in shard_counts:
        raise ValueError("there must be tables, all with the same number of shards")
    files = [entry.file for table in tables.values() for entry in table.shards]
    if len(set(files)) < len(files):
        raise ValueError("a file is listed twice")
    if (features := member(record, "features", dict, None)) is None:
        if list(tables) != [ONLY_TABLE]:
            raise ValueError(f"without features there must be one table, {ONLY_TABLE!r}")
    elif not features or any(member(features, name, str) not in tables for name in features):
        raise ValueError("there must be features, and each must name a table")
    base = _parse_base(member(record, "base", dict, None))
    for entry in (entry for table in tables.values() for entry in table.shards):
        for stored, removed, total in entry.counts.values():
            if stored > total or (base is None and (removed or stored != total)):
                raise ValueError(f"the counts of {entry.file} do not add up")
    metadata, version = member(record, "metadata", dict), record["version"]
    return Manifest(folder, member(record, "id", str), base, features, tables, metadata, version)


def _parse_base(record: Json | None) -> Base | None:
    if record is None:
        return None
    path = member(record, "path", str)
    if b"\0" in os.fsencode(path) or os.path.isabs(path) or len(path) > 4096:
        raise ValueError(f"the base must have a relative path, not {reprlib.repr(path)}")
    return Base(path, member(record, "id", str))
