"""All that jaxshard knows of JAX beyond its public interface: private names, and the text of its errors.

Look here first when a new release of JAX breaks something.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import config, core, custom_partitioning_sharding_rule, ffi, flattree, state
from jax._src.interpreters import partial_eval

# The value of every setting that `jax.jit` has in its cache key, user contexts included.
trace_context: Callable[[], tuple[Any, ...]] = config.trace_context
# Within it, `lax.axis_size` knows these (name, size) pairs.
named_axes = core.extend_axis_env_nd
# The attributes of an `ffi_call`, as its caller gave them.
ffi_attributes = ffi._unwrap_kwargs_hashable
parse_sharding_rule = custom_partitioning_sharding_rule.str_to_sdy_sharding_rule
# What a kernel does to a reference, which is the effect's `input`.
RefEffect, ReadEffect = state.RefEffect, state.ReadEffect


def trace_with_avals(fn: Callable[..., Any], avals: Sequence[Any], debug_info: Any) -> Any:
    """Unlike `jax.make_jaxpr`, it takes the types of a kernel's references, and keeps a given name."""
    return partial_eval.trace_to_jaxpr(fn, flattree.flatten_args(*avals), debug_info)[0]


def lacks_mesh(error: Exception) -> bool:
    """Whether a bare PartitionSpec was used with no mesh."""
    return "non-empty mesh" in str(error)


def unknown_axis(error: Exception) -> str | None:
    """The axis that a PartitionSpec named, and that the mesh lacks."""
    found = re.search(r"Resource axis: (\S+) of .* is not found in mesh", str(error))
    return found[1] if found else None


def is_from_shard_map(error: Exception) -> bool:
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
