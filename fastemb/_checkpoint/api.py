"""The public checkpoint functions."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from fastemb._checkpoint.format.draft import Draft
from fastemb._checkpoint.format.manifest import check_folder, read_manifest
from fastemb._checkpoint.live.deltas import apply_shard_delta
from fastemb._checkpoint.live.load import load_mapped, load_shard
from fastemb._checkpoint.live.named_tables import take_apart
from fastemb._checkpoint.live.save import write_shard
from fastemb._checks import check_bool
from fastemb.optim import Optimizer

Path = str | os.PathLike[str]


def save(
    obj: Any, path: Path, *, base: Path | None = None, metadata: Mapping[str, Any] | None = None
) -> None:
    """Write a `Table`, `Collection` or Ray handle to the folder `path`, atomically and durably.

    The checkpoint holds one whole step, even while other threads train. It replaces a checkpoint
    at `path`, but nothing else.

    Parameters
    ----------
    base : path or None
        A checkpoint that `obj` was saved to or loaded from. Only what has changed since is written.
    metadata : dict or None
        Anything that JSON can hold, for `read_metadata`.

    Examples
    --------
    >>> import tempfile, fastemb
    >>> table = fastemb.Table(2)
    >>> table.assign([7], [[1, 2]])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fastemb.save(table, folder)
    ...     fastemb.load(folder).lookup([7]).tolist()
    [[1.0, 2.0]]
    """
    if hasattr(type(obj), "_save_checkpoint"):
        obj._save_checkpoint(path, base=base, metadata=metadata)
        return
    take_apart(obj)  # refuses other types before any folder is made
    with Draft(path, base=base, metadata=metadata) as draft:
        draft.publish([write_shard(obj, draft.job, 0, 1)])


def load(path: Path, *, mmap: bool = False, optimizers: Iterable[type[Optimizer]] = ()) -> Any:
    """Return the `Table` or `Collection` saved at `path`, following a delta's chain.

    Parameters
    ----------
    mmap : bool
        Map the files instead of reading them. The result is read-only and shares its memory with
        other processes. Sizes are checked, but not the rows' checksums.
    optimizers : classes
        The custom optimizer classes that the checkpoint uses, matched by name.
    """
    if check_bool("mmap", mmap):
        return load_mapped(path, optimizers=optimizers)
    return load_shard(path, 0, 1, optimizers=optimizers)


def apply_delta(obj: Any, path: Path, *, optimizers: Iterable[type[Optimizer]] = ()) -> None:
    """Bring `obj` from a delta's base to the delta at `path`.

    Lookups in other threads see it before or after, never between. `optimizers` is needed only
    if the delta changes to a custom optimizer class.
    """
    if hasattr(type(obj), "_apply_delta"):
        obj._apply_delta(path, optimizers=optimizers)
    else:
        apply_shard_delta(obj, path, 0, 1, optimizers=optimizers)


def read_metadata(path: Path) -> dict[str, Any]:
    """Return the `metadata` that was saved at `path`, or an empty dict. No rows are read."""
    return read_manifest(check_folder("path", path)).metadata
