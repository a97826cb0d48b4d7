"""Random programs, with random legal plans forced on them, give one device's results.

All values are small whole numbers, so that float32 is exact and no rounding can change a branch or a sort.
`JAXSHARD_LONG=20` runs 20 times as many programs, and other ones each time.
"""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st
from jax import lax
from rules.shards import LONG, UNOPTIMIZED
from support import FREE_LINKS, mesh_of

from jaxshard.backend.emit import emit
from jaxshard.cost.hardware import Machine
from jaxshard.driver.pipeline import scheduled, with_rewrites
from jaxshard.ir.layout import PENDING, Grid
from jaxshard.ir.tracing import to_jaxpr, to_program
from jaxshard.rewrites import REWRITES, simplify
from jaxshard.rules.catalog import Catalog
from jaxshard.search.graph import Graph
from jaxshard.search.problem import Boundary, Problem

MESHES = [(2,), (3,), (4,), (8,), (2, 2), (2, 3), (3, 2), (2, 4), (2, 2, 2), (2, 1, 3)]


@jax.custom_vjp
def small(x):
    return x - 5 * jnp.floor((x + 0.5) / 5) - 2


small.defvjp(lambda x: (small(x), None), lambda _, g: (small(g),))


def rows_of(y):
    """An index for each row. Some are out of range."""
    return (small(y[:, 0]) * 4 + small(y[:, 1])).astype(int)


def noise(x, y):
    key = jax.random.fold_in(jax.random.key(0), y[0, 0].astype(int))
    keys = jax.random.split(key, len(x))
    return x + jax.vmap(jax.random.bernoulli)(keys)[:, None] + jax.random.bits(key, x.shape) % 3


def window(x, y):
    return lax.conv_general_dilated(small(x)[None, None], small(y[None, None, :3, :2]), (1, 1), "SAME")[0, 0]


def moved(x, y):
    patch = lax.dynamic_slice(x, rows_of(y)[:2], (2, 3))
    return lax.dynamic_update_slice(x, patch, rows_of(y)[1:3])


# Each takes two matrices of one shape, and gives a third.
STEPS = {
    "add": lambda x, y: x + y,
    "scale": lambda x, y: -2 * x + 1,
    "product": lambda x, y: small(x) @ (small(y).T @ small(x)),
    "accumulate": lambda x, y: x + small(y) @ small(y[:2].T @ y[:2] % 7),
    "sums": lambda x, y: x + small(y).sum(0) + small(y).sum(1, keepdims=True),
    "total": lambda x, y: x - small(x).sum(),
    "where": lambda x, y: jnp.where(small(y) > 0, x, y),
    "extremes": lambda x, y: x - lax.stop_gradient(y).max(0) + x.argmin(1, keepdims=True),
    "cumsum": lambda x, y: lax.cumsum(small(x), 0) + lax.cumsum(small(y), 1, reverse=True),
    "roll": lambda x, y: jnp.roll(x, (1, -3), (0, 1)),
    "reverse": lambda x, y: x[::-1],
    "stencil": lambda x, y: x.at[1:-1].set(small(x[2:] - x[:-2])),
    "corner": lambda x, y: x.at[:-1, 1:].add(small(y[1:, 1:] * x[:-1, :-1]) + y[:1, 1:]),
    "framed": lambda x, y: y + jnp.pad(jnp.diff(x, 2, 0)[:, 1:] - 1, ((0, 2), (1, 0)), constant_values=2),
    "argsort": lambda x, y: x + jnp.argsort(lax.stop_gradient(y), 0),
    "strided": lambda x, y: x.at[::2].add(y[::2]),
    "row": lambda x, y: y - x[1] + small(x[:, -1:]),
    "concatenate": lambda x, y: jnp.concatenate([y[:1], x[2:], y[-1:]]),
    "reshape": lambda x, y: x.reshape(x.shape[::-1]).T,
    "gather": lambda x, y: x[rows_of(y)],
    "fill": lambda x, y: x.at[rows_of(y)].get(mode="fill", fill_value=1),
    "pick": lambda x, y: y + x[jnp.arange(len(x)), rows_of(y)][:, None],
    "scatter": lambda x, y: x.at[rows_of(y)].add(small(y)),
    "row update": lambda x, y: x - jnp.zeros_like(x).at[rows_of(y)[:3]].add(small(y[:3])),
    "sort": lambda x, y: jnp.sort(x, 0),
    "top": lambda x, y: x + lax.top_k(y, 2)[1][:, 1:],
    "moved": moved,
    "window": window,
    "noise": noise,
}


def row_loop(block, x, y):
    """Each row stops after its own number of trips."""

    def alone(row, other):
        body = lambda carried: (carried[0] + 1, carried[1] + small(other * small(carried[1].sum())))
        return lax.while_loop(lambda carried: carried[0] < small(other[0]), body, (-1.0, row))[1]

    return jax.vmap(alone)(block(x, y), y)


def scanned(block, x, y):
    """Over stacked operands, with a carry that only sums and a stacked result."""

    def turn(carried, z):
        state = block(carried[0], z)
        return (state, carried[1] + small(z).T @ small(state)), small(state).sum(0)

    (x, total), sums = lax.scan(turn, (x, jnp.zeros(2 * x.shape[1:])), jnp.stack([y, small(x)]), reverse=True)
    return x + total[0] + sums[1]


def summed(block, x, y):
    """The trips are independent."""
    turn = lambda total, z: (total + block(z, y), z.sum(1))
    total, sums = lax.scan(turn, x, small(y + jnp.arange(4.0)[:, None, None]))
    return total + sums[2, :, None]


def gradient(block, x, y):
    return jax.grad(lambda a, b: jnp.vdot(jax.checkpoint(block)(a, b), small(y)), (0, 1))(x, y)


def uneven_loops(block, x, y):
    """A whole block under `vmap`, for another number of trips in each of two rows."""
    loop = lambda a, trips: lax.fori_loop(0, trips, lambda _, a: block(a, y), a)
    return jax.vmap(loop)(jnp.stack([x, y]), rows_of(y)[:2] % 3).sum(0)


def loop(block, x, y):
    test = lambda carried: carried[0] < 1 + (small(carried[1].sum()) > 0)
    return lax.while_loop(test, lambda carried: (carried[0] + 1, block(carried[1], y)), (0, x))[1]


DIFFERENTIABLE = {
    "scan": scanned,
    "summing scan": summed,
    "cond": lambda block, x, y: lax.switch(rows_of(y)[0] % 3, [block, lambda a, b: b, jnp.add], x, y),
    "swap": lambda block, x, y: x + block(y, x),
    "twins": lambda block, x, y: block(x, y) - block(y, x),
}
NESTINGS = DIFFERENTIABLE | {
    "while": loop,
    "row loop": row_loop,
    "uneven loops": uneven_loops,
    "gradient": lambda *args: sum(gradient(*args)),
}


def blocks(depth, nestings=NESTINGS):
    step = st.sampled_from(list(STEPS))
    if depth:
        inner = lambda name: blocks(depth - 1, DIFFERENTIABLE if name == "gradient" else nestings)
        step |= st.sampled_from(list(nestings)).flatmap(lambda name: st.tuples(st.just(name), inner(name)))
    return st.lists(step, min_size=1, max_size=2 + (depth == 2))


def as_function(block):
    def fn(x, y):
        for step in block:
            x = STEPS[step](x, y) if isinstance(step, str) else NESTINGS[step[0]](as_function(step[1]), x, y)
        return x

    return fn


def random_labels(graph, rng):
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


@settings(
    max_examples=20 * (LONG or 1),
    derandomize=not LONG,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # shrinking would compile hundreds of programs
    suppress_health_check=list(HealthCheck),
)
@given(blocks(2), st.sampled_from(MESHES), st.integers(0, 2**32))
def test_a_random_plan_gives_one_devices_results(block, mesh_shape, seed):
    rng, mesh, fn = np.random.default_rng(seed), mesh_of(*mesh_shape), as_function(block)
    shape = rng.choice([4, 5, 6, 7, 8, 12], 2)
    args = [rng.integers(-3, 4, shape).astype(np.float32) for _ in range(2)]
    alternatives = tuple(name for name in REWRITES if rng.random() < 0.5)
    program = with_rewrites(simplify(to_program(to_jaxpr(fn, *args)))[0], alternatives)
    problem = Problem(Boundary(), Machine.of(FREE_LINKS, Grid.of(mesh)))
    catalog = Catalog(problem.machine)
    graph = Graph(program, problem.boundary, catalog)
    decisions = graph.decisions(random_labels(graph, rng), is_frugal=rng.random() < 0.3)
    note(f"{shape=} {alternatives=}")
    schedule = scheduled(program, alternatives, problem, decisions, catalog).schedule
    (got,) = jax.jit(emit(schedule, mesh), compiler_options=UNOPTIMIZED)(*args)
    want = jax.jit(fn, compiler_options=UNOPTIMIZED)(*args)
    for shard in got.addressable_shards:
        np.testing.assert_array_equal(shard.data, np.asarray(want)[shard.index])
