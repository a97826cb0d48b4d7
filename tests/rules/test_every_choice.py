"""Every choice of every rule gives one device's results. `JAXSHARD_LONG=20` runs them all, for 20 seeds."""

import dataclasses
import zlib

import numpy as np
import pytest
from rules.cases import CASES, Draw
from rules.shards import LONG, check_sites, on_one_device
from support import FREE_LINKS, mesh_of

from jaxshard.cost.hardware import Machine
from jaxshard.ir.layout import Grid
from jaxshard.ir.tracing import to_jaxpr, to_program
from jaxshard.rewrites import simplify
from jaxshard.rules.catalog import Catalog, is_structural

MESHES = [(2, 2), (4,), (3, 2), (2,), (3,), (2, 4), (8,)]
SAMPLE = 10  # choices of one case, in the quick mode
BATCH = 40  # choices in one compiled program


def drawn(case, seed):
    rng = np.random.default_rng([seed, zlib.crc32(case.encode())])
    mesh = mesh_of(*MESHES[rng.integers(len(MESHES) if seed else 3)])
    fn, *args = CASES[case](Draw(rng, mesh.size))
    program = simplify(to_program(to_jaxpr(fn, *args)))[0]
    return rng, mesh, program, args


def choices_of(program, mesh):
    catalog = Catalog(Machine.of(FREE_LINKS, Grid.of(mesh)))
    return list(dict.fromkeys(catalog[op] for op in program.ops if not is_structural(op)))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("seed", range(LONG or 1))
def test_choices_match_one_device(case, seed):
    rng, mesh, program, args = drawn(case, seed)
    offered = choices_of(program, mesh)
    assert not [choices.op.name for choices in offered if choices.rule.is_fallback]
    picks = [(choices, i) for choices in offered for i in range(1, len(choices))]
    if not LONG:
        # Most faults lie in the rules that have an algorithm of their own.
        odds = [4 if choices.rule.run else 1 for choices, _ in picks]
        picks = [picks[i] for i in np.argsort(rng.exponential(size=len(picks)) / odds)[:SAMPLE]]
    assert picks or LONG
    contents = on_one_device(program, args)
    for first in range(0, len(picks), BATCH):
        check_sites([choices.site(i) for choices, i in picks[first : first + BATCH]], contents, mesh, rng)


def test_the_check_sees_padding_that_is_not_masked():
    rng, mesh, args = np.random.default_rng(0), mesh_of(4), [np.arange(7, dtype=np.float32)]
    program = to_program(to_jaxpr(lambda x: x.sum(), *args))
    (choices,) = choices_of(program, mesh)
    careless = dataclasses.replace(choices.rule, run=lambda site, x: site.bind(x))
    site = dataclasses.replace(choices.site(1), rule=careless)
    with pytest.raises(AssertionError, match=r"reduce_sum f32\[7@x\]"):
        check_sites([site], on_one_device(program, args), mesh, rng)
