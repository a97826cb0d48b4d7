"""A small transformer for the tests of whole plans."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

OPTIMIZER = optax.adam(1e-2, eps=1e-3)


def _layer(h, p, heads):
    x = jax.nn.standardize(h)
    q, k, v = ((x @ p[name]).reshape(*h.shape[:2], heads, -1) for name in ("query", "key", "value"))
    h = h + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(h.shape) @ p["mix"]
    return h + jax.nn.relu(jax.nn.standardize(h) @ p["widen"]) @ p["narrow"]


def transformer(width, layers, batch, length, heads=8, tokens=256, scanned=False, abstract=True):
    """A training step and its arguments, as shapes or as arrays."""

    def loss(params, ids):
        h = params["table"][ids]
        if scanned:
            h, _ = jax.lax.scan(jax.checkpoint(lambda h, p: (_layer(h, p, heads), None)), h, params["layers"])
        else:
            for p in params["layers"]:
                h = _layer(h, p, heads)
        return optax.softmax_cross_entropy_with_integer_labels(h @ params["table"].T, ids[:, ::-1]).mean()

    def step(state, ids):
        value, grads = jax.value_and_grad(loss)(state[0], ids)
        updates, moments = OPTIMIZER.update(grads, state[1])
        return (optax.apply_updates(state[0], updates), moments), value

    rng = np.random.default_rng(0)

    def weight(*shape):
        if abstract:
            return jax.ShapeDtypeStruct(shape, jnp.float32)
        return rng.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)

    sizes = dict.fromkeys(("query", "key", "value", "mix"), (width, width))
    sizes |= {"widen": (width, 4 * width), "narrow": (4 * width, width)}
    layer = lambda *front: {name: weight(*front, *shape) for name, shape in sizes.items()}
    params = {
        "table": weight(tokens, width),
        "layers": layer(layers) if scanned else [layer() for _ in range(layers)],
    }
    moments = jax.eval_shape(OPTIMIZER.init, params) if abstract else OPTIMIZER.init(params)
    return step, ((params, moments), rng.integers(0, tokens, (batch, length), np.int32))
