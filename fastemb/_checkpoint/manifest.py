"""Where fastemb.ray still finds this name."""

from fastemb._checkpoint.format.manifest import ONLY_TABLE

__all__ = ["ONLY_TABLE"]
