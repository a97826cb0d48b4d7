"""Turns a function into a `Program`: JAX traces it, and its calls are then inlined."""

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import partial_eval
from jax.sharding import NamedSharding

from jaxshard import jax_internals
from jaxshard.errors import ShardingError
from jaxshard.ir.builder import Builder
from jaxshard.ir.names import RULED_BY_USERS, name_of
from jaxshard.ir.offloading import in_memory, is_on_host
from jaxshard.ir.program import Op, Program, Value
from jaxshard.ir.regions import Cond, Control, Scan, While
from jaxshard.ir.source import Annotations, Source, is_users_file
from jaxshard.ir.traits import TRAITS

# Calls that only wrap a jaxpr. Custom derivatives may go, because every derivative is taken before the
# program is imported.
_CALLS = {
    *("jit", "remat2", "remat_opt", "composite", "eval_jaxpr", "xla_metadata_call", "compute_on"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "linear_call"),
}
_CALLEE_PARAMETERS = ("jaxpr", "call_jaxpr", "call", "callee", "fwd_jaxpr")
# The plan decides where values lie, so an operation that only places or marks one is its operand.
_IDENTITIES = {
    *("copy", "device_put", "reshard", "layout_constraint", "relayout", "with_memory_space_constraint"),
    *("name", "stage", "stop_gradient", "random_clone"),
    *("pvary", "preduced", "reduced_vary_cast", "vary_unreduced_cast"),
}
# No operation of a program has one of these names.
ABSORBED = {*_CALLS, *_IDENTITIES, "custom_linear_solve", "call_hi_primitive", "shard_map"}
# Over the named axis of a `vmap`, a collective is a plain reduction.
_OVER_VMAP = {"psum": lax.reduce_sum, "pmax": lax.reduce_max, "pmin": lax.reduce_min}
_MESH_PARAMETERS = ("sharding", "out_sharding")


def to_jaxpr(fn: Callable[..., Any], *structs: Any) -> core.Jaxpr:
    """The jaxpr of a function of arrays. Its constants may be tracers of an outer transformation."""
    return jax.make_jaxpr(fn)(*structs)


def to_program(jaxpr: core.Jaxpr) -> Program:
    return _region(_pruned(jaxpr), Source())


def _pruned(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """Without references or dead code. JAX's own pass also drops the unused results of loops."""
    jaxpr = jax_internals.without_refs(jaxpr)
    return partial_eval.dce_jaxpr_consts(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def inline(builder: Builder, source: Source, fn: Callable[..., Any], *operands: Value) -> list[Value]:
    """Adds the operations of `fn`, written in JAX, and gives its flattened results."""
    jaxpr = to_jaxpr(fn, *(value.struct for value in operands))
    return _Importer(builder, source, own_lines=False).call(jaxpr, operands)


def _region(jaxpr: core.Jaxpr, caller: Source, own_lines: bool = True) -> Program:
    return _built(jaxpr.invars, lambda importer, inputs: importer.call(jaxpr, inputs), caller, own_lines)


def _built(
    variables: Sequence[Any], fill: Callable[..., list[Value]], caller: Source, own_lines: bool
) -> Program:
    builder, inputs = Builder(), [_value(variable.aval, caller) for variable in variables]
    inside = Source(caller.traceback, caller.caller, annotations=caller.annotations)
    return builder.finish(inputs, fill(_Importer(builder, inside, own_lines), inputs))


def _value(aval: Any, source: Source) -> Value:
    if not isinstance(aval, jax.core.ShapedArray):
        raise ShardingError(
            f"{source}: {aval} is not an array, and jaxshard cannot keep its effects. "
            "Pass arrays in and return the new ones; donate them to update in place."
        )
    if isinstance(aval.dtype, np.dtype) and aval.dtype != jax.dtypes.canonicalize_dtype(aval.dtype):
        raise ShardingError(
            f"{source}: a value is {aval.dtype}, but 64-bit types are off where the function is called. "
            "Put `with jax.enable_x64():` around the call, not only inside the function."
        )
    return Value(aval.shape, aval.dtype, on_host=is_on_host(aval))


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
        if plain := jax_internals.PLAIN_COLLECTIVES.get(eqn.primitive):
            eqn = eqn.replace(primitive=plain, params={**eqn.params, "axis_index_groups": None})
        name, params, source = name_of(eqn.primitive), eqn.params, self.source_of(eqn)
        if name == "check" and params["debug"]:  # a `debug_check` does nothing until it is checkified
            return []
        if name in _IDENTITIES or (
            name == "convert_element_type" and params["new_dtype"] == operands[0].dtype
        ):
            return self.in_their_memory(operands, eqn, source)
        if name in _CALLS or (name == "custom_partitioning" and (eqn.effects or not params["sharding_rule"])):
            return self.in_their_memory(self.wrapped(eqn, operands, source), eqn, source)
        if name in _OVER_VMAP and all(isinstance(axis, int) for axis in params["axes"]):
            return inline(self.builder, source, lambda x: _OVER_VMAP[name](x, params["axes"]), *operands)
        if name == "custom_linear_solve":
            counts = params["const_lengths"]
            first = counts.matvec + counts.vecmat
            needed = operands[first : first + counts.solve] + operands[sum(counts) :]
            return _Importer(self.builder, source, self.own_lines).call(params["jaxprs"].solve, needed)
        results = tuple([_value(var.aval, source) for var in eqn.outvars])
        if name in ("scan", "while", "cond"):
            return self.builder.add(self.control_flow(eqn, operands, results, source))
        if name == "shard_map":
            return self.builder.add(self.manual(eqn, operands, results, source))
        if (lowered := _lowered_to_jax(eqn, operands)) is not None:
            return _Importer(self.builder, source, own_lines=False).call(lowered, operands)
        if name != "sharding_constraint" and any(params.get(key) is not None for key in _MESH_PARAMETERS):
            params = {key: None if key in _MESH_PARAMETERS else value for key, value in params.items()}
        apply = _bind(eqn.primitive, eqn.ctx)
        return self.builder.add(Op(name, params, operands, results, apply, source, (), _has_effects(eqn)))

    def source_of(self, eqn: Any) -> Source:
        caller, scopes, own = self.caller, eqn.source_info.name_stack, _annotations(eqn.ctx)
        if not (self.own_lines or scopes.stack or own):
            return caller
        traceback = eqn.source_info.traceback if self.own_lines else caller.traceback
        scopes = caller.scopes + scopes if caller.scopes.stack else scopes
        return Source(traceback, caller, scopes, caller.annotations | own if own else caller.annotations)

    def in_their_memory(self, values: Sequence[Value], eqn: Any, source: Source) -> Sequence[Value]:
        """Moves each to the host's or the device's memory, where the equation's result lies in the other."""
        wanted = [is_on_host(var.aval) for var in eqn.outvars]
        return [in_memory(self.builder, source, value, on_host) for value, on_host in zip(values, wanted)]

    def wrapped(self, eqn: Any, operands: tuple[Value, ...], source: Source) -> Sequence[Value]:
        name = eqn.primitive.name
        inner = next(eqn.params[key] for key in _CALLEE_PARAMETERS if key in eqn.params)
        if name == "remat2" and eqn.params["differentiated"]:
            operands = self.barrier(operands, eqn.params["prevent_cse"], source)
        if name == "linear_call":
            skipped = eqn.params["num_callee_consts"]
            operands = operands[:skipped] + operands[len(operands) - len(inner.invars) + skipped :]
        if name == "xla_metadata_call":
            source = copy.replace(
                source, annotations=source.annotations | Annotations(frozendict(eqn.params["xla_metadata"]))
            )
        if name == "jit":
            source = copy.replace(source, scopes=source.scopes.extend(f"jit({eqn.params['name']})"))
        is_library = name == "jit" and not is_users_file(inner.debug_info.func_src_info or "")
        return _Importer(self.builder, source, self.own_lines and not is_library).call(inner, operands)

    def manual(self, eqn: Any, operands: tuple[Value, ...], results: tuple[Value, ...], source: Source) -> Op:
        """A `shard_map`. Its body is what one device does, on shards in the given layouts."""
        body, specs = _region(eqn.params["jaxpr"], source, self.own_lines), eqn.params["in_specs"]
        specs = (*specs, *eqn.params["out_specs"])
        if any(op.name == "shard_map" for op in body.walk()) or any(s.unreduced or s.reduced for s in specs):
            raise ShardingError(
                f"{source}: this shard_map holds another, or has reduced or unreduced axes in its specs. "
                "Make all axes manual in one shard_map, and finish its sums inside it."
            )
        mesh = eqn.params["mesh"]
        params = {"body": body, "mesh": mesh, "shardings": tuple(NamedSharding(mesh, spec) for spec in specs)}
        apply = lambda *arrays, **_: _bind(eqn.primitive, eqn.ctx)(*arrays, **eqn.params)
        return Op("shard_map", params, operands, results, apply, source, (), _has_effects(eqn))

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
            control = Scan(consts=consts, carries=carries, **order)
            regions: tuple[Program, ...] = (_region(params["jaxpr"], source, self.own_lines),)
        elif name == "while":
            by_rows = tuple(range(len(results))) if params["cond_jaxpr"].out_avals[0].shape else ()
            control = While(consts=len(operands) - len(results), carries=len(results), by_rows=by_rows)
            regions = _while_regions(params, source, self.own_lines)
        else:
            regions = tuple(_region(jaxpr, source, self.own_lines) for jaxpr in params["branches"])
            control = Cond(branches=len(regions), platforms=params.get("branches_platforms"))
        return Op(name, {}, operands, results, control, source, regions, _has_effects(eqn))


def _lowered_to_jax(eqn: Any, operands: Sequence[Value]) -> core.Jaxpr | None:
    """The inside of a primitive that has no rule and is plain JAX within, as most libraries' are."""
    name = name_of(eqn.primitive)
    if name == "call_hi_primitive":
        fn = functools.partial(_bind(eqn.primitive, eqn.ctx), **eqn.params)
        return jax.jit(fn).trace(*(value.struct for value in operands)).lojax.jaxpr
    if name in TRAITS or name in RULED_BY_USERS or str(name) in RULED_BY_USERS:
        return None
    is_sparse = name in ("bcoo_dot_general", "bcsr_dot_general")  # a platform's own kernel would stay whole
    names_an_axis = any(hasattr(effect, "name") for effect in eqn.effects)  # it is in a shard_map
    if names_an_axis or (inside := jax_internals.plain_jax_inside(eqn.primitive, is_sparse)) is None:
        return None
    structs = [
        value.struct.update(weak_type=atom.aval.weak_type) for value, atom in zip(operands, eqn.invars)
    ]
    with _bind(eqn.primitive, eqn.ctx).settings():
        return _pruned(to_jaxpr(lambda *arrays: inside(*arrays, **eqn.params), *structs))


@functools.lru_cache(maxsize=256)
def _annotations(context: Any) -> Annotations:
    return Annotations(frozendict(context.xla_metadata or {}), jax_internals.compute_type(context))


def _has_effects(eqn: Any) -> bool:
    return bool(eqn.effects) or eqn.primitive is lax.rng_uniform_p


def _while_regions(params: Any, source: Source, own_lines: bool) -> tuple[Program, Program]:
    """The test and the body, both over all operands, with the freezing of finished rows spelled out."""
    test, body, middle = params["cond_jaxpr"], params["body_jaxpr"], params["cond_nconsts"]
    first, variables = middle + params["body_nconsts"], [*test.invars[:middle], *body.invars]

    def tested(importer: _Importer, inputs: list[Value]) -> list[Value]:
        return importer.call(test, [*inputs[:middle], *inputs[first:]])

    def turned(importer: _Importer, inputs: list[Value]) -> list[Value]:
        carried = importer.call(body, inputs[middle:])
        if not test.out_avals[0].shape:
            return carried
        frozen = functools.partial(
            inline, importer.builder, importer.caller, _frozen, *tested(importer, inputs)
        )
        return [*frozen(new, old) for new, old in zip(carried, inputs[first:])]

    return _built(variables, tested, source, own_lines), _built(variables, turned, source, own_lines)


def _frozen(is_active: Any, new: Any, old: Any) -> Any:
    return lax.select(lax.broadcast_in_dim(is_active, new.shape, range(is_active.ndim)), new, old)
