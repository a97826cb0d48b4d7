"""Follows a kernel through all the steps of its grid at once, without its data.

An integer that depends only on the position is an array that broadcasts to the grid. Any other value is None.
That tells which steps take a branch, and so which of them start their scratch memory afresh.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core

from jaxshard.ir.constants import ON_INTEGERS

_AS_ON_ARRAYS = "add sub mul rem max min eq ne lt le gt ge and or xor convert_element_type select_n"
_ON_SCALARS: dict[str, Callable[..., Any]] = {
    **{name: ON_INTEGERS[name] for name in _AS_ON_ARRAYS.split()},
    "div": lambda x, y: np.where(y == 0, -1, (x - np.fmod(x, y)) // y),
    "sign": np.sign,
    "not": np.invert,
}

type Box = tuple[range, ...]


def follow(jaxpr: core.Jaxpr, operands: Sequence[Any]) -> list[Any]:
    """The results of `jaxpr`, given its first operands."""
    known = dict(zip(jaxpr.invars, operands))
    for eqn in jaxpr.eqns:
        known.update(zip(eqn.outvars, _results(eqn, [_read(known, atom) for atom in eqn.invars])))
    return [_read(known, atom) for atom in jaxpr.outvars]


def _read(known: dict[Any, Any], atom: Any) -> Any:
    return np.asarray(atom.val, atom.aval.dtype) if hasattr(atom, "val") else known.get(atom)


def _results(eqn: Any, operands: Sequence[Any]) -> Sequence[Any]:
    if eqn.primitive.name == "jit":
        return follow(eqn.params["jaxpr"], operands)
    if eqn.primitive.name not in _ON_SCALARS or not all(isinstance(x, np.ndarray) for x in operands):
        return []
    if any(atom.aval.shape or atom.aval.dtype.kind not in "iub" for atom in (*eqn.invars, *eqn.outvars)):
        return []
    with np.errstate(all="ignore"):
        result = _ON_SCALARS[eqn.primitive.name](*operands, **eqn.params)
    return [np.asarray(result).astype(eqn.outvars[0].aval.dtype)]


class _Access(NamedTuple):
    ref: core.Var
    box: Box
    steps: Any  # a mask that broadcasts to the grid


class Carried:
    """What the steps of a kernel leave in scratch memory for later steps."""

    def __init__(self, kernel: core.Jaxpr, scratch: Sequence[core.Var], ids: Sequence[Any]) -> None:
        self._ids, self._shape = ids, np.broadcast_shapes(*(each.shape for each in ids))
        self._reads: list[_Access] = []  # by steps that may not have written the box yet
        self._writes = self._walk(kernel, {ref: ref for ref in scratch}, np.True_, [])

    def stays_with(self, owners: np.ndarray) -> bool:
        """Whether all that a step reads was written since the steps last passed to its owner."""
        flat = lambda steps: np.broadcast_to(steps, self._shape).ravel()
        numbers = np.arange(flat(owners).size)
        latest = lambda steps: np.maximum.accumulate(np.where(steps, numbers, -1))
        taken_over = latest(np.diff(flat(owners), prepend=-1) != 0)
        for ref, box, steps in self._reads:
            written = np.append(-1, latest(flat(_covered(self._writes, ref, box)))[:-1])
            if (flat(steps) & (written < taken_over)).any():
                return False
        return True

    def _walk(self, jaxpr: Any, known: dict[Any, Any], steps: Any, before: list[_Access]) -> list[_Access]:
        """Notes the reads of the `steps` that may run `jaxpr`, and gives the writes that it surely makes."""
        writes: list[_Access] = []
        used = {id(atom) for atoms in (jaxpr.outvars, *(e.invars for e in jaxpr.eqns)) for atom in atoms}
        for eqn in jaxpr.eqns:
            name, operands = eqn.primitive.name, [_read(known, atom) for atom in eqn.invars]
            refs = [x for x in operands if isinstance(x, core.Var)]
            if name == "program_id":
                known[eqn.outvars[0]] = self._ids[eqn.params["axis"]]
            elif not refs:
                known.update(zip(eqn.outvars, _results(eqn, operands)))
            elif name in ("cond", "jit", "scan"):
                writes += self._enter(eqn, operands, steps, before + writes)
            else:
                for ref in refs:
                    box, is_exact = _box_of(eqn, ref)
                    if name != "swap" or id(eqn.outvars[0]) in used:
                        self._reads.append(_Access(ref, box, steps & ~_covered(before + writes, ref, box)))
                    if name == "swap" and is_exact:
                        writes.append(_Access(ref, box, np.True_))
        return writes

    def _enter(self, eqn: Any, operands: list[Any], steps: Any, before: list[_Access]) -> list[_Access]:
        walk = lambda inner, xs, steps: self._walk(inner, dict(zip(inner.invars, xs)), steps, before)
        if eqn.primitive.name == "jit":
            return walk(eqn.params["jaxpr"], operands, steps)
        if eqn.primitive.name == "scan":
            writes = walk(
                eqn.params["jaxpr"], [x if isinstance(x, core.Var) else None for x in operands], steps
            )
            return writes if eqn.params["length"] else []
        writes, (which, *passed) = [], operands
        for number, branch in enumerate(eqn.params["branches"]):
            may, must = (np.True_, np.False_) if which is None else (which == number,) * 2
            writes += [each._replace(steps=each.steps & must) for each in walk(branch, passed, steps & may)]
        return writes


def _covered(writes: Sequence[_Access], ref: core.Var, box: Box) -> Any:
    """The steps in which one of `writes` fills `box`."""
    steps = np.False_
    for write in writes:
        if write.ref is ref and all(a.start <= b.start and b.stop <= a.stop for a, b in zip(write.box, box)):
            steps = steps | write.steps
    return steps


def _box_of(eqn: Any, ref: Any) -> tuple[Box, bool]:
    """A box around what `eqn` touches of `ref`, and whether it touches all of that box."""
    box, name = [range(size) for size in ref.aval.shape], eqn.primitive.name
    if name not in ("get", "swap"):
        return tuple(box), False
    leaves = [int(x.val) if isinstance(x, core.Literal) else x for x in eqn.invars[1 + (name == "swap") :]]
    views = eqn.params["tree"].unflatten(leaves)
    if len(views) != 1 or not hasattr(views[0], "indices"):
        return tuple(box), not views
    is_exact = True
    for dim, index in enumerate(views[0].indices):
        start, size, stride = (
            (index.start, index.size, index.stride) if hasattr(index, "stride") else (index, 1, 1)
        )
        if (
            isinstance(start, int)
            and isinstance(size, int)
            and stride == 1
            and 0 <= start <= len(box[dim]) - size
        ):
            box[dim] = range(start, start + size)
        else:
            is_exact = False
    return tuple(box), is_exact
