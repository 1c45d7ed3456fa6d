"""Keep checkpoints in an object store, through fsspec.

A store has no locks and no renaming, but it replaces an object in one step. So a save writes its
files straight into the folder, under new names, and the manifest last.
"""

import contextlib
import dataclasses
import datetime
import errno
import posixpath
import secrets
from collections.abc import Collection, Iterator
from typing import Any, Self

import numpy as np

from fastemb._checkpoint.format.checksum import Bytes
from fastemb._checkpoint.format.storage.location import (
    MANIFEST,
    PART_NAME,
    FileError,
    Location,
    Output,
    Staging,
)
from fastemb._errors import CheckpointError

_BLOCK_BYTES = 16 << 20
_MOST_BLOCKS = 9000  # S3 takes 10,000 for one object
_ABANDONED_AFTER = datetime.timedelta(days=1)


@dataclasses.dataclass(frozen=True)
class Url(Location):
    scheme: str
    path: str  # all that follows "://"
    options: dict[str, Any] = dataclasses.field(compare=False, repr=False)

    is_local = False
    piece_bytes = 16 << 20

    @classmethod
    def of(cls, scheme: str, path: str, options: dict[str, Any]) -> Self:
        path = posixpath.normpath(f"/{path.lstrip('/')}") if path.strip("/") else ""
        return cls(scheme, path.lstrip("/"), options)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}"

    def __truediv__(self, name: str) -> Self:
        return dataclasses.replace(self, path=posixpath.join(self.path, name))

    def resolve(self, relative: str) -> Self:
        found = self.of(self.scheme, f"{self.path}/{relative}", self.options)
        if self.path_to(found) is None:  # a file must not send the caller's credentials elsewhere
            raise CheckpointError(f"{found} is outside the bucket of {self}")
        return found

    def path_to(self, other: Location) -> str | None:
        if not isinstance(other, Url) or other._bucket != self._bucket:
            return None
        return posixpath.relpath(f"/{other.path}", f"/{self.path}")

    @property
    def _bucket(self) -> tuple[str, str]:
        return self.scheme, "" if self.scheme == "memory" else self.path.partition("/")[0]

    def connect(self) -> tuple[Any, str]:
        """Return fsspec's file system and the path in it, with no listing remembered."""
        try:
            import fsspec
        except ImportError:
            raise CheckpointError(
                f"{self}: a URL needs fsspec; run: pip install 'fastemb[fsspec]'"
            ) from None
        with _naming(self):
            store, path = fsspec.core.url_to_fs(str(self), **self.options)
            store.invalidate_cache(path)
        return store, path

    def names(self) -> list[str] | None:
        store, path = self.connect()
        with _naming(self):
            try:
                found = store.ls(path, detail=True)
            except FileNotFoundError:
                return None
        entries = {entry["name"].strip("/"): entry for entry in found}
        # Some stores list a folder itself, as an empty object.
        if (own := entries.pop(path.strip("/"), None)) and own["type"] == "file" and own["size"]:
            raise CheckpointError(f"{self} is a file, but a checkpoint is a folder")
        return [posixpath.basename(name) for name in entries] or None

    def read(self, limit: int) -> bytes | None:
        store, path = self.connect()
        with _naming(self):
            try:
                return bytes(store.cat_file(path, start=0, end=limit))
            except FileNotFoundError:
                return None
            except OSError:
                if store.size(path):  # S3 refuses any range of an empty object
                    raise
                return b""

    def open(self) -> "_Download":
        return _Download(self)

    def create(self, size: int) -> "_Upload":
        return _Upload(self, size)

    @contextlib.contextmanager
    def replace(self, size: int) -> Iterator[Output]:
        staged = self.of(self.scheme, f"{self.path}.fastemb-{secrets.token_hex(8)}", self.options)
        try:
            with contextlib.closing(staged.create(size)) as output:
                yield output
                output.finish()
            store, path = self.connect()
            with _naming(self):
                store.mv(staged.connect()[1], path)
        except BaseException:
            staged.delete()
            raise

    def delete(self) -> bool:
        with contextlib.suppress(CheckpointError), _naming(self):
            store, path = self.connect()
            store.rm_file(path)
            return True
        return False

    @contextlib.contextmanager
    def stage(self) -> Iterator[Staging]:
        token = secrets.token_hex(8)
        try:
            yield Staging(self, token)
        except _UndecidedError:
            raise
        except BaseException:
            with contextlib.suppress(CheckpointError):
                self.delete_unlisted(name for name in self.names() or () if token in name)
            raise

    def publish(self, staging: Staging, files: Collection[str], manifest: bytes) -> None:
        present, old = set(self.names() or ()), self.listed_files()
        if missing := set(files) - present:
            raise CheckpointError(
                f"{self / min(missing)} is not in the store; every shard must save to the same one"
            )
        store, path = (self / MANIFEST).connect()
        try:
            store.pipe_file(path, manifest)
        except Exception as error:
            raise _UndecidedError(errno.EIO, _cause(error), str(self / MANIFEST)) from error
        self.delete_unlisted([*old, *self._abandoned(present - old - set(files))])

    def _abandoned(self, names: set[str]) -> Iterator[str]:
        """Yield the files of saves that died, which only their age tells from a running save's."""
        with contextlib.suppress(CheckpointError), _naming(self):
            store, path = self.connect()
            for name in filter(PART_NAME.fullmatch, names):
                age = store.modified(f"{path}/{MANIFEST}") - store.modified(f"{path}/{name}")
                if age > _ABANDONED_AFTER:
                    yield name


class _UndecidedError(FileError):
    """The manifest was sent and may still arrive, so the files that it lists must stay."""


@contextlib.contextmanager
def _naming(url: Url) -> Iterator[None]:
    """Report errors as checkpoint errors. Each store's client has classes of its own."""
    try:
        yield
    except (CheckpointError, MemoryError):
        raise
    except OSError as error:
        codes = {FileNotFoundError: errno.ENOENT, PermissionError: errno.EACCES}
        code = error.errno or codes.get(type(error), errno.EIO)
        raise FileError(code, _cause(error), str(url)) from error
    except Exception as error:
        raise CheckpointError(f"{url}: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


class _Download:
    def __init__(self, url: Url) -> None:
        self._url, (self._store, self._path) = url, url.connect()
        with _naming(url):
            self.size: int = self._store.size(self._path)

    def read_into(self, out: Bytes, position: int) -> int:
        with _naming(self._url):
            data = self._store.cat_file(self._path, start=position, end=position + len(out))
            out[: len(data)] = np.frombuffer(data, np.uint8)
        return len(data)

    def map(self, *, huge_pages: bool) -> Bytes:
        raise CheckpointError(f"{self._url}: only a local file can be mapped")

    def close(self) -> None:
        """Nothing is held between reads."""


class _Upload:
    """A file that must be written from start to end. One block of it is in memory at a time."""

    def __init__(self, url: Url, size: int) -> None:
        self._url, (store, path) = url, url.connect()
        self._written, block = 0, max(_BLOCK_BYTES, size // _MOST_BLOCKS)
        with _naming(url):
            if not getattr(store, "async_impl", False):  # those have real folders, as SFTP does
                store.makedirs(posixpath.dirname(path), exist_ok=True)
            self._file = store.open(path, "wb", block_size=block)

    def write(self, data: memoryview, position: int) -> None:
        assert position == self._written or not data
        with _naming(self._url):
            self._file.write(data)
        self._written += len(data)

    def finish(self) -> None:
        with _naming(self._url):
            self._file.close()
        self._file = None

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(Exception):
                file.discard()
            with contextlib.suppress(AttributeError):
                file.closed = True  # or collecting it would upload what it has
