"""Sets plans and compiled programs side by side."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from jax.stages import Compiled, Lowered

from jaxshard import jax_internals
from jaxshard.backend.hlo import traffic_of
from jaxshard.errors import ShardingError
from jaxshard.ir.regions import UNKNOWN_TRIPS
from jaxshard.plan import Plan
from jaxshard.plan.views import page, text
from jaxshard.plan.views.folding import fold_leaves
from jaxshard.plan.views.reading import counted
from jaxshard.units import format_bytes, format_seconds

_MOST_LAYOUTS = 12


@dataclass(frozen=True)
class Cost:
    """Of one call on the busiest device: predicted by a plan, or read from a compiled program."""

    bytes_by_kind: Mapping[str, int]  # received, by `jax.lax` name; pmax and pmin count as psum
    launches: int
    peak_bytes: int
    plan: Plan | None = None
    open_loops: int = 0  # compiled loops whose trips are not known

    @property
    def wire_bytes(self) -> int:
        return sum(self.bytes_by_kind.values())


class Comparison(frozendict[str, Cost]):
    """A `Cost` for each name. It prints as a table."""

    def __repr__(self) -> str:
        rows = text.table([["", *self], *self._figures(), *self._layouts()], "<" + ">" * len(self))
        return "\n".join(line for row in rows + text.table([[n] for n in self._notes()], "<") for line in row)

    def _repr_html_(self) -> str:
        return page.side_by_side(list(self), self._figures() + self._layouts(), self._notes())

    def _figures(self) -> list[list[str]]:
        costs = list(self.values())

        def row(title: str, figures: list[Any], write: Callable[[Any], str]) -> list[str]:
            first = figures[0]
            ratio = lambda figure: f" ({figure / first:,.2f}x)" if first and figure != first else ""
            return [title, *("-" if figure is None else write(figure) + ratio(figure) for figure in figures)]

        seconds = [cost.plan and cost.plan.seconds for cost in costs]
        return [
            ["figures from", *("the plan" if cost.plan else "XLA" for cost in costs)],
            *([row("time", seconds, format_seconds)] if any(seconds) else []),
            row("peak memory", [cost.peak_bytes for cost in costs], format_bytes),
            row("launches", [cost.launches for cost in costs], "{:,}".format),
            row("bytes received", [cost.wire_bytes for cost in costs], format_bytes),
            *(
                [f"by {kind}", *(format_bytes(cost.bytes_by_kind.get(kind, 0)) for cost in costs)]
                for kind in sorted({kind for cost in costs for kind in cost.bytes_by_kind})
            ),
        ]

    def _layouts(self) -> list[list[str]]:
        """The largest arguments that the plans lay out differently."""
        each = [{leaf.path: leaf for leaf in c.plan.arguments} if c.plan else {} for c in self.values()]
        layouts = lambda path: [leaves[path].layout if path in leaves else "-" for leaves in each]
        alike: dict[tuple[str, ...], list[Any]] = {}
        for path, leaf in next(filter(None, each), {}).items():
            if len({*layouts(path)} - {"-"}) > 1:
                alike.setdefault(tuple(layouts(path)), []).append(leaf)
        rows = [(row, cells) for cells, leaves in alike.items() for row in fold_leaves(leaves, mirrors=False)]
        rows.sort(key=lambda entry: -entry[0].bytes)
        table = [[row.path, *cells] for row, cells in rows]
        if (more := len(table) - _MOST_LAYOUTS) > 0:
            table[_MOST_LAYOUTS:] = [[f"and {more} more that differ"] + [""] * len(self)]
        return table

    def _notes(self) -> list[str]:
        return [
            f"{name}: {counted(cost.open_loops, 'loop')} of unknown length, counted as {UNKNOWN_TRIPS} trips."
            for name, cost in self.items()
            if cost.open_loops
        ]


def compare(*candidates: Plan | Lowered | Compiled, **named: Plan | Lowered | Compiled) -> Comparison:
    """The bytes, launches and memory of plans and of programs, such as `jax.jit(fn, ...).lower(*args)`.

    Keywords name the columns; others are called "plan" or "compiled", numbered if there are several.
    Programs are compiled, and nothing is run.
    """
    kinds = ["plan" if isinstance(candidate, Plan) else "compiled" for candidate in candidates]
    columns = {
        f"{kind} {i}" if kinds.count(kind) > 1 or kind in named else kind: candidate
        for i, (kind, candidate) in enumerate(zip(kinds, candidates), 1)
    }
    if not columns and not named:
        raise ShardingError("compare was given nothing. Pass plans, or programs from `.lower(*args)`.")
    return Comparison({name: _cost(name, candidate) for name, candidate in (columns | named).items()})


def _cost(name: str, candidate: Any) -> Cost:
    if isinstance(candidate, Plan):
        sizes: Counter[str] = Counter()
        for each in candidate.collectives:
            sizes["psum" if each.kind in ("pmax", "pmin") else each.kind] += each.bytes * each.count
        return Cost(dict(sizes), candidate.launches, candidate.peak_bytes, candidate)
    if not isinstance(candidate, Lowered | Compiled):
        raise ShardingError(
            f"compare was given a {type(candidate).__name__} as {name!r}. Pass `step.plan(*args)`, "
            "`Plan.load(path)`, or a program such as `jax.jit(fn, in_shardings=...).lower(*args)`."
        )
    try:
        compiled = candidate.compile() if isinstance(candidate, Lowered) else candidate
    except RuntimeError as error:
        if not jax_internals.lacks_devices(error):
            raise
        raise ShardingError(
            f"{name!r} was lowered for a mesh with no devices, so it cannot be compiled. Use a Mesh, or "
            "compare plans."
        ) from error
    traffic = traffic_of(compiled.as_text() or "")
    return Cost(
        dict(traffic.bytes), traffic.launches.total(), compiled_peak(compiled), None, traffic.open_loops
    )


def compiled_peak(compiled: Any) -> int:
    """Arguments, results and temporaries on one device, with donated buffers counted once."""
    sizes = compiled.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
    return held - sizes.alias_size_in_bytes
