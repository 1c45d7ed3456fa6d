"""The asv suite; ``python -m benchmarks`` runs it in place, ``benchmarks.peers`` against peers."""
