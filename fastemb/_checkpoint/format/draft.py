"""A checkpoint while it is being written, by one process or by one for each shard."""

import contextlib
import dataclasses
import os
import secrets
from collections.abc import Sequence
from typing import Any, Self

from fastemb._checkpoint.format import folders
from fastemb._checkpoint.format.chain import follow
from fastemb._checkpoint.format.json_codec import Json, check_metadata
from fastemb._checkpoint.format.manifest import (
    Base,
    Manifest,
    SavedTable,
    check_folder,
    read_manifest,
)
from fastemb._errors import CheckpointError


@dataclasses.dataclass(frozen=True)
class Job:
    """What a process needs to write its shard."""

    staging: str
    id: str
    base: str | None  # an absolute path
    base_id: str | None

    def file_name(self, table_number: int, shard_id: int) -> str:
        return f"{table_number:03}-{shard_id:03}-{self.staging[-16:]}.safetensors"


def report(features: dict[str, str] | None, tables: dict[str, SavedTable]) -> Json:
    """Describe some shards' files for `Draft.publish`."""
    return {"features": features, "tables": {n: table.to_json() for n, table in tables.items()}}


class Draft:
    """Context that leaves `path` as it was, unless `publish` is called.

    A checkpoint's id stands for its contents, so a rearranged copy passes on its `checkpoint_id`.
    """

    job: Job

    def __init__(
        self, path: Any, *, base: Any = None, metadata: Any = None, checkpoint_id: str | None = None
    ) -> None:
        self._path, self._metadata = check_folder("path", path), check_metadata(metadata)
        self._base = None if base is None else read_manifest(check_folder("base", base))
        if self._base is not None and self._path in [link.folder for link in follow(self._base)]:
            raise CheckpointError(
                f"{self._path} is in the chain of base, so the delta would replace a checkpoint "
                "that it needs; save it to another folder"
            )
        folders.check_target(self._path)
        self._id = secrets.token_hex(16) if checkpoint_id is None else checkpoint_id
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        staging, base = self._cleanup.enter_context(folders.staging_folder(self._path)), self._base
        self.job = Job(staging, self._id, *((base.folder, base.id) if base else (None, None)))
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def publish(self, reports: Sequence[Json]) -> None:
        """Write the manifest from the shards' reports, in order, and put it all in place."""
        shards = [{n: SavedTable.from_json(t) for n, t in r["tables"].items()} for r in reports]
        specs = [{name: table.spec for name, table in shard.items()} for shard in shards]
        for number, found in enumerate(specs):
            if found != specs[0]:
                raise CheckpointError(
                    f"{self._path} was not saved: shards 0 and {number} differ in their tables, "
                    "options or step"
                )
        tables = {
            name: SavedTable(spec, [entry for shard in shards for entry in shard[name].shards])
            for name, spec in specs[0].items()
        }
        base, features = None, reports[0]["features"]
        if self._base is not None:
            base = Base(os.path.relpath(self._base.folder, self._path), self._base.id)
        manifest = Manifest(self._path, self._id, base, features, tables, self._metadata)
        folders.publish(self.job.staging, self._path, manifest.files, manifest.to_bytes())
