"""RecSDK's AdamW optimizer."""

import threading
from collections.abc import Iterable
from typing import Any

import numpy as np

from fastemb import Collection, optim
from fastemb._checks import check_real
from fastemb.compat._tensorflow import as_dense
from fastemb.compat.mxrec._lookups import forget_lookups, origin_of
from fastemb.compat.mxrec._table import EmbeddingTable

# Held from the check of a table's room to the end of the step, and while saving or loading.
tables_lock = threading.Lock()


class AdamWOptimizer:
    """AdamW on the rows that were looked up; moments start at 0.

    Each hyperparameter is a float, or a 0-d array or tensor that is read again at every step.

    Parameters
    ----------
    learning_rate, weight_decay
        In [0, 10].
    beta_1, beta_2, epsilon
        In [0, 1).
    name : str
        1 to 128 characters.

    Examples
    --------
    >>> from fastemb import init
    >>> from fastemb.compat import mxrec
    >>> table = mxrec.get_embedding_table("adamw_example", 1, 100, init.Constant(0))
    >>> embedding = mxrec.embedding_lookup(table, [7])
    >>> mxrec.AdamWOptimizer(0.5).apply_gradients([([[3.0]], embedding)])
    >>> mxrec.embedding_lookup(table, [7], training=False).round(3).tolist()
    [[-0.5]]
    """

    def __init__(
        self,
        learning_rate: Any = 0.01,
        weight_decay: Any = 0.004,
        beta_1: Any = 0.9,
        beta_2: Any = 0.999,
        epsilon: Any = 1e-8,
        name: str = "AdamWOptimizer",
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, got {type(name).__name__}")
        if not 1 <= len(name) <= 128:
            raise ValueError(f"name must have 1 to 128 characters, got {len(name)}")
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self.beta_1, self.beta_2, self.epsilon = beta_1, beta_2, epsilon
        self.name = name
        self._current()

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Any]]) -> None:
        """Take one step of each table that has a gradient.

        If any pair is refused or any table is full, no table changes.

        Parameters
        ----------
        grads_and_vars : iterable of (gradient, embedding)
            Each embedding is a result of ``embedding_lookup``. A gradient of None is skipped.
        """
        optimizer = self._current()
        batch, grads, features = {}, {}, {}
        lookups: dict[EmbeddingTable, list[np.ndarray]] = {}
        for position, pair in enumerate(grads_and_vars):
            is_pair = isinstance(pair, tuple | list) and len(pair) == 2
            grad, embedding = pair if is_pair else (None, None)
            if (origin := origin_of(embedding)) is None:
                raise ValueError(
                    f"grads_and_vars[{position}] must be (gradient, embedding), where embedding "
                    "is the very object that embedding_lookup returned in training, not a copy"
                )
            if grad is not None:
                table, ids = origin
                label = f"grads_and_vars[{position}]"
                batch[label], grads[label], features[label] = ids, as_dense(grad), str(id(table))
                lookups.setdefault(table, []).append(ids)
        if not batch:
            raise ValueError("grads_and_vars has no gradients: it is empty, or all are None")
        with tables_lock:
            for table, all_ids in lookups.items():
                table._check_room(all_ids)
                if table.table.optimizer != optimizer:
                    table.table.optimizer = optimizer
            tables = {str(id(table)): table.table for table in lookups}
            Collection(tables, features=features).apply_gradients(batch, grads)
            forget_lookups()

    def _current(self) -> optim.AdamW:
        return optim.AdamW(
            check_real("learning_rate", self.learning_rate, low=0, high=10),
            weight_decay=check_real("weight_decay", self.weight_decay, low=0, high=10),
            beta1=check_real("beta_1", self.beta_1, low=0, below=1),
            beta2=check_real("beta_2", self.beta_2, low=0, below=1),
            epsilon=check_real("epsilon", self.epsilon, low=0, below=1),
        )
