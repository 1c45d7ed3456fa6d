"""What kernels know of a table, and of a step in progress."""

from collections.abc import Callable

import numpy as np

from fastemb._engine.names import Naming
from fastemb._engine.section import KeyList, Section
from fastemb._grouping.groups import Groups
from fastemb._grouping.parts import Parts
from fastemb._grouping.runs import GradientRun
from fastemb._jit import BytePtr, Crew, FloatPtr, Int64Ptr, Struct, Task, inline, struct
from fastemb._keys.mixing import mix
from fastemb._memory.workspace import Workspace
from fastemb._records.gather import Field
from fastemb._records.reading import Reader

TOTALS = ("admitted", "evicted", "saturated", "overflowed")
"""What a table has counted in its life. Copies and checkpoints carry these."""

# Why a step has not begun,
NEEDS_WORKSPACE, NEEDS_ROOM, NEEDS_SAVE_TO_END = 1, 2, 4
HAS_BAD_GRADIENT, IS_PAST_LAST_STEP = 8, 16
NOT_BEGUN = 31
# and what Python should see to after one that has.
HAS_FAILED_ROWS, HAS_OVERFLOWED, HAS_SPARE_WORKSPACE = 32, 64, 128

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64


@struct
class State(Struct):
    rows: Section
    waiting: Section  # null without an admission policy
    reader: Reader
    workspace: Workspace
    small_steps: int  # in a row, that needed much less than the workspace
    dim: int
    check_finite: bool
    slots_offset: int  # bytes into a record
    fresh_slots: BytePtr
    widened_floats: int  # as in `Schema`
    min_count: int
    step: int
    admitted: int
    evicted: int
    saturated: int
    overflowed: int
    has_overflowed: bool  # in this step
    overflowed_key: int  # one of the keys whose rows did
    failed: int  # rows of this step on which a user's rule raised


@struct
class RuleSettings(Struct):
    """What happens around an optimizer's rule."""

    one_by_one: bool
    clips_or_decays: bool
    clips_weights: bool
    bounds_norm: bool
    gradient_min: np.float32
    gradient_max: np.float32
    decay: np.float32
    weight_min: np.float32
    weight_max: np.float32
    max_norm: np.float32

    @property
    def is_plain(self) -> bool:
        return not (self.clips_or_decays or self.clips_weights or self.bounds_norm)


@struct
class StepPlan(Struct):
    """One way to step a table: with gradients, or with borrowed rows, which come grouped."""

    table: State
    groups: Groups
    parts: Parts  # null if `groups` is given
    # The kernels that `linking` chooses. One that the table does not need is null.
    write: Callable[["StepPlan", Groups, int, int], None]  # changes the rows of one part
    update: Callable[["StepPlan", GradientRun, int], None]  # applies the optimizer
    create: Callable[[Task, Field, Int64Ptr, Int64Ptr, BytePtr, int], None]  # fills new records
    plan_idle: Callable[[Crew, "StepPlan"], None]  # these two are in `idle_rows`
    update_idle: Callable[[Task, "StepPlan"], None]
    plan_admission: Callable[[Crew, "StepPlan"], None]  # and these four in `limits`
    admit: Callable[[Crew, "StepPlan"], None]
    count_victims: Callable[[Section, "StepPlan", int], int]
    evict: Callable[[Crew, Section, "StepPlan"], int]
    do_small_tables: Callable[[Task, BytePtr, int, int], None]  # for the first of several
    settings: RuleSettings
    coefficients: FloatPtr
    naming: Naming  # null unless keys came as text
    values: FloatPtr  # borrowed rows
    slots: FloatPtr
    lent_slots: BytePtr  # a `LentSlot` for each
    slot_count: int
    # The plan.
    status: int
    work: int  # cache lines
    planned_threads: int  # that its scratch has room for, or 0 until it is made
    scratch: FloatPtr  # for each thread
    new: KeyList
    new_groups: Int64Ptr
    leaving: KeyList  # this and the next two: keys that wait for admission
    counted: KeyList
    newcomers: KeyList
    idle: GradientRun
    victims: Int64Ptr  # scratch
    most_victims: int  # at a time

    def __init__(self, table: State, **fields: object) -> None:
        lists = {name: KeyList() for name in ("new", "leaving", "counted", "newcomers")}
        super().__init__(table=table, **lists, **fields)


@inline
def scratch_floats(table: State) -> int:
    """For one thread: a gradient, a row, its slots, and a gap against false sharing."""
    return 2 * (table.dim + 15 & -16) + (table.widened_floats + 15 & -16) + 32


@inline
def noise_of_step(table: State) -> int:
    """Seed the stochastic rounding of the step that is being taken."""
    return mix(table.reader.field.first_values.seed ^ (table.step + 1) * _GOLDEN & 2**63 - 1)


@inline
def noise_of_slot(of_row: int, place: int) -> int:
    """Rounding errors that went together would bias a rule's ratio of two slots."""
    return mix(of_row + 1 + place)
