"""GPT-2 in plain single-device JAX. Nothing here knows about sharding."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

REPOSITORY = "openai-community/gpt2"

Params = dict[str, Any]


class Config(NamedTuple):
    width: int = 768
    layers: int = 12
    heads: int = 12
    tokens: int = 50257
    context: int = 1024


GPT2 = Config()


def build(make: Callable[[str, tuple[int, ...]], Any], config: Config = GPT2) -> Params:
    """The parameters, each from `make(name, shape)`, with the names of the published weights."""
    width = config.width
    sizes = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
    }

    def layer(name: str, shape: tuple[int, ...]) -> Params:
        return {"weight": make(f"{name}.weight", shape), "bias": make(f"{name}.bias", shape[-1:])}

    return {
        "wte": make("wte.weight", (config.tokens, width)),
        "wpe": make("wpe.weight", (config.context, width)),
        "h": [
            {name: layer(f"h.{i}.{name}", shape) for name, shape in sizes.items()}
            for i in range(config.layers)
        ],
        "ln_f": layer("ln_f", (width,)),
    }


def shapes(config: Config = GPT2) -> Params:
    """Enough for `step.plan`."""
    return build(lambda _, shape: jax.ShapeDtypeStruct(shape, np.float32), config)


def random_weights(config: Config, seed: int = 0) -> Params:
    rng = np.random.default_rng(seed)
    is_gain = lambda name, shape: name.endswith("weight") and len(shape) == 1
    return build(
        lambda name, shape: 0.02 * rng.standard_normal(shape, np.float32) + is_gain(name, shape), config
    )


def published_weights() -> Params:
    """Downloads 548 MB from Hugging Face the first time."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    tensors = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    return build(lambda name, _: tensors[name])


def _dense(x: jax.Array, p: Params) -> jax.Array:
    return x @ p["weight"] + p["bias"]


def _norm(x: jax.Array, p: Params) -> jax.Array:
    return jax.nn.standardize(x, epsilon=1e-5) * p["weight"] + p["bias"]


def _block(h: jax.Array, p: Params, heads: int) -> jax.Array:
    qkv = jnp.split(_dense(_norm(h, p["ln_1"]), p["attn.c_attn"]), 3, -1)
    attended = jax.nn.dot_product_attention(
        *(x.reshape(*h.shape[:2], heads, -1) for x in qkv), is_causal=True
    )
    h = h + _dense(attended.reshape(h.shape), p["attn.c_proj"])
    return h + _dense(jax.nn.gelu(_dense(_norm(h, p["ln_2"]), p["mlp.c_fc"])), p["mlp.c_proj"])


def logits(params: Params, tokens: jax.Array, heads: int = GPT2.heads) -> jax.Array:
    h = params["wte"][tokens] + params["wpe"][: tokens.shape[1]]
    for p in params["h"]:
        h = _block(h, p, heads)
    return jnp.einsum("bsd,vd->bsv", _norm(h, params["ln_f"]), params["wte"])


def loss(params: Params, tokens: jax.Array, heads: int = GPT2.heads) -> jax.Array:
    """The mean cross-entropy of each next token."""
    scores = jax.nn.log_softmax(logits(params, tokens[:, :-1], heads))
    return -jnp.take_along_axis(scores, tokens[:, 1:, None], -1).mean()


def training_step(optimizer: Any, heads: int = GPT2.heads) -> Callable[..., Any]:
    """A step for an Optax optimizer. The state is (parameters, optimizer state)."""

    def step(state: tuple[Params, Any], tokens: jax.Array) -> tuple[tuple[Params, Any], jax.Array]:
        params, moments = state
        value, grads = jax.value_and_grad(loss)(params, tokens, heads)
        updates, moments = optimizer.update(grads, moments, params)
        return (jax.tree.map(jnp.add, params, updates), moments), value

    return step
