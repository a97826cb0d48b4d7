import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import one_hot
from support import applies, integers, mesh_of, normal, split_like_one_device

from jaxshard.ir.tracing import to_jaxpr, to_program
from jaxshard.rewrites import ALTERNATIVES, simplify

NAME = "one-hot lookups"
IDS = integers(0, 12, 8, 6) - 1  # -1 and 10 are out of range
PRODUCTS = {
    "embedding": lambda x, ids: one_hot(ids, 10) @ x[0, :10],
    "on the right": lambda x, ids: x[0, :, :10] @ one_hot(ids[0], 10, axis=0),
    "segment sum": lambda x, ids: jnp.einsum("bsk,bsd->kd", one_hot(ids, 10), x[:, :6]),
    "batched": lambda x, ids: jnp.einsum("bsk,bkd->dbs", one_hot(ids, 10), x[:, :10]),
    "hot batch dimension": lambda x, ids: jnp.einsum("bsk,kbd->ksd", one_hot(ids, 8), x[:, :8]),
    "weighted": lambda x, ids: (one_hot(ids, 10) * jnp.exp(x[:, :6, :10])) @ x[0, :10],
    "float ids": lambda x, ids: ((ids / 2)[..., None] == jnp.arange(10.0)).astype(float) @ x[0, :10],
    "two hot": lambda x, ids: (one_hot(ids, 10) + 0.5 * one_hot(ids // 2, 10)) @ x[0, :10],
    "bag": lambda x, ids: one_hot(ids, 10).sum(1) @ x[0, :10],
    "one id": lambda x, ids: one_hot(ids[0, 0], 10) @ x[0, :10],
    "one row": lambda x, ids: one_hot(ids[:1, :1], 10) @ x[0, :10, :1],
    "logit of the label": lambda x, ids: (one_hot(ids, 10) * (x[:, :6] @ x[0, :, :10])).sum(-1),
    "each hot by the other": lambda x, ids: (
        (one_hot(ids[0, 0] + jnp.arange(12), 12) * one_hot(ids.ravel()[:12], 12).T) @ x[0]
    ),
}
X = normal(0, 8, 12, 12)


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_with_a_one_hot_array_is_a_lookup(name):
    assert applies(NAME, jax.value_and_grad(lambda x, ids: jnp.sin(PRODUCTS[name](x, ids)).sum()), X, IDS)


@pytest.mark.parametrize(
    "other",
    [
        lambda x, ids: (one_hot(ids, 10) + 0.1) @ x[0, :10],
        lambda x, ids: (x[0].round() == jnp.arange(12)).astype(float) @ x[0],
        lambda x, ids: (one_hot(ids, 10) * jax.nn.log_softmax(x[:, :6] @ x[0, :, :10])).sum(-1),
        lambda x, ids: one_hot(ids[:, :0], 10).sum(1) @ x[0, :10],
        lambda x, ids: jnp.dot(
            *[one_hot(ids, 10, dtype=np.int8).sum(1, np.int8)[0]] * 2, preferred_element_type=float
        ),
    ],
    ids=["smoothed", "several matches", "cross-entropy", "empty bags", "counts that may wrap"],
)
def test_other_products_stay(other):
    assert not applies(NAME, other, X, IDS)


def test_narrow_terms_are_summed_in_float32():
    count = lambda ids: one_hot(ids, 8, dtype=jnp.bfloat16).T @ jnp.ones(len(ids), jnp.bfloat16)
    assert applies(NAME, count, np.zeros(1024, np.int32))


def experts_loss(params, x, choices, capacity=8):
    gates, chosen = jax.lax.top_k(jax.nn.softmax(x @ params["router"]), choices)
    chosen = one_hot(chosen, 8)
    rank = jnp.cumsum(chosen.reshape(len(x), -1, 8), 1).reshape(chosen.shape).astype(int) - 1
    route = chosen[..., None] * one_hot(rank, capacity)
    inbox = jnp.einsum("bsec,bsd->ebcd", route.sum(2), x)
    outbox = jnp.tanh(jnp.einsum("ebcd,edf->ebcf", inbox, params["experts"]))
    return jnp.sin(jnp.einsum("bsec,ebcd->bsd", (route * gates[..., None, None]).sum(2), outbox)).sum()


@pytest.mark.parametrize("choices", [1, 2])
@pytest.mark.parametrize("mesh", [(8,), (3,), (2, 4)], ids=str)
def test_tokens_reach_their_experts_by_lookups(choices, mesh):
    step = jax.grad(lambda params, x: experts_loss(params, x, choices), (0, 1))
    args = {"router": normal(0, 32, 8), "experts": normal(1, 8, 32, 32) / 6}, normal(2, 8, 48, 32)
    assert NAME in split_like_one_device(step, *args, mesh=mesh_of(*mesh)).recipe["alternatives"]
    program = ALTERNATIVES[NAME](simplify(to_program(to_jaxpr(step, *args)))[0])
    routes = [value for op in program.ops for value in op.outputs if value.shape[-2:] == (8, 8)]
    assert max(value.size for value in routes) < 8 * 48 * 8 * 8


@pytest.mark.parametrize("seed", range(6))
def test_random_einsums(seed):
    rng = np.random.default_rng(seed)
    sizes = dict(zip("abcdkm", [*rng.integers(1, 4, 4).tolist(), 8, 3]))
    some = lambda letters: "".join(rng.permutation([letter for letter in letters if rng.random() < 0.6]))
    other = some("abcdkm")
    result, order = some(sorted({*"abkm", *other})), rng.permutation(4)

    def product(x, weights, first, second):
        hot = (weights[..., None] * one_hot(first, 8))[..., None] * one_hot(second, 3)
        terms = [("".join("abkm"[dim] for dim in order), hot.transpose(order)), (other, x)][
            :: 1 if seed % 2 else -1
        ]
        names, operands = zip(*terms)
        return jnp.sin(jnp.einsum(f"{','.join(names)}->{result}", *operands)).sum()

    rows = sizes["a"], sizes["b"]
    args = (
        normal(0, *map(sizes.get, other)),
        normal(1, *rows),
        integers(seed, 9, *rows),
        integers(3, 4, *rows, 8),
    )
    assert applies(NAME, jax.value_and_grad(product, (0, 1)), *args)
