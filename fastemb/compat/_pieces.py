"""Reading a whole table without holding a second copy of it."""

from collections.abc import Iterator

from fastemb import Rows, Table

_PIECE_BYTES = 256 * 2**20


def retrieve_in_pieces(table: Table) -> Iterator[Rows]:
    """Yield every row of ``table`` once, in at least one piece."""
    count = table.nbytes // _PIECE_BYTES + 1
    for index in range(count):
        yield table.retrieve(num_shards=count, shard_id=index)
