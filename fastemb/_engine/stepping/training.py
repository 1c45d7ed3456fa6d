"""Python's side of a step: pack the call, and provide whatever the native side finds lacking."""

from collections.abc import Sequence

from fastemb._engine import state
from fastemb._engine.backend import TableGradients
from fastemb._engine.locking import may_be_paused
from fastemb._engine.state import StepPlan
from fastemb._engine.stepping.phases import resume_steps, take_steps
from fastemb._engine.store import Store
from fastemb._errors import FastembError, RowError
from fastemb._grouping.finite import require_bounded
from fastemb._jit import threads_for
from fastemb._keys.names import Named
from fastemb._records.batch import FEATURE_SIZE

Steps = Sequence[tuple[Store, StepPlan]]


@may_be_paused
def step_with_gradients(changes: Sequence[TableGradients]) -> None:
    """Step each of the distinct, locked tables once."""
    packed, work = [], 0
    for store, parts, learning_rate in changes:
        if store.refusal:
            store.refuse()
        if store.borrow is not None or store.file is not None:
            store.begin_change()
        if (rule := store.rule) is None:
            raise FastembError(
                f"{parts[0].name} is for a table with no optimizer, which takes no gradients; "
                "pass optimizer= or set table.optimizer"
            )
        if learning_rate is not rule.prepared_for:
            store.prepare_rule(learning_rate)
        count, training = 0, store.training
        for part in parts:
            count += part.batch.size
            packed.append(part.packed(training.address, len(parts)))
        if count >= store.linked_below:
            store.link_step(count)
        if store.options.named:
            training.naming = store.rows.naming(Named.joined([part.batch.named for part in parts]))
        if rule.every_row:
            count += store.rows.used
        work += count * store.reader.lines_a_key
        is_plain = len(changes) == len(parts) == 1 and parts[0].batch.offsets is None
        if not (is_plain or store.takes_features):
            store.link_features()
    features = b"".join(packed)
    if status := take_steps.on_structs(threads_for(work), features, len(packed)):
        steps = [(store, store.training) for store, *_ in changes]
        if provide(steps, features, work, status) & state.HAS_BAD_GRADIENT:
            _name_bad_gradient(changes)
        report(steps)


def _name_bad_gradient(changes: Sequence[TableGradients]) -> None:
    for store, parts, _ in changes:
        if store.options.check_finite:
            for part in parts:
                require_bounded(part)
    raise ValueError("grads held NaN or infinity while they were checked. Nothing was changed.")


def provide(steps: Steps, features: bytes, work: int, status: int) -> int:
    """Resume a call that returned `status` until it has what it needs, and return its last one."""
    while status & state.NOT_BEGUN and not status & state.HAS_BAD_GRADIENT:
        for store, step in steps:
            _provide(store, step)
        status = resume_steps.on_structs(threads_for(work), features, len(features) // FEATURE_SIZE)
    return status


def report(steps: Steps) -> None:
    """See to what steps that were taken have left for Python."""
    failures = []
    for store, step in steps:
        if step.status & state.HAS_SPARE_WORKSPACE:
            store.drop_workspace()
        if step.status & state.HAS_FAILED_ROWS:
            failures.append(
                f"{type(store.optimizer).__name__}.update_row raised an exception or indexed out "
                f"of bounds on {store.state.failed} rows, which it may have left half updated"
            )
        if step.status & state.HAS_OVERFLOWED:
            key = store.label(store.state.overflowed_key)
            failures.append(
                f"the row of the key {key}, or its optimizer's state, has "
                "overflowed and cannot train; remove() lets a key start afresh, and a "
                "lower learning rate or clipping prevents this"
            )
    if failures:
        raise RowError(f"the step was taken, but {'; and '.join(failures)}")


def _provide(store: Store, step: StepPlan) -> None:
    if step.status & state.IS_PAST_LAST_STEP:
        raise FastembError(
            "the step count is at its limit; load its rows, without their step, into a new table"
        )
    if step.status & state.NEEDS_SAVE_TO_END:
        store.wait_for_save()
    if step.status & state.NEEDS_WORKSPACE:
        store.grow_workspace(step.groups.joined.count if step.parts else 0)
    if step.status & state.NEEDS_ROOM:
        store.rows.reserve(step.new.size)
        if store.state.waiting:
            store.state.waiting.reserve(step.newcomers.size)
