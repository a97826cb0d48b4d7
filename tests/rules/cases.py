"""Small uses of each family of primitives. A case draws its sizes, and gives a function and its arguments."""

import functools
import inspect
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

CASES = {}
MODES = ["clip", "fill", "promise_in_bounds"]


def case(make):
    CASES[make.__name__] = make
    return make


class Draw:
    def __init__(self, rng, devices):
        self.rng, self.devices = rng, devices

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def int(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def size(self, least=2):
        """Even for every split half of the time."""
        size = self.int(least, least + 2 * self.devices + 3)
        return size + -size % self.devices if self.pick(True, False) else size

    def shape(self, rank):
        return tuple(self.size() for _ in range(rank))

    def plain(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def floats(self, *shape):
        """With ties, and a few NaNs and infinities."""
        x = np.array(np.round(2 * self.plain(*shape)) / 2)
        for special in (np.nan, -np.nan, np.inf, -np.inf):
            if x.size > 8 and self.pick(True, False):
                x.flat[self.rng.integers(x.size)] = special
        return x

    def ints(self, low, high, *shape, dtype=np.int32):
        return self.rng.integers(low, high + 1, shape).astype(dtype)

    def array(self, *shape, kinds="fffibhu"):
        """Of any dtype: f32, i32, bool, bf16 or f16, u8, c64 or keys."""
        return {
            "f": lambda: self.floats(*shape),
            "i": lambda: self.ints(-3, 3, *shape),
            "b": lambda: self.ints(0, 1, *shape, dtype=bool),
            "h": lambda: self.floats(*shape).astype(self.pick(jnp.bfloat16, np.float16)),
            "u": lambda: self.ints(0, 255, *shape, dtype=np.uint8),
            "c": lambda: self.plain(*shape) + 1j * self.plain(*shape),
            "k": lambda: self.keys(*shape),
        }[self.pick(*kinds)]()

    def anything(self, *shape):
        return self.array(*shape, kinds="ffffibhuck")

    def keys(self, *shape):
        return jax.random.wrap_key_data(self.ints(0, 2**31, *shape, 2, dtype=np.uint32))

    def indices(self, size, *shape):
        """Some are out of range."""
        return self.ints(-size - 2, size + 2, *shape, dtype=self.pick(np.int32, np.int32, np.int8))


def with_gradient(fn):
    def both(*args):
        result, pull = jax.vjp(fn, *args)
        return result, pull(jnp.cos(jnp.arange(result.size, dtype=result.dtype)).reshape(result.shape))

    return both


@case
def arithmetic(d):
    n, m = d.shape(2)
    fn = lambda x, y, z: (x + y, x - z, -x, x * 3, x / 4, x * y, jnp.where(y > 0, x, z), jnp.clip(x, y, 1))
    return fn, d.floats(n, m), d.floats(1, m), d.floats(n, 1)


@case
def casts(d):
    fn = lambda x, z: (
        [x.astype(dtype) for dtype in (jnp.bfloat16, np.float16, np.int32, bool, np.complex64)],
        lax.bitcast_convert_type(lax.bitcast_convert_type(x, np.uint8) + 1, np.int32),
        (z.real, z.imag, z.conj()),
    )
    return fn, d.floats(*d.shape(2)), d.array(d.size(), kinds="c")


@case
def special_functions(d):
    n = d.size()
    fn = lambda a, x: (lax.igamma(a, x), lax.betainc(a, a, x / 9), lax.zeta(a + 1, x), lax.erf(x))
    return fn, abs(d.plain(n)) + 0.5, abs(d.plain(n)) + 0.5


@case
def rearranging(d):
    n, m = d.shape(2)
    fn = lambda x: (x.T, lax.broadcast_in_dim(x, (4, n, 6, m), (1, 3)), x[:, None].squeeze(1))
    return fn, d.anything(n, m)


@case
def stacking(d):
    x, axis = d.anything(d.size(), 3, d.size()), d.int(0, 2)
    return lambda x: (jnp.stack([x, x], axis), jnp.unstack(x, axis=1), jnp.tile(x, (1, 2, 1))), x


@case
def uneven_reshape(d):
    rows, inner = d.int(d.devices + 1, 3 * d.devices), d.int(2, 4)
    return (
        lambda x, y: (x.reshape(2, rows, inner * 3), y.reshape(rows * inner, 2)),
        d.array(2, rows * inner, 3),
        d.array(rows, inner, 2),
    )


@case
def samplers_that_loop(d):
    fn = lambda key, a: (jax.random.gamma(key, a), jax.random.poisson(key, 6 * a))
    return jax.vmap(fn), d.keys(2), abs(d.plain(2, *d.shape(2))) + 0.1


@case
def reshape(d):
    factors = [d.pick(1, 2, 3, 4, d.devices) for _ in range(3)] + [d.devices]

    def grouped():
        cuts = sorted(d.int(0, 4) for _ in range(d.int(0, 3)))
        return [math.prod(factors[a:b]) for a, b in zip([0, *cuts], [*cuts, 4])]

    before, after = grouped(), grouped()
    order = tuple(d.rng.permutation(len(before)).tolist())
    return lambda x: (x.reshape(after), lax.reshape(x, after[::-1], order)), d.array(*before)


@case
def iota(d):
    shape, dtype = d.shape(2), d.pick(np.int32, np.float32, np.uint8, jnp.bfloat16)
    return (lambda: [lax.broadcasted_iota(dtype, shape, dim) for dim in (0, 1)],)


def reduction(name, kinds):
    def make(d):
        x, axes = d.array(*d.shape(2), kinds=kinds), d.pick((0,), (1,), (0, 1))
        return lambda x: getattr(lax, name)(x, axes), np.sign(x) if name == "reduce_prod" else x

    CASES[name] = make


for _name, _kinds in dict(sum="ffihuc", prod="fihu", max="ffibhu", min="ffibhu", xor="ibu").items():
    reduction(f"reduce_{_name}", _kinds)
for _name in ("and", "or"):
    reduction(f"reduce_{_name}", "bbiu")


@case
def custom_reduction(d):
    shape, pair = d.shape(3), lambda a, b: (a[0] + b[0], lax.max(a[1], b[1]))
    return lambda x, y: lax.reduce((x, y), (0.0, 0), pair, (1,)), d.plain(*shape), d.ints(0, 9, *shape)


@case
def arg_extremes(d):
    axis = d.int(0, 1)
    return lambda x: (x.argmax(axis), x.argmin(axis)), d.array(*d.shape(2))


def cumulative(name, kinds):
    def make(d):
        scan = functools.partial(getattr(lax, name), axis=d.int(0, 1), reverse=d.pick(False, True))
        x = d.array(*d.shape(2), kinds=kinds)
        return scan, np.sign(x) if name == "cumprod" else x

    CASES[name] = make


for _name, _kinds in dict(sum="ffihuc", prod="fiu", max="ffihu", min="ffihu", logsumexp="f").items():
    cumulative(f"cum{_name}", _kinds)


@case
def sort(d):
    shape, axis, keys = [d.size(), d.size(2 * d.devices * (d.devices - 1) ** 2)], d.int(0, 1), d.int(1, 2)
    shape = shape[::-1] if axis == 0 else shape
    fn = lambda *xs: lax.sort(xs, axis, is_stable=True, num_keys=keys)
    return fn, d.array(*shape), d.array(*shape), d.plain(*shape)


@case
def top_k(d):
    k, axis = d.int(1, 4), d.int(0, 1)
    shape = [d.size(), d.size(d.pick(k, 3 * d.devices * k))]
    x = d.array(*(shape if axis else shape[::-1]), kinds="ffihu")
    return lambda x: lax.top_k(x, k, axis=axis), x


@case
def approximate_top_k(d):
    return lambda x: lax.approx_max_k(x, 2), d.plain(*d.shape(2))


@case
def matrix_products(d):
    b, m, k, n = d.shape(4)
    x, y = d.array(b, m, k, kinds="ffihc"), d.plain(k, n, b)
    numbers = (np.array([2]), np.array([0])), (np.array([0]), np.array([2]))
    return lambda x, y: lax.dot_general(x, y, numbers), x, (2 * y).astype(x.dtype)


@case
def scaled_product(d):
    b, m, n, blocks = d.shape(4)
    narrow = lambda *shape: d.plain(*shape).astype(jnp.float8_e4m3fn)
    scales = lambda *shape: (2.0 ** d.ints(-2, 2, *shape)).astype(jnp.float8_e8m0fnu)
    fn = lambda x, y, p, q: lax.scaled_dot(x, y, lhs_scale=p, rhs_scale=q, preferred_element_type=np.float32)
    return fn, narrow(b, m, 4 * blocks), narrow(b, 4 * blocks, n), scales(b, m, blocks), scales(b, blocks, n)


@case
def ragged_product(d):
    groups, m, k, n = d.shape(4)
    sizes = d.rng.multinomial(m - d.pick(0, 1), np.ones(groups) / groups).astype(np.int32)
    fn = lambda x, w, sizes: with_gradient(lambda x, w: lax.ragged_dot(x, w, sizes))(x, w)
    return fn, d.plain(m, k), d.plain(groups, k, n), sizes


@case
def batched_ragged_product(d):
    b, groups, m, k, n = d.shape(5)
    sizes = d.rng.multinomial(m, np.ones(groups) / groups, b).astype(np.int32)
    return jax.vmap(lax.ragged_dot), d.plain(b, m, k), d.plain(b, groups, k, n), sizes


def _convolution(d, rank, groups):
    taps = [d.int(1, 4) for _ in range(rank)]
    options = {
        "window_strides": [d.pick(1, 1, 2, 3) for _ in taps],
        "padding": [(d.int(-1, 3), d.int(0, 3)) for _ in taps],
        "lhs_dilation": [d.pick(1, 1, 2) for _ in taps],
        "rhs_dilation": [d.pick(1, 1, 2) for _ in taps],
        "dimension_numbers": d.pick(None, ("NHWC", "HWIO", "NHWC")) if rank == 2 else None,
        "feature_group_count": groups,
    }
    features, out = (d.size(), d.size()) if groups == 1 else (d.int(1, 2), groups * d.int(1, 2))
    x, w = d.plain(d.size(), features * groups, *(d.size(8) for _ in taps)), d.plain(out, features, *taps)
    if options["dimension_numbers"]:
        x, w = x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0)
    return functools.partial(lax.conv_general_dilated, **options), x, w


@case
def convolution(d):
    return _convolution(d, 2, 1)


@case
def convolution_gradient(d):
    fn, x, w = _convolution(d, 1, 1)
    return lambda x, w, like: jax.vjp(fn, x, w)[1](like), x, w, d.plain(*jax.eval_shape(fn, x, w).shape)


@case
def grouped_convolution(d):
    fn, x, w = _convolution(d, 1, d.size())
    both = lambda x, w, like: (fn(x, w), jax.vjp(fn, x, w)[1](like))
    return both, x, w, d.plain(*jax.eval_shape(fn, x, w).shape)


def _window(d):
    tiled = d.int(2, 3)
    sizes, strides = (1, tiled, d.int(1, 4)), (1, tiled, d.int(1, 3))
    return (
        (d.size(), tiled * d.size(), d.size(8)),
        sizes,
        strides,
        ((0, 0), (0, 0), (d.int(0, 2), d.int(0, 2))),
    )


@case
def pooling(d):
    shape, *window = _window(d)
    dilations = (1, 1, d.pick(1, 1, 2)), (1, 1, d.pick(1, 2))
    kinds = (0.0, lax.add), (-np.inf, lax.max), (np.inf, lax.min)
    return lambda x: [lax.reduce_window(x, *kind, *window, *dilations) for kind in kinds], d.floats(*shape)


@case
def pooling_derivatives(d):
    shape, *window = _window(d)
    kind = d.pick((-np.inf, lax.max), (np.inf, lax.min))
    pool = lambda x: lax.reduce_window(x, *kind, *window)
    product = lambda x: lax.reduce_window(x, 1.0, lax.mul, *window)
    fn = lambda x, like: (jax.vjp(pool, x)[1](like), jax.jvp(pool, (x,), (x,))[1], product(x))
    x = np.round(d.floats(*shape))
    return fn, x, d.plain(*jax.eval_shape(pool, x).shape)


def _box(d, shape):
    starts = [d.pick(0, 1, d.int(0, n - 1)) for n in shape]
    limits = [d.pick(n, a + 1, d.int(a + 1, n)) for a, n in zip(starts, shape)]
    return starts, limits, [d.pick(1, 1, 2, 3) for _ in shape]


@case
def slices(d):
    shape = d.shape(2)
    boxes = [_box(d, shape) for _ in range(3)] + [((1, 0), shape, None)]
    return lambda x: [lax.slice(x, *box) for box in boxes], d.anything(*shape)


@case
def stencil(d):
    fn = lambda x: (x[:-2, 1:-1], x[2:, 1:-1], x[1:-1, :-2], x[1:-1, 2:], x[1:, 1:], x[1:-1])
    return fn, d.anything(d.size(6), d.size(6))


@case
def argsort(d):
    return lambda x: jnp.argsort(x, 0, descending=True), d.floats(d.size(2 * d.devices**3), 2)


@case
def split(d):
    sizes = [d.pick(1, d.size()) for _ in range(3)]
    return lambda x: lax.split(x, sizes, 1), d.anything(d.size(), sum(sizes))


@case
def concatenate(d):
    n, a, b = d.size(), d.pick(1, d.size()), d.size()
    x = d.anything(n, a + b)
    return lambda x, y: lax.concatenate([x, y, x], 1), x[:, :a], x[:, a:]


@case
def roll(d):
    shifts = d.int(-9, 9), d.pick(-1, 1)
    return lambda x: jnp.roll(x, shifts, (0, 1)), d.anything(*d.shape(2))


@case
def pad(d):
    x = d.array(d.pick(1, d.size(3)), d.size(3))
    widths = [(d.int(-1, 5), d.int(0, 9), d.pick(0, 0, 1, 2)) for _ in range(2)]
    return lambda x, fill: lax.pad(x, fill, widths), x, x[0, 0]


@case
def reverse(d):
    dims = d.pick((0,), (0, 1))
    return lambda x: lax.rev(x, dims), d.anything(*d.shape(2))


@case
def dynamic_slice(d):
    shape = d.shape(2)
    sizes = [d.pick(1, n, d.int(1, n)) for n in shape]
    fn = lambda x, i, j: lax.dynamic_slice(x, (i, j), sizes, allow_negative_indices=False)
    return fn, d.anything(*shape), *d.indices(min(shape), 2)


@case
def dynamic_update(d):
    x = d.anything(*d.shape(2))
    patch = x[::-1, ::-1][tuple(slice(d.pick(1, n, d.int(1, n))) for n in x.shape)]
    fixed = [d.int(0, n) for n in x.shape]
    update = functools.partial(lax.dynamic_update_slice, allow_negative_indices=False)
    fn = lambda x, patch, i, j: (update(x, patch, (i, j)), update(x, patch, fixed))
    return fn, x, patch, *d.indices(min(x.shape), 2)


def _access(d):
    """A table of [batch, picked, windowed, full] dimensions in any order, with its indices and numbers."""
    batch, picked, windowed, full = order = d.rng.permutation(4).tolist()
    shape, listed = d.shape(4), d.size()
    window = [{windowed: d.int(1, n), full: n}.get(dim, 1) for dim, n in enumerate(shape)]
    indices = d.ints(-2, max(shape[picked], shape[windowed]), listed, shape[batch], 2)
    indices[..., 1] %= d.pick(shape[windowed] - window[windowed] + 1, 100)
    kept = sorted(d.rng.permutation(4)[:2].tolist())
    numbers = tuple(kept), (picked,), tuple(order[1:3]), (batch,), (1,)
    return shape, indices.astype(d.pick(np.int32, np.int8, np.uint32)), numbers, window


@case
def gather(d):
    (shape, indices, numbers, window), mode = _access(d), d.pick(*MODES)
    fn = lambda x, i: lax.gather(x, i, lax.GatherDimensionNumbers(*numbers), window, mode=mode)
    return fn, d.anything(*shape), indices


def scatter(name, kinds):
    def make(d):
        (shape, indices, numbers, window), mode = _access(d), d.pick(*MODES)
        x = d.array(*shape, kinds=kinds)
        gathered = lambda x, i: lax.gather(x, i, lax.GatherDimensionNumbers(*numbers), window)
        rows = np.resize(np.arange(x.size)[::-1], jax.eval_shape(gathered, x, indices).shape)
        fn = lambda *xs: getattr(lax, name)(*xs, lax.ScatterDimensionNumbers(*numbers), mode=mode)
        return fn, x, indices, x.reshape(-1)[rows]

    CASES[name] = make


for _name, _kinds in {
    "": "ffibk",
    "_add": "ffic",
    "_sub": "fi",
    "_mul": "fi",
    "_min": "fb",
    "_max": "fi",
}.items():
    scatter(f"scatter{_name}", _kinds)


@case
def mapped_windows(d):
    """Every dimension gets an index, also those that the window covers."""
    x, mode = d.array(*d.shape(3)), d.pick(*MODES)
    at, patch = d.indices(x.shape[1], len(x)), x[:, : d.pick(1, 2)]
    write = jax.vmap(lambda x, patch, i: lax.dynamic_update_slice(x, patch, (i, i)))
    read = jax.vmap(lambda x, i: lax.dynamic_slice(x, (i, 0 * i), patch.shape[1:]))
    numbers = lax.GatherDimensionNumbers((1, 2), (0,), (0, 2))
    strays = lambda x, i: lax.gather(x, jnp.stack([i, i % 2], 1), numbers, (1, *x.shape[1:]), mode=mode)
    return lambda x, patch, i: (write(x, patch, i), read(x, i), strays(x, i)), x, patch, at


def _near_a_line(d, count, size):
    """[count, 3] indices, some out of range or wrapped around."""
    line = np.arange(count)[:: d.pick(1, 1, -1), None] * size // count + d.pick(0, 0, d.int(-size, size))
    near = line + d.ints(-2, 2, count, 3)
    return d.pick(near, near % size, np.where(d.ints(0, 5, count, 3), near % size, size))


def banded(name, make_table):
    def make(d):
        shape, mode = (d.size(24), d.size(24), 2), d.pick(*MODES)
        rows, columns = (_near_a_line(d, d.pick(n, d.size(12)), n) for n in shape[:2])
        pairs = np.stack(np.broadcast_arrays(rows[:, None], columns[None]), -1)
        indices, window = pairs.astype(d.pick(np.int32, np.int8, np.uint32)), (d.int(1, 3), 1, shape[2])
        numbers, x = ((1, 4), (1,), (0, 1)), make_table(d, *shape)
        read = lambda x: lax.gather(x, indices, lax.GatherDimensionNumbers(*numbers), window, mode=mode)
        add = lambda x, v: lax.scatter_add(x, indices, v, lax.ScatterDimensionNumbers(*numbers), mode=mode)
        return (read, x) if name == "gather" else (add, x, d.floats(*jax.eval_shape(read, x).shape))

    CASES[f"banded_{name}"] = make


banded("gather", Draw.array)
banded("scatter", Draw.floats)


@case
def numpy_indexing(d):
    n, m, k = d.shape(3)
    fn = lambda x, i, j: (x[i], x.at[i].add(1.0), x[jnp.arange(n), j], x.at[i].apply(jnp.sin))
    return fn, d.floats(n, m), d.indices(n, k), d.indices(m, n)


@case
def factorizations(d):
    x = d.plain(d.size(), 3, 3)
    factorize = lambda x, y: (lax.linalg.cholesky(y), lax.linalg.eigh(y), lax.linalg.lu(x), lax.linalg.svd(x))
    return factorize, x, x @ x.mT + np.eye(3, dtype=np.float32)


@case
def rare_factorizations(d):
    la = lax.linalg
    fn = lambda x, v: (
        (la.eig(x), la.hessenberg(x), la.schur(x), la.tridiagonal(x), la.qr(x, pivoting=True)),
        (la.householder_product(x, v), jnp.linalg.qr(x, "raw"), la.ormqr(x, v, x)),
    )
    n = d.size()
    return fn, d.plain(n, 3, 3), d.plain(n, 3)


@case
def solves(d):
    b, n, left = d.size(), d.size(), d.pick(True, False)
    fn = lambda a, y, z, v: (
        lax.linalg.triangular_solve(a, y, left_side=left),
        lax.linalg.tridiagonal_solve(v.at[:, 0].set(0), v + 9, v.at[:, -1].set(0), z),
    )
    y = d.plain(b, 4, n)
    return fn, d.plain(b, 4, 4) + 5 * np.eye(4, dtype=np.float32), y if left else y.mT, y, d.plain(b, 4)


@case
def tall_factorizations(d):
    width = d.int(1, 3)
    x = d.plain(d.size(), d.size(2 * width * d.devices), width)
    x = x + 1j * d.plain(*x.shape) if d.pick(True, False) else x
    return lambda x: (jnp.linalg.qr(x), jnp.linalg.svdvals(x)), x


@case
def fourier(d):
    fn = lambda x: (jnp.fft.irfft(jnp.fft.rfft(x)), lax.fft(x.astype(np.complex64), "FFT", x.shape[1:]))
    return fn, d.plain(*d.shape(3))


@case
def random_bits(d):
    shape, dtype = d.shape(2), d.pick(np.uint32, np.uint16, np.uint8)
    options = {}
    if "num_streams" in inspect.signature(jax.random.bits).parameters:
        options["num_streams"] = d.pick(None, 2, 4)
    return jax.vmap(lambda key: jax.random.bits(key, shape, dtype, **options)), d.keys(d.size())


@case
def random_keys(d):
    n, shape = d.size(), d.shape(2)

    def fn(key, seed):
        made = jax.random.key(seed)
        return jax.random.split(key, shape), jax.random.key_data(jax.random.fold_in(key, seed)), made

    return jax.vmap(fn), d.keys(n), d.ints(0, 99, n)


@case
def rejection_samplers(d):
    return jax.vmap(lambda key, a: jax.random.gamma(key, a)), d.keys(d.devices), abs(d.plain(d.devices, 3))
