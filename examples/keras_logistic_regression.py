"""Logistic regression under Keras's `fit`, on any backend. Takes a Criteo log."""

import keras
from _data import data_file, print_scores, read_criteo

from fastemb import Table, init, optim
from fastemb.keras import Embedding, split_keys


def main() -> None:
    train, held = read_criteo(data_file(__doc__))
    adagrad = optim.Adagrad(0.05, initial_accumulator=1.0)
    table = Table(1, optimizer=adagrad, initializer=init.Constant(0))

    # Any layers can follow the embedding. This one adds a bias to the sum of a sample's weights.
    head = keras.layers.Dense(1, kernel_initializer="ones")
    keys = keras.Input([train.keys.shape[1], 2], dtype="uint32")  # a pair for each column
    model = keras.Model(keys, head(Embedding(table, combiner="sum")(keys)))
    head.kernel.trainable = False
    model.compile(
        keras.optimizers.Adagrad(0.05, initial_accumulator_value=1.0),  # for the bias
        keras.losses.BinaryCrossentropy(from_logits=True, reduction="sum"),
    )

    model.fit(split_keys(train.keys), train.labels, batch_size=256, shuffle=False, verbose=0)
    logits = model.predict(split_keys(held.keys), batch_size=256, verbose=0)
    print_scores(logits[:, 0], held.labels)


if __name__ == "__main__":
    main()
