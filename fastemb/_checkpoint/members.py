"""Where fastemb.ray still finds this name."""

from fastemb._checkpoint.live.named_tables import take_apart

__all__ = ["take_apart"]
