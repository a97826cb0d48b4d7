import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P
from support import applies, normal, split_like_one_device

fftn, ifftn = jnp.fft.fftn, jnp.fft.ifftn
FILTERS = {
    "lopsided gain": lambda x, y: ifftn(fftn(x) * y).real,
    "complex gain": lambda x, y: ifftn(fftn(x) * jnp.exp(1j * y[0]) + 1j).real,
    "two signals": lambda x, y: ifftn(fftn(x) * fftn(y).conj() / (1 + jnp.abs(fftn(y)))).real,
    "last dimension": lambda x, y: jnp.fft.ifft(jnp.fft.fft(x) * y).real,
    "transforms of two ranks": lambda x, y: ifftn(fftn(x) * jnp.fft.fft(y) + fftn(y[0])).real,
    "a complex signal too": lambda x, y: ifftn(fftn(x) * fftn(x + 1j * y)).real,
    "both parts": lambda x, y: (lambda z: z.real - 2 * z.imag)(ifftn(fftn(x) * y)),
}


@pytest.mark.parametrize("shape", [(6, 8), (5, 7), (2, 3, 2)], ids=str)
@pytest.mark.parametrize("name", FILTERS)
def test_half_a_spectrum_gives_the_same_signal(name, shape):
    assert applies("half spectra", FILTERS[name], normal(0, *shape), normal(1, *shape))


@pytest.mark.parametrize(
    "jumps",
    [
        *(jnp.angle, jnp.sqrt, jnp.log, jnp.log2, jnp.log10, lambda z: z**0.3),
        *(lambda z: jnp.signbit(z.imag), lambda z: jnp.arctan(z.real / z.imag)),
    ],
)
def test_a_branch_cut_sees_the_whole_spectrum(jumps):
    """A negative mean lies on the cut."""
    x = normal(0, 4, 6) - 2
    assert applies("half spectra", lambda x: ifftn(jnp.abs(fftn(x)) * (1 + 2j) * jumps(fftn(x))).real, x)


def test_a_complex_signal_keeps_its_whole_spectrum():
    assert not applies("half spectra", lambda x: ifftn(fftn(x * 1j) * x).real, normal(0, 4, 6))


def test_filtering_a_real_field_moves_half_the_bytes():
    def blur(x):
        return ifftn(fftn(x) / (1 + jnp.fft.fftfreq(64)[:, None, None] ** 2)).real

    x, rows = normal(0, 64, 64, 64), {"in_shardings": P("x"), "out_shardings": P("x"), "hardware": "cpu"}
    real, whole = (split_like_one_device(blur, field, **rows) for field in (x, x + 1j))
    assert real.wire_bytes < 0.55 * whole.wire_bytes
