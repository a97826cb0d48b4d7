"""Filters a real signal on half of its spectrum, which halves the work and what the devices exchange.

For any Y, `ifft(Y).real` is `irfft` of (Y[k] + conj(Y[-k])) / 2. If Y is computed element by element from
the spectra of real signals, both terms follow from their `rfft`s, since for those X[-k] is conj(X[k]).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxshard.ir.builder import Builder
from jaxshard.ir.program import Op, Value
from jaxshard.ir.source import Source
from jaxshard.ir.tracing import inline
from jaxshard.ir.traits import Trait
from jaxshard.rewrites.by_cost.reindexing import Reindexer
from jaxshard.rewrites.by_cost.separated_transforms import is_one_long_signal


class _Frequencies(NamedTuple):
    """The first `count` of 0, 1, 2, ..., or of 0, -1, -2, ..."""

    count: int  # type: ignore[assignment]
    is_negated: bool


def halve_spectrum(builder: Builder, op: Op) -> Sequence[Value] | None:
    inverse = builder.made_by(op.inputs[0], "fft")
    if inverse is None or inverse.params["fft_type"] != lax.FftType.IFFT:
        return None
    (spectrum,), lengths = inverse.inputs, tuple(inverse.params["fft_lengths"])
    # A long signal is transformed as a complex matrix, whether it is real or not.
    if not spectrum.size or min(lengths, default=0) < 2 or is_one_long_signal(inverse):
        return None
    halves, counts = _Halves(builder, inverse.source), (*lengths[:-1], lengths[-1] // 2 + 1)
    batch = (None,) * (spectrum.ndim - len(lengths))
    terms = [halves(spectrum, (*batch, *(_Frequencies(n, sign) for n in counts))) for sign in (False, True)]
    if not halves.has_real_signal:
        return None
    real = lambda ahead, behind: lax.fft((ahead + behind.conj()) * 0.5, lax.FftType.IRFFT, lengths)
    return inline(builder, inverse.source, real, *terms)


class _Halves(Reindexer[_Frequencies]):
    def __init__(self, builder: Builder, source: Source) -> None:
        super().__init__(builder, source)
        self.has_real_signal = False
        self._conjugated: set[Value] = set()  # made from a spectrum, by operations that keep signs
        for op in builder.ops:
            if op.name == "fft" or not (self._conjugated.isdisjoint(op.inputs) or _drops_signs(op)):
                self._conjugated.update(op.outputs)

    def size(self, change: _Frequencies) -> int:
        return change.count

    def is_leaf(self, value: Value, changes: tuple[_Frequencies | None, ...]) -> bool:
        """Conjugation changes the signs of zeros, so whatever may see those takes the whole spectrum."""
        op = self.builder.producers[value]
        is_blind = op.traits & (Trait.NO_BRANCH_CUT | Trait.REARRANGES)
        seen = op.inputs[1:] if op.name == "div" else op.inputs  # a dividend of zero gives zero
        return not is_blind and not self._conjugated.isdisjoint(seen)

    def at_leaf(self, value: Value, changes: tuple[_Frequencies | None, ...]) -> Value:
        if found := self._of_real_signal(value, changes):
            self.has_real_signal = True
            return found

        def taken(x: Any) -> Any:
            for dim, change in reversed(list(enumerate(changes))):
                if change is not None and change.is_negated:
                    rest = lax.slice_in_dim(x, x.shape[dim] - change.count + 1, None, axis=dim)
                    x = lax.concatenate([lax.slice_in_dim(x, 0, 1, axis=dim), jnp.flip(rest, dim)], dim)
                elif change is not None and change.count < x.shape[dim]:
                    x = lax.slice_in_dim(x, 0, change.count, axis=dim)
            return x

        return inline(self.builder, self.source, taken, value)[0]

    def _of_real_signal(self, value: Value, changes: tuple[Any, ...]) -> Value | None:
        forward = self.builder.made_by(value, "fft")
        if forward is None or forward.params["fft_type"] != lax.FftType.FFT:
            return None
        lengths = tuple(forward.params["fft_lengths"])
        cast = self.builder.made_by(forward.inputs[0], "convert_element_type")
        is_batch = [dim < value.ndim - len(lengths) for dim in range(value.ndim)]
        is_halved = self.shape(value, changes) == (*value.shape[:-1], value.shape[-1] // 2 + 1)
        is_same_transform = is_halved and [change is None for change in changes] == is_batch
        if cast is None or jnp.issubdtype(cast.inputs[0].dtype, jnp.complexfloating) or not is_same_transform:
            return None

        def half(x: Any) -> Any:
            found = lax.fft(x.astype(jnp.finfo(value.dtype).dtype), lax.FftType.RFFT, lengths)
            return found.conj() if changes[-1].is_negated else found

        return inline(self.builder, forward.source, half, cast.inputs[0])[0]


def _drops_signs(op: Op) -> bool:
    return op.has(Trait.EVEN) and jnp.issubdtype(op.outputs[0].dtype, jnp.floating)
