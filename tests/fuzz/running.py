"""Runs one program split and on one device, and gives a verdict."""

import copy
import functools
import traceback
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from fuzz import oracle
from fuzz.callbacks import recording
from fuzz.internals import PROFILES, with_random_plan
from support import FREE_LINKS, mesh_of

import jaxshard


class Verdict(NamedTuple):
    kind: str  # same, different, refused, crashed, hung, aborted, or invalid where the fuzzer itself fails
    detail: str = ""
    is_split: bool = False


def verdict_of(program):
    """Changes JAX's settings, so it belongs in a process of its own."""
    jax.config.update("jax_enable_x64", program.needs_x64)
    jax.config.update("jax_disable_most_optimizations", not program.is_optimized)
    args = program.arguments()
    with recording() as wanted_calls:
        want = [np.asarray(result) for result in jax.jit(program.function())(*args)]
    try:
        with recording() as calls:
            got, is_split = jax.block_until_ready(_run_split(program, args))
    except jaxshard.ShardingError as refusal:
        return Verdict("refused", str(refusal))
    except Exception:
        return Verdict("crashed", traceback.format_exc(-4))
    detail = _difference(program, args, got, want) or oracle.calls_differ(calls, wanted_calls, program.family)
    return Verdict("different" if detail else "same", detail or "", is_split)


def _run_split(program, args):
    if program.hardware == "random plan":
        mesh, rng = mesh_of(*program.mesh or (8,)), np.random.default_rng(program.seed)
        step, is_split = with_random_plan(program.function(), args, mesh, rng)
        return step(*args), is_split
    mesh = program.mesh and mesh_of(*program.mesh)
    step = jaxshard.parallelize(program.function(), mesh, hardware=_hardware(program))
    results, plan = step(*args), step.plan(*args)
    shardings = jax.tree.leaves((plan.in_shardings, plan.out_shardings))
    gathers = any(collective.kind != "psum" for collective in plan.collectives)  # a callback has a psum
    return results, gathers or not all(sharding.is_fully_replicated for sharding in shardings)


def _hardware(program):
    if program.slowdown == 1:
        return FREE_LINKS if program.hardware == "free links" else program.hardware
    chip = PROFILES[program.hardware]
    rates = ("flops", "memory_bandwidth", "link_bandwidth")
    return copy.replace(chip, **{rate: getattr(chip, rate) / program.slowdown for rate in rates})


def _difference(program, args, results, wanted):
    @functools.cache
    def references():
        jax.config.update("jax_enable_x64", True)
        return oracle.references(jax.jit(copy.replace(program, cast=None).function()), args)

    for i, (result, want) in enumerate(zip(results, wanted, strict=True)):
        if (result.shape, result.dtype) != (want.shape, want.dtype):
            return f"result {i} is {result.dtype}{result.shape}, not {want.dtype}{want.shape}"
        for got in _copies(result):
            wrong = oracle.unequal(got, want, sees_signs=program.family == "moved")
            if wrong.any() and program.family == "rounded" and jnp.issubdtype(want.dtype, jnp.floating):
                wrong = oracle.too_far(got, want, *references()[i])
            if wrong.any():
                return f"result {i}: {oracle.describe(wrong, got, want)}"
    return None


def _copies(result):
    """Devices that should hold the same part may not."""
    copies = {}
    for shard in result.addressable_shards:
        whole = copies.setdefault(shard.replica_id, np.empty(result.shape, result.dtype))
        whole[shard.index] = np.asarray(shard.data)
    return copies.values()
