"""The process's tables by name, and its configuration file."""

import logging
import os
import re
import tomllib
from typing import Any

from fastemb._checks import check_choice, check_int
from fastemb.compat._tensorflow import check_dtype
from fastemb.compat.mxrec._lookups import forget_lookups
from fastemb.compat.mxrec._table import EmbeddingTable
from fastemb.init import Normal

logger = logging.getLogger("fastemb.compat.mxrec")

_LOG_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
_tables: dict[str, EmbeddingTable] = {}


def init(toml_path: str | os.PathLike[str]) -> None:
    """Read RecSDK's TOML file and start afresh, with no named tables and no lookups.

    ``log_level`` under ``[mxrec]`` (default ``"INFO"``) sets the level of the logger
    ``fastemb.compat.mxrec``. Device and cluster keys are accepted and not used.

    Parameters
    ----------
    toml_path : path

    Examples
    --------
    >>> from fastemb.compat import mxrec
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "mxrec.toml")
    ...     _ = path.write_text("[mxrec]")
    ...     mxrec.init(path)
    >>> mxrec.get_existing_tables()
    []
    """
    if not isinstance(toml_path, str | os.PathLike):
        raise TypeError(f"toml_path must be a path, got {type(toml_path).__name__}")
    try:
        with open(toml_path, encoding="utf-8-sig") as file:
            section = tomllib.loads(file.read()).get("mxrec")
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{toml_path} is not valid TOML: {error}") from None
    if not isinstance(section, dict):
        raise ValueError(f"{toml_path} has no [mxrec] section")
    level = section.get("log_level", "INFO")
    logger.setLevel(check_choice(f"log_level in {toml_path}", level, _LOG_LEVELS))
    _tables.clear()
    forget_lookups()


def get_embedding_table(
    name: str,
    dimension: int,
    device_vocabulary_size: int,
    initializer: Any = None,
    key_dtype: Any = "int64",
    value_dtype: Any = "float32",
    distribution_strategy: str = "MP",
    min_used_times: int | None = None,
    max_cold_secs: int | None = None,
) -> EmbeddingTable:
    """Create a table, or return the one that already has this name.

    Parameters
    ----------
    name : str
        1 to 128 letters, digits, underscores and dots. It also seeds the first values.
    dimension : int
        1 to 512.
    device_vocabulary_size : int
        The most rows the table may hold, 1 to 10**9. Memory is taken as rows arrive.
    initializer : optional
        From ``fastemb.init`` or TensorFlow. The default is the standard normal.
    key_dtype, value_dtype
        int64 and float32, in TensorFlow's or NumPy's spelling.
    distribution_strategy : {"MP"}
    min_used_times : int, optional
        A key gets a row in the step that brings its occurrences to this number.
    max_cold_secs : int, optional
        Saving first removes the keys last looked up more than this many whole seconds ago.

    Examples
    --------
    >>> from fastemb.compat import mxrec
    >>> table = mxrec.get_embedding_table("example", 4, 100)
    >>> mxrec.get_embedding_table("example", 4, 100) is table
    True
    """
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, got {type(name).__name__}")
    if not re.fullmatch(r"[0-9A-Za-z_.]{1,128}", name):
        raise ValueError(f"name must be 1 to 128 letters, digits, '_' or '.', got {name!r}")
    check_dtype("key_dtype", key_dtype, "int64")
    check_dtype("value_dtype", value_dtype, "float32")
    check_choice("distribution_strategy", distribution_strategy, ("MP",))
    if min_used_times is not None:
        min_used_times = check_int("min_used_times", min_used_times, low=0, high=2**31 - 1)
    if max_cold_secs is not None:
        max_cold_secs = check_int("max_cold_secs", max_cold_secs, low=0, high=2**64 - 1)
    table = EmbeddingTable(
        name=name,
        dimension=check_int("dimension", dimension, low=1, high=512),
        device_vocabulary_size=check_int(
            "device_vocabulary_size", device_vocabulary_size, low=1, high=10**9
        ),
        initializer=Normal(0.0, 1.0) if initializer is None else initializer,
        min_used_times=min_used_times,
        max_cold_secs=max_cold_secs,
    )
    known = _tables.setdefault(name, table)
    sizes = table.dimension, table.device_vocabulary_size
    if sizes != (known.dimension, known.device_vocabulary_size):
        logger.warning(
            "reusing %r, although dimension %d and %d rows were asked for", known, *sizes
        )
    logger.info("%s %r", "created" if known is table else "reusing", known)
    return known


def get_existing_tables() -> list[EmbeddingTable]:
    """The tables created since ``init``, oldest first.

    Examples
    --------
    >>> from fastemb.compat import mxrec
    >>> table = mxrec.get_embedding_table("example", 4, 100)
    >>> table in mxrec.get_existing_tables()
    True
    """
    return list(_tables.values())


def get_init_hashtable_op() -> list[Any]:
    """The ops to run before the first lookup: none, since a table is ready once it is created.

    Examples
    --------
    >>> get_init_hashtable_op()
    []
    """
    return []
