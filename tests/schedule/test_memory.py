import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P
from models import transformer
from support import mesh_of, normal

import jaxshard


def compiled_peak(step, args):
    sizes = step.lower(*args).compile().memory_analysis()
    return (
        sizes.argument_size_in_bytes
        + sizes.output_size_in_bytes
        + sizes.temp_size_in_bytes
        - sizes.alias_size_in_bytes
    )


@pytest.mark.parametrize("scanned", [False, True])
def test_the_predicted_peak_is_near_the_compiled_programs(scanned):
    fn, args = transformer(128, 2, batch=32, length=64, scanned=scanned)
    step = jaxshard.parallelize(fn, mesh_of(8), donate_argnums=0)
    assert step.plan(*args).peak_bytes == pytest.approx(compiled_peak(step, args), rel=0.25)


def test_a_donated_buffer_counts_once():
    x, options = normal(0, 1024, 64), {"mesh": mesh_of(8), "in_shardings": P("x")}
    peaks = [jaxshard.parallelize(jnp.sin, donate_argnums=d, **options).plan(x).peak_bytes for d in ((), 0)]
    assert peaks == [2 * x.nbytes // 8, x.nbytes // 8]
