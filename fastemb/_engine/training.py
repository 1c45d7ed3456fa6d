"""Python's side of a step: pack the call, and provide whatever the native side finds lacking."""

import sys
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fastemb._checks import require_finite
from fastemb._engine import state
from fastemb._engine.backend import Change
from fastemb._engine.state import Step
from fastemb._engine.step import take_steps
from fastemb._errors import FastembError
from fastemb._jit import threads_for
from fastemb._records.batch import FEATURE_SIZE

if TYPE_CHECKING:
    from fastemb._engine.engine import Engine

Steps = Sequence[tuple["Engine", Step]]


def step_with_gradients(changes: Sequence[Change]) -> None:
    """Step each of the distinct, locked tables once."""
    packed, work = [], 0
    for engine, parts, learning_rate in changes:
        if engine.refusal:
            engine.refuse()
        if engine.borrow is not None or engine.file is not None:
            engine.begin_change()
        if (rule := engine.rule) is None:
            raise FastembError(
                f"{parts[0].name} is for a table with no optimizer, which takes no gradients; "
                "pass optimizer= or set table.optimizer"
            )
        if learning_rate is not rule.prepared_for:
            engine.prepare_rule(learning_rate)
        count, training = 0, engine.training
        for part in parts:
            count += part.batch.size
            packed.append(part.packed(training.address, len(parts)))
        if count >= engine.compiled_below:
            engine.compile_step(count)
        if rule.every_row:
            count += engine.rows.used
        work += count * engine.reader.lines_a_key
    features = b"".join(packed)
    if status := take_steps.on_structs(threads_for(work), features, len(packed)):
        steps = [(engine, engine.training) for engine, *_ in changes]
        if provide(steps, features, work, status) & state.IS_NOT_FINITE:
            _name_non_finite(changes)
        report(steps)


def _name_non_finite(changes: Sequence[Change]) -> None:
    for engine, parts, _ in changes:
        for part in parts if engine.options.check_finite else ():
            require_finite(part.name, part.values, " Nothing was changed.")
    raise ValueError("grads held NaN or infinity while they were checked. Nothing was changed.")


def provide(steps: Steps, features: bytes, work: int, status: int) -> int:
    """Repeat a call that returned `status` until it has what it needs, and return its last one."""
    while status & state.NOT_BEGUN and not status & state.IS_NOT_FINITE:
        for engine, step in steps:
            _provide(engine, step)
        status = take_steps.on_structs(threads_for(work), features, len(features) // FEATURE_SIZE)
    return status


def report(steps: Steps) -> None:
    """See to what steps that were taken have left for Python."""
    failures = []
    for engine, step in steps:
        if step.status & state.HAS_SPARE_WORKSPACE:
            engine.drop_workspace()
        if step.status & state.HAS_FAILED_ROWS:
            failures.append(
                f"{type(engine.optimizer).__name__}.update_row raised an exception or indexed out "
                f"of bounds on {engine.state.failed} rows, which it may have left half updated"
            )
    if failures:
        raise FastembError("; ".join([*failures, "the other rows took the step"]))
    for engine, step in steps:
        if step.status & state.HAS_OVERFLOWED:
            warn_of_overflow(
                engine, "a step left NaN or infinity in a row or its optimizer's state"
            )


def _provide(engine: "Engine", step: Step) -> None:
    if step.status & state.IS_PAST_LAST_STEP:
        raise FastembError("the step count is at its limit; load rows with a smaller step")
    if step.status & state.NEEDS_SAVE_TO_END:
        engine.wait_for_save()
    if step.status & state.NEEDS_WORKSPACE:
        engine.grow_workspace(step.groups.joined.count if step.parts else 0)
    if step.status & state.NEEDS_ROOM:
        engine.rows.reserve(step.new.size)
        if engine.state.waiting:
            engine.state.waiting.reserve(step.newcomers.size)


def warn_of_overflow(engine: "Engine", cause: str) -> None:
    if not engine.state.has_told_of_overflow:
        engine.state.has_told_of_overflow = True
        warnings.warn(
            f"{cause}, so that row no longer trains. table.stats()['overflowed'] counts these. "
            "Clip the gradients or lower the learning rate; remove() lets a key start afresh",
            RuntimeWarning,
            stacklevel=_depth_of_caller(),
        )


def _depth_of_caller() -> int:
    """Return the `stacklevel` of the nearest code outside fastemb."""
    depth, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("fastemb."):
        depth, frame = depth + 1, frame.f_back
    return depth
