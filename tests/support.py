"""What most tests share: meshes, hardware that makes tiny programs split, and the comparison."""

import math

import jax
import numpy as np
from jax.sharding import Mesh

import jaxshard
from jaxshard.api.checking import mismatch
from jaxshard.ir.tracing import to_jaxpr, to_program
from jaxshard.rewrites import ALTERNATIVES, simplify
from jaxshard.rewrites.rewriting import rewrite

# With free links, splitting pays even for the small arrays of a test.
FREE_LINKS = jaxshard.Hardware(flops=1e9, memory_bandwidth=1e9, link_bandwidth=1e15, link_latency=0.0)


def mesh_of(*shape, names="xyzw"):
    return Mesh(np.array(jax.devices()[: math.prod(shape)]).reshape(shape), tuple(names[: len(shape)]))


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def integers(seed, high, *shape):
    return np.random.default_rng(seed).integers(0, high, shape).astype(np.int32)


def assert_same(got, want, tolerance=1e-4):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    paths, wanted = zip(*jax.tree.leaves_with_path(want))
    found = jax.tree.leaves(got)
    assert [(a.shape, a.dtype) for a in found] == [(a.shape, a.dtype) for a in wanted]
    for split, alone, path in zip(found, wanted, paths, strict=True):
        if error := mismatch(split, alone, jax.tree_util.keystr(path), tolerance):
            raise jaxshard.ShardingError(error)


def split_like_one_device(fn, *args, tolerance=1e-4, **options):
    """Runs `fn` split and on one device, asserts that they agree, and gives the plan."""
    step = jaxshard.parallelize(fn, **{"mesh": mesh_of(8), "hardware": FREE_LINKS, **options})
    assert_same(step(*args), jax.jit(fn)(*args), tolerance)
    return step.plan(*args)


def applies(name, fn, *args):
    """Whether a named alternative, or a peephole, changes the program. Asserts that the results stay."""
    program = to_program(to_jaxpr(fn, *args))
    if callable(name):
        changed = rewrite(program, name)
    else:
        changed = ALTERNATIVES[name](program := simplify(program)[0])
    if changed is not program:
        assert_same(jax.jit(changed.__call__)(*args), jax.tree.leaves(jax.jit(fn)(*args)))
    return changed is not program


def kinds(plan):
    return {collective.kind for collective in plan.collectives}
