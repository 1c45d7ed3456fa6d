"""Forwards to `fastemb._keys`."""

from fastemb._keys import check_shard, shard_of

__all__ = ["check_shard", "shard_of"]
