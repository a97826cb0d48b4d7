"""The arrays on the devices, one for each field, and moves of rows between them and the host."""

import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxshard.api import meshes, placing
from jaxshard.errors import ShardingError
from jaxshard.tables.directory import BOOKKEEPING_BYTES
from jaxshard.tables.index import ABSENT
from jaxshard.tables.records import Field, unpack, width
from jaxshard.units import format_bytes

_ROWS_A_MOVE = 4096  # every move has one size, so that it is compiled once


def row_sharding(mesh: Any, height: int) -> NamedSharding:
    """Splits the rows over as many of the mesh's axes as divide them."""
    axes = list(mesh.axis_names)
    while height % math.prod(mesh.shape[axis] for axis in axes):
        axes.pop()
    return NamedSharding(mesh, PartitionSpec(tuple(axes) or None))


def default_mesh() -> Mesh:
    if jax.process_count() == 1:
        return meshes.over_all_devices((jax.device_count(),))
    devices = sorted(jax.devices(), key=lambda device: device.process_index)
    return meshes.with_auto_axes(Mesh(np.array(devices), ("x",)))


def check_fits(rows: int, row: Field) -> None:
    """Devices that report no memory of their own share the host's."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        memory, row_bytes = limit * jax.device_count(), row.nbytes
    else:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * jax.process_count()
        row_bytes = row.nbytes + BOOKKEEPING_BYTES
    if rows * row_bytes > memory:
        raise ShardingError(
            f"cache_rows is {rows:,} rows, which take {format_bytes(rows * row_bytes)}, but the devices have "
            f"{format_bytes(memory)} of memory. It need only hold the distinct ids of one step."
        )


class Cache:
    def __init__(self, height: int, fields: Sequence[Field], mesh: Mesh) -> None:
        self.height, self.sharding = height, row_sharding(mesh, height)
        with jax.set_mesh(None):
            self.arrays = [_noise(self.sharding, height, field, i) for i, field in enumerate(fields)]
        # Slots fill in order. Shuffled within each worker's part, a batch's rows fall evenly on the devices.
        self._rows = np.arange(height, dtype=np.int32)
        if jax.local_device_count() > 1:
            for part in np.split(self._rows, jax.process_count()):
                np.random.RandomState(0).shuffle(part)  # the same in every version of NumPy

    def rows_of(self, slots: np.ndarray) -> np.ndarray:
        """Where in the arrays these slots lie. `ABSENT` stays so."""
        return np.where(slots == ABSENT, ABSENT, self._rows[slots])

    def move_to(self, mesh: Mesh) -> None:
        if mesh == self.sharding.mesh:
            return
        holders = [device.process_index for device in mesh.devices.flat]
        if jax.process_count() > 1 and holders != sorted(device.process_index for device in jax.devices()):
            raise ShardingError(
                f"The mesh's devices belong to the workers {holders}. A Table needs all devices, with each "
                "worker's together and the workers in order. Leave out `mesh`, or build it so."
            )
        sharding = row_sharding(mesh, self.height)
        self.arrays, self.sharding = placing.moved(self.arrays, [sharding] * len(self.arrays)), sharding

    def take(self, slots: np.ndarray, is_mine: np.ndarray) -> Callable[[], np.ndarray]:
        """Starts to copy these slots. The function that it gives waits for this worker's records."""
        take = _mover(_take, self.sharding, ())
        with jax.set_mesh(None):
            moves = [(runs, take(self.arrays, self._passed(at))) for runs, at in self._moves(slots)]
        fields = [Field(array.shape[1:], array.dtype, 0) for array in self.arrays]

        @functools.cache
        def wait() -> np.ndarray:
            records = np.empty((len(slots), width(fields)), np.uint8)
            for runs, arrays in moves:
                for view, array in zip(unpack(records, fields), map(_on_host, arrays)):
                    for part, places in runs:
                        view[part] = array[places]
            return records if is_mine.all() else records[is_mine]

        return wait

    def put(self, slots: np.ndarray, rows: Sequence[np.ndarray]) -> None:
        """Only the rows of this worker's slots matter."""
        put = _mover(_put, self.sharding, 0)
        for runs, at in self._moves(slots):
            padded = [np.empty((len(at), *array.shape[1:]), array.dtype) for array in rows]
            for target, array in zip(padded, rows):
                for part, places in runs:
                    target[places] = array[part]
            with jax.set_mesh(None):
                self.arrays = put(self.arrays, self._passed(at), list(map(self._passed, padded)))

    def _passed(self, array: np.ndarray) -> Any:
        """`jit` splits a NumPy array faster than `device_put` does, in one process and on Auto axes."""
        is_plain = self.sharding.is_fully_addressable and not self.sharding.mesh.explicit_axes
        return array if is_plain else self.placed(array)

    def _moves(self, slots: np.ndarray) -> Iterator[tuple[list[tuple[Any, slice]], np.ndarray]]:
        """For each move, which slots each shard has in it and where; and the shards' own numbers for them."""
        (block,) = self.sharding.shard_shape((self.height,))
        shards, rows = self.height // block, self._rows[slots]
        size, homes = min(block, max(_ROWS_A_MOVE // shards, 256)), rows // block
        parts = np.split(
            np.argsort(homes, kind="stable"), np.cumsum(np.bincount(homes, minlength=shards))[:-1]
        )
        for first in range(0, max(map(len, parts)), size):
            runs, at = [], np.full(shards * size, block, np.int32)
            for shard, part in enumerate(part[first : first + size] for part in parts):
                places = slice(shard * size, shard * size + len(part))
                at[places] = rows[part] % block
                runs.append((part if shards > 1 else slice(first, first + size), places))
            yield runs, at

    def placed(self, array: Any) -> jax.Array:
        return placing.moved([array], [self.sharding])[0]


def _on_host(array: jax.Array) -> np.ndarray:
    """Other workers' shards are left blank."""
    if array.is_fully_addressable:
        return np.asarray(array)
    whole = np.zeros(array.shape, array.dtype)
    for shard in array.addressable_shards:
        whole[shard.index] = shard.data
    return whole


def _on_shards(sharding: NamedSharding, fn: Callable[..., Any], *operands: Any) -> Any:
    return jax.shard_map(fn, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec)(*operands)


@functools.cache
def _mover(fn: Callable[..., Any], sharding: NamedSharding, donated: Any) -> Callable[..., list[jax.Array]]:
    on_shards = functools.partial(_on_shards, sharding, fn)
    return jax.jit(on_shards, in_shardings=sharding, out_shardings=sharding, donate_argnums=donated)


# Taking and putting in one program would make XLA copy the whole cache.
def _take(arrays: list[jax.Array], slots: jax.Array) -> list[jax.Array]:
    return [array.at[slots].get(mode="clip") for array in arrays]


def _put(arrays: list[jax.Array], slots: jax.Array, rows: list[jax.Array]) -> list[jax.Array]:
    return [array.at[slots].set(new, mode="drop") for array, new in zip(arrays, rows)]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _noise(sharding: NamedSharding, height: int, field: Field, number: int) -> jax.Array:
    """Empty slots differ from each other, so that a copy of a cache can be told from a function of it."""
    shape = sharding.shard_shape((height, *field.shape))

    def block() -> jax.Array:
        counts = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape) % 251 + number
        return (jnp.sin(counts.astype(jnp.float32)) * 10.0 ** (4.0 - counts % 9)).astype(field.dtype)

    return _on_shards(sharding, block)
