"""Choose and compile the kernels that a change to a table calls by address.

Each goes into a struct's `Callable` field, which checks its signature. A table pays only for those
that it needs, when it first needs them. Lookups need no table, so `Reader.link` has theirs.
"""

from fastemb._engine.names import name_rows
from fastemb._engine.rule import Rule
from fastemb._engine.section import Section, note_changes
from fastemb._engine.state import StepPlan
from fastemb._engine.stepping import idle_rows, limits
from fastemb._engine.stepping.lent_rows import store_kernel
from fastemb._engine.stepping.phases import do_small_tables
from fastemb._engine.stepping.update import update_kernel, update_part
from fastemb._grouping.joining import spread
from fastemb._grouping.runs import link_grouping
from fastemb._index import eviction
from fastemb._records.widths import width_for
from fastemb._records.writing import create_kernel


def link_section(section: Section) -> None:
    """For any change to its keys."""
    section.finder.link()
    if section.order and section.order.refile is None:
        section.order.refile = eviction.refile
    if section.names and section.names.name_rows is None:
        section.names.name_rows = name_rows


def link_change_log(section: Section) -> None:
    """For a section that has been saved or loaded."""
    section.note_changes = note_changes


def link_training(step: StepPlan, rule: Rule, keys: int) -> int:
    """For a step of so many keys. Return the number of keys below which that holds."""
    table = step.table
    keys += table.rows.used * rule.every_row
    width, limit = width_for(keys, table.dim)
    _link_any_step(step)
    step.set(
        write=update_part,
        update=update_kernel(rule.compiled, table.reader.format, width, rule.settings.is_plain),
        create=create_kernel(table.reader.format),
        plan_idle=idle_rows.plan_idle if rule.every_row else None,
        update_idle=idle_rows.update_idle if rule.every_row else None,
        settings=rule.settings,
        coefficients=rule.coefficients,
    )
    step.groups.one_by_one = rule.settings.one_by_one
    link_grouping(step.groups, step.parts, keys)
    return limit


def link_features(step: StepPlan) -> None:
    """For a call that has bags, or more than one feature."""
    step.do_small_tables = do_small_tables
    if step.parts:
        step.groups.joined.spread = spread


def link_loan(step: StepPlan) -> None:
    """For lending rows, and for the step that stores them."""
    _link_any_step(step)
    step.write = store_kernel(step.table.reader.format)


def _link_any_step(step: StepPlan) -> None:
    table = step.table
    table.reader.link_finding()
    link_section(table.rows)
    if table.waiting:
        link_section(table.waiting)
        step.set(plan_admission=limits.plan_admission, admit=limits.admit)
    if table.waiting or table.rows.order:
        step.set(evict=limits.evict, count_victims=limits.count_victims)
