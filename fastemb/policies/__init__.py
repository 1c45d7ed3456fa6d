"""Policies that keep a table within a budget. They run on the step count, never on lookups."""

from fastemb.policies._admission import MinCount
from fastemb.policies._eviction import LFU, LRU, TTL

__all__ = ["LFU", "LRU", "TTL", "MinCount"]

for _policy in (LFU, LRU, TTL, MinCount):
    _policy.__module__ = __name__  # pickles then name the public module
