import itertools

import numpy as np
import pytest

from jaxshard.collectives.routes import route
from jaxshard.cost.hardware import PROFILES, Machine
from jaxshard.ir.layout import PENDING, Grid, Layout
from jaxshard.search.prices import Prices


@pytest.mark.parametrize(("sizes", "tolerance"), [((8,), 1e-9), ((4, 2), 0.1)])
def test_the_closed_form_is_near_the_routes_that_run(sizes, tolerance):
    grid, shape = Grid(tuple("ab"[: len(sizes)]), sizes), (1024, 1024, 64)
    machine = Machine.of(PROFILES["h100"], grid)
    sources = np.array(list(itertools.product(range(PENDING, 3), repeat=len(sizes))), np.int8)
    targets = sources[(sources != PENDING).all(1)]
    priced, _ = Prices(machine).resharding(sources, targets, 4 * np.prod(shape))
    layouts = lambda states: [Layout.from_states(row, 3, grid) for row in states]
    real = np.array(
        [[route(shape, 4, a, b, machine).seconds for b in layouts(targets)] for a in layouts(sources)]
    )
    assert np.abs(priced - real).sum() <= tolerance * real.sum()
