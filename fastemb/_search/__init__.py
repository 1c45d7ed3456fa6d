"""Exact search for each query's best rows, in any records that a kernel can read."""
