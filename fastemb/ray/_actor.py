"""What runs on a shard. Clients name an operation by passing its function to `Shard.call`."""

import inspect
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from fastemb._checks import Float32s, Int64s
from fastemb._gradients import Given, take_step
from fastemb._engine.rows import Rows
from fastemb._store.batch import Batch, Gradients
from fastemb._tables.table import Table
from fastemb.ray._inbox import Change, Clock, Inbox, Paused, Rank

Operation = Callable[..., Any]


class Failure(NamedTuple):
    """An operation's exception. Returning it leaves Ray's own errors to mean a lost shard."""

    error: Exception
    trace: str


class Piece(NamedTuple):
    """A shard's part of one table's gradients."""

    keys: Int64s
    grads: Float32s
    occurrences: Int64s | None  # only for a table with a policy
    is_summed: bool


class StepRequest(NamedTuple):
    pieces: dict[str, Piece]
    learning_rate: float | None
    arguments: dict[str, str]  # what errors call each table's gradients


class SummedTooSoon(Exception):
    """The named table's optimizer now takes gradients one by one. Nothing was changed."""


class Shard:
    """The actor. It is asynchronous so that a step can wait for the other ranks."""

    def __init__(self, shard_id: int, num_shards: int) -> None:
        self.shard_id, self.num_shards = shard_id, num_shards
        self.tables: dict[str, Table] = {}
        self.inbox = Inbox()

    async def call(self, request: tuple[Any, ...]) -> Any:
        operation, *arguments = request
        try:
            result = operation(self, *arguments)
            return await result if inspect.iscoroutine(result) else result
        except Exception as error:
            return Failure(error, "".join(traceback.format_tb(error.__traceback__)))


def use_threads(shard: Shard, threads: int) -> None:
    # Ray limits OpenMP to the actor's share, but Numba would take every core.
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))


def create(shard: Shard, name: str, options: dict[str, Any], rows: Rows, totals: Any) -> None:
    shard.tables[name] = table = Table(**options)
    if len(rows) or rows.step or rows.waiting:  # an empty load would only cost its kernels
        table.load(rows)
    table._store.set_totals(**totals)


def drop_tables(shard: Shard) -> None:
    for table in shard.tables.values():
        table._store.records.discard()
    shard.tables.clear()


def lookup(
    shard: Shard, keys: dict[str, Int64s], missing: Any
) -> dict[str, tuple[Float32s, NDArray[np.bool_] | None]]:
    """Return each table's rows and, where a missing key is an error, which keys it has."""
    tables = shard.tables
    if missing == "error":
        return {n: (tables[n].lookup(ids), tables[n].contains(ids)) for n, ids in keys.items()}
    return {name: (tables[name].lookup(ids, missing=missing), None) for name, ids in keys.items()}


def on_table(shard: Shard, name: str, function: Operation, *arguments: Any) -> Any:
    return function(shard.tables[name], *arguments)


def change_table(shard: Shard, payloads: list[tuple[Any, ...]]) -> Any:
    return on_table(shard, *payloads[0])


def step(shard: Shard, requests: list[StepRequest]) -> None:
    """Take one step from the gradients of one trainer, or of all ranks in order."""
    rates = [request.learning_rate for request in requests]
    if len(set(rates)) > 1:
        raise ValueError(f"learning_rate must be the same on every rank, got {rates}")
    pieces: dict[str, list[Piece]] = {}
    for request in requests:
        for name, piece in request.pieces.items():
            if piece.is_summed and is_one_by_one(shard.tables[name].optimizer):
                raise SummedTooSoon(name)
            pieces.setdefault(name, []).append(piece)
    arguments = {name: text for request in requests for name, text in request.arguments.items()}
    work = [(shard.tables[name], [_joined(arguments[name], pieces[name])]) for name in pieces]
    take_step(work, rates[0])


def is_one_by_one(optimizer: Any) -> bool:
    return optimizer is not None and not optimizer.use_gradient_accumulation


def _joined(argument: str, pieces: list[Piece]) -> Given:
    keys, grads, occurrences, _ = pieces[0]
    if len(pieces) > 1:
        keys = np.concatenate([piece.keys for piece in pieces])
        grads = np.concatenate([piece.grads for piece in pieces])
        if occurrences is not None:
            occurrences = np.concatenate([np.asarray(piece.occurrences) for piece in pieces])
    gradients = Gradients(Batch(keys, keys.shape), grads.reshape(-1), occurrences)
    # The client has checked the gradients. Their sums may overflow, as in a local step.
    return Given(argument, gradients, is_checked=True)


async def submit(
    shard: Shard, sender: str, number: int, rank: Rank | None, make: Operation, payload: Any
) -> Any:
    return await shard.inbox.submit(Change(sender, number, rank, partial(make, shard), payload))


def pause(shard: Shard, token: str) -> Paused:
    return shard.inbox.pause(token)


def resume(shard: Shard, token: str) -> None:
    shard.inbox.resume(token)


async def run_at(
    shard: Shard, token: str, clock: Clock, operation: Operation, *arguments: Any
) -> Any:
    return await shard.inbox.run_at(token, clock, partial(operation, shard, *arguments))


def withdraw(shard: Shard, sender: str, number: int, rank: Rank) -> None:
    shard.inbox.withdraw(sender, number, rank)
