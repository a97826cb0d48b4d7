"""Random draws are one device's to the bit, and each device makes only its share."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from jax.sharding import PartitionSpec as P
from rules.shards import LONG, bits
from support import FREE_LINKS, mesh_of

import jaxshard

SHAPE = (16, 6)
PARAMETERS = {
    "ball": (3,),
    "beta": (2.0, 3.0),
    "binomial": (20.0, 0.3),
    "categorical": (np.arange(5.0),),
    "chisquare": (3.0,),
    "choice": (50,),
    "dirichlet": (np.ones(3),),
    "double_sided_maxwell": (0.0, 1.0),
    "f": (3.0, 4.0),
    "generalized_normal": (1.5,),
    "multivariate_normal": (np.zeros(2), np.eye(2)),
    "orthogonal": (2,),
    "triangular": (0.0, 1.0, 3.0),
    "truncated_normal": (-1.0, 2.0),
    "weibull_min": (1.0, 2.0),
    **dict.fromkeys(("gamma", "loggamma", "pareto", "poisson", "rayleigh", "t", "wald"), (3.0,)),
    **dict.fromkeys(("geometric",), (0.3,)),
}
SAMPLERS = {
    name: lambda key, fn=fn, name=name: fn(key, *PARAMETERS.get(name, ()), shape=SHAPE)
    for name, fn in sorted(vars(random).items())
    if inspect.isfunction(fn) and {"key", "shape"} <= inspect.signature(fn).parameters.keys()
} | {
    "multinomial": lambda key: random.multinomial(key, 9.0, jnp.full(SHAPE, 1 / 6)),
    "permutation": lambda key: random.permutation(key, 64),
    "randint": lambda key: random.randint(key, SHAPE, 0, 100),
    "split": lambda key: random.split(key, SHAPE),
}
QUICK = ["bernoulli", "normal", "permutation", "split"]


def drawn_split(sample, key, spec=P("x")):  # noqa: B008
    step = jaxshard.parallelize(sample, mesh=mesh_of(4), hardware=FREE_LINKS, out_shardings=spec, strict=True)
    np.testing.assert_array_equal(bits(step(key)), bits(jax.jit(sample)(key)), strict=True)
    return step


@pytest.mark.parametrize("name", SAMPLERS if LONG else QUICK)
def test_a_sampler_gives_one_devices_draws(name):
    drawn_split(SAMPLERS[name], random.key(7))


@pytest.mark.parametrize(
    "sample",
    [
        lambda key: random.normal(key, (4096, 8)),
        lambda key: jax.vmap(lambda each: random.uniform(each, (8,)))(random.split(key, 4096)),
    ],
)
def test_no_device_makes_more_than_its_share(sample):
    lowered = drawn_split(sample, random.PRNGKey(1)).lower(random.PRNGKey(1)).compile().as_text()
    assert "[1024" in lowered[lowered.index("\n") :] and "[4096" not in lowered


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_other_generators_draw_the_same(impl):
    sample = lambda key: jax.vmap(lambda each: random.normal(each, (3,)))(random.split(key, 8))
    drawn_split(sample, random.key(3, impl=impl))


def test_a_local_choice_of_the_older_threefry_is_kept():
    def sample(key):
        with jax.threefry_partitionable(False):
            older = random.bits(key, (8, 4))
        return jnp.stack([older, random.bits(key, (8, 4))], 1)

    older, newer = np.asarray(drawn_split(sample, random.key(0))(random.key(0))).swapaxes(0, 1)
    assert (older != newer).all()


def test_draws_of_64_bits():
    with jax.enable_x64():
        drawn_split(lambda key: random.uniform(key, SHAPE, np.float64), random.key(0))
