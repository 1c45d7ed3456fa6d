"""Numba kernels: arrays in, arrays out. They trust their arguments and never raise."""
