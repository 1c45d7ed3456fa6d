"""Tables and collections sharded over a Ray cluster. Needs the extra ``ray``."""

from fastemb.ray._handles import DistributedCollection, DistributedTable, PendingLookup
from fastemb.ray._shards import ShardError
from fastemb.ray._start import distribute, load

__all__ = [
    "DistributedCollection",
    "DistributedTable",
    "PendingLookup",
    "ShardError",
    "distribute",
    "load",
]

for _class in (DistributedCollection, DistributedTable, PendingLookup, ShardError):
    _class.__module__ = __name__  # pickles then name the public module
