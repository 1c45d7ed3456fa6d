"""Functions that make and place keys. Stored tables depend on their values, which never change."""

import sys

from fastemb._keys.crosses import combine_keys
from fastemb._keys.shards import check_shard, shard_of, shard_of_key
from fastemb._keys.text import hash_keys

__all__ = ["check_shard", "combine_keys", "hash_keys", "shard_of", "shard_of_key"]

# A pickle names a function by its module, and those of version 0.1 name these.
sys.modules["fastemb._hash_keys"] = sys.modules["fastemb._sharding"] = sys.modules[__name__]

for _function in (combine_keys, hash_keys, shard_of):
    _function.__module__ = "fastemb"
