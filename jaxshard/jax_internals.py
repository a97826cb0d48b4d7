"""All that jaxshard knows of JAX beyond its public interface: private names, and the text of its errors.

Look here first when a new release of JAX breaks something.
"""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import (
    compute_on,
    config,
    core,
    custom_partitioning_sharding_rule,
    ffi,
    flattree,
    state,
    xla_bridge,
)
from jax._src.interpreters import mlir, partial_eval
from jax._src.lax import parallel
from jax._src.random import core as samplers
from jax._src.state import discharge

# The value of every setting that `jax.jit` has in its cache key, user contexts included.
trace_context: Callable[[], tuple[Any, ...]] = config.trace_context
# Within it, `lax.axis_size` knows these (name, size) pairs.
named_axes = core.extend_axis_env_nd
# The attributes of an `ffi_call`, as its caller gave them.
ffi_attributes = ffi._unwrap_kwargs_hashable
parse_sharding_rule = custom_partitioning_sharding_rule.str_to_sdy_sharding_rule
# What a kernel does to a reference, which is the effect's `input`.
RefEffect, ReadEffect = state.RefEffect, state.ReadEffect
# Collectives that take an `unreduced` array or give a `reduced` one, and those that do the same on any array.
PLAIN_COLLECTIVES = {
    parallel.unreduced_psum_p: parallel.psum_p,
    parallel.unreduced_pmax_p: parallel.pmax_p,
    parallel.unreduced_pmin_p: parallel.pmin_p,
    parallel.unreduced_reduce_scatter_p: parallel.reduce_scatter_p,
    parallel.all_gather_reduced_p: parallel.all_gather_p,
}


def trace_with_avals(fn: Callable[..., Any], avals: Sequence[Any], debug_info: Any) -> Any:
    """Unlike `jax.make_jaxpr`, it takes the types of a kernel's references, and keeps a given name."""
    return partial_eval.trace_to_jaxpr(fn, flattree.flatten_args(*avals), debug_info)[0]


# Within it, operations are marked to run where `compute_on` was told, such as "device_host".
computing_on = compute_on.extend_compute_type


def compute_type(context: core.JaxprEqnContext) -> str | None:
    return context.configs[config.jaxpr_eqn_ctx_names().index(config.compute_on_context_manager.name)]


def struct(shape: Any, dtype: Any, on_host: bool, **options: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(
        shape, dtype, _memory_space=core.MemorySpace.Host if on_host else None, **options
    )


def plain_jax_inside(primitive: core.Primitive, is_portable: bool) -> Callable[..., Any] | None:
    """The function of which `mlir.lower_fun` made the primitive's lowering for this platform, if it did.

    With `is_portable`, the lowering is the one for any platform.
    """
    platforms = [] if is_portable else xla_bridge.expand_platform_alias(jax.default_backend())
    tables = [*(mlir._platform_specific_lowerings.get(name, {}) for name in platforms), mlir._lowerings]
    rule = next((table[primitive].rule for table in tables if primitive in table), None)
    if getattr(rule, "__code__", None) is not mlir.lower_fun(abs).__code__:
        return None
    return inspect.getclosurevars(rule).nonlocals["fun"]  # type: ignore[arg-type]


def without_refs(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """With the references that it makes and drops itself turned into plain values, as `jit` does."""
    has_refs = any(isinstance(effect, core.InternalMutableArrayEffect) for effect in jaxpr.effects)
    return discharge.discharge_state(jaxpr) if has_refs else jaxpr


def gamma_by_keys(keys: Any, alpha: Any, log_space: bool) -> Any:
    """`jax.random.gamma`, given the key that it would derive for each element."""
    return samplers._gamma_from_keys(
        keys.ravel(), alpha, impl=keys.dtype._impl, log_space=log_space, use_vmap=True
    )


def poisson_by_counters(key: Any, rate: Any, dtype: Any, counters: Any) -> Any:
    """`jax.random.poisson`, given the high and low words of each element's position."""
    return samplers._poisson_impl_local(key, rate, dtype=dtype, counts=counters)


def lacks_mesh(error: Exception) -> bool:
    """Whether a bare PartitionSpec was used with no mesh."""
    return "non-empty mesh" in str(error)


def unknown_axis(error: Exception) -> str | None:
    """The axis that a PartitionSpec named, and that the mesh lacks."""
    found = re.search(r"Resource axis: (\S+) of .* is not found in mesh", str(error))
    return found[1] if found else None


def is_from_shard_map(error: Exception) -> bool:
    """Whether a `shard_map` found another mesh around it than its own, or other types than its specs."""
    return "passed to shard_map" in str(error)


def lacks_devices(error: Exception) -> bool:
    """Whether a program for an abstract mesh was compiled."""
    return "device_assignment" in str(error)


def in_users_terms(error: Exception, name: str, paths: Sequence[str]) -> str:
    """Where a traced value is used as a Python one, JAX blames the `flat(*arrays)` that it traced."""
    message = re.sub(r"function flat at \S+", lambda _: f"function {name}", str(error))
    message, count = re.subn(r"\barrays\[(\d+)\]", lambda found: paths[int(found[1])], message)
    return message + "\nTo use an argument as a Python value, name it in static_argnames." * bool(count)


def give_trees(
    lowered: jax.stages.Lowered, arguments: Any, results: Any, places: Sequence[int] | None
) -> None:
    """Makes a program of flat arrays take and give trees, with no change to what XLA compiles.

    `arguments` is an `(args, kwargs)` of the program's own `args_info`, and `results` is a treedef. `places`
    says where each result stands in the program's list, if they are not in order.
    """
    lowered.args_info, lowered.out_tree = arguments, results
    if places:
        assemble = lambda leaves: results.unflatten([leaves[i] for i in places])
        lowered.out_tree = jax.tree.structure(_Results(places, assemble))


class _Results:
    def __init__(self, leaves: Sequence[Any], assemble: Callable[[Sequence[Any]], Any]) -> None:
        self.leaves, self.assemble = leaves, assemble


jax.tree_util.register_pytree_node(
    _Results, lambda node: (node.leaves, node.assemble), lambda assemble, leaves: assemble(leaves)
)
