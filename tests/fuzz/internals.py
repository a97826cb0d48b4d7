"""All that the fuzzer takes from inside jaxshard: the profiles, the rewrites, and plans chosen at random."""

import jax
from support import FREE_LINKS

from jaxshard.backend import to_jax
from jaxshard.cost.hardware import PROFILES, Machine
from jaxshard.driver.pipeline import scheduled, with_rewrites
from jaxshard.ir.layout import PENDING, Grid
from jaxshard.ir.tracing import to_jaxpr, to_program
from jaxshard.rewrites import ALTERNATIVES, simplify
from jaxshard.rules.catalog import Catalog
from jaxshard.search.graph import Graph
from jaxshard.search.problem import Boundary, Problem

__all__ = ["ALTERNATIVES", "PROFILES", "rewrites_that_apply", "with_random_plan"]


def rewrites_that_apply(fn, args):
    program = _simplified(fn, args)
    return {name for name, rewrite in ALTERNATIVES.items() if rewrite(program) is not program}


def with_random_plan(fn, args, mesh, rng):
    """`fn` under a legal plan that no search chose, and whether that plan splits anything."""
    rewrites = tuple(name for name in ALTERNATIVES if rng.random() < 0.7)
    program = with_rewrites(_simplified(fn, args), rewrites)
    problem = Problem(Boundary(), Machine.of(FREE_LINKS, Grid.of(mesh)), platform="cpu")
    catalog = Catalog(problem.machine)
    graph = Graph(program, problem.boundary, catalog)
    decisions = graph.decisions(_random_labels(graph, rng), rng.random() < 0.3)
    schedule = scheduled(program, rewrites, problem, decisions, catalog).schedule
    is_split = any(layout.split_axes for layouts in decisions.ops.values() for layout in layouts)
    return jax.jit(to_jax(schedule, mesh)), is_split


def _simplified(fn, args):
    return simplify(to_program(to_jaxpr(fn, *args)))[0]


def _random_labels(graph, rng):
    """Some are drawn freely. Others lean to agree with a neighbour and to stay pending, as real plans do."""
    sources = {target: (source, link) for source, target, link in graph.edges if source < target}
    links, labels, keeps = list(graph.links), [], rng.choice([0, 0.7, 0.95])
    for node, options in enumerate(graph.nodes):
        score = rng.random(len(options.seconds))
        if node in sources and rng.random() < keeps:
            source, link = sources[node][0], links[sources[node][1]]
            given = graph.nodes[source].states[link.source_slot, labels[source]]
            score += (options.states[link.target_slot] == given).sum(-1)
            score += 0.3 * (options.states == PENDING).any((0, 2))
        labels.append(int(score.argmax()))
    return labels
