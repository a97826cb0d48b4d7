"""Gives each primitive a name that no other primitive has, so that a name may stand for it everywhere."""

import functools
import sys

from jax.extend import core

# The primitives, or names, that `jaxshard.rule` was given. They stay as they are, even if plain JAX inside.
RULED_BY_USERS: set[str] = set()


class ForeignName(str):
    """Of a primitive that is not JAX's. It prints as the primitive's name, but equals only itself."""

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other


@functools.cache
def name_of(primitive: core.Primitive) -> str:
    modules = tuple(name for name in list(sys.modules) if name.startswith("jax."))
    return primitive.name if id(primitive) in _primitives_of(modules) else ForeignName(primitive.name)


@functools.lru_cache(maxsize=4)
def _primitives_of(modules: tuple[str, ...]) -> frozenset[int]:
    members = [*getattr(sys.modules[name], "__dict__", {}).values() for name in modules]
    return frozenset(id(member) for member in members if issubclass(type(member), core.Primitive))
