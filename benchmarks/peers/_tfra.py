"""TensorFlow Recommenders Addons: a hash table, in graph mode, in its own environment."""

import logging

import numpy as np

from .._data import BATCHES, scramble
from ._contender import Contender
from ._workload import EPSILON, LEARNING_RATE, Batch, Cell, Shape


class Tfra(Contender):
    """Adam on ``embedding_lookup_unique``. The gradients live in the graph: only keys are fed."""

    warm_up_steps = BATCHES  # a key's slots are inserted by its first update

    def __init__(self, shape: Shape) -> None:
        logging.disable(logging.WARNING)  # TFRA warns about Horovod and savers on import
        import tensorflow.compat.v1 as tf
        from tensorflow_recommenders_addons import dynamic_embedding as de

        super().__init__(shape)
        tf.disable_eager_execution()
        with tf.Graph().as_default():
            table = de.get_variable("table", dim=shape.dim, initializer=0.0, init_size=shape.rows)
            self._keys = tf.placeholder(tf.int64, [None])
            self._values = tf.placeholder(tf.float32, [None, shape.dim])
            insert = table.upsert(self._keys, self._values)
            self._read = table.lookup(self._keys)

            grads = tf.Variable(tf.zeros([shape.keys, shape.dim]), trainable=False)
            self._set_grads = grads.assign(self._values, read_value=False)
            rows, trainable = de.embedding_lookup_unique(table, self._keys, return_trainable=True)
            adam = tf.train.AdamOptimizer(LEARNING_RATE, epsilon=EPSILON["adam"])
            optimizer = de.DynamicEmbeddingOptimizer(adam)
            pairs = optimizer.compute_gradients(rows, [trainable], grad_loss=grads.value())
            update = tf.group(rows, optimizer.apply_gradients(pairs))
            self._session = tf.Session()
            self._session.run(tf.global_variables_initializer())
        self._forward = self._session.make_callable(rows, [self._keys])
        self._step = self._session.make_callable(update, [self._keys])
        for chunk in self.chunks():
            feed = {self._keys: scramble(chunk), self._values: shape.first_values(chunk)}
            self._session.run(insert, feed)

    def prepare(self, batches: list[Batch], grads: np.ndarray, cell: Cell) -> None:
        self._ids = [scramble(batch.rows) for batch in batches]
        self._session.run(self._set_grads, {self._values: grads})

    def forward(self, batch: int) -> np.ndarray:
        return self._forward(self._ids[batch])

    def step(self, batch: int) -> None:
        self._step(self._ids[batch])

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self._session.run(self._read, {self._keys: scramble(rows)})
