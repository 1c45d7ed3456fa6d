"""Online training that keeps a serving process fresh with deltas. Takes a Criteo log."""

import multiprocessing
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
from _data import batches, data_file, log_loss, read_criteo

import fastemb
from fastemb import Bags, Table, init, optim

STEPS_A_DELTA = 8


def predict(table: Table, keys: np.ndarray) -> np.ndarray:
    return table.lookup(Bags.from_padded(keys))[:, 0]


def serve(checkpoint: Path, requests: Connection) -> None:
    """Take paths of deltas to apply, and keys to score, until None comes."""
    table = fastemb.load(checkpoint)
    while (request := requests.recv()) is not None:
        if isinstance(request, Path):
            fastemb.apply_delta(table, request)
        else:
            requests.send(predict(table, request))


def main(folder: Path) -> None:
    stream, held = read_criteo(data_file(__doc__))
    adagrad = optim.Adagrad(0.05, initial_accumulator=1.0)
    table = Table(1, optimizer=adagrad, initializer=init.Constant(0))
    fastemb.save(table, latest := folder / "base")

    context = multiprocessing.get_context("spawn")
    server, requests = context.Pipe()
    process = context.Process(target=serve, args=(latest, requests), daemon=True)
    process.start()
    requests.close()  # so that recv() fails if the server dies

    for labels, keys in batches(stream.labels, stream.keys):
        errors = 1 / (1 + np.exp(-predict(table, keys))) - labels
        table.apply_gradients(Bags.from_padded(keys), errors[:, None])
        if table.step % STEPS_A_DELTA == 0:
            base, latest = latest, folder / f"step{table.step}"
            fastemb.save(table, latest, base=base)  # only the rows that changed since `base`
            server.send(latest)
            server.send(held.keys)
            served = server.recv()
            gap = np.abs(served - predict(table, held.keys)).max()
            loss = log_loss(served, held.labels)
            print(f"step {table.step}: served log loss {loss:.5f}, gap to the trainer {gap:g}")
    server.send(None)
    process.join()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
