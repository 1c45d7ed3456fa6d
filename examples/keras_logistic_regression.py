"""Logistic regression with a Keras head, in a compiled TensorFlow step. Takes a Criteo log."""

import keras
import tensorflow as tf
from _data import batches, data_file, print_scores, read_criteo

from fastemb import Bags, Table, init, optim

# Any Keras model that takes the rows can stand here. This one adds a bias to their sum.
head = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, kernel_initializer="ones")])
head.layers[0].kernel.trainable = False
dense_optimizer = keras.optimizers.Adagrad(0.05, initial_accumulator_value=1.0)


@tf.function(input_signature=[tf.TensorSpec([None, 1]), tf.TensorSpec([None])])
def step(rows: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Update the head, and return the gradients of the rows."""
    with tf.GradientTape() as tape:
        tape.watch(rows)
        logits = head(rows, training=True)[:, 0]
        loss = tf.reduce_sum(tf.nn.sigmoid_cross_entropy_with_logits(labels, logits))
    row_grads, dense_grads = tape.gradient(loss, [rows, head.trainable_variables])
    dense_optimizer.apply(dense_grads, head.trainable_variables)
    return row_grads


def main() -> None:
    train, held = read_criteo(data_file(__doc__))
    adagrad = optim.Adagrad(0.05, initial_accumulator=1.0)
    table = Table(1, optimizer=adagrad, initializer=init.Constant(0))
    for labels, keys in batches(train.labels, train.keys):
        bags = Bags.from_padded(keys)
        table.apply_gradients(bags, step(table.lookup(bags), labels))
    logits = head(table.lookup(Bags.from_padded(held.keys)))
    print_scores(logits.numpy()[:, 0], held.labels)


if __name__ == "__main__":
    main()
