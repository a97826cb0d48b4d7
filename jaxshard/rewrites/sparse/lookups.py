"""The gradient of a lookup: an operation that adds a few rows, chosen by ids, to a table."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from jaxshard.ir.program import Op, Value


def _whole_rows(ndim: int) -> lax.ScatterDimensionNumbers:
    return lax.ScatterDimensionNumbers(tuple(range(1, ndim)), (0,), (0,))


@dataclass(frozen=True, eq=False)
class Lookup:
    """A scatter-add in which one component of each index vector is a row of the table."""

    op: Op
    indices: Value
    updates: Value
    dimensions: lax.ScatterDimensionNumbers
    clips: bool  # whether an id out of range means the nearest row, rather than none

    @property
    def count(self) -> int:
        return self.indices.size // len(self.dimensions.scatter_dims_to_operand_dims)

    @property
    def _component(self) -> int:
        return self.dimensions.scatter_dims_to_operand_dims.index(0)

    def ids(self, indices: jax.Array) -> jax.Array:
        """The flat list of rows, in which the table's row count stands for no row."""
        rows = self.op.outputs[0].shape[0]
        ids = lax.index_in_dim(_vectors(indices), self._component, -1).reshape(-1)
        last = min(rows - 1, jnp.iinfo(ids.dtype).max)
        if self.clips:
            return jnp.clip(ids, 0, last).astype(jnp.int32)
        return jnp.where((ids >= 0) & (ids <= last), ids.astype(jnp.int32), rows)

    def add_to_slots(
        self, rows: jax.Array, slots: jax.Array, indices: jax.Array, updates: jax.Array
    ) -> jax.Array:
        """Adds to a short table, in which `slots` gives the place of each id."""
        indices = _vectors(indices)
        slots = slots.reshape(*indices.shape[:-1], 1)
        if indices.shape[-1] > 1:
            slots = jnp.where(jnp.arange(indices.shape[-1]) == self._component, slots, indices)
        return lax.scatter_add(rows, slots, updates, self.dimensions, mode="clip" if self.clips else "drop")


def _vectors(indices: jax.Array) -> jax.Array:
    return indices if indices.ndim else indices.reshape(1, 1)


def as_lookup(op: Op) -> Lookup | None:
    """What `op` adds to its first operand, which must be zero if `op` is a slice update."""
    if op.name not in ("scatter-add", "dynamic_update_slice"):
        return None
    table = op.inputs[0]
    if not table.ndim or not table.size or table.shape[0] >= jnp.iinfo(jnp.int32).max:
        return None
    if op.name == "dynamic_update_slice":
        _, update, start, *_ = op.inputs
        is_one_row = update.shape == (1, *table.shape[1:])
        return Lookup(op, start, update, _whole_rows(table.ndim), clips=True) if is_one_row else None
    _, indices, updates = op.inputs
    dimensions = op.params["dimension_numbers"]
    if 0 not in dimensions.scatter_dims_to_operand_dims or not updates.size:
        return None
    if 0 not in dimensions.inserted_window_dims and updates.shape[dimensions.update_window_dims[0]] != 1:
        return None
    return Lookup(op, indices, updates, dimensions, op.params["mode"] == lax.GatherScatterMode.CLIP)


def read_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    """The id that stands for no row reads the last one."""
    dimensions = lax.GatherDimensionNumbers(tuple(range(1, table.ndim)), (0,), (0,))
    return lax.gather(table, ids[:, None], dimensions, (1, *table.shape[1:]), mode="clip")


def write_rows(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    return lax.scatter(table, ids[:, None], rows, _whole_rows(table.ndim), mode="drop")


def add_rows(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    return lax.scatter_add(table, ids[:, None], rows, _whole_rows(table.ndim), mode="drop")
