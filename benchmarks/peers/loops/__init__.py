"""Whole training loops beside the specialists. fastemb's sides are the examples' own code."""

import os
import sys
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as both peers ask; set before NumPy loads
sys.path.append(str(Path(__file__).parents[3] / "examples"))
