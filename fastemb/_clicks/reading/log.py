"""A log made of users' files."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from fastemb._clicks.examples import Examples
from fastemb._clicks.reading import doubts
from fastemb._clicks.reading.cells import Cells
from fastemb._clicks.reading.columns import Choice, Schema, choose_schema
from fastemb._clicks.reading.encoder import Encoder
from fastemb._clicks.reading.formats import open_sources
from fastemb._clicks.reading.layout import Format
from fastemb._clicks.reading.positions import locate
from fastemb._clicks.reading.recurrence import Recurrence
from fastemb._clicks.reading.source import Source


class Log(Protocol):
    schema: Schema
    name: str
    notes: list[str]  # guesses that the user should hear of

    def count_rows(self) -> int | None:
        """Return None if the log can be read only once."""

    def blocks(self) -> Iterator[Examples]: ...

    def doubtful_columns(self) -> list[str]:
        """After a pass, name the columns that a model can learn little from as they are read."""


class FileLog:
    """The rows of several files, in order. `columns` is what to resolve, or a model's schema."""

    def __init__(
        self,
        paths: Sequence[str],
        stated: Format,
        columns: Choice | Schema,
        *,
        labelled: bool,
        kept: str | None = None,
    ) -> None:
        sources, self.notes = open_sources(paths, stated, columns, labelled=labelled)
        self.name = f"{len(paths)} files" if len(paths) > 1 else paths[0]
        self.name = sources[0].path if self.name == "-" else self.name
        self.is_pipe = any(source.file.is_pipe for source in sources)
        if isinstance(columns, Choice):
            self.schema = choose_schema(sources[0], _used_width(sources), columns)
            self.notes += doubts.about_label(columns, self.schema)
        else:
            self.schema = columns
        self.encoders = [
            Encoder(
                source, self.schema, locate(self.schema, source, labelled=labelled), stated.decimal
            )
            for source in sources
        ]
        for encoder in self.encoders:
            self.notes += doubts.about_file(
                encoder.source, encoder.positions, self.schema, stated, kept
            )
        self._recurrence = Recurrence(len(self.schema.features))

    def count_rows(self) -> int | None:
        return None if self.is_pipe else sum(each.source.count_rows() for each in self.encoders)

    def blocks(self) -> Iterator[Examples]:
        return (examples for _, _, examples in self.read())

    def read(self) -> Iterator[tuple[Encoder, Cells, Examples]]:
        self._recurrence = Recurrence(len(self.schema.features))
        for encoder in self.encoders:
            encoder.source.file.begin_last_pass()
            for cells in encoder.source.blocks():
                yield encoder, cells, encoder.encode(cells, self._recurrence)

    def doubtful_columns(self) -> list[str]:
        first = self.encoders[0]
        rare = self._recurrence.rare_features()
        return list(doubts.about_columns(first.source, first.positions, self.schema, rare))


def _used_width(sources: list[Source]) -> int:
    # Without a header, a last column may be empty in one file and filled in the next.
    alike = sources[:1] if sources[0].names else sources
    return min(sources[0].width, max(source.used_width() for source in alike))
