"""Primitives that jaxshard does not know: registered, learnt from `vmap`, or left whole."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import PartitionSpec as P
from support import kinds, mesh_of, normal, split_like_one_device

import jaxshard
from jaxshard import Rule

_numbers = itertools.count()


def primitive(fn, vmap=None):
    """Like many in the wild, it checks nothing of its operands. `vmap` is "front" or "anywhere"."""
    made = Primitive(f"third_party_{next(_numbers)}")
    made.def_abstract_eval(lambda x, *_: x)
    mlir.register_lowering(made, lambda *args: mlir.lower_fun(fn, multiple_results=False)(*args))  # opaque
    if vmap == "front":
        batching.primitive_batchers[made] = lambda xs, dims: (
            made.bind(jnp.moveaxis(xs[0], dims[0], 0), *xs[1:]),
            0,
        )
    elif vmap == "anywhere":
        batching.defvectorized(made)
    return made


def split(made, *args, spec, **options):
    specs = (spec, *[P()] * (len(args) - 1))
    fn = lambda *xs: made.bind(*xs)
    return split_like_one_device(
        fn, *args, mesh=mesh_of(4), in_shardings=specs, out_shardings=spec, **options
    )


def test_without_a_rule_it_runs_whole_and_is_listed():
    made = primitive(jax.nn.softmax)
    plan = split(made, normal(0, 8, 4), spec=P("x"))
    (fallback,) = plan.fallbacks
    assert (fallback.name, kinds(plan)) == (made.name, {"all_gather"})
    assert "test_other_libraries.py" in fallback.source and fallback.bytes >= 8 * 4 * 4
    with pytest.raises(
        jaxshard.ShardingError, match=rf"test_other_libraries.py:\d+: {made.name} has no rule"
    ):
        split(made, normal(0, 8, 4), spec=P("x"), strict=True)


def test_a_registered_rule_splits_it():
    made = primitive(lambda x, scale: jax.nn.softmax(x) * scale)
    jaxshard.rule(made)(lambda x, scale: Rule("..._,_->..._"))
    args = normal(0, 8, 4), normal(1, 4)
    assert not split(made, *args, spec=P("x"), strict=True).collectives
    assert split(made, *args, spec=P(None, "x"), strict=True).collectives


def test_a_registered_sum_has_its_padding_zeroed():
    made = primitive(lambda x: jnp.square(x).sum(-1))
    made.def_abstract_eval(lambda x: x.update(shape=x.shape[:-1]))
    jaxshard.rule(made.name)(lambda x: Rule("...k->...", summed="k", flops=1e6))
    plan = split_like_one_device(lambda x: made.bind(jnp.exp(x[:, 1:])), normal(0, 1, 64), strict=True)
    assert "psum" in kinds(plan)


@pytest.mark.parametrize("notation", ["abc->abc", "ab,c->ab", "ab", "aa->aa"])
def test_a_rule_that_does_not_fit_is_refused(notation):
    made = primitive(jnp.sin)
    jaxshard.rule(made)(lambda x: Rule(notation))
    with pytest.raises(jaxshard.ShardingError, match=f"the rule for {made.name} is '{notation}'"):
        split(made, normal(0, 8, 8), spec=P("x"))


def test_batch_dimensions_are_learnt_from_vmap():
    made, args = primitive(lambda x, w: jax.nn.softmax(x) * w, "front"), (normal(0, 8, 4), normal(1, 4))
    assert not split(made, *args, spec=P("x"), strict=True).collectives
    assert split(made, *args, spec=P(None, "x"), strict=True).collectives


@pytest.mark.parametrize("shape", [(8,), (3, 8)])
def test_an_elementwise_primitive_splits_anywhere(shape):
    spec = P(*[None] * (len(shape) - 1), "x")
    assert not split(primitive(jnp.sin, "anywhere"), normal(0, *shape), spec=spec, strict=True).collectives


@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        (lambda x: x / jnp.atleast_1d(x).sum(-1, keepdims=x.ndim > 0), (8,)),
        (lambda x: x - x.mean((-2, -1), keepdims=True), (8, 4)),
    ],
)
def test_the_first_dimension_of_one_problem_is_not_taken_for_a_batch(fn, shape):
    assert split(primitive(fn, "front"), np.exp(normal(0, *shape)), spec=P("x")).fallbacks
