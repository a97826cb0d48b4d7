"""What a rule is, and the table that holds them."""

import enum
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jax.extend.core import Primitive

from jaxshard.errors import ShardingError
from jaxshard.ir.layout import PENDING, WHOLE
from jaxshard.ir.names import RULED_BY_USERS, name_of
from jaxshard.ir.program import Op, Value
from jaxshard.ir.traits import NO_TRAITS, TRAITS, Trait

# A name for each dimension of one operand or result. None marks one that stays whole.
Factors = Sequence[Hashable]


class Work(enum.Enum):
    """How XLA treats an operation, which decides its time and whether its result takes memory."""

    VIEW = "moves no data of its own"
    FUSED = "runs inside its neighbours' loops"
    REDUCTION = "takes fused operands, and stores its result"
    UPDATE = "writes into its first operand"
    OFFLOAD = "copies between a device and its host"
    KERNEL = "reads stored operands, and stores its results"


class Way(NamedTuple):
    """One way to use one mesh axis: the state of each operand and result along it."""

    states: tuple[int, ...]
    factor: Hashable = None
    exchanges: bool = False


@dataclass(frozen=True)
class Rule:
    """The ways to split an operation, in the manner of an einsum: `Rule("mk,kn->mn", summed="k")`.

    Dimensions with the same name split together, and an operand without the name is whole. A name that
    some result lacks stays whole, unless it is `summed` or `exchanged`. A dimension of size 1 never
    splits, which lets operands broadcast. `...` stands for leading dimensions and `_` for a whole one.
    """

    notation: str | tuple[Sequence[Factors], Sequence[Factors]]
    summed: Collection[Hashable] = ()  # splitting these leaves a pending sum; their padding is zeroed
    whole: Collection[Hashable] = ()
    even: Collection[Hashable] = ()  # these split only where the size divides, so that there is no padding
    exchanged: Collection[Hashable] = ()  # `run` communicates when these split; its cost is traced
    fits: Mapping[Hashable, Callable[[int], bool]] = field(default_factory=dict)  # by number of parts
    # For a minor factor of a dimension: the major ones that earlier axes must split, each in so many parts.
    follows: Mapping[Hashable, Mapping[Hashable, int]] = field(default_factory=dict)
    linear: Collection[int] = ()  # the operands that may all be pending, and leave the results pending
    accumulator: int | None = None  # the operand that a pending result includes, and so must be pending
    others: Sequence[Way] = ()  # ways that the notation cannot express
    flops: float = 0
    scratch_bytes: float = 0  # memory traffic beyond the operands and results, shared out as the flops are
    repeats: Mapping[Hashable, float] = field(default_factory=dict)  # splitting these multiplies the work
    unshared: Collection[Hashable] = ()  # splitting these leaves every device all of the flops
    work: Work = Work.KERNEL
    touches: Sequence[int] | None = None  # which of the operands and results are read or written in full
    run: Callable[..., Sequence[Any]] | None = None  # (site, *shards) -> shards; default: `site.bind`
    always_exchanges: bool = False  # `run` communicates even when nothing is split
    is_fallback: bool = False

    def __post_init__(self) -> None:
        # Names are found by hash: `==` between a NumPy integer and a tuple gives an array.
        for names in ("summed", "whole", "even", "exchanged", "unshared"):
            object.__setattr__(self, names, frozenset(getattr(self, names)))

    def ways(self, op: Op) -> list[Way]:
        """The first way keeps everything whole."""
        values, operands = op.inputs + op.outputs, len(op.inputs)
        ways = [Way((WHOLE,) * len(values))]
        if any(value.size == 0 for value in op.outputs):
            return ways
        factors = self._factors(op)
        # An empty operand with no named dimension only holds a place.
        if any(value.size == 0 and set(names) != {None} for names, value in zip(factors, values)):
            return ways
        named = [_dims_by_name(names, value) for names, value in zip(factors, values)]
        for name in dict.fromkeys(name for found in named for name in found):
            if name is None or name in self.whole:
                continue
            states = [found.get(name, WHOLE) for found in named]
            if name in self.summed:
                pending = [i for i in range(operands, len(values)) if states[i] == WHOLE]
                for i in pending + ([] if self.accumulator is None else [self.accumulator]):
                    states[i] = PENDING
            elif WHOLE in states[operands:] and name not in self.exchanged:
                continue
            ways.append(Way(tuple(states), name, name in self.exchanged))
        if self.linear:
            parts = (PENDING if i in self.linear or i >= operands else WHOLE for i in range(len(values)))
            ways.append(Way(tuple(parts)))
        return [way for way in [*ways, *self.others] if _suits_dtypes(way, values)]

    def _factors(self, op: Op) -> list[Factors]:
        values = op.inputs + op.outputs
        if isinstance(self.notation, str):
            terms = self.notation.replace(" ", "").replace("->", "," if op.inputs else "").split(",")
            factors = [_parse(term, value) for term, value in zip(terms, values)] + terms[len(values) :]
        else:
            factors = [*self.notation[0], *self.notation[1]]
        if [len(names) for names in factors] != [value.ndim for value in values]:
            raise ShardingError(
                f"{op.source}: the rule for {op.name} is {self.notation!r}, which does not fit "
                f"{list(op.inputs)} -> {list(op.outputs)}. Name each dimension of each operand and result."
            )
        for names in ([name for name in names if name is not None] for names in factors):
            if len(set(names)) < len(names):
                raise ShardingError(
                    f"{op.source}: the rule for {op.name} is {self.notation!r}, which gives two dimensions "
                    "of one array the same name. Write `_` for those that stay whole."
                )
        return factors


def _parse(term: str, value: Value) -> Factors:
    named = [None if letter == "_" else letter for letter in term.removeprefix("...")]
    return [*range(len(named) - value.ndim, 0), *named] if term.startswith("...") else named


def _dims_by_name(names: Factors, value: Value) -> dict[Hashable, int]:
    return {name: dim for dim, name in enumerate(names) if value.shape[dim] > 1}


def can_be_pending(value: Value) -> bool:
    """Parts of a float16 sum could overflow where the sum does not, so those are taken in float32."""
    return (
        not value.on_host
        and str(value.dtype).startswith(("float32", "float64", "bfloat16", "complex", "int", "uint"))
        and not (str(value.dtype).endswith(("int2", "int4")))
    )


def _suits_dtypes(way: Way, values: Sequence[Value]) -> bool:
    if way.exchanges and any(str(value.dtype).startswith("key") for value in values):
        return False
    return all(state != PENDING or can_be_pending(value) for state, value in zip(way.states, values))


RULES: dict[str, Callable[[Op], Rule | None]] = {}
USERS_RULES: dict[str, Callable[[Op], Rule | None]] = {}


def builtin[Maker: Callable[..., Rule | None]](
    *names: str, traits: Trait | Callable[[Op], Trait] = NO_TRAITS
) -> Callable[[Maker], Maker]:
    """Registers `maker(op, **params)` and the traits of these operations, which are JAX's or our own."""

    def register(maker: Maker) -> Maker:
        RULES.update(dict.fromkeys(names, lambda op: maker(op, **op.params)))
        TRAITS.update(dict.fromkeys(names, traits))
        return maker

    return register


def rule[Maker: Callable[..., Rule | None]](primitive: Any) -> Callable[[Maker], Maker]:
    """Registers `maker(*operands, **params) -> Rule` for a primitive, given as itself or by name.

    A name may also be the target of a `jax.ffi.ffi_call`, whose attributes are then the parameters.
    Each operand has a `shape`, `ndim` and `dtype`. A maker that returns None leaves that use whole.
    """
    if not isinstance(primitive, str | Primitive):
        raise ShardingError(f"jaxshard.rule takes a primitive or its name, not {primitive!r}.")
    name = primitive if isinstance(primitive, str) else name_of(primitive)
    if name in ("pallas_call", "mpmd_map"):
        raise ShardingError(
            f"{name} takes no rule: its grid has the whole shapes built in, so it would overrun a shard. "
            "jaxshard splits a kernel itself where it can show that to be right. For one that stays whole, "
            "use jax.experimental.custom_partitioning, and build the kernel from the shapes of the shards."
        )

    def register(maker: Maker) -> Maker:
        RULED_BY_USERS.add(name)
        USERS_RULES[name] = lambda op: maker(*op.inputs, **op.params)
        return maker

    return register


def dims(value: Value, whole: Collection[int] = ()) -> list[Hashable]:
    """Each dimension named by its number, except those that stay whole."""
    return [None if dim in whole else dim for dim in range(value.ndim)]


def all_whole(op: Op, **options: Any) -> Rule:
    unnamed = lambda values: [[None] * value.ndim for value in values]
    return Rule((unnamed(op.inputs), unnamed(op.outputs)), **options)
