"""Makes and compares meshes."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

_AXIS_NAMES = ("x", "y", "z")


def same_places(a: Any, b: Any) -> bool:
    if list(a.shape.items()) != list(b.shape.items()):
        return False
    return not (isinstance(a, Mesh) and isinstance(b, Mesh)) or a == b or (a.devices == b.devices).all()


def with_auto_axes(mesh: Any) -> Any:
    return mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def over_all_devices(shape: Sequence[int], names: Sequence[str] = _AXIS_NAMES) -> Mesh:
    """Every shape has the same device order, so results on one work with results on another."""
    devices = jax.devices()
    is_one_slice = len({getattr(device, "slice_index", 0) for device in devices}) == 1
    ordered = mesh_utils.create_device_mesh((len(devices),)) if is_one_slice else np.array(devices)
    return Mesh(ordered.reshape(shape), tuple(names[: len(shape)]), (AxisType.Auto,) * len(shape))


def finer_shapes(shape: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """The shapes with one more axis, made by cutting the first in two."""
    if len(shape) < len(_AXIS_NAMES):
        for minor in range(2, math.isqrt(shape[0]) + 1):
            if shape[0] % minor == 0:
                yield (shape[0] // minor, minor, *shape[1:])
