"""Makes a failing program smaller, for as long as it fails in the same way."""

import copy

from fuzz.programs import Nested


def shrink(program, fails):
    while smaller := next(filter(fails, _simpler(program)), None):
        program = smaller
    return program


def _simpler(program):
    for block in _shorter(program.block):
        yield copy.replace(program, block=block)
    plainest = {"ending": "x", "cast": None, "mesh": (2,), "shape": (4, 4), "is_optimized": False}
    for field, value in plainest.items():
        if getattr(program, field) != value:
            yield copy.replace(program, **{field: value})


def _shorter(block):
    for i, step in enumerate(block):
        replacements = [()]
        if isinstance(step, Nested):
            replacements += [step.block, *((step._replace(block=inner),) for inner in _shorter(step.block))]
        for replacement in replacements:
            yield (*block[:i], *replacement, *block[i + 1 :])
