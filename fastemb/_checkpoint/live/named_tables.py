"""See a table and a collection alike, as named tables."""

from typing import Any

from fastemb._checkpoint.format.manifest import ONLY_TABLE, Manifest
from fastemb._errors import CheckpointError
from fastemb._tables.collection import Collection
from fastemb._tables.table import Table

Features = dict[str, str] | None


def take_apart(obj: Any) -> tuple[dict[str, Table], Features]:
    if isinstance(obj, Table):
        return {ONLY_TABLE: obj}, None
    if isinstance(obj, Collection):
        return dict(obj.tables), dict(obj.features)
    raise TypeError(f"obj must be a fastemb.Table or Collection, got {type(obj).__name__}")


def put_together(tables: dict[str, Table], features: Features) -> Table | Collection:
    return tables[ONLY_TABLE] if features is None else Collection(tables, features=features)


def check_same_tables(tables: dict[str, Table], features: Features, manifest: Manifest) -> None:
    if (features is None, tables.keys()) != (manifest.features is None, manifest.tables.keys()):
        saved, given = (
            "a table" if has_features is None else f"a collection of {list(names)}"
            for names, has_features in ((manifest.tables, manifest.features), (tables, features))
        )
        raise CheckpointError(f"{manifest.folder} holds {saved}, but this is {given}")
