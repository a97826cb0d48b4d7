"""Wrote the files beside it, with jaxshard at commit ae9ed81 and JAX 0.10.2.

Never run it with a later jaxshard: the files stand for those that users have. With seed 543, that JAX's
initializer rounds otherwise than later ones.
"""

import json
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from table_support import Server

import jaxshard

HERE, OPTIMIZER = Path(__file__).parent, optax.adam(0.1)
IDS = np.array([-(2**62), -1, 0, 2**40, *range(1, 21)])


@jaxshard.parallelize(donate_argnums=0)
def step(state, ids):
    grads = jax.grad(lambda params: jnp.sin(params["items"][ids] @ params["w"]).sum())(state[0])
    updates, moments = OPTIMIZER.update(grads, state[1])
    return optax.apply_updates(state[0], updates), moments


def state_in(store, **options):
    table = jaxshard.Table(16, cache_rows=8, store=store, seed=543, lazy=True, **options)
    params = {"items": table, "w": jnp.linspace(1, 2, 16)}
    return params, OPTIMIZER.init(params)


def trained(state):
    for ids in [*IDS.reshape(3, 8), IDS[::3]]:
        state = step(state, ids)
    return state


def extras():
    return {"half": jnp.arange(3, dtype=jnp.bfloat16), "key": jax.random.key(7), "step": 4, "wide": IDS}


def values_of(state):
    leaves = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, jaxshard.Table))
    return [x.read(IDS) if isinstance(x, jaxshard.Table) else np.asarray(x) for x in leaves]


if __name__ == "__main__":
    state = trained(state_in(None, expire_after=4))
    jaxshard.save(HERE / "checkpoint", (state, extras()))
    np.savez(HERE / "values.npz", *values_of(state))
    trained(state_in(HERE / "lmdb"))[0]["items"].close()
    with tempfile.TemporaryDirectory() as folder:
        server = Server(folder)
        trained(state_in(f"{server.url}#items"))[0]["items"].close()
        hashes = {name.decode(): server.client.hgetall(name) for name in server.client.scan_iter()}
        server.stop()
    as_hex = {name: {k.hex(): v.hex() for k, v in entries.items()} for name, entries in hashes.items()}
    (HERE / "valkey.json").write_text(json.dumps(as_hex, indent=1) + "\n")
