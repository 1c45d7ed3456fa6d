"""Write a checkpoint's keys and rows, without slots, as one file for other tools."""

import os
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastemb._checkpoint.format import folders
from fastemb._checkpoint.format.chain import History, follow, open_chain
from fastemb._checkpoint.format.checksum import as_bytes
from fastemb._checkpoint.format.manifest import PART_NAME, check_folder, naming, read_manifest
from fastemb._checkpoint.format.merge import as_float32, merged
from fastemb._checkpoint.format.parts import Writer, lay_out
from fastemb._checkpoint.format.spec import ROWS, Column
from fastemb._checkpoint.progress import Progress

Tensors = dict[Column, tuple[int, Iterator[np.ndarray]]]  # each one's length and its pieces


def export(source: Any, target: str, table: str | None = None) -> None:
    """Write one `table`, or all, to `target`, whose ending chooses the format."""
    write = _WRITERS.get(os.path.splitext(target)[1].lower())
    if write is None:
        raise ValueError(f"the output's name must end in {' or '.join(_WRITERS)}, got {target!r}")
    target = os.path.realpath(target)
    if os.path.isdir(target) or PART_NAME.fullmatch(os.path.basename(target)):
        raise ValueError(f"{target} is a folder or a checkpoint's own file; choose another name")
    manifest = read_manifest(check_folder("source", source))
    if table is not None and table not in manifest.tables:
        raise ValueError(f"there is no table {table!r}; {source} has {list(manifest.tables)}")
    names = list(manifest.tables) if table is None else [table]
    lengths = {name: manifest.tables[name].sum(ROWS).total for name in names}
    with (
        open_chain(follow(manifest)) as histories,
        folders.staging_folder(target) as staging,
        Progress("exporting", sum(lengths.values())) as progress,
    ):
        tensors: Tensors = {}
        for name, length in lengths.items():
            history = histories[name]
            prefix = "" if manifest.features is None or table is not None else f"{name}."
            values = Column(f"{prefix}values", "F32", (history.spec.options.dim,))
            keys = (keys for keys, _ in merged(history, history.spec.sections[ROWS]))
            tensors[Column(f"{prefix}keys")] = length, keys
            tensors[values] = length, _values(history, progress.advance)
        staged = os.path.join(staging, os.path.basename(target))
        with naming(target):
            write(staged, tensors)
            os.replace(staged, target)
            folders.sync_folder(os.path.dirname(target))


def _values(history: History, advance: Callable[[int], None]) -> Iterator[np.ndarray]:
    section = history.spec.sections[ROWS]
    for keys, (data,) in merged(history, section, section.record[:1]):
        yield as_float32(section.record[0], data)
        advance(len(keys))


def _write_safetensors(path: str, tensors: Tensors) -> None:
    wide_first = sorted(tensors, key=lambda column: column.code != "I64")
    with Writer(path, lay_out({c: tensors[c][0] for c in wide_first}, {"format": "np"})) as writer:
        for column, (_, pieces) in tensors.items():
            start = 0
            for piece in pieces:
                writer.write(column, start, piece)
                start += len(piece)
        writer.finish()


def _write_npz(path: str, tensors: Tensors) -> None:
    with open(path, "xb") as file:
        with zipfile.ZipFile(file, "w") as archive:
            for column, (length, pieces) in tensors.items():
                dtype, shape = "<i8" if column.code == "I64" else "<f4", (length, *column.shape)
                with archive.open(f"{column.name}.npy", "w", force_zip64=True) as member:
                    header = {"descr": dtype, "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(member, header)
                    for piece in pieces:
                        member.write(as_bytes(piece).data)
        file.flush()
        os.fsync(file.fileno())


_WRITERS = {".npz": _write_npz, ".safetensors": _write_safetensors}
