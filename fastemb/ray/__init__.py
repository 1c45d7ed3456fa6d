"""Tables and collections sharded over a Ray cluster. Needs the extra ``ray``."""

from fastemb.ray._collection import DistributedCollection
from fastemb.ray._handle import PendingLookup
from fastemb.ray._shards import ShardError
from fastemb.ray._start import distribute, load
from fastemb.ray._table import DistributedTable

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
