"""Checkpoints. Each module imports only from those before it.

    checksum  mapping  workers  progress  settings     helpers
    spec  manifest  parts  chain  merging              the format, and reading it
    folders  draft  rewriting  exporting  inspecting   from files to files
    marks  listing  records  members  mapped           tables
    saving  loading  deltas  api                       between tables and files

A table that is spread over processes saves with one `Draft` and a `write_shard` in each process,
and loads with `describe` and a `load_shard` in each.
"""

from fastemb._checkpoint.api import apply_delta, load, read_metadata, save
from fastemb._checkpoint.deltas import apply_shard_delta
from fastemb._checkpoint.draft import Draft, Job
from fastemb._checkpoint.loading import Description, describe, load_shard
from fastemb._checkpoint.saving import write_shard

__all__ = [
    "Description",
    "Draft",
    "Job",
    "apply_delta",
    "apply_shard_delta",
    "describe",
    "load",
    "load_shard",
    "read_metadata",
    "save",
    "write_shard",
]
