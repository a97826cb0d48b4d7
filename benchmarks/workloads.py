"""Programs to time, each with the shardings that an expert would try under `jax.jit`.

Every program is a step: it takes (state, data) and gives (new state, a result). The state is donated.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import PartitionSpec as P

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import gpt2_model

DEVICES = 8


class Workload(NamedTuple):
    step: Callable[..., Any]
    state: Any
    data: Any
    recipes: dict[str, tuple[Any, Any]]  # the specs of the state and of the data


WORKLOADS: dict[str, Callable[[], Workload]] = {}


def workload(make: Callable[[], Workload]) -> Callable[[], Workload]:
    WORKLOADS[make.__name__] = make
    return make


def noise(*shape: int, seed: int = 0, scale: float = 1.0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(scale)


def along(dim: int, tree: Any) -> Any:
    """Splits this dimension of each leaf that allows it."""
    fits = lambda leaf: -leaf.ndim <= dim < leaf.ndim and leaf.shape[dim] % DEVICES == 0
    return jax.tree.map(lambda leaf: P(*[None] * (dim % leaf.ndim), "x") if fits(leaf) else P(), tree)


def field(advance: Callable[[Any, Any], Any], state: Any, data: Any = np.float32(0.1)) -> Workload:  # noqa: B008
    recipes = {
        f"dimension {d}": (along(d, state), along(d, data)) for d in range(jax.tree.leaves(state)[0].ndim)
    }
    return Workload(lambda state, data: (advance(state, data), ()), state, data, recipes)


def trainer(
    gradient: Callable[..., Any], optimizer: Any, params: Any, batch: Any, batch_dim: int = 0
) -> Workload:
    def step(state: Any, batch: Any) -> Any:
        loss, grads = gradient(state[0], batch)
        updates, moments = optimizer.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), loss

    state, examples = (params, jax.device_get(optimizer.init(params))), along(batch_dim, batch)
    recipes = {
        "data parallel": (P(), examples),
        "split optimizer": ((P(), along(0, state[1])), examples),
        "weights by rows": (along(0, state), examples),
        "weights by columns": (along(-1, state), examples),
        "tensor parallel": (along(-1, state), P()),
    }
    return Workload(step, state, batch, recipes)


def mlp(*widths: int) -> list[np.ndarray]:
    return [noise(a, b, seed=i, scale=a**-0.5) for i, (a, b) in enumerate(zip(widths, widths[1:]))]  # noqa: RUF007


def reconstruction(weights: list[Any], x: Any) -> Any:
    h = x
    for w in weights:
        h = h + jax.nn.silu(h @ w) if w.shape[0] == w.shape[1] else jax.nn.silu(h @ w)
    return jnp.mean((h - x) ** 2)


@workload
def wave_3d() -> Workload:
    def tick(pair: Any, speed: Any) -> Any:
        now, before = pair
        around = sum(jnp.roll(now, shift, axis) for shift in (-1, 1) for axis in range(3))
        return 2 * now - before + speed * (around - 6 * now), now

    advance = lambda pair, speed: lax.scan(lambda p, _: (tick(p, speed), None), pair, length=8)[0]
    return field(advance, (noise(160, 112, 96), noise(160, 112, 96, seed=1)))


@workload
def walled_diffusion() -> Workload:
    def advance(u: Any, rate: Any) -> Any:
        for _ in range(6):
            flux = [jnp.diff(u, axis=axis) for axis in (0, 1)]
            u = u.at[:-1].add(rate * flux[0]).at[1:].add(-rate * flux[0])
            u = u.at[:, :-1].add(rate * flux[1]).at[:, 1:].add(-rate * flux[1])
        return u

    return field(advance, noise(1536, 1280))


@workload
def schroedinger_2d() -> Workload:
    def advance(psi: Any, dt: Any) -> Any:
        k2 = jnp.fft.fftfreq(psi.shape[0])[:, None] ** 2 + jnp.fft.fftfreq(psi.shape[1]) ** 2
        kick = lambda psi: psi * (1 - 1j * dt * jnp.abs(psi) ** 2)
        return lax.fori_loop(
            0, 3, lambda _, p: jnp.fft.ifft2(jnp.fft.fft2(kick(p)) / (1 + 1j * dt * k2)), psi
        )

    return field(advance, noise(1024, 768, scale=0.3) + 1j * noise(1024, 768, seed=1, scale=0.3))


@workload
def two_towers() -> Workload:
    def loss(params: Any, batch: Any) -> Any:
        users = jnp.take(params["items"], batch["history"], axis=0).mean(1) + params["users"][batch["user"]]
        scores = jnp.tanh(users @ params["mix"]) @ params["items"][batch["bought"]].T
        return -jnp.diagonal(jax.nn.log_softmax(scores)).sum()

    draw = lambda high, *shape: np.random.default_rng(len(shape)).integers(0, high, shape, np.int32)
    params = {"items": noise(600_000, 48), "users": noise(200_000, 48, seed=1), "mix": mlp(48, 48)[0]}
    batch = {"history": draw(600_000, 512, 12), "user": draw(200_000, 512), "bought": draw(600_000, 512)}
    optimizer = optax.chain(optax.clip_by_global_norm(10.0), optax.adagrad(0.05))
    return trainer(jax.value_and_grad(loss), optimizer, params, batch)


@workload
def muon_mlp() -> Workload:
    return trainer(
        jax.value_and_grad(reconstruction), optax.contrib.muon(1e-2), mlp(*[320] * 17), noise(128, 320)
    )


@workload
def microbatches() -> Workload:
    def gradient(weights: Any, batches: Any) -> Any:
        def add(i: Any, total: Any) -> Any:
            return optax.tree.add(total, jax.value_and_grad(reconstruction)(weights, batches[i]))

        return lax.fori_loop(0, len(batches), add, (0.0, optax.tree.zeros_like(weights)))

    return trainer(gradient, optax.sgd(1e-2, 0.9), mlp(192, 640, 640, 192), noise(16, 192, 192), batch_dim=1)


@workload
def nearest_neighbours() -> Workload:
    def step(library: Any, queries: Any) -> Any:
        return library, lax.top_k(queries @ library.T, 10)[0]

    library = noise(400_000, 64)
    recipes = {"library": (P("x"), P()), "queries": (P(), P("x"))}
    return Workload(step, library, noise(32, 64, seed=1), recipes)


@workload
def small_gpt2() -> Workload:
    config = gpt2_model.Config(width=384, layers=3, heads=6, tokens=5003, context=64)
    gradient = jax.value_and_grad(lambda params, tokens: gpt2_model.loss(params, tokens, config.heads))
    tokens = np.random.default_rng(0).integers(0, config.tokens, (8, 49), np.int32)
    return trainer(gradient, optax.adamw(1e-3, eps=1e-3), gpt2_model.random_weights(config), tokens)


@workload
def shallow_water() -> Workload:
    def advance(fields: Any, dt: Any) -> Any:
        def tick(_: Any, fields: Any) -> Any:
            h, u, v = fields["h"], fields["u"], fields["v"]
            u = u - dt * jnp.diff(h, axis=0, append=h[-1:])
            v = v - dt * jnp.diff(h, axis=1, append=h[:, -1:])
            inflow = jnp.diff(u, axis=0, prepend=0.0) + jnp.diff(v, axis=1, prepend=0.0)
            return {"h": h - dt * inflow, "u": u, "v": v}

        return lax.fori_loop(0, 7, tick, fields)

    return field(advance, {name: noise(1200, 1000, seed=i) for i, name in enumerate("huv")})


@workload
def cahn_hilliard() -> Workload:
    def advance(c: Any, dt: Any) -> Any:
        k2 = jnp.fft.fftfreq(c.shape[0])[:, None] ** 2 + jnp.fft.rfftfreq(c.shape[1]) ** 2

        def tick(c: Any, _: Any) -> Any:
            spectrum = jnp.fft.rfft2(c) - dt * k2 * jnp.fft.rfft2(c**3 - c)
            return jnp.fft.irfft2(spectrum / (1 + dt * k2**2), c.shape), None

        return lax.scan(tick, c, length=3)[0]

    return field(advance, noise(1280, 960, scale=0.3))


@workload
def poisson_cg() -> Workload:
    def laplacian(p: Any) -> Any:
        q = jnp.pad(p, 1)
        return 4 * p - q[2:, 1:-1] - q[:-2, 1:-1] - q[1:-1, 2:] - q[1:-1, :-2]

    solve = lambda x, b: jax.scipy.sparse.linalg.cg(laplacian, b, x, maxiter=12)[0]
    return field(solve, noise(1120, 1344), noise(1120, 1344, seed=1))


@workload
def skip_gram() -> Workload:
    def loss(params: Any, pairs: Any) -> Any:
        scores = jnp.einsum("bd,bkd->bk", params["in"][pairs[:, 0]], params["out"][pairs[:, 1:]])
        return -jax.nn.log_sigmoid(scores * jnp.where(jnp.arange(6) == 0, 1, -1)).sum()

    params = {"in": noise(250_000, 96, scale=0.1), "out": noise(250_000, 96, seed=1, scale=0.1)}
    pairs = (np.random.default_rng(0).zipf(1.2, (2048, 7)) % 250_000).astype(np.int32)
    return trainer(jax.value_and_grad(loss), optax.sgd(1e-3), params, pairs)


@workload
def linear_recurrence() -> Workload:
    def loss(params: Any, x: Any) -> Any:
        h = x
        for gate, mix in zip(params[::2], params[1::2]):
            keep = jax.nn.sigmoid(h @ gate)
            compose = lambda early, late: (early[0] * late[0], late[0] * early[1] + late[1])
            h = h + lax.associative_scan(compose, (keep, (1 - keep) * h))[1] @ mix
        return jnp.mean((h[:-1] - x[1:]) ** 2)

    return trainer(jax.value_and_grad(loss), optax.sgd(1e-2, 0.9), mlp(*[72] * 5), noise(8192, 72))


@workload
def gravity() -> Workload:
    def advance(bodies: Any, dt: Any) -> Any:
        places, speeds = bodies

        def pull(place: Any) -> Any:
            apart = places - place
            return (apart * (jnp.sum(apart**2, 1, keepdims=True) + 0.1) ** -1.5).mean(0)

        speeds = speeds + dt * lax.map(pull, places, batch_size=64)
        return places + dt * speeds, speeds

    return field(advance, (noise(4096, 3), noise(4096, 3, seed=1)))


@workload
def whitened_descent() -> Workload:
    def whitened(grad: Any) -> Any:
        values, vectors = jnp.linalg.eigh(grad @ grad.T)
        return -1e-2 * (vectors * lax.rsqrt(values + 1e-2 * values[-1])) @ vectors.T @ grad

    optimizer = optax.stateless_with_tree_map(lambda grad, _: whitened(grad))
    return trainer(jax.value_and_grad(reconstruction), optimizer, mlp(*[208] * 13), noise(512, 208))
