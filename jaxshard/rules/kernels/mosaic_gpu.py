"""Pallas kernels for GPUs, made by `plgpu.kernel`. They have a grid of named axes, and index whole arrays.

An axis splits if the kernel uses its position for nothing but to pick a row of some arrays, always the same
row, and of every result. A smaller grid on shards of those arrays then does the same work.
"""

import copy
import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from jaxshard import jax_internals
from jaxshard.ir.program import Op, Shape
from jaxshard.rules.kernels import jaxprs
from jaxshard.rules.kernels.grids import Walk, keeps_state
from jaxshard.rules.rule import Rule, all_whole, builtin
from jaxshard.rules.site import Site


@builtin("mpmd_map")
def _kernel(op: Op, *, meshes: Any, external_meshes: Any, cost_estimate: Any, **params: Any) -> Rule | None:
    if op.has_effects or external_meshes or len(meshes) > 1:
        return None
    (mesh,), (kernel,), values = meshes, params["jaxprs"], op.inputs + op.outputs
    flops = cost_estimate.flops if cost_estimate else math.prod(mesh.shape.values()) * jaxprs.flops_of(kernel)
    sizes = dict(zip(getattr(mesh, "grid_names", ()), getattr(mesh, "grid", ())))
    shares_memory = params["input_output_aliases"] or len(kernel.invars) > len(values) or keeps_state(kernel)
    uses = _Uses(kernel, sizes)
    walks = {axis: found for axis in sizes if not shares_memory and (found := uses.walks(axis))}
    walks = {axis: found for axis, found in walks.items() if all(found[len(op.inputs) :])}
    if not walks:
        return all_whole(op, flops=flops, run=functools.partial(_run, {}), is_fallback=True)
    names: list[list[Hashable]] = [[None] * value.ndim for value in values]
    for axis, found in walks.items():
        for dims, walk in zip(names, found):
            if walk:
                dims[walk.dim] = axis
    run = functools.partial(_run, {axis: walk.dim for axis, (*_, walk) in walks.items() if walk})
    return Rule((names[: len(op.inputs)], names[len(op.inputs) :]), even=walks, flops=flops, run=run)


class _Position(NamedTuple):
    """`axis_index(axis) // group`."""

    axis: Hashable
    group: int


class _Uses:
    """Follows the positions in the grid, and the kernel's arrays, to wherever they are used."""

    def __init__(self, kernel: core.Jaxpr, sizes: dict[Hashable, int]) -> None:
        self._sizes = sizes
        self._read_otherwise: set[Hashable] = set()
        # For each access to an array: the axes whose positions index it.
        self._accesses: dict[Any, list[dict[Hashable, Walk]]] = {ref: [] for ref in kernel.invars}
        self._follow(kernel, {ref: ref for ref in kernel.invars})

    def walks(self, axis: Hashable) -> list[Walk | None]:
        """How `axis` walks through each array. Empty if it does anything else."""
        walks = []
        for ref, accesses in self._accesses.items():
            walk, *others = {access.get(axis) for access in accesses} or {None}
            if others or (walk and ref.aval.shape[walk.dim] * walk.group != self._sizes[axis]):
                return []
            walks.append(walk)
        return [] if axis in self._read_otherwise else walks

    def _follow(self, jaxpr: core.Jaxpr, known: dict[Any, Any]) -> None:
        read = lambda atoms: [None if isinstance(atom, core.Literal) else known.get(atom) for atom in atoms]
        for eqn in jaxpr.eqns:
            operands = read(eqn.invars)
            if position := self._position_from(eqn, operands):
                known[eqn.outvars[0]] = position
                continue
            if passed := _passed_inside(eqn):
                for inner in core.jaxprs_in_params(eqn.params):
                    self._follow(inner, dict(zip(_arguments(eqn, inner), operands[passed])))
                del operands[passed]
            elif (access := _access(eqn)) and isinstance(operands[access.ref], core.Var):
                self._note_rows(access, eqn, operands)
            self._give_up(operands)
        self._give_up(read(jaxpr.outvars))

    def _position_from(self, eqn: Any, operands: Sequence[Any]) -> _Position | None:
        match eqn.primitive.name, operands, eqn.invars:
            case "axis_index", _, _ if eqn.params["axis_name"] in self._sizes:
                return _Position(eqn.params["axis_name"], 1)
            case "div", [_Position(axis, group), _], [_, core.Literal(val=divisor)] if divisor > 0:
                return _Position(axis, group * int(divisor))
            case "axis_index", _, _ if isinstance(eqn.params["axis_name"], tuple):
                self._read_otherwise.update(eqn.params["axis_name"])
            case "program_id" | "num_programs", _, _:
                self._read_otherwise.update(self._sizes)
        return None

    def _note_rows(self, access: _Access, eqn: Any, operands: list[Any]) -> None:
        """Clears the operands that it accounts for."""
        views = eqn.params[access.tree].unflatten(access.leaves(eqn))
        rows: dict[Hashable, Walk] = {}
        for view, dims in _indexers(views):
            for dim, index in zip(dims, view.indices):
                position = operands[index.number] if isinstance(index, _Operand) else None
                if dim is not None and isinstance(position, _Position) and position.axis not in rows:
                    rows[position.axis], operands[index.number] = Walk(dim, position.group), None
        self._accesses[operands[access.ref]].append(rows)
        operands[access.ref] = None

    def _give_up(self, operands: Sequence[Any]) -> None:
        for operand in operands:
            if isinstance(operand, _Position):
                self._read_otherwise.add(operand.axis)
            elif operand is not None:
                self._accesses[operand].append({})


class _Operand:
    """Stands for an operand of an equation, as a leaf of its indices."""

    def __init__(self, number: int) -> None:
        self.number = number


class _Access(NamedTuple):
    """The operand that is a reference, the parameter with the form of its indices, and the first index."""

    ref: int
    tree: str
    first: int

    def leaves(self, eqn: Any) -> list[_Operand]:
        return [_Operand(self.first + i) for i in range(eqn.params[self.tree].num_leaves)]


def _access(eqn: Any) -> _Access | None:
    match eqn.primitive.name:
        case "get" | "load":
            return _Access(0, "tree", 1)
        case "swap":
            return _Access(0, "tree", 2)
        case "copy_gmem_to_smem":
            return _Access(0, "src_transforms_treedef", 2 + eqn.params["has_barrier"])
        case "copy_smem_to_gmem":
            return _Access(1, "dst_transforms_treedef", 2 + eqn.params["src_transforms_treedef"].num_leaves)
    return None


def _indexers(views: Sequence[Any]) -> Iterator[tuple[Any, Sequence[int | None]]]:
    """The steps of `ref.at[i][j]`, each with the dimensions of the array that it sees in full."""
    dims: Sequence[int | None] | None = None
    for view in itertools.takewhile(lambda view: hasattr(view, "indices"), views):
        dims = range(len(view.shape)) if dims is None else dims
        yield view, dims
        if view.int_indexer_shape:
            return
        kept = [each for each in zip(dims, view.indices, view.shape) if hasattr(each[1], "stride")]
        dims = [dim if _is_all(index, size) else None for dim, index, size in kept]


def _is_all(index: Any, size: int) -> bool:
    return hasattr(index, "stride") and (index.start, index.size, index.stride) == (0, size, 1)


def _passed_inside(eqn: Any) -> slice | None:
    """The operands that are, unchanged, the first arguments of the equation's jaxprs."""
    if eqn.primitive.name == "scan":
        return slice(len(eqn.params["ft_in"].unpack()[0]))
    return {"cond": slice(1, None), "jit": slice(None), "run_scoped": slice(None)}.get(eqn.primitive.name)


def _arguments(eqn: Any, inner: core.Jaxpr) -> list[core.Var]:
    return inner.constvars if eqn.primitive.name == "run_scoped" else inner.invars


def _run(dims: dict[Hashable, int], site: Site, *shards: Any) -> Sequence[Any]:
    """`dims` has the dimension of the last result that each axis walks through."""
    params, parts = site.op.params, {axis: site.parts(-1, dim) for axis, dim in dims.items()}
    (mesh,), (kernel,), count = params["meshes"], params["jaxprs"], len(site.layouts)
    if parts:
        mesh = copy.replace(
            mesh, grid=[n // parts.get(axis, 1) for axis, n in zip(mesh.grid_names, mesh.grid)]
        )
    shapes = list(map(site.local_shape, range(count)))
    with mesh.tracing_context(), jax_internals.named_axes(mesh.shape.items()):
        local_kernel = _on_shards(kernel, kernel.invars, shapes)
    results = zip(jaxprs.retraced(params["out_avals"]), shapes[len(shards) :])
    return site.bind(
        *shards,
        meshes=(mesh,),
        jaxprs=(local_kernel,),
        out_avals=tuple(aval.update(shape=shape) for aval, shape in results),
        cost_estimate=jaxprs.share_of(params["cost_estimate"], math.prod(parts.values())),
    )


def _on_shards(jaxpr: core.Jaxpr, arguments: Sequence[Any], shapes: Sequence[Shape]) -> core.Jaxpr:
    avals = {
        var: var.aval.update(inner_aval=var.aval.inner_aval.update(shape=shape))
        for var, shape in zip(arguments, shapes)
        if shape != var.aval.shape
    }
    return jaxprs.retyped(jaxpr, avals, params_of=_local_params)


def _local_params(eqn: Any, operands: Sequence[Any]) -> dict[str, Any]:
    if passed := _passed_inside(eqn):
        shapes = [jax.typeof(operand).shape for operand in operands[passed]]
        inner = [
            _on_shards(each, _arguments(eqn, each), shapes) for each in core.jaxprs_in_params(eqn.params)
        ]
        return eqn.params | ({"branches": tuple(inner)} if "branches" in eqn.params else {"jaxpr": inner[0]})
    params = jaxprs.retraced_params(eqn.params)
    if (access := _access(eqn)) and operands[access.ref].shape != eqn.invars[access.ref].aval.shape:
        views = params[access.tree].unflatten(access.leaves(eqn))
        resized = [_resized(view, dims, operands[access.ref].shape) for view, dims in _indexers(views)]
        params[access.tree] = jax.tree.structure(type(views)([*resized, *views[len(resized) :]]))
    return params


def _resized(view: Any, dims: Sequence[int | None], shard: Shape) -> Any:
    """Indices remember the shape of what they index."""
    shape = tuple(size if dim is None else shard[dim] for dim, size in zip(dims, view.shape))
    indices = tuple(
        copy.replace(index, size=after) if _is_all(index, before) else index
        for index, before, after in zip(view.indices, view.shape, shape)
    )
    return copy.replace(view, indices=indices, shape=shape)
