"""Convolutions and pooling. Along a split spatial dimension each device fetches its halo."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxshard.ir.program import Op
from jaxshard.ir.traits import Trait
from jaxshard.rules.reductions import identity
from jaxshard.rules.rule import Rule, builtin, dims
from jaxshard.rules.site import Site
from jaxshard.rules.slicing import fetch_dilated, fetch_window


def _span(outputs: int, stride: int, window: int, dilation: int) -> int:
    return (outputs - 1) * stride + (window - 1) * dilation + 1


def _in_phase(size: int, stride: int, dilation: int) -> Callable[[int], bool]:
    """Whether all devices' windows start at the same point between the rows of a dilated input."""
    return lambda parts: -(-size // parts) * stride % dilation == 0


@builtin("conv_general_dilated", traits=Trait.PLAIN | Trait.MULTIPLIES)
def _convolution(
    op: Op,
    *,
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    **_: Any,
) -> Rule:
    """A spatial dimension splits with the result's or, as in a kernel's gradient, with the kernel's."""
    (image, kernel), (result,) = op.inputs, op.outputs
    image_dims, kernel_dims, result_dims = dimension_numbers
    groups = feature_group_count * batch_group_count
    batch = "out" if batch_group_count > 1 else "batch"
    features = "out" if feature_group_count > 1 else "in"
    names: list[dict[int, Hashable]] = [
        dict(zip(image_dims, (batch, features))),
        dict(zip(kernel_dims, ("out", "in" if feature_group_count == 1 else None))),
        dict(zip(result_dims, ("batch" if batch_group_count == 1 else None, "out"))),
    ]
    fits: dict[Hashable, Callable[[int], bool]] = {"out": lambda parts: groups == 1 or groups % parts == 0}
    spatial = list(enumerate(zip(image_dims[2:], kernel_dims[2:], result_dims[2:])))
    summed = []
    for i, (along_image, along_kernel, along_result) in spatial:
        taps, outputs = kernel.shape[along_kernel], result.shape[along_result]
        if image.shape[along_image] == 1 or max(taps, outputs) == 1:
            continue
        names[0][along_image] = i
        if taps > outputs:
            names[1][along_kernel] = i
            summed.append(i)
            in_phase = _in_phase(taps, rhs_dilation[i], lhs_dilation[i])
            fits[i] = lambda parts, taps=taps, in_phase=in_phase: taps % parts == 0 and in_phase(parts)  # type: ignore[misc]
        else:
            names[2][along_result] = i
            fits[i] = _in_phase(outputs, window_strides[i], lhs_dilation[i])

    def run(site: Site, x: Any, w: Any) -> Sequence[Any]:
        x, w = site.masked(0, x, [image_dims[1]]), site.masked(1, w, [kernel_dims[1]])
        widths = list(padding)
        for i, (along_image, along_kernel, along_result) in spatial:
            if site.axes(0, along_image):
                taps, outputs = w.shape[along_kernel], site.local_shape(-1)[along_result]
                step = taps * rhs_dilation[i] if i in summed else outputs * window_strides[i]
                span = _span(outputs, window_strides[i], taps, rhs_dilation[i])
                x, widths[i] = fetch_dilated(
                    site, x, along_image, -padding[i][0], step, span, lhs_dilation[i], 0
                )
        parts = site.parts(1, kernel_dims[0])
        return site.bind(
            x,
            w,
            padding=tuple(widths),
            feature_group_count=max(feature_group_count // parts, 1),
            batch_group_count=max(batch_group_count // parts, 1),
        )

    factors = [[named.get(dim) for dim in range(image.ndim)] for named in names]
    return Rule(
        (factors[:2], factors[2:]),
        summed=["in", *summed],
        exchanged=[i for i, _ in spatial],
        fits=fits,
        flops=2 * result.size * kernel.size / max(kernel.shape[kernel_dims[0]], 1) / math.prod(lhs_dilation),
        run=run,
    )


def _windowed(params: Any) -> list[int]:
    """The dimensions along which a pooling operation is not simply one element at a time."""
    ones = [1] * len(params["padding"])
    sizes = [params.get(key, ones) for key in ("window_dimensions", "window_strides", "base_dilation")]
    return [
        dim for dim, widths in enumerate(params["padding"]) if any(widths) or any(s[dim] != 1 for s in sizes)
    ]


@builtin("reduce_window_sum", "reduce_window_max", "reduce_window_min", traits=Trait.PLAIN)
def _pool(op: Op, **params: Any) -> Rule:
    (value,), (result,), windowed = op.inputs, op.outputs, _windowed(params)
    strides, dilations = params["window_strides"], params["base_dilation"]

    def run(site: Site, x: Any) -> Sequence[Any]:
        widths = list(params["padding"])
        for dim in set(site.split_dims(0)).intersection(windowed):
            outputs, fill = site.local_shape(-1)[dim], identity(op.name.rpartition("_")[2], x.dtype)
            span = _span(
                outputs, strides[dim], params["window_dimensions"][dim], params["window_dilation"][dim]
            )
            x, widths[dim] = fetch_dilated(
                site, x, dim, -widths[dim][0], outputs * strides[dim], span, 1, fill
            )
        return site.bind(x, padding=tuple(widths))

    return Rule(
        ([dims(value)], [dims(result)]),
        exchanged=windowed,
        whole=[
            dim for dim in windowed if dilations[dim] > 1 or min(value.shape[dim], result.shape[dim]) <= 1
        ],
        flops=4 * result.size * math.prod(params["window_dimensions"]),
        run=run,
    )


@builtin("select_and_scatter_add", traits=Trait.PLAIN)
def _pool_gradient(op: Op, *, select_prim: Any, **params: Any) -> Rule:
    """Each device redoes all the windows that touch its rows, and keeps what lands on those."""
    (source, value), windowed = op.inputs, _windowed(params)
    sizes, strides, padding = (params[key] for key in ("window_dimensions", "window_strides", "padding"))

    def run(site: Site, cotangent: Any, x: Any) -> Sequence[Any]:
        widths, crops = list(padding), [(0, 0, 0)] * x.ndim
        never_chosen = identity("max" if select_prim.name == "ge" else "min", x.dtype)
        for dim in set(site.split_dims(1)).intersection(windowed):
            rows, stride, before = x.shape[dim], strides[dim], padding[dim][0]
            first = -((sizes[dim] - 1 - before) // stride)
            count = (rows - 1 + before) // stride - first + 1
            start, span = first * stride - before, _span(count, stride, sizes[dim], 1)
            cotangent = fetch_window(site, 0, cotangent, dim, first, rows // stride, count, 0)
            x = fetch_window(site, 1, x, dim, start, rows, span, never_chosen)
            widths[dim], crops[dim] = (0, 0), (start, rows - start - span, 0)
        (spread,) = site.bind(cotangent, x, padding=tuple(widths))
        return [lax.pad(spread, np.zeros((), x.dtype), crops)]

    return Rule(
        ([dims(source), dims(value)], [dims(value)]),
        exchanged=windowed,
        whole=[dim for dim in windowed if min(source.shape[dim], value.shape[dim]) == 1],
        fits={dim: _in_phase(value.shape[dim], 1, strides[dim]) for dim in windowed},
        flops=4 * source.size * math.prod(sizes),
        run=run,
    )


@builtin("reduce_window", "select_and_scatter", "select_and_gather_add", traits=Trait.PLAIN)
def _other_window(op: Op, **params: Any) -> Rule:
    """Windows that tile a dimension exactly need no halo; other windowed dimensions stay whole."""
    windowed, full = _windowed(params), max(op.inputs, key=lambda value: value.size)
    ones = [1] * full.ndim
    is_tiled = lambda dim: (
        params["window_dimensions"][dim] == params["window_strides"][dim]
        and not any(params["padding"][dim])
        and params.get("base_dilation", ones)[dim] == params.get("window_dilation", ones)[dim] == 1
        and full.shape[dim] % params["window_strides"][dim] == 0
        and full.shape[dim] > params["window_strides"][dim]
    )
    return Rule(
        ([dims(value) for value in op.inputs], [dims(value) for value in op.outputs]),
        even=windowed,
        whole=[dim for dim in windowed if not is_tiled(dim)],
        flops=4 * full.size * math.prod(params["window_dimensions"]) / math.prod(params["window_strides"]),
    )
