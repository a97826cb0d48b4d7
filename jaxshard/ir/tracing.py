"""Turns a function into a `Program`: JAX traces it, and its calls are then inlined."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import partial_eval

from jaxshard.errors import ShardingError
from jaxshard.ir.builder import Builder
from jaxshard.ir.names import name_of
from jaxshard.ir.program import Op, Program, Value
from jaxshard.ir.regions import Cond, Control, Scan, While
from jaxshard.ir.source import Source, is_users_file

# Calls that only wrap a jaxpr. Custom derivatives may go, because every derivative is taken before the
# program is imported.
_CALLS = {
    *("jit", "remat2", "remat_opt", "composite", "eval_jaxpr", "xla_metadata_call"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "linear_call"),
}
_CALLEE_PARAMETERS = ("jaxpr", "call_jaxpr", "call", "callee", "fwd_jaxpr")
# The plan decides where values lie, so an operation that only places or marks one is its operand.
_IDENTITIES = {
    *("copy", "device_put", "reshard", "layout_constraint", "relayout", "with_memory_space_constraint"),
    *("name", "stage", "stop_gradient", "random_clone"),
}
# No operation of a program has one of these names.
ABSORBED = {*_CALLS, *_IDENTITIES, "custom_linear_solve", "call_hi_primitive", "shard_map"}
_MESH_PARAMETERS = ("sharding", "out_sharding")


def to_jaxpr(fn: Callable[..., Any], *structs: Any) -> core.Jaxpr:
    """The jaxpr of a function of arrays. Its constants may be tracers of an outer transformation."""
    return jax.make_jaxpr(fn)(*structs)


def to_program(jaxpr: core.Jaxpr) -> Program:
    # JAX's own pass also drops the unused results of loops.
    pruned, *_ = partial_eval.dce_jaxpr_consts(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    return _region(pruned, Source())


def inline(builder: Builder, source: Source, fn: Callable[..., Any], *operands: Value) -> list[Value]:
    """Adds the operations of `fn`, written in JAX, and gives its flattened results."""
    jaxpr = to_jaxpr(fn, *(value.struct for value in operands))
    return _Importer(builder, source, own_lines=False).call(jaxpr, operands)


def _region(jaxpr: core.Jaxpr, caller: Source, own_lines: bool = True) -> Program:
    builder = Builder()
    inputs = [_value(var.aval, caller) for var in jaxpr.invars]
    return builder.finish(inputs, _Importer(builder, caller, own_lines).call(jaxpr, inputs))


def _value(aval: Any, source: Source) -> Value:
    if not isinstance(aval, jax.core.ShapedArray):
        raise ShardingError(
            f"{source}: {aval} is not an array, and jaxshard cannot keep its effects. "
            "Pass arrays in and return the new ones; donate them to update in place."
        )
    return Value(aval.shape, aval.dtype)


@dataclass(frozen=True, eq=False)
class Bind:
    """Applies a primitive under the settings it was traced with, on whatever mesh is current."""

    primitive: core.Primitive
    partitionable_threefry: bool

    def __call__(self, *operands: Any, **params: Any) -> Sequence[Any]:
        with self.settings():
            results = self.primitive.bind(*operands, **self.primitive.get_bind_params(params))
        return results if self.primitive.multiple_results else [results]

    def settings(self) -> contextlib.AbstractContextManager[Any]:
        if self.partitionable_threefry == jax.threefry_partitionable.value:
            return contextlib.nullcontext()
        return jax.threefry_partitionable(self.partitionable_threefry)


_shared_bind = functools.cache(Bind)


@functools.lru_cache(maxsize=4096)
def _bind(primitive: core.Primitive, context: Any) -> Bind:
    with context.manager:
        return _shared_bind(primitive, jax.threefry_partitionable.value)


@dataclass
class _Importer:
    builder: Builder
    caller: Source
    own_lines: bool  # False inside JAX's own jitted functions, whose tracebacks are of their first use

    def call(self, jaxpr: core.Jaxpr, operands: Sequence[Value]) -> list[Value]:
        values = dict(zip(jaxpr.invars, operands, strict=True))
        for var, const in zip(jaxpr.constvars, jaxpr.consts):
            values[var] = self.constant(const, var.aval)

        def read(atom: Any) -> Value:
            return self.constant(atom.val, atom.aval) if type(atom) is core.Literal else values[atom]

        for eqn in jaxpr.eqns:
            values.update(zip(eqn.outvars, self.equation(eqn, tuple(map(read, eqn.invars)))))
        return [read(atom) for atom in jaxpr.outvars]

    def constant(self, const: Any, aval: Any) -> Value:
        _value(aval, self.caller)
        if isinstance(aval.dtype, np.dtype):
            return self.builder.constant(np.asarray(const, aval.dtype))
        with jax.ensure_compile_time_eval():
            bits = self.builder.constant(np.asarray(jax.random.key_data(const)))
        wrap = functools.partial(jax.random.wrap_key_data, impl=jax.random.key_impl(const))
        return inline(self.builder, self.caller, wrap, bits)[0]

    def equation(self, eqn: Any, operands: tuple[Value, ...]) -> Sequence[Value]:
        name, params = name_of(eqn.primitive), eqn.params
        if name in _IDENTITIES or (
            name == "convert_element_type" and params["new_dtype"] == operands[0].dtype
        ):
            return operands
        source = Source(eqn.source_info.traceback, self.caller) if self.own_lines else self.caller
        if name in _CALLS or (name == "custom_partitioning" and (eqn.effects or not params["sharding_rule"])):
            return self.wrapped(eqn, operands, source)
        if name == "custom_linear_solve":
            counts = params["const_lengths"]
            first = counts.matvec + counts.vecmat
            needed = operands[first : first + counts.solve] + operands[sum(counts) :]
            return _Importer(self.builder, source, self.own_lines).call(params["jaxprs"].solve, needed)
        if name == "call_hi_primitive":
            fn = functools.partial(_bind(eqn.primitive, eqn.ctx), **params)
            lowered = jax.jit(fn).trace(*(value.struct for value in operands)).lojax.jaxpr
            return _Importer(self.builder, source, own_lines=False).call(lowered, operands)
        if name == "shard_map":
            raise ShardingError(
                f"{source}: a shard_map, or a function that is already parallelized, cannot run inside "
                "parallelize. Call the plain single-device function here, or move this call outside."
            )
        results = tuple([_value(var.aval, source) for var in eqn.outvars])
        if name in ("scan", "while", "cond"):
            return self.builder.add(self.control_flow(eqn, operands, results, source))
        if name != "sharding_constraint" and any(params.get(key) is not None for key in _MESH_PARAMETERS):
            params = {key: None if key in _MESH_PARAMETERS else value for key, value in params.items()}
        apply = _bind(eqn.primitive, eqn.ctx)
        return self.builder.add(Op(name, params, operands, results, apply, source, (), _has_effects(eqn)))

    def wrapped(self, eqn: Any, operands: tuple[Value, ...], source: Source) -> Sequence[Value]:
        name = eqn.primitive.name
        inner = next(eqn.params[key] for key in _CALLEE_PARAMETERS if key in eqn.params)
        if name == "remat2" and eqn.params["differentiated"]:
            operands = self.barrier(operands, eqn.params["prevent_cse"], source)
        if name == "linear_call":
            skipped = eqn.params["num_callee_consts"]
            operands = operands[:skipped] + operands[len(operands) - len(inner.invars) + skipped :]
        is_library = name == "jit" and not is_users_file(inner.debug_info.func_src_info or "")
        return _Importer(self.builder, source, self.own_lines and not is_library).call(inner, operands)

    def barrier(self, operands: tuple[Value, ...], held: Any, source: Source) -> tuple[Value, ...]:
        """Keeps XLA from merging a recomputation with the forward pass, which would undo `remat`."""
        flags = held if isinstance(held, tuple) else (held,) * len(operands)
        chosen = list(dict.fromkeys(v for v, flag in zip(operands, flags) if flag and v.constant is None))
        behind = dict(
            zip(chosen, inline(self.builder, source, lambda *xs: lax.optimization_barrier(xs), *chosen))
        )
        return tuple(behind.get(value, value) for value in operands)

    def control_flow(
        self, eqn: Any, operands: tuple[Value, ...], results: tuple[Value, ...], source: Source
    ) -> Op:
        name, params = eqn.primitive.name, eqn.params
        control: Control
        if name == "scan":
            consts, carries, _ = map(len, params["ft_in"].unpack())
            order = {key: params[key] for key in ("length", "reverse", "unroll")}
            control, jaxprs = Scan(consts=consts, carries=carries, **order), [params["jaxpr"]]
        elif name == "while":
            control = While(consts=len(operands) - len(results), carries=len(results))
            jaxprs = _while_jaxprs(params, operands)
        else:
            jaxprs = params["branches"]
            control = Cond(branches=len(jaxprs), platforms=params.get("branches_platforms"))
        regions = tuple(_region(jaxpr, source, self.own_lines) for jaxpr in jaxprs)
        return Op(name, {}, operands, results, control, source, regions, _has_effects(eqn))


def _has_effects(eqn: Any) -> bool:
    return bool(eqn.effects) or eqn.primitive is lax.rng_uniform_p


def _while_jaxprs(params: Any, operands: Sequence[Value]) -> list[Any]:
    """The test and the body, both over all operands, with the freezing of finished rows spelled out."""
    middle = params["cond_nconsts"]
    first = middle + params["body_nconsts"]

    def test(*xs: Any) -> Any:
        return core.jaxpr_as_fun(params["cond_jaxpr"])(*xs[:middle], *xs[first:])

    def body(*xs: Any) -> Any:
        carried = core.jaxpr_as_fun(params["body_jaxpr"])(*xs[middle:])
        if not params["cond_jaxpr"].out_avals[0].shape:
            return carried
        (active,) = test(*xs)
        rows = lambda like: lax.broadcast_in_dim(active, jnp.shape(like), range(active.ndim))
        return [lax.select(rows(new), new, old) for new, old in zip(carried, xs[first:])]

    return [to_jaxpr(fn, *(value.struct for value in operands)) for fn in (test, body)]
