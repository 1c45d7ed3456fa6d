"""Fast, exact training of huge sparse embedding tables on CPUs."""

from fastemb import init, optim, policies
from fastemb._bags import Bags
from fastemb._checkpoint import apply_delta, load, read_metadata, save
from fastemb._collection import Collection
from fastemb._errors import CheckpointError, FastembError
from fastemb._gradient_buffer import GradientBuffer
from fastemb._keys import combine_keys, hash_keys, shard_of
from fastemb._rows import Rows
from fastemb._table import Table

__version__ = "0.1.0"

__all__ = [
    "Bags",
    "CheckpointError",
    "Collection",
    "FastembError",
    "GradientBuffer",
    "Rows",
    "Table",
    "apply_delta",
    "combine_keys",
    "hash_keys",
    "init",
    "load",
    "optim",
    "policies",
    "read_metadata",
    "save",
    "shard_of",
]

for _class in (Bags, Collection, GradientBuffer, Rows, Table):
    _class.__module__ = __name__  # pickles then name the public module
