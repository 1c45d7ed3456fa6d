"""What runs on a shard. Clients name an operation by passing its function to `ShardActor.call`."""

import inspect
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numba
import numpy as np

from fastemb import Rows, Table
from fastemb._checks import Float32s, Int64s
from fastemb._door import tables as door
from fastemb._door.backends import CHECKED, DISTINCT, Engine, Options, backend_of, takes_visit
from fastemb._door.tables import Batch, Gradients
from fastemb._keys.names import Named
from fastemb.ray._attempts import Attempt, Attempts, refuse_rerun
from fastemb.ray._inbox import Change, Clock, Inbox, Paused, Rank

Operation = Callable[..., Any]


class Failure(NamedTuple):
    """An operation's exception. Returning it leaves Ray's own errors to mean a lost shard."""

    error: Exception
    trace: str


class Answer(NamedTuple):
    """A shard's part of one table's lookup."""

    rows: Float32s
    absent: Int64s  # the places of the keys that have no row


class Piece(NamedTuple):
    """A shard's part of one table's gradients."""

    argument: str  # what errors call them
    keys: Int64s
    grads: Float32s
    occurrences: Int64s | None  # only a policy, or a rule that takes `visit`, needs them
    is_summed: bool
    rate: float | None
    named: Named | None


class Needs(NamedTuple):
    """What an optimizer takes beyond sums. Shards say, since any trainer may set one."""

    one_by_one: bool = False
    occurrences: bool = False


class SentTooLittle(Exception):
    """Has a table's name and the `Needs` that its optimizer now has. Nothing was changed."""


class ShardActor:
    """The actor. It is asynchronous so that a step can wait for the other ranks."""

    def __init__(self, shard_id: int, num_shards: int) -> None:
        self.shard_id, self.num_shards = shard_id, num_shards
        self.tables: dict[str, Table] = {}
        self.inbox, self.attempts = Inbox(), Attempts()

    async def call(self, request: tuple[Any, ...]) -> Any:
        operation, *arguments = request
        try:
            result = operation(self, *arguments)
            return await result if inspect.iscoroutine(result) else result
        except Exception as error:
            return Failure(error, "".join(traceback.format_tb(error.__traceback__)))


def use_threads(shard: ShardActor, threads: int) -> None:
    # Ray limits OpenMP to the actor's share, but Numba would take every core.
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))


def create(
    shard: ShardActor, name: str, arguments: dict[str, Any], rows: Rows, totals: Any
) -> None:
    shard.tables[name] = Table(**arguments)
    _engine(shard, name).restore(rows, totals=totals)


def drop_tables(shard: ShardActor) -> None:
    for name in shard.tables:
        _engine(shard, name).discard()
    shard.tables.clear()


def _engine(shard: ShardActor, name: str) -> Engine:
    backend = backend_of(shard.tables[name])
    assert isinstance(backend, Engine)
    return backend


def lookup(shard: ShardActor, keys: dict[str, Int64s], missing: str) -> dict[str, Answer]:
    """Answer even for a key that `missing` makes an error, which the client raises."""
    counted = {name: _engine(shard, name).counted_lookups()["misses"] for name in keys}
    reads = [(shard.tables[name], own) for name, own in keys.items()]
    results, answers = door.look_up(reads, "init" if missing == "init" else "zeros"), {}
    for (name, own), rows in zip(keys.items(), results, strict=True):
        engine, absent = _engine(shard, name), np.empty(0, np.int64)
        if engine.counted_lookups()["misses"] > counted[name]:  # worth a second search
            absent = np.flatnonzero(~engine.contains(own))
        answers[name] = Answer(rows, absent)
    return answers


def stats(shard: ShardActor) -> dict[str, dict[str, int]]:
    return {name: table.stats() for name, table in shard.tables.items()}


def options(shard: ShardActor) -> dict[str, Options]:
    return {name: backend_of(table).options for name, table in shard.tables.items()}


def warm_up(engine: Engine) -> None:
    engine.warm_up()


def on_table(shard: ShardActor, name: str, function: Operation) -> Any:
    return function(_engine(shard, name))


def change_table(shard: ShardActor, payloads: list[tuple[Any, ...]]) -> Any:
    return on_table(shard, *payloads[0])


def step(shard: ShardActor, requests: list[dict[str, Piece]]) -> None:
    """Take one step from the gradients of one trainer, or of all ranks in order."""
    steps = []
    for name, table in shard.tables.items():
        if not (pieces := [request[name] for request in requests if name in request]):
            continue
        if len(rates := list(dict.fromkeys(piece.rate for piece in pieces))) > 1:
            raise ValueError(f"learning_rate must be the same on every rank, got {rates}")
        if (optimizer := table.optimizer) is not None:
            needs = Needs(
                not optimizer.use_gradient_accumulation, takes_visit(optimizer.update_row)
            )
            is_summed = any(piece.is_summed for piece in pieces)
            is_uncounted = any(piece.occurrences is None for piece in pieces)
            if (needs.one_by_one and is_summed) or (needs.occurrences and is_uncounted):
                raise SentTooLittle(name, needs)
        steps.append((table, [_as_gradients(piece) for piece in pieces], rates[0]))
    door.take_step(steps)


def _as_gradients(piece: Piece) -> Gradients:
    # The client has checked the terms, and their sums may pass the bound, as in a local step.
    flags = CHECKED | DISTINCT * piece.is_summed
    keys, grads = piece.keys, piece.grads
    occurrences = np.ones_like(keys) if piece.occurrences is None else piece.occurrences
    batch = Batch(keys, keys.shape)
    batch.named = piece.named
    return Gradients(piece.argument, batch, grads, grads.shape[1], occurrences, flags)


async def submit(
    shard: ShardActor,
    sender: str,
    number: int,
    rank: Rank | None,
    attempt: Attempt | None,
    make: Operation,
    payload: Any,
) -> Any:
    if attempt and shard.attempts.is_rerun(attempt):  # refused in its turn, and for no other rank
        return await shard.inbox.submit(Change(sender, number, None, refuse_rerun, None))
    if attempt and make is step:
        shard.attempts.note_step(attempt)
    return await shard.inbox.submit(Change(sender, number, rank, partial(make, shard), payload))


def pause(shard: ShardActor, token: str) -> Paused:
    return shard.inbox.pause(token)


def resume(shard: ShardActor, token: str) -> None:
    shard.inbox.resume(token)


async def run_at(
    shard: ShardActor, token: str, clock: Clock, operation: Operation, *arguments: Any
) -> Any:
    return await shard.inbox.run_at(token, clock, partial(operation, shard, *arguments))


def withdraw(shard: ShardActor, sender: str, number: int, rank: Rank) -> None:
    shard.inbox.withdraw(sender, number, rank)
