"""The asv suite. ``benchmarks.peers`` has the comparisons with other libraries."""
