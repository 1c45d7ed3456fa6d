"""The package's own exceptions."""


class FastembError(Exception):
    """An operation that fastemb cannot carry out in the object's present state."""

    __module__ = "fastemb"


class CheckpointError(FastembError):
    """A checkpoint is missing, damaged or does not fit; the message names the file and cause."""

    __module__ = "fastemb"


def absent_key_error(key: int) -> KeyError:
    return KeyError(f"ids has the key {key}, which is not in the table")
