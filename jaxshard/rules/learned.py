"""Learns the batch dimensions of an unknown primitive from its `vmap` rule."""

import functools
from collections.abc import Hashable

import jax

from jaxshard.ir.program import Op, Program, Shape
from jaxshard.ir.tracing import to_jaxpr, to_program
from jaxshard.rules.rule import Rule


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
    return next((m for m in (matching, highest, matching[:1]) if m and _is_batch(op, dim, m)), [])


def _is_batch(op: Op, dim: int, mapped: list[int]) -> bool:
    def operands(before: Shape, rows: Shape) -> list[jax.ShapeDtypeStruct]:
        resized = lambda v: jax.ShapeDtypeStruct(
            (*before, *v.shape[:dim], *rows, *v.shape[dim + 1 :]), v.dtype
        )
        return [resized(value) if i in mapped else value.struct for i, value in enumerate(op.inputs)]

    size, apply = op.outputs[0].shape[dim], functools.partial(op.apply, **op.params)
    # A second size shows that no parameter of the primitive has the first built in.
    trials = [(dim, operands((), (size,))), (dim, operands((), (size + 1,)))]
    if op.outputs[0].ndim == 1:
        # A vector may be one whole problem. It is not, if a batch may also lie behind another dimension.
        trials.append((1, operands((size + 2,), (size,))))
    try:
        # `vmap` does not ask whether one row alone is a valid operand.
        jax.jit(apply).lower(*operands((), ()))
        for axis, structs in trials:
            in_axes = [axis if i in mapped else None for i in range(len(structs))]
            if not _is_just(op, to_program(to_jaxpr(jax.vmap(apply, in_axes, axis), *structs))):
                return False
    except Exception:  # another library's code refused these shapes, or has no vmap rule
        return False
    return True


def _is_just(op: Op, program: Program) -> bool:
    found = [(other.name, other.params, other.inputs, other.outputs) for other in program.ops]
    return found == [(op.name, op.params, program.inputs, program.outputs)]
