"""Takes a call's arguments apart into arrays and a hashable rest, and puts them together again."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxshard.errors import ShardingError

ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, bool, int, float, complex)


@dataclass(frozen=True)
class Tree:
    """A pytree without its arrays. Other leaves, such as an Equinox module's functions, are part of it."""

    treedef: Any
    others: tuple[tuple[int, Any], ...]

    @staticmethod
    def of(tree: Any) -> tuple[list[Any], Tree]:
        leaves, treedef = jax.tree.flatten(tree)
        others = tuple((i, leaf) for i, leaf in enumerate(leaves) if not is_array(leaf))
        return [leaf for leaf in leaves if is_array(leaf)] if others else leaves, Tree(treedef, others)

    def fill(self, arrays: Iterable[Any], keep_others: bool = True) -> Any:
        leaves = list(arrays)
        for position, leaf in self.others:
            leaves.insert(position, leaf if keep_others else None)
        return self.treedef.unflatten(leaves)

    def arrays_only(self, leaves: Sequence[Any]) -> list[Any]:
        """Of one entry for each leaf, those of the arrays."""
        skipped = dict(self.others)
        return [leaf for i, leaf in enumerate(leaves) if i not in skipped]

    def key_paths(self) -> list[tuple[Any, ...]]:
        stand_in = self.treedef.unflatten(range(self.treedef.num_leaves))
        return self.arrays_only([path for path, _ in jax.tree.leaves_with_path(stand_in)])


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, ARRAYS) or hasattr(leaf, "__jax_array__") or isinstance(leaf, jax.core.Tracer)


@dataclass(frozen=True)
class Structure:
    """Everything about a call but its arrays."""

    tree: Tree  # of the dynamic arguments: those with a position, then a dict of any that have none
    has_keywords: bool
    statics: tuple[tuple[int | str, type, Any], ...]
    names: tuple[str, ...] = field(compare=False)  # of the dynamic arguments that have a position
    donated: frozenset[int | str] = field(compare=False)  # among the dynamic arguments

    def arguments(self, dynamic: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """What to call the function with."""
        args = list(dynamic)
        kwargs = dict(args.pop()) if self.has_keywords else {}
        for key, _, value in self.statics:
            if isinstance(key, int):
                args.insert(key, value)
            else:
                kwargs[key] = value
        return args, kwargs

    def paths(self) -> list[str]:
        def name(first: Any, *rest: Any) -> str:
            if first.idx < len(self.names):
                return self.names[first.idx] + jax.tree_util.keystr(rest)
            return rest[0].key + jax.tree_util.keystr(rest[1:])

        return [name(*path) for path in self.tree.key_paths()]

    def donated_arrays(self) -> frozenset[int]:
        owner = lambda path: path[0].idx if path[0].idx < len(self.names) else path[1].key
        return frozenset(i for i, path in enumerate(self.tree.key_paths()) if owner(path) in self.donated)


class Binder:
    """Binds keywords to positions, and sets the static arguments aside."""

    def __init__(self, fn: Callable[..., Any], static: tuple[Any, Any], donated: tuple[Any, Any]) -> None:
        try:
            self.signature = inspect.signature(fn, follow_wrapped=not isinstance(fn, type))
        except ValueError:
            self.signature = inspect.signature(lambda *args, **kwargs: None)
        parameters = self.signature.parameters.values()
        self.positional = [
            p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        self.rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), None)
        self.takes_any_name = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.static, self.donated = self._selected("static", *static), self._selected("donate", *donated)
        if both := self.static & self.donated:
            raise ShardingError(
                f"The arguments {sorted(both, key=str)} are both static and donated. Choose one."
            )

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], Structure]:
        if kwargs:
            bound = self.signature.bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        is_among = lambda chosen, key: key in chosen or (isinstance(key, int) and key - len(args) in chosen)
        statics, positional, keywords, names, donated = [], [], {}, [], set()  # type: ignore[var-annotated]
        for key, value in [*enumerate(args), *sorted(kwargs.items())]:
            if is_among(self.static, key):
                statics.append((key, type(value), value))
                continue
            if is_among(self.donated, key):
                donated.add(len(positional) if isinstance(key, int) else key)
            if isinstance(key, int):
                positional.append(value)
                names.append(self._name(key))
            else:
                keywords[key] = value
        arrays, tree = Tree.of((*positional, keywords) if keywords else tuple(positional))
        for key, value in [
            *((key, value) for key, _, value in statics),
            *((None, leaf) for _, leaf in tree.others),
        ]:
            try:
                hash(value)
            except TypeError:
                what = (
                    f"The static argument {self._name(key)}" if key is not None else "A leaf of the arguments"
                )
                raise ShardingError(
                    f"{what} is a {type(value).__name__}, which is not hashable. Static values must be; "
                    "pass data as NumPy or JAX arrays, and not as static."
                ) from None
        return arrays, Structure(tree, bool(keywords), tuple(statics), tuple(names), frozenset(donated))

    def _name(self, key: int | str) -> str:
        if isinstance(key, str):
            return key
        return (
            self.positional[key]
            if key < len(self.positional)
            else f"{self.rest}[{key - len(self.positional)}]"
        )

    def _selected(self, option: str, numbers: Any, names: Any) -> frozenset[int | str]:
        """Both the position and the name of each chosen argument."""
        numbers = [numbers] if isinstance(numbers, int) else list(numbers or ())
        names = [names] if isinstance(names, str) else list(names or ())
        count = len(self.positional)
        unknown = [n for n in numbers if not isinstance(n, int) or not (self.rest or -count <= n < count)]
        unknown += [n for n in names if n not in self.signature.parameters and not self.takes_any_name]
        if unknown:
            raise ShardingError(
                f"{option}_argnums or {option}_argnames has {unknown}, but the function's parameters are "
                f"{list(self.signature.parameters)}."
            )
        numbers += [self.positional.index(name) for name in names if name in self.positional]
        return frozenset([*numbers, *names, *(self.positional[n] for n in numbers if 0 <= n < count)])


def struct_of(array: Any) -> jax.ShapeDtypeStruct:
    """Shape and dtype alone: a mesh must not leak into the trace."""
    aval = jax.typeof(array)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
