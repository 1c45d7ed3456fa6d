"""Put a finished checkpoint in place, so that a crash at any point leaves the old or the new.

Every save gives its files new names, so replacing the manifest switches all of them at once.
"""

import contextlib
import errno
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Collection, Iterator

from fastemb._checkpoint.format.manifest import FILE_NAME, OPENING, PART_NAME, naming, open_regular
from fastemb._errors import CheckpointError

_STAGING = re.compile(r"\.fastemb-[0-9a-f]{8}-[0-9a-f]{16}")


def check_target(path: str) -> None:
    """Refuse anything but a new path, an empty folder, or a checkpoint or its remains."""
    if not os.path.lexists(path):
        return
    if not os.path.isdir(path):
        raise CheckpointError(f"{path} is a file, not a checkpoint; it was left as it is")
    with naming(path):
        names = {name for name in os.listdir(path) if not _STAGING.fullmatch(name)}
    parts = set(filter(PART_NAME.fullmatch, names))
    if names - parts - ({FILE_NAME} if parts else set()) and not _has_manifest(path):
        raise CheckpointError(
            f"{path} is not a checkpoint and is not empty; it was left as it is. "
            "Save to a new or empty folder"
        )


def _has_manifest(folder: str) -> bool:
    with contextlib.suppress(CheckpointError), open_regular(f"{folder}/{FILE_NAME}") as file:
        return file.read(len(OPENING)) == OPENING
    return False


@contextlib.contextmanager
def staging_folder(path: str) -> Iterator[str]:
    """Yield a new hidden folder on the file system of `path`, and delete what remains of it."""
    parent, name = os.path.split(path)
    prefix = f".fastemb-{zlib.crc32(os.fsencode(name)):08x}-"
    with contextlib.ExitStack() as cleanup:
        with naming(path):
            _make_folders(parent)
            _sweep(parent, prefix)
            _sweep(path, "")
            while True:
                home = path if os.path.isdir(path) else parent
                staging = os.path.join(home, prefix + secrets.token_hex(8))
                cleanup.callback(shutil.rmtree, staging, ignore_errors=True)
                os.mkdir(staging)
                with contextlib.suppress(FileNotFoundError):
                    cleanup.enter_context(_locked(staging, wait=True))
                if os.path.isdir(staging):  # or another save swept it before it was locked
                    break
        yield staging


def publish(staging: str, path: str, files: Collection[str], manifest: bytes) -> None:
    """Turn the durable `files` in `staging` into the checkpoint at `path`."""
    with naming(os.path.join(path, FILE_NAME)), open(f"{staging}/{FILE_NAME}", "xb") as file:
        file.write(manifest)
        file.flush()
        os.fsync(file.fileno())
    with naming(path):
        if not os.path.lexists(path) and _rename_whole(staging, path):
            return
        with _locked(path, wait=True):
            check_target(path)
            _replace_contents(staging, path, files)


def _rename_whole(staging: str, path: str) -> bool:
    sync_folder(staging)
    try:
        os.rename(staging, path)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):  # another save came first
            return False
        raise
    sync_folder(os.path.dirname(path))
    return True


def _replace_contents(staging: str, path: str, files: Collection[str]) -> None:
    old = set(filter(PART_NAME.fullmatch, os.listdir(path)))
    try:
        for name in files:
            os.rename(f"{staging}/{name}", f"{path}/{name}")
        sync_folder(path)
        os.replace(f"{staging}/{FILE_NAME}", f"{path}/{FILE_NAME}")
    except BaseException:
        if os.path.exists(f"{staging}/{FILE_NAME}"):
            _delete(path, files)
        raise
    sync_folder(path)
    _delete(path, old)


def _delete(folder: str, names: Collection[str]) -> None:
    for name in names:
        with contextlib.suppress(OSError):
            os.unlink(f"{folder}/{name}")


def _make_folders(path: str) -> None:
    if not os.path.isdir(path):
        _make_folders(os.path.dirname(path))
        with contextlib.suppress(FileExistsError):
            os.mkdir(path)
        sync_folder(os.path.dirname(path))


def _sweep(folder: str, prefix: str) -> None:
    """Delete the staging folders of saves that died, which no process has locked."""
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            if name.startswith(prefix) and _STAGING.fullmatch(name):
                with contextlib.suppress(OSError), _locked(f"{folder}/{name}", wait=False) as held:
                    if held:
                        shutil.rmtree(f"{folder}/{name}")


@contextlib.contextmanager
def _opened(folder: str) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _locked(folder: str, *, wait: bool) -> Iterator[bool]:
    """Yield whether the lock is held. Some network file systems cannot lock a folder."""
    import fcntl  # here, so that fastemb imports on systems without it

    with _opened(folder) as descriptor:
        held = False
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            held = True
        try:
            yield held
        finally:
            if held:  # closing is not enough if a forked child has the descriptor too
                fcntl.flock(descriptor, fcntl.LOCK_UN)


def sync_folder(folder: str) -> None:
    try:
        with _opened(folder) as descriptor:
            os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):  # it cannot be done
            raise
