"""Random programs give one device's results. `JAXSHARD_LONG=20` runs 20 times as many.

To look at a failure: `python -m fuzz SEED --shrink`, from tests/.
"""

import contextlib
import os

import jax
import pytest
from fuzz.drawing import draw
from fuzz.internals import ALTERNATIVES, rewrites_that_apply
from fuzz.worker import Worker

SEEDS = range(300 * (int(os.environ.get("JAXSHARD_LONG", "0")) or 1))
CHUNK = 25


@pytest.fixture(scope="module")
def worker():
    with contextlib.closing(Worker()) as worker:
        yield worker


@pytest.mark.parametrize("start", SEEDS[::CHUNK])
def test_random_programs_give_one_devices_results(worker, start):
    verdicts = {program: worker.verdict_of(program) for program in map(draw, range(start, start + CHUNK))}
    failures = [f"{v.kind}: {program}\n{v.detail}" for program, v in verdicts.items() if v.kind != "same"]
    assert not failures, "\n\n".join(failures)
    assert sum(verdict.is_split for verdict in verdicts.values()) >= CHUNK / 3


def test_every_named_rewrite_is_drawn():
    missing = set(ALTERNATIVES)
    for program in map(draw, range(300)):
        with jax.enable_x64(program.needs_x64):
            missing -= rewrites_that_apply(program.function(), program.arguments())
        if not missing:
            break
    assert not missing
