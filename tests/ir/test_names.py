"""Another library's primitive is not taken for JAX's, or for one of ours, because of its name."""

import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import PartitionSpec as P
from support import normal, split_like_one_device

import jaxshard


def reversing(name):
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, lambda ctx, x: mlir.lower_fun(lambda x: [x[::-1]])(ctx, x))
    return lambda x: primitive.bind(x), primitive


@pytest.mark.parametrize("name", ["copy", "neg", "jit", "scan", "map", "psum", "nonbatchable", "real"])
def test_a_namesake_is_left_alone(name):
    plan = split_like_one_device(reversing(name)[0], normal(0, 16, 4), in_shardings=P("x"))
    assert [fallback.name for fallback in plan.fallbacks] == [name]


def test_a_rule_for_a_primitive_does_not_reach_its_namesake():
    (_, ruled), (other, _) = reversing("twin"), reversing("twin")
    jaxshard.rule(ruled)(lambda x: jaxshard.Rule("ab->ab"))
    assert split_like_one_device(other, np.arange(16.0).reshape(8, 2), in_shardings=P("x")).fallbacks
