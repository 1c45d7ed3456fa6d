"""Put a checkpoint in a local folder, so that a crash at any point leaves the old or the new."""

import contextlib
import dataclasses
import errno
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Collection, Iterator
from typing import Self

from fastemb._checkpoint.format.storage.files import (
    LOCK,
    FileInput,
    FileOutput,
    locked,
    naming,
    open_regular,
    require_posix,
    sync_folder,
)
from fastemb._checkpoint.format.storage.location import (
    MANIFEST,
    MAX_MANIFEST_BYTES,
    FileError,
    Location,
    Output,
    Staging,
)
from fastemb._errors import CheckpointError

_STAGING = re.compile(r"\.fastemb-[0-9a-f]{8}-[0-9a-f]{16}")
_JOURNAL = ".fastemb-journal"
"""In a staging folder: the old files and the new, of which one set will be left over."""


@dataclasses.dataclass(frozen=True)
class LocalPath(Location):
    path: str  # absolute

    is_local = True
    piece_bytes = 8 << 20

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> Self:
        return type(self)(os.path.join(self.path, name))

    def resolve(self, relative: str) -> Self:
        return type(self)(os.path.realpath(os.path.join(self.path, relative)))

    def path_to(self, other: Location) -> str | None:
        return os.path.relpath(other.path, self.path) if isinstance(other, LocalPath) else None

    def names(self) -> list[str] | None:
        if not os.path.lexists(self.path):
            return None
        if not os.path.isdir(self.path):
            raise CheckpointError(f"{self} is a file, but a checkpoint is a folder")
        with naming(self.path):
            return os.listdir(self.path)

    def read(self, limit: int) -> bytes | None:
        try:
            with open_regular(self.path) as file, naming(self.path):
                size, data = min(limit, os.fstat(file.fileno()).st_size), b""
                while piece := file.read(size - len(data)):
                    data += piece
                return data
        except FileError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR):
                return None
            raise

    def open(self) -> FileInput:
        return FileInput(self.path)

    def create(self, size: int) -> FileOutput:
        return FileOutput(self.path)

    @contextlib.contextmanager
    def replace(self, size: int) -> Iterator[Output]:
        if os.path.isdir(self.path):
            raise ValueError(f"{self} is a folder; choose another name")
        with self.stage() as staging:
            staged = staging.folder / os.path.basename(self.path)
            with contextlib.closing(staged.create(size)) as output:
                yield output
                output.finish()
            with naming(self.path):
                os.replace(str(staged), self.path)
                sync_folder(os.path.dirname(self.path))

    def delete(self) -> bool:
        with contextlib.suppress(OSError):
            os.unlink(self.path)
        return not os.path.lexists(self.path)

    @contextlib.contextmanager
    def stage(self) -> Iterator[Staging]:
        """Make a hidden folder, inside this one if it exists and beside it if not, and lock it."""
        require_posix(self.path)
        parent, name = os.path.split(self.path)
        prefix = f".fastemb-{zlib.crc32(os.fsencode(name)):08x}-"
        with contextlib.ExitStack() as cleanup:
            with naming(self.path):
                _make_folders(parent)
                self._sweep(parent, prefix)
                self._sweep(self.path, "")
                while True:
                    home = self.path if os.path.isdir(self.path) else parent
                    staging = os.path.join(home, prefix + (token := secrets.token_hex(8)))
                    cleanup.callback(self._discard, staging)
                    os.mkdir(staging)
                    with contextlib.suppress(FileNotFoundError):  # swept before it was locked
                        cleanup.enter_context(locked(staging, wait=True))
                        break
            yield Staging(LocalPath(staging), token)

    def publish(self, staging: Staging, files: Collection[str], manifest: bytes) -> None:
        with contextlib.closing((staging.folder / MANIFEST).create(len(manifest))) as output:
            output.write(memoryview(manifest), 0)
            output.finish()
        with naming(self.path):
            if os.path.lexists(self.path) or not self._rename_whole(str(staging.folder)):
                with locked(self.path, wait=True):
                    try:
                        self._move_in(str(staging.folder), files)
                    finally:
                        (self / LOCK).delete()

    def _rename_whole(self, staging: str) -> bool:
        sync_folder(staging)
        try:
            os.rename(staging, self.path)
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):  # another save came first
                return False
            raise
        (self / LOCK).delete()
        sync_folder(os.path.dirname(self.path))
        return True

    def _move_in(self, staging: str, files: Collection[str]) -> None:
        self.check_target()
        with open(f"{staging}/{_JOURNAL}", "x") as journal:
            journal.write("\n".join([*self.listed_files(), *files]))
        for name in files:
            os.rename(f"{staging}/{name}", f"{self}/{name}")
        sync_folder(self.path)
        os.replace(f"{staging}/{MANIFEST}", f"{self}/{MANIFEST}")
        sync_folder(self.path)

    def _discard(self, staging: str) -> None:
        """Delete a staging folder, and the files that its save has made useless."""
        with contextlib.suppress(OSError, CheckpointError):
            if journal := (LocalPath(staging) / _JOURNAL).read(MAX_MANIFEST_BYTES):
                sync_folder(self.path)  # the save may have stopped just after its deciding rename
                if not self.delete_unlisted(journal.decode("latin-1").split()):
                    return  # the next save tries again
            shutil.rmtree(staging, ignore_errors=True)

    def _sweep(self, folder: str, prefix: str) -> None:
        """Discard the staging folders of saves that died, which no process has locked."""
        with contextlib.suppress(OSError):
            for name in os.listdir(folder):
                if name.startswith(prefix) and _STAGING.fullmatch(name):
                    staging = os.path.join(folder, name)
                    with contextlib.suppress(OSError), locked(staging, wait=False) as is_dead:
                        if is_dead:
                            self._discard(staging)


def _make_folders(path: str) -> None:
    if not os.path.isdir(path):
        _make_folders(os.path.dirname(path))
        with contextlib.suppress(FileExistsError):
            os.mkdir(path)
        sync_folder(os.path.dirname(path))
