"""What a peer that takes row numbers needs before it can serve 64-bit keys."""

from typing import Any

import numpy as np

from .._data import scramble


class RowNumbers:
    """FBGEMM's own hash map, from each of `rows` keys to its row in a table of `share` rows.

    It is exact, and faster than pandas' ``Index.get_indexer``, a ``numba.typed.Dict`` read in
    parallel, or ``torch.searchsorted``. It is filled beforehand, and never meets a new key.
    """

    def __init__(self, rows: int, share: int) -> None:
        import fbgemm_gpu  # noqa: F401 (it registers the operators)
        import torch

        self._torch, numbers = torch, np.arange(rows)
        self._slots = torch.full((4 * rows, 2), -1), torch.tensor([0, 4 * rows])
        entries = self.keys_of(numbers), torch.tensor(numbers % share), torch.tensor([0, rows])
        torch.ops.fbgemm.pruned_hashmap_insert(*entries, *self._slots)

    def keys_of(self, rows: np.ndarray) -> Any:
        return self._torch.tensor(scramble(rows))

    def __call__(self, keys: Any) -> Any:
        whole = self._torch.tensor([0, len(keys)])
        return self._torch.ops.fbgemm.pruned_hashmap_lookup(keys, whole, *self._slots)
