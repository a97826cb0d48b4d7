"""`parallelize`."""

from collections.abc import Callable, Sequence
from typing import Any, overload

from jax.sharding import AbstractMesh, Mesh

from jaxshard.api.arguments import Binder
from jaxshard.cost.hardware import Hardware
from jaxshard.driver.options import Options
from jaxshard.errors import ShardingError
from jaxshard.tables.step import WithTables


@overload
def parallelize(fn: Callable[..., Any], **options: Any) -> WithTables: ...
@overload
def parallelize(fn: None = None, **options: Any) -> Callable[[Callable[..., Any]], WithTables]: ...
def parallelize(  # type: ignore[misc]
    fn: Callable[..., Any] | None = None,
    mesh: Mesh | AbstractMesh | None = None,
    *,
    in_shardings: Any = None,
    out_shardings: Any = None,
    donate_argnums: int | Sequence[int] = (),
    donate_argnames: str | Sequence[str] = (),
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    memory_limit: float | str | None = None,
    hardware: Hardware | str | None = None,
    exchange_groups: int | None = None,
    plan: Any = None,
    strict: bool = False,
) -> Any:
    """Splits a single-device function over the devices. Without `fn`, gives a decorator.

    Args:
        mesh: default: that of `jax.set_mesh`, the pins or the arguments, else the best over all devices.
        in_shardings, out_shardings: pins, as pytree prefixes of PartitionSpec or NamedSharding; None is free.
        donate_argnums, donate_argnames, static_argnums, static_argnames: as for `jax.jit`.
        memory_limit: bytes, or a size such as "16GiB", on each device. Default: the hardware's memory.
        hardware: a `Hardware`, or a name such as "h100" or "tpu-v5e". Default: from the devices.
        exchange_groups: pairwise exchange around experts. None decides by cost, 1 never, G forces G groups.
        plan: a `Plan` or its file, to use with no search.
        strict: raise where an operation has no rule and would run on whole operands.
    """
    options = Options(
        mesh, in_shardings, out_shardings, memory_limit, hardware, exchange_groups, plan, strict
    )

    def decorate(fn: Callable[..., Any]) -> WithTables:
        if not callable(fn):
            raise ShardingError(f"parallelize takes a function first, not {fn!r}. Give options by keyword.")
        return WithTables(
            fn, Binder(fn, (static_argnums, static_argnames), (donate_argnums, donate_argnames)), options
        )

    return decorate if fn is None else decorate(fn)
