"""`Table`: what the user puts in the place of an array."""

import numbers
import operator
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard.api.arguments import Tree
from jaxshard.api.placing import to_host
from jaxshard.disk import is_url
from jaxshard.errors import ShardingError
from jaxshard.tables import records, stores
from jaxshard.tables.index import check_range
from jaxshard.tables.records import INIT, Field, FirstRows
from jaxshard.tables.runtime import writers
from jaxshard.tables.runtime.cache import check_fits
from jaxshard.tables.runtime.exclusion import exclusive
from jaxshard.tables.runtime.handle import HASH_HEIGHT, Handle, Statistics
from jaxshard.tables.runtime.sightings import Sightings
from jaxshard.tables.stores.opening import Location, parse
from jaxshard.units import is_whole_number, parse_bytes

_DEFAULT_INIT = jax.nn.initializers.normal(0.01)


class Table:
    """An embedding table whose rows lie in a store, and pass through a cache on the devices.

    Inside `parallelize` it acts as an array that may be looked up, and updated row by row.

    Args:
        dim: the length of a row.
        rows: ids run from 0 to `rows - 1`. With None, any int64 is an id.
        cache_rows: the rows on all devices together, or a size such as "2GiB". Optimizer state is extra.
        store: None for host memory, a folder for LMDB, or one or a list of "valkey://host:port#name".
        init, seed: a JAX initializer, which makes each row on its first use from the seed and the id.
        lazy: allow an optimizer such as Adam, but apply it only to the rows that a step looks up.
        host_cache: the most host memory to use before an LMDB store.
        admit_after: keep a row only from the training step that is the n-th to look it up.
        expire_after: forget a row once this many training steps in a row have not looked it up.
        allow_dirty: take a store that a crashed writer left, with its rows from mixed steps.
    """

    __slots__ = ("_array", "_handle")
    __array_priority__ = 200  # so that `numpy_array * table` comes here

    def __init__(
        self,
        dim: int,
        rows: int | None = None,
        cache_rows: int | str = 1 << 18,
        store: Location = None,
        init: Callable[..., Any] = _DEFAULT_INIT,
        seed: int = 0,
        lazy: bool = False,
        *,
        dtype: Any = jnp.float32,
        host_cache: int | str = "1GiB",
        admit_after: int = 1,
        expire_after: int | None = None,
        allow_dirty: bool = False,
    ) -> None:
        if _is_traced():
            raise ShardingError("A Table cannot be made under jit or eval_shape. Make it outside.")
        if any(is_url(str(option)) for option in (dim, rows, cache_rows, seed, host_cache)):
            raise ShardingError("A URL stands in the place of a number. Pass it by name, as store=...")
        if not jnp.issubdtype(dtype, jnp.floating):
            raise ShardingError(f"dtype is {jnp.dtype(dtype)}. Rows are floats, such as float32 or bfloat16.")
        if not callable(init):
            raise ShardingError(
                f"init is {init!r}. Give an initializer, such as jax.nn.initializers.normal()."
            )
        field = Field((_whole("dim", dim),), jax.dtypes.canonicalize_dtype(jnp.dtype(dtype).name), INIT)
        rows = None if rows is None else _whole("rows", rows, below=HASH_HEIGHT)
        if isinstance(cache_rows, str):
            cache_rows = max(parse_bytes(cache_rows, "cache_rows") // field.nbytes, 1)
        cache_rows = _whole("cache_rows", cache_rows, below=HASH_HEIGHT)
        check_fits(min(cache_rows, rows or cache_rows), field)
        expiry = None if expire_after is None else _whole("expire_after", expire_after)
        sightings = (
            Sightings(admit_after, expiry) if _whole("admit_after", admit_after) > 1 or expiry else None
        )
        first_rows = FirstRows(init, _whole("seed", seed, least=0), field)
        make = lambda backing: Handle(backing, cache_rows, lazy, sightings)
        location, limit = parse(store), parse_bytes(host_cache, "host_cache")
        with exclusive():
            self._handle = writers.open_table(location, rows, first_rows, limit, allow_dirty, make)
        self._array: Any = self._handle.issue(0)

    @classmethod
    def from_array(
        cls,
        array: Any,
        cache_rows: int | str = 1 << 18,
        store: Location = None,
        lazy: bool = False,
        *,
        host_cache: int | str = "1GiB",
    ) -> Table:
        """A dense table with a copy of these rows. They are read piece by piece, so a memory map will do."""
        if not hasattr(array, "dtype") or np.ndim(array) != 2:
            raise ShardingError(
                f"from_array takes an array of shape (rows, dim), not one of {np.shape(array)}."
            )
        rows, dim = array.shape
        if (old := writers.holder(parse(store))) is not None:
            writers.refuse_rows(old)
        table = cls(dim, rows, cache_rows, store, lazy=lazy, dtype=array.dtype, host_cache=host_cache)
        handle, source = table._handle, to_host(array) if isinstance(array, jax.Array) else array

        def chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for first in range(0, rows, stores.SCAN_IDS):
                part = np.asarray(source[first : first + stores.SCAN_IDS], table.dtype)
                yield first + np.arange(len(part)), records.pack([part])

        with exclusive(handle):
            try:
                writers.refuse_rows(handle)
            except ShardingError:
                handle.close("from_array refused this store.")
                raise
            handle.refill({**handle.backing.blank(), "first_row": None}, chunks())
        return wrap(handle, handle.issue(0))

    @property
    def shape(self) -> tuple[int, ...]:
        """A hash table gives a fixed stand-in for its rows, which suits `nn.Embed(*table.shape)`."""
        shape = np.shape(self._array)
        return (self._handle.height, *shape[1:]) if shape[:1] == (self._handle.cache_height,) else shape

    @property
    def dtype(self) -> np.dtype:
        return self._array.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def statistics(self) -> Statistics:
        return self._handle.statistics

    def read(self, ids: Any) -> np.ndarray:
        """The current rows, from whichever tier has them. It inserts nothing. All workers must call it."""
        handle = self._handle
        if _is_traced(self._array, ids):
            raise ShardingError(_NOT_AN_ARRAY)
        ids = to_host(ids)
        if ids.size and ids.dtype.kind not in "iu":
            raise ShardingError(f"Ids are integers of at most 64 bits, but these are {ids.dtype}.")
        flat = ids.astype(np.int64).reshape(-1)
        if handle.rows is not None:
            flat = np.where((flat < 0) & (ids.dtype.kind == "i"), flat + handle.rows, flat)
            check_range(flat, handle.rows, "Table.read")
        distinct, inverse = np.unique(flat, return_inverse=True)
        with exclusive(handle):
            (field,) = handle.fields_of({"This table": self._array}, even_if_donated=True)
            rows = records.contents_of(field, handle.read(distinct))
        return rows[inverse.reshape(ids.shape)]

    def flush(self) -> None:
        """Writes the cached rows to the store, which can then be opened again. Exit and `save` do so too."""
        with exclusive(self._handle):
            self._handle.flush_together()

    def close(self, discard: bool = False) -> None:
        """Flushes, frees the caches, and lets another writer have the store. `discard` skips the flush."""
        with exclusive(self._handle):
            if not self._handle.is_closed:
                if not (discard or self._handle.backing.problem):
                    self._handle.flush_together()
                self._handle.close("This Table is closed. Open its store with a new one.")

    def clear(self) -> None:
        """Deletes every row, here and in the store. Optimizer state must then be made again."""
        with exclusive(self._handle):
            self._handle.refill(self._handle.backing.blank(), ())
            self._array = self._handle.issue(0)

    def __jax_array__(self) -> jax.Array:
        if np.shape(self._array)[:1] != (self._handle.height,):
            raise ShardingError(_NOT_AN_ARRAY)
        return self._array

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise ShardingError(_NOT_AN_ARRAY)

    def __getitem__(self, ids: Any) -> Any:
        if not isinstance(self._array, jax.core.Tracer):
            if isinstance(ids, tuple | slice):
                raise ShardingError(_NOT_AN_ARRAY)
            return self.read(ids)
        if isinstance(ids, np.ndarray | numbers.Integral) and np.asarray(ids).dtype.kind in "iu":
            if (np.asarray(ids).astype(jax.dtypes.canonicalize_dtype(int)) != ids).any():
                raise ShardingError(f"The constant ids {ids} are past int32. Pass them as an argument.")
            # As an array, a constant id is a lookup rather than a slice.
            return self.__jax_array__()[jnp.asarray(ids)[None]][0]
        return self.__jax_array__()[ids]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not isinstance(self._array, jax.core.Tracer):
            raise AttributeError(
                f"A Table has no {name!r} outside parallelize. Get rows with table.read(ids)."
            )
        return getattr(self.__jax_array__(), name)

    def __iter__(self) -> Iterator[Any]:
        raise ShardingError(_NOT_AN_ARRAY)

    def __reduce__(self) -> Any:
        raise ShardingError("A Table cannot be pickled or copied. Use jaxshard.save and jaxshard.restore.")

    def __repr__(self) -> str:
        has_rows = getattr(self._array, "shape", ())[:1] == (self._handle.cache_height,)
        return f"Table({self._handle if has_rows else self._array!r})"


_NOT_AN_ARRAY = (
    "Only some rows of a Table are on the devices, so it acts as an array only as an argument of a function "
    "under jaxshard.parallelize: not under jax.jit, and not when closed over. Elsewhere use table.read(ids)."
)


def wrap(handle: Handle, array: Any) -> Table:
    table = object.__new__(Table)
    table._handle, table._array = handle, array
    return table


def handles_in(tree: Tree) -> dict[int, Handle]:
    """The arrays of `tree` that lie in a Table, by position."""
    within = lambda children, data: [data if isinstance(data, Handle) else x for xs in children for x in xs]
    found = tree.arrays_only(tree.treedef.walk(within, lambda _: [None], range(tree.treedef.num_leaves)))
    return {i: handle for i, handle in enumerate(found) if handle is not None}


def by_handle(handles: dict[int, Handle]) -> dict[Handle, list[int]]:
    return {handle: [i for i in handles if handles[i] is handle] for handle in handles.values()}


def _is_traced(*values: Any) -> bool:
    """Under `jit` even a sum of constants is."""
    return any(isinstance(value, jax.core.Tracer) for value in (*values, jnp.add(0, 0)))


def _whole(name: str, value: Any, least: int = 1, below: int = 2**63) -> int:
    if not is_whole_number(value) or not least <= int(value) < below:
        raise ShardingError(f"{name} is {value!r}. Give a whole number from {least} to {below - 1}.")
    return int(value)


def _forwarded(operation: Callable[..., Any], is_reflected: bool) -> Callable[..., Any]:
    def method(table: Table, *others: Any) -> Any:
        operands = [x.__jax_array__() if isinstance(x, Table) else x for x in (table, *others)]
        result = operation(*(reversed(operands) if is_reflected else operands))
        return wrap(table._handle, result) if result.shape == table.shape else result

    return method


for _operation in ("add", "sub", "mul", "truediv", "pow", "matmul"):
    setattr(Table, f"__r{_operation}__", _forwarded(getattr(operator, _operation), is_reflected=True))
for _operation in ("add", "sub", "mul", "truediv", "pow", "matmul", "neg", "abs", "lt", "le", "gt", "ge"):
    setattr(Table, f"__{_operation}__", _forwarded(getattr(operator, _operation), is_reflected=False))


def _with_keys(table: Table) -> Any:
    """Orbax would save the cache as if it were the table, and the loss would show only on resuming."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    if "orbax.checkpoint" in sys.modules and any(name.startswith("orbax.") for name in callers):
        raise ShardingError(
            "Orbax sees only a Table's cache, not its rows. Use jaxshard.save and jaxshard.restore."
        )
    return [(jax.tree_util.GetAttrKey("cache"), table._array)], table._handle


jax.tree_util.register_pytree_with_keys(
    Table,
    _with_keys,
    lambda handle, arrays: wrap(handle, *arrays),
    lambda table: ([table._array], table._handle),
)
