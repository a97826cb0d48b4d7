"""Reads and rebuilds the jaxpr inside a kernel.

A jaxpr remembers the mesh that it was traced under, in its types and its equations. To run inside the plan's
`shard_map`, it has to be traced again there.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.sharding import AbstractMesh, NamedSharding, get_abstract_mesh, use_abstract_mesh

from jaxshard import jax_internals


def equations(jaxpr: core.Jaxpr) -> Iterator[Any]:
    """Every equation, those of loops, branches and calls included."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from equations(inner)


def flops_of(jaxpr: core.Jaxpr) -> float:
    """Of its matrix products. A branch counts as its dearest side, and a `while` as one trip."""
    return sum(_equation_flops(eqn) for eqn in jaxpr.eqns)


def kernel_flops(*, cost_estimate: Any, grid_mapping: Any, jaxpr: core.Jaxpr, **_: Any) -> float:
    if cost_estimate is not None:
        return cost_estimate.flops
    return math.prod(size for size in grid_mapping.grid if isinstance(size, int)) * flops_of(jaxpr)


def share_of(estimate: Any, parts: int) -> Any:
    """One device's part of a kernel's cost estimate, which may be None."""
    return estimate and type(estimate)(**{key: count // parts for key, count in vars(estimate).items()})


def _equation_flops(eqn: Any) -> float:
    if eqn.primitive.name == "dot_general":
        (summed, _), _ = eqn.params["dimension_numbers"]
        return 2 * eqn.outvars[0].aval.size * math.prod(eqn.invars[0].aval.shape[dim] for dim in summed)
    if eqn.primitive.name == "pallas_call":
        return kernel_flops(**eqn.params)
    inner = max(map(flops_of, core.jaxprs_in_params(eqn.params)), default=0)
    return inner * (eqn.params["length"] if eqn.primitive.name == "scan" else 1)


def call(
    jaxpr: core.Jaxpr,
    *operands: Any,
    first_ids: Mapping[int, Any] = frozendict(),
    params_of: Callable[..., dict[str, Any]] = lambda eqn, _: retraced_params(eqn.params),
) -> list[Any]:
    """Runs `jaxpr` under the current mesh. Its own `program_id`s of some axes count from `first_ids`."""
    mesh, known = get_abstract_mesh(), dict(zip(jaxpr.all_invars, [*jaxpr.consts, *operands], strict=True))
    read = lambda atom: atom.val if isinstance(atom, core.Literal) else known[atom]
    for eqn in jaxpr.eqns:
        inputs = list(map(read, eqn.invars))
        # JAX lets a context mesh of one size give way to another only through the empty one.
        with eqn.ctx.manager, use_abstract_mesh(AbstractMesh((), ())), use_abstract_mesh(mesh):
            results = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(params_of(eqn, inputs)))
            if eqn.primitive.name == "program_id" and eqn.params["axis"] in first_ids:
                results += first_ids[eqn.params["axis"]]
        known.update(zip(eqn.outvars, results if eqn.primitive.multiple_results else [results]))
    return [read(atom) for atom in jaxpr.outvars]


def trace(fn: Callable[..., Any], avals: Sequence[Any], like: core.Jaxpr) -> core.Jaxpr:
    """The jaxpr of `fn` under the current mesh. It keeps the name of `like`, which profiles show."""
    return jax_internals.trace_with_avals(fn, retraced(tuple(avals)), like.debug_info.with_unknown_names())


def retyped(jaxpr: core.Jaxpr, avals: Mapping[core.Var, Any], **options: Any) -> core.Jaxpr:
    """`jaxpr` under the current mesh, with these types for some of its inputs. `options` are of `call`."""
    types = [avals.get(var, var.aval) for var in jaxpr.all_invars]
    # Its constants stay inputs: `run_scoped` passes its operands as those.
    return trace(functools.partial(call, jaxpr.with_consts([]), **options), types, jaxpr).with_consts(
        jaxpr.consts
    )


def retraced_params(params: Mapping[str, Any]) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        if "grid_mapping" in params:
            stack.enter_context(params["grid_mapping"].trace_env())
        for mesh in params.get("meshes", ()):
            stack.enter_context(mesh.tracing_context())
            stack.enter_context(jax_internals.named_axes(mesh.shape.items()))
        return {key: retraced(value) for key, value in params.items()}


def retraced(value: Any) -> Any:
    """A parameter as it would be, had it been traced under the current mesh."""
    if isinstance(value, core.Jaxpr):
        return retyped(value, {})
    if type(value) is tuple:
        return tuple(map(retraced, value))
    if isinstance(value, NamedSharding):
        return value.update(mesh=get_abstract_mesh())
    if isinstance(value, jax.core.ShapedArray):
        return value.update(sharding=retraced(value.sharding))
    if isinstance(value, jax.ref.AbstractRef):
        return value.update(inner_aval=retraced(value.inner_aval))
    if type(value).__name__ in ("GridMapping", "BlockMapping"):
        return value.replace(**{f.name: retraced(getattr(value, f.name)) for f in dataclasses.fields(value)})
    return value
