"""Lays out in time the steps that run transfers beside work: pairwise exchanges and rings."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from jaxshard.plan.records import Exchange, Span
from jaxshard.schedule.steps import Blockwise, Step


def exchanges(
    steps: Sequence[tuple[Step, int]], overlaps: bool, place_of: Callable[[Step], str]
) -> tuple[Exchange, ...]:
    counts: Counter[tuple[str, str, tuple[Span, ...]]] = Counter()
    for step, trips in steps:
        if isinstance(step.action, Blockwise):
            counts[place_of(step), step.reason, tuple(_spans(step, step.action, overlaps))] += trips
    return tuple(Exchange(source, reason, count, spans) for (source, reason, spans), count in counts.items())


def _spans(step: Step, blocks: Blockwise, overlaps: bool) -> Iterator[Span]:
    """While a block is worked on, the next one's operands come and the last one's results go."""
    clock, block_seconds = 0.0, step.bodies[0].seconds
    for block, (coming, going) in enumerate(blocks.stages):
        working = block_seconds if 1 <= block <= step.trips else 0.0
        start = clock if overlaps else clock + coming + going
        stage = (
            Span("send", block + 1, clock, coming),
            Span("return", block - 1, clock + coming, going),
            Span("compute", block, start, working),
        )
        yield from (span for span in stage if span.seconds)
        clock = max(start + working, clock + coming + going)
