"""The handle of a collection."""

from collections.abc import Mapping
from types import MappingProxyType

from numpy.typing import ArrayLike

from fastemb._tables.bags import Ids, as_batch
from fastemb._checks import Float32s
from fastemb._tables.collection import check_features, gradients_by_table
from fastemb._store.batch import Batch
from fastemb.ray._client import Client
from fastemb.ray._handle import Handle, PendingLookup
from fastemb.ray._table import DistributedTable


class DistributedCollection(Handle):
    """A `Collection` whose rows live on Ray actors, with the same methods and attributes.

    `distribute` and `load` make one. Each shard holds a part of every table.
    """

    def __init__(self, client: Client, features: dict[str, str]) -> None:
        super().__init__(client, features)
        self._features = features
        self._tables = {name: DistributedTable(client, name) for name in client.options}

    @property
    def tables(self) -> Mapping[str, DistributedTable]:
        return MappingProxyType(self._tables)

    @property
    def features(self) -> Mapping[str, str]:
        """The name of each feature's table."""
        return MappingProxyType(self._features)

    def lookup(self, batch: Mapping[str, Ids]) -> dict[str, Float32s]:
        """As `Collection.lookup`."""
        return self.prefetch(batch).result()

    def prefetch(self, batch: Mapping[str, Ids]) -> PendingLookup[dict[str, Float32s]]:
        """Start a lookup and return at once.

        Its rows have every change that returned before this call, and may miss any later one.
        """
        asked = list(check_features("batch", batch, self._features))
        batches: dict[str, list[Batch]] = {}
        places = {}
        for feature, name in self._features.items():  # the order in which gradients join
            if feature in batch:
                places[feature] = name, len(batches.setdefault(name, []))
                batches[name].append(as_batch(f"batch[{feature!r}]", batch[feature]))
        finish = self._client.start_lookup(batches, "init")

        def by_feature() -> dict[str, Float32s]:
            rows = finish()
            return {feature: rows[places[feature][0]][places[feature][1]] for feature in asked}

        return PendingLookup(by_feature)

    def apply_gradients(
        self,
        batch: Mapping[str, Ids],
        grads: Mapping[str, ArrayLike],
        *,
        learning_rate: float | None = None,
    ) -> None:
        """As `Collection.apply_gradients`. It returns when every shard has taken the step."""
        dims = {name: table.dim for name, table in self._tables.items()}
        self._client.step(gradients_by_table(batch, grads, self._features, dims), learning_rate)

    def __repr__(self) -> str:
        return f"<fastemb.ray.DistributedCollection of {list(self._tables)}, {self._placement()}>"
