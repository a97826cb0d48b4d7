"""Adds a change to a table's rows where they lie, rather than reading them, adding and writing them back."""

from collections.abc import Sequence

import jax
from jax import lax

from jaxshard.ir.builder import Builder
from jaxshard.ir.program import Op, Value
from jaxshard.ir.tracing import inline


def add_in_place(builder: Builder, op: Op) -> Sequence[Value] | None:
    """`x.at[i].set(x[i] + change)` is `x.at[i].add(change)` if no two indices are the same."""
    if op.name != "scatter" or op.params["update_jaxpr"] is not None:  # `.at[].apply` has a function
        return None
    table, indices, rows = op.inputs
    total, numbers = _maker(builder, rows, "add", "sub"), op.params["dimension_numbers"]
    drops = op.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP  # so how a stray index read is no matter
    if total is None or not (drops and op.params["unique_indices"]):
        return None

    def add(table: jax.Array, indices: jax.Array, change: jax.Array) -> jax.Array:
        signed = (lax.neg(change) if total.name == "sub" else change).reshape(rows.shape)
        return lax.scatter_add(table, indices, signed, numbers, unique_indices=True, mode="drop")

    for old, change in [total.inputs] if total.name == "sub" else [total.inputs, total.inputs[::-1]]:
        read = _maker(builder, old, "gather")
        is_reread = read and read.inputs == (table, indices) and read.params["dimension_numbers"] == numbers
        if read and is_reread and old.shape == change.shape and read.outputs[0].shape == rows.shape:
            return inline(builder, op.source, add, table, indices, change)
    return None


def _maker(builder: Builder, value: Value, *names: str) -> Op | None:
    """As `made_by`, but through a plain reshape."""
    if (reshape := builder.made_by(value, "reshape")) and not reshape.params["dimensions"]:
        (value,) = reshape.inputs
    return builder.made_by(value, *names)
