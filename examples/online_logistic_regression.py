"""Logistic regression that learns after every example, in a Numba loop. Takes a Criteo log.

The loop knows nothing of Adagrad: give the table another optimizer, and it runs that.
It runs on one thread, and repeats bit for bit.
"""

import numpy as np
from _data import batches, data_file, print_scores, read_criteo
from numba import njit

from fastemb import Block, Table, init, optim

BIAS_KEY, BLOCK_EXAMPLES = 0, 10_000


def with_bias(keys: np.ndarray) -> np.ndarray:
    return np.insert(keys, 0, BIAS_KEY, axis=1)


@njit
def learn(block: Block, labels: np.ndarray) -> None:
    grad = np.empty(1, np.float32)
    for example in range(len(labels)):
        logit = np.float32(0)
        for i in block.index[example]:
            logit += block.values[i, 0]
        grad[0] = 1 / (1 + np.exp(-logit)) - labels[example]
        for i in block.index[example]:
            block.update(i, grad)


if __name__ == "__main__":
    train, held = read_criteo(data_file(__doc__))
    adagrad = optim.Adagrad(0.05, initial_accumulator=1.0)
    table = Table(1, optimizer=adagrad, initializer=init.Constant(0))
    for keys, labels in batches(with_bias(train.keys), train.labels, size=BLOCK_EXAMPLES):
        with table.borrow(keys) as block:
            learn(block, labels)
    print_scores(table.lookup(with_bias(held.keys)).sum(axis=(1, 2)), held.labels)
