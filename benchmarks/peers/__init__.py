"""Comparisons with other libraries. asv imports every module here, so peers load lazily."""
