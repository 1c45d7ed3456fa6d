"""The ways to store a row, one a file. Kernels are compiled for one of them at a time."""

from fastemb._records.formats.base import RowFormat
from fastemb._records.formats.bfloat16 import BFLOAT16
from fastemb._records.formats.float16 import FLOAT16
from fastemb._records.formats.float32 import FLOAT32
from fastemb._records.formats.int4 import INT4
from fastemb._records.formats.int8 import INT8

FORMATS = {format.name: format for format in (FLOAT32, BFLOAT16, FLOAT16, INT8, INT4)}
TRAINABLE = {name: format for name, format in FORMATS.items() if format.store_updated}

__all__ = ["FLOAT32", "FORMATS", "TRAINABLE", "RowFormat"]
