"""The operations that programs are made of.

A step takes two matrices `x` and `y` of one shape and dtype, and a matrix `k` of small indices. It gives the
next `x`. An ending takes the same and gives the program's result, of any shape.

Each says what it needs of the place where it is drawn:

    numbers     arithmetic is allowed            exact       no value was rounded, so it may be compared
    real        not complex                      rounded     results may be rounded
    float       a real floating-point type       wide        32 bits or more
    small       a few rows and columns           forward     not under `grad`
    effects     not under `vmap`                 gradients   they stay exact, or in range
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from fuzz.callbacks import debug, io, pure
from jax import lax


class Step(NamedTuple):
    apply: Callable
    needs: str = ""
    growth: int = 0  # 1 if it can multiply the size of `x` by a few hundred, 2 if by more


def finite(x):
    """For products with structural zeros, through which a NaN need not spread."""
    return jnp.nan_to_num(x, nan=2, posinf=1, neginf=-1)


def square(y):
    return jnp.resize(y, 2 * y.shape[1:])


def rows(k):
    """An index for each row, with duplicates. Some are negative or out of range."""
    return k[:, 0] * (len(k) // 8 | 1)


def moved_patch(x, y, k):
    patch = lax.dynamic_slice(y, k[0, :2], (2, 3))
    return lax.dynamic_update_slice(x, patch, k[1, :2])


def noise(x, y, k):
    """With their types given, the draws are the same in the float64 reference."""
    key = jax.random.fold_in(jax.random.key(0), k[0, 0])
    for_rows = jax.vmap(lambda key: jax.random.bernoulli(key, np.float32(0.5)))(jax.random.split(key, len(x)))
    return jnp.where(for_rows[:, None] ^ (jax.random.bits(key, x.shape, "uint32") % 3 == 0), x, y)


def row_loop(x, y, k):
    def alone(row, other, trips):
        return lax.fori_loop(0, trips & 3, lambda i, row: jnp.roll(row, 1).at[i].set(other[i]), row)

    return jax.vmap(alone)(x, y, k[:, 0])


def element_loop(x, y, k):
    """Its predicate has rank 2."""
    alone = lambda a, b, trips: lax.fori_loop(0, trips & 3, lambda _, pair: pair[::-1], (a, b))[0]
    return jax.vmap(jax.vmap(alone))(x, y, k)


def flagged_loop(x, y, k):
    """As solvers are written: it goes on while any row's flag is up. Some shapes read its trips."""

    def turn(carried):
        trips, is_active, left, x = carried
        x = jnp.where(is_active[:, None], jnp.roll(x, 1, 1).at[:, 0].set(y[:, trips]), x)
        return trips + 1, is_active & (left - 1 > 0), jnp.where(is_active, left - 1, left), x

    goes_on = lambda carried: (carried[2] > 0 if x.shape[1] % 2 else carried[1]).any() & (carried[0] < 4)
    trips, *_, x = lax.while_loop(goes_on, turn, (jnp.int32(0), k[:, 1] > 0, k[:, 0] % 5, x))
    return jnp.where(k < trips, x, y) if len(x) % 3 == 0 else x


def counted(trips):
    """Only the predicate depends on the row. The other carries start alike in all rows."""
    return jax.vmap(lambda n: lax.fori_loop(0, n, lambda _, count: count + 1, jnp.int32(0)))(trips)


def row_switch(x, y, k):
    branches = [lambda a, b: a, lambda a, b: b, lambda a, b: a[::-1]]
    return jax.vmap(lambda i, a, b: lax.switch(i, branches, a, b))(k[:, 0], x, y)


def some_rows(callback):
    row = lambda pair: lax.cond(pair[1] > 3, callback, lambda a: a, pair[0])
    return lambda x, y, k: lax.map(row, (x, k[:, 0]))


def window(x, y, k):
    return lax.conv_general_dilated(x[None, None], finite(y[None, None, :3, :2]), (1, 1), "SAME")[0, 0]


def recurrent(x, y, k):
    """A scan over rows whose carry is affine."""
    turn = lambda state, row: (jnp.sign(row[0]) * state - row[1], 2 * state)
    return lax.scan(turn, finite(y[0]), (finite(y), finite(x)), reverse=len(x) % 2 == 0)[1]


def few_rows(x, y, k):
    """The gradient of a lookup of three rows."""
    return jnp.zeros_like(x).at[rows(k)[:3]].add(y[:3])


def segment_means(y, k):
    """Most segments are empty, and give 0/0."""
    total = lambda values: jax.ops.segment_sum(values, rows(k)[:3], len(y))
    return total(y[:3]) / total(jnp.ones((3, 1), y.dtype))


def centroids(x, y, k):
    means = segment_means(y, k)
    return 0.75 * x + 0.25 * jnp.where(jnp.isnan(means), x, means)


def whole_centroids(x, y, k):
    means = segment_means(y, k)
    return x + jnp.where(jnp.isnan(means), x, jnp.round(6 * means))


def reread_rows(x, y, k):
    ids = jnp.arange(3) + k[0, 0] % 2
    old = x.at[ids].get(mode="fill", unique_indices=True)
    return x.at[ids].set(old + y[:3], mode="drop", unique_indices=True)


def one_hot(x, k):
    return jax.nn.one_hot(k[:, 0], 9, dtype=x.dtype)


def twin_chains(middle):
    def apply(x, y, k):
        chain = lambda m, key: middle(m @ m.T, key) @ m @ m
        corners = [finite(a) for a in (x[:4, :4], y[:4, :4], x[-4:, -4:], y[-4:, -4:])]
        ends = [chain(corner, key) for corner, key in zip(corners, k[:4, :4].astype("uint32"))]
        return x + jnp.resize(sum(ends), x.shape)

    return apply


def with_bits(q, key):
    _, bits = lax.rng_bit_generator(key + (q[0] > 1000), q.shape)
    return q + (bits % 3).astype(q.dtype)


def filtered(x, y, k):
    spectrum = jnp.fft.fftn(finite(x))
    return jnp.fft.ifftn(spectrum * lax.complex(finite(y), finite(x))).real


def branch_cut(x, y, k):
    """With odd sides, only the mean's frequency lies on the cut, and its imaginary part is exactly zero."""
    height, width = (side - 1 | 1 for side in np.subtract(y.shape, 1))
    spectrum = jnp.fft.fftn(finite(y)[:height, :width] - 2)
    return x, jnp.fft.ifftn(jnp.abs(spectrum) * 1j * jnp.log2(spectrum)).real


def tiny_updates(x, y, k):
    """Each is less than half a unit in the last place of its row. Together they are hundreds."""
    table, ids = jnp.resize(finite(y), (16384, 1)) / 1024 + 1, jnp.resize(k % 2, 4096)
    return table - 1e-4 * jax.grad(lambda table: table[ids].mean())(table), x


def transposed(linear, x):
    return jax.vjp(linear, x)[1](x)[0]


MOVES = {
    "where": Step(lambda x, y, k: jnp.where(k > 3, x, y)),
    "roll": Step(lambda x, y, k: jnp.roll(x, (1, -3), (0, 1))),
    "reverse": Step(lambda x, y, k: x[::-1]),
    "reshape": Step(lambda x, y, k: x.reshape(x.shape[::-1]).T),
    "factors": Step(lambda x, y, k: jnp.stack([x, y], 1).reshape(-1, 2).reshape(len(x), 2, -1)[:, 0]),
    "concatenate": Step(lambda x, y, k: jnp.concatenate([y[:1], x[2:], y[-1:]])),
    "pad": Step(lambda x, y, k: lax.pad(x, y[0, 0], ((2, -2, 0), (-1, 1, 0)))),
    "slice of padding": Step(lambda x, y, k: jnp.pad(x, 1)[2:, :-2]),
    "interior": Step(lambda x, y, k: x.at[1:-1].set(x[2:])),
    "strided": Step(lambda x, y, k: x.at[::2].set(y[::2])),
    "one row": Step(lambda x, y, k: x.at[1].set(y[-2])),
    "lookup": Step(lambda x, y, k: x[rows(k)]),
    "known lookup": Step(lambda x, y, k: x[(jnp.arange(len(x)) + 1) % len(x)]),
    "short lookup": Step(lambda x, y, k: y.at[:2].set(x[rows(k)[:2]])),
    "filled lookup": Step(lambda x, y, k: x.at[rows(k)].get(mode="fill", fill_value=1)),
    "pick": Step(lambda x, y, k: jnp.where(k > 3, y, x[jnp.arange(len(x)), k[:, 0]][:, None])),
    "set rows": Step(lambda x, y, k: x.at[k[0, 0] % 4 + jnp.array([0, 2, 5])].set(y[:3], mode="drop")),
    "patch": Step(moved_patch),
    "sort by key": Step(lambda x, y, k: lax.sort((k, x), 0, num_keys=1)[1]),
    "noise": Step(noise),
    "row loop": Step(row_loop, "forward"),
    "flagged loop": Step(flagged_loop, "forward"),
    "element loop": Step(element_loop, "forward"),
    "count in each row": Step(lambda x, y, k: jnp.where(k < counted(k[:, 0])[:, None], x, y)),
    "row switch": Step(row_switch),
    "pure_callback": Step(lambda x, y, k: pure(x), "forward"),
    "io_callback": Step(lambda x, y, k: io(x), "forward effects"),
    "debug.callback": Step(lambda x, y, k: debug(x), "forward effects"),
    "pure_callback by row": Step(lambda x, y, k: lax.map(pure, x), "forward small"),
    "io_callback by row": Step(lambda x, y, k: lax.map(io, x), "forward effects small"),
    "pure_callback for some rows": Step(some_rows(pure), "forward small"),
    "debug.callback for some rows": Step(some_rows(debug), "forward effects small"),
}

ARITHMETIC = {
    "add": Step(lambda x, y, k: x + y),
    "scale": Step(lambda x, y, k: 1 - 2 * x),
    "multiply": Step(lambda x, y, k: x * y),
    "product": Step(lambda x, y, k: x @ square(y)),
    "product over rows": Step(lambda x, y, k: y + jnp.resize((y.T @ x).T, x.shape)),
    "sums": Step(lambda x, y, k: y + x.sum(0, x.dtype) - x.sum(1, x.dtype, keepdims=True)),
    "total": Step(lambda x, y, k: y - x.sum(dtype=x.dtype)),
    "cumsum": Step(lambda x, y, k: lax.cumsum(x, 0) + lax.cumsum(y, 1, reverse=True)),
    "stencil": Step(lambda x, y, k: x.at[1:-1].set(x[2:] - 2 * x[1:-1] + x[:-2])),
    "corner": Step(lambda x, y, k: x.at[:-1, 1:].add(y[1:, 1:] * x[:-1, :-1] + y[:1, 1:])),
    "framed": Step(lambda x, y, k: y + jnp.pad(jnp.diff(x, 2, 0)[:, 1:] - 1, ((0, 2), (1, 0)))),
    "roll's gradient": Step(lambda x, y, k: transposed(lambda a: jnp.roll(a, 2, 0), x), "float"),
    "stencil's gradient": Step(
        lambda x, y, k: transposed(lambda a: jnp.pad(a, 1)[2:, 1:-1] - jnp.pad(a, 1)[:-2, 2:], x), "float"
    ),
    "recurrence": Step(recurrent, "float wide", growth=2),
    "window": Step(window, "float"),
    "scatter": Step(lambda x, y, k: y.at[rows(k)].add(x)),
    "known scatter": Step(lambda x, y, k: y.at[np.arange(len(x)) // 2 * 2 + 1].add(x, mode="drop")),
    "product of pages": Step(
        lambda x, y, k: jnp.einsum(
            "btd,bt->bd", jnp.stack([x, y, -x], 1)[rows(k)], k[:, :1] + jnp.ones(3, x.dtype)
        ),
        "float",
    ),
    "row update": Step(lambda x, y, k: x - few_rows(x, y, k)),
    "scaled row update": Step(lambda x, y, k: x - 2 * few_rows(x, y, k) * few_rows(x, y[::-1], k)),
    "reread rows": Step(reread_rows),
    "one-hot lookup": Step(lambda x, y, k: one_hot(x, k) @ jnp.resize(finite(x), (9, x.shape[1])), "float"),
    "one-hot sums": Step(lambda x, y, k: y + jnp.resize(one_hot(x, k).T @ finite(x), x.shape), "float"),
    "twin chains": Step(twin_chains(lambda q, key: q), "float wide", growth=2),
    "twin chains with bits": Step(twin_chains(with_bits), "float wide", growth=2),
    "twin chains with callbacks": Step(twin_chains(lambda q, key: pure(q)), "float wide forward", growth=2),
    "extremes": Step(lambda x, y, k: y - x.max(0) + x.min(1, keepdims=True), "real forward"),
    "compare": Step(lambda x, y, k: jnp.where(x > y, x, y[::-1]), "real exact"),
    "argmin": Step(lambda x, y, k: y + x.argmin(0).astype(x.dtype), "real exact"),
    "argsort": Step(lambda x, y, k: y + jnp.argsort(x, 0).astype(x.dtype), "real exact"),
    "sort": Step(lambda x, y, k: jnp.sort(x, 0), "real exact"),
    "top_k": Step(lambda x, y, k: x + lax.top_k(k + (x > 0), 2)[1][:, 1:].astype(x.dtype), "real exact"),
    "scatter max": Step(lambda x, y, k: finite(y).at[rows(k)].max(finite(x)), "real forward"),
    "saturating cast": Step(
        lambda x, y, k: x + ((few_rows(x, y, k) - 1).astype("uint8") % 4).astype(x.dtype), "float exact"
    ),
    "whole segment means": Step(whole_centroids, "float exact forward"),
    "segment means": Step(centroids, "rounded forward"),
    "softmax": Step(lambda x, y, k: jax.nn.softmax(x, 0) + y, "rounded"),
    "centre": Step(lambda x, y, k: x - x.mean(0), "rounded"),
    "filter": Step(filtered, "rounded wide"),
    "real filter": Step(
        lambda x, y, k: jnp.fft.irfft2(jnp.fft.rfft2(finite(x)) * 1j, x.shape), "rounded wide"
    ),
}
STEPS = MOVES | {
    name: Step(apply, f"numbers {needs}", growth or 1) for name, (apply, needs, growth) in ARITHMETIC.items()
}

ENDINGS = {
    "x": Step(lambda x, y, k: x),
    "x.T": Step(lambda x, y, k: x.T),
    "x[rows]": Step(lambda x, y, k: x[rows(k)[:3]]),
    "x and counts": Step(lambda x, y, k: (x, counted(k[:, 0]))),
    "x and counts of rank 2": Step(lambda x, y, k: (x, jax.vmap(counted)(k))),
    "any and all": Step(lambda x, y, k: (x, (x > y).any(0), (x <= y).all()), "numbers real exact"),
    "column sums": Step(lambda x, y, k: x.sum(0), "numbers"),
    "y.T @ x": Step(lambda x, y, k: y.T @ x, "numbers"),
    "residual": Step(lambda x, y, k: square(y) - x.T @ y, "numbers"),
    "branch cut": Step(branch_cut, "rounded wide small"),
    "tiny updates": Step(tiny_updates, "rounded wide small"),
}
