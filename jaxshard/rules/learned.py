"""Learns the batch dimensions of an unknown primitive from its `vmap` rule."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import jax

from jaxshard.program import Op, Value
from jaxshard.rules.rule import Rule
from jaxshard.trace import to_jaxpr, to_program


def learned_rule(op: Op) -> Rule | None:
    """A dimension is a batch dimension if mapping the primitive over it gives back this very operation."""
    if op.has_effects or not op.outputs:
        return None
    batch = {dim: mapped for dim in range(op.outputs[0].ndim) if (mapped := _mapped_operands(op, dim))}
    if not batch:
        return None
    operands = [
        [d if i in batch.get(d, ()) else None for d in range(v.ndim)] for i, v in enumerate(op.inputs)
    ]
    results: list[list[Hashable]] = [[d if d in batch else None for d in range(v.ndim)] for v in op.outputs]
    # Nothing is known of what the primitive does with padding.
    return Rule((operands, results), even=list(batch))


def _mapped_operands(op: Op, dim: int) -> list[int]:
    size = op.outputs[0].shape[dim]
    has_dim = lambda value: value.shape[dim : dim + 1] == (size,)
    if size < 2 or not all(map(has_dim, op.outputs)):
        return []
    matching = [i for i, value in enumerate(op.inputs) if has_dim(value)]
    highest = [i for i in matching if op.inputs[i].ndim == max(op.inputs[j].ndim for j in matching)]
    # A second size shows that no parameter of the primitive has the first built in.
    is_batch = lambda mapped: all(_maps_to_itself(op, dim, mapped, rows) for rows in (size, size + 1))
    return next((mapped for mapped in (matching, highest, matching[:1]) if mapped and is_batch(mapped)), [])


def _maps_to_itself(op: Op, dim: int, mapped: list[int], rows: int) -> bool:
    def resized(value: Value) -> Any:
        return jax.ShapeDtypeStruct((*value.shape[:dim], rows, *value.shape[dim + 1 :]), value.dtype)

    in_axes = [dim if i in mapped else None for i in range(len(op.inputs))]
    structs = [resized(value) if i in mapped else value.struct for i, value in enumerate(op.inputs)]
    try:
        program = to_program(
            to_jaxpr(jax.vmap(lambda *xs: op.apply(*xs, **op.params), in_axes, dim), *structs)
        )
    except Exception:  # another library's code refused these shapes, or has no vmap rule
        return False
    if len(program.ops) != 1:
        return False
    (found,) = program.ops
    same_values = (found.inputs, found.outputs) == (program.inputs, program.outputs)
    return same_values and (found.name, found.params) == (op.name, op.params)
