"""Write safetensors files in pieces. The library cannot: it needs each tensor whole."""

from collections.abc import Iterator
from typing import Self

import numpy as np

from fastemb._errors import CheckpointError
from fastemb._format.checksum import Checksums, as_bytes
from fastemb._format.hash_index import MAX_KEYS, IndexBuilder
from fastemb._format.manifest import Counts, Entry
from fastemb._format.parts import PartLayout, lay_out_part
from fastemb._format.spec import INDEX, NAME_TEXT, NAMES, ROWS, SectionTensors, Spec, Tensor
from fastemb._format.storage.location import Location, OutputFile
from fastemb._keys.names import LENGTH_BITS, pack


class TensorWriter:
    """Fills `output` with the tensors of `layout`."""

    def __init__(self, output: OutputFile, layout: PartLayout) -> None:
        self._output, self._layout = output, layout
        self._checksums = Checksums()
        output.write(memoryview(layout.header), 0)

    def write(self, column: Tensor, start: int, values: np.ndarray) -> None:
        if len(data := as_bytes(values)):
            self._checksums.add(column.name, start, data)
            self._output.write(data.data, self._layout.starts[column.name] + start * column.size)

    def checksums(self) -> dict[str, int]:
        return dict.fromkeys(self._layout.starts, 0) | self._checksums.totals()


def passes(spec: Spec, folder: Location) -> Iterator[tuple[SectionTensors, tuple[Tensor, ...]]]:
    """Yield the tensors of a part to write together, in turn. `removed` is always alone.

    A local file takes all of a section's columns in one pass over its keys. An object store takes
    bytes only in order, so there each tensor has a pass of its own.
    """
    if folder.is_local:
        for section in spec.sections.values():
            yield section, (section.keys, *section.columns, *section.stored_names)
            yield section, (section.removed,)
    else:
        yield from ((section, (column,)) for section, column in spec.tensors if column != INDEX)


class PartWriter:
    """Context for a new part, to be filled in the order of `passes`. It adds the hash index.

    Keys and names come in order, from one thread. In a local file, any thread may write the rest.
    """

    def __init__(
        self, folder: Location, file: str, spec: Spec, counts: dict[str, Counts], name_bytes: int
    ) -> None:
        self.folder, self._path, self._file, self._counts = folder, folder / file, file, counts
        self._name_bytes = name_bytes if spec.options.named else None
        self._text_before = {NAMES: 0, NAME_TEXT: 0}  # the next name, in each one's pass
        self._layout = lay_out_part(file, spec, counts, self._name_bytes)
        self._indexed: tuple[Tensor, ...] = ()
        if spec.serving:
            if (count := counts[ROWS].stored + counts[ROWS].removed) > MAX_KEYS:
                raise CheckpointError(f"{self._path}: over {MAX_KEYS:,} keys; use more shards")
            self._indexed = spec.sections[ROWS].keys, spec.sections[ROWS].removed
            self._index = IndexBuilder(count)

    def __enter__(self) -> Self:
        self._output = self._path.create(self._layout.size)
        try:
            self._tensors = TensorWriter(self._output, self._layout)
        except BaseException:
            self._output.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._output.close()

    def write(self, column: Tensor, start: int, values: np.ndarray) -> None:
        if column in self._text_before:
            before, (spans, text) = self._text_before[column], pack(values)
            self._text_before[column] += len(text)
            start, values = (
                (start, spans + (before << LENGTH_BITS)) if column == NAMES else (before, text)
            )
        self._tensors.write(column, start, values)
        if column in self._indexed and len(values) and self._index.add(values):
            self._tensors.write(INDEX, 0, self._index.entries)
            del self._index

    def finish(self, totals: dict[str, int]) -> Entry:
        """Make the file durable, and describe it for the manifest."""
        self._output.finish()
        return Entry(
            self._file, self._counts, totals, self._tensors.checksums(), name_bytes=self._name_bytes
        )
