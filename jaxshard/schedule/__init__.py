"""From the search's decisions to the steps that each device takes: its own operations, and collectives."""

from jaxshard.ir.program import Program
from jaxshard.rules.catalog import Catalog
from jaxshard.schedule.build import build
from jaxshard.schedule.lookups import mark_exact_sums
from jaxshard.schedule.merge import merge_collectives
from jaxshard.schedule.overlap import Overlapper
from jaxshard.schedule.scatters import scatter_early
from jaxshard.schedule.steps import Schedule
from jaxshard.search.problem import Decisions


def make_schedule(program: Program, decisions: Decisions, catalog: Catalog, groups: int | None) -> Schedule:
    """`groups` is the user's `exchange_groups`."""
    schedule, machine = build(program, decisions, catalog), catalog.machine
    mark_exact_sums(schedule)
    if groups != 1 and (machine.overlaps or groups):
        overlapper = Overlapper(machine, groups)
        schedule = schedule.everywhere(overlapper)
        overlapper.check()
    schedule = schedule.everywhere(lambda region: merge_collectives(region, machine, decisions.regathers))
    return schedule.everywhere(scatter_early) if decisions.regathers else schedule
