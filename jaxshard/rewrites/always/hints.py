"""Tells an operation's rule what only the rest of the program shows. A hint changes no result."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from jaxshard.ir.layout import PENDING
from jaxshard.ir.program import Op, Program, Value
from jaxshard.ir.traits import Trait
from jaxshard.rewrites.rewriting import with_replaced
from jaxshard.rules.registry import rule_for


def add_hints(program: Program) -> Program:
    counts = {op.outputs[0]: op.params["dimension"] for op in program.ops if op.name == "iota"}
    hinted: dict[Op, Op | None] = {}
    for op in program.ops:
        if op.name == "sort":
            for i in range(op.params["num_keys"], len(op.inputs)):
                if counts.get(op.inputs[i]) == op.params["dimension"]:
                    hinted[op] = with_hint(op, "counter", i)
        elif op.name == "svd" and op.params["compute_uv"] and _hides_signs(op, program):
            hinted[op] = with_hint(op, "any_signs", True)
    return with_replaced(program, hinted)


def with_hint(op: Op, name: str, hint: Any) -> Op:
    return dataclasses.replace(op, params={**op.params, name: hint}, apply=_Without(name, op.apply))


@dataclasses.dataclass(frozen=True)
class _Without:
    hint: str
    apply: Callable[..., Sequence[Any]]

    def __call__(self, *operands: Any, **params: Any) -> Sequence[Any]:
        del params[self.hint]
        return self.apply(*operands, **params)


def _hides_signs(svd: Op, program: Program) -> bool:
    """Whether the results stay if a pair of singular vectors changes sign, as in `lstsq` or `u @ vt`."""
    _, left, right = svd.outputs
    signed: dict[Value, int] = {left: left.ndim - 1, right: right.ndim - 2}  # the dimension that counts pairs
    if left.ndim > 2:  # a later operation might mix the matrices of a batch
        return False
    for op in program.ops:
        places = [(i, signed[value]) for i, value in enumerate(op.inputs) if value in signed]
        if not places or op.has(Trait.EVEN):
            continue
        if not op.has(Trait.ODD) or not jnp.issubdtype(op.outputs[0].dtype, jnp.floating):
            return False
        if op.name == "slice" and (op.params["start_indices"][places[0][1]] or op.params["strides"]):
            return False
        ways = [way for way in rule_for(op).ways(op) if all(way.states[i] == dim for i, dim in places)]
        if not ways:
            return False
        if len(places) == 1:
            (i, before), after = places[0], ways[0].states[-1]
            if after == PENDING or (
                op.name != "slice" and op.outputs[0].shape[after] != op.inputs[i].shape[before]
            ):
                return False  # pairs were summed, or merged with another dimension
            signed[op.outputs[0]] = after
    return jnp.issubdtype(left.dtype, jnp.floating) and signed.keys().isdisjoint(program.outputs)
