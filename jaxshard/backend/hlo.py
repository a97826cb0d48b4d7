"""Reads the collectives off the text of a program that XLA has compiled."""

import functools
import math
import re
from collections import Counter
from typing import NamedTuple

from jaxshard.cost.traffic import RECEIVED
from jaxshard.errors import ShardingError
from jaxshard.ir.regions import UNKNOWN_TRIPS

# By the `jax.lax` name. XLA has one opcode for psum, pmax and pmin.
_KINDS = {
    "all-gather": "all_gather",
    "reduce-scatter": "psum_scatter",
    "all-to-all": "all_to_all",
    "ragged-all-to-all": "all_to_all",
    "collective-permute": "ppermute",
    "collective-broadcast": "ppermute",
    "all-reduce": "psum",
}
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(,.*)?$", re.MULTILINE)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,<=]*)\]")
_CALLEES = re.compile(r"\b(?:calls|to_apply|body|condition|\w+_computations?)=(\{[^}]*\}|%[\w.-]+)")
_NAME = re.compile(r"%([\w.-]+)")


class Traffic(NamedTuple):
    """Of one device in one call, by kind of collective."""

    bytes: Counter[str]
    launches: Counter[str]
    open_loops: int  # loops with collectives in them whose trips XLA does not know


def traffic_of(text: str) -> Traffic:
    """Counts as a plan does: bytes received on a ring, every trip of a loop, and the costliest branch."""
    computations = {name: (is_entry, body) for is_entry, name, body in _COMPUTATION.findall(text)}
    entry = next((name for name, (is_entry, _) in computations.items() if is_entry), None)
    if entry is None:
        raise ShardingError(f"The compiled program's text is not HLO that can be read: {text[:60]!r}.")
    devices = math.prod(
        map(int, re.findall(r"\b(?:num_partitions|replica_count)=(\d+)", text.split("\n")[0]))
    )

    @functools.cache
    def total(name: str) -> Traffic:
        sizes, launches, open_loops = Counter[str](), Counter[str](), 0
        instructions = _INSTRUCTION.findall(computations[name][1])
        shapes = {result: shape for result, shape, *_ in instructions}
        for _, _, opcode, operands, attributes in instructions:
            if kind := _KINDS.get(opcode.removesuffix("-start")):
                sent = _NAME.findall(operands)[: 1 if opcode.startswith("ragged") else None]
                size = sum(_bytes(shapes[operand]) for operand in sent)
                sizes[kind] += round(size * RECEIVED[kind](_group_size(attributes, devices)))
                launches[kind] += 1
            elif not opcode.endswith(("-update", "-done")):
                attributes_only = re.sub(r'"(?:[^"\\]|\\.)*"', "", attributes)
                called = list(map(total, _NAME.findall(" ".join(_CALLEES.findall(attributes_only)))))
                if opcode == "conditional":
                    called = [max(called, key=lambda branch: branch.bytes.total())]
                known = re.search(r'"known_trip_count":\{(?:"n":"(\d+)")?', attributes)
                trips = 1 if opcode != "while" else int(known[1] or 0) if known else UNKNOWN_TRIPS
                for part in called:
                    sizes.update({kind: size * trips for kind, size in part.bytes.items()})
                    launches.update({kind: count * trips for kind, count in part.launches.items()})
                    open_loops += part.open_loops
                open_loops += opcode == "while" and not known and any(part.launches for part in called)
        return Traffic(sizes, launches, open_loops)

    return total(entry)


def _bytes(shape: str) -> int:
    return sum(
        -(-int(bits or 8) * math.prod(map(int, re.findall(r"\d+", dims))) // 8)
        for bits, dims in _ARRAY.findall(shape)
    )


def _group_size(attributes: str, devices: int) -> int:
    """XLA writes groups as lists, as the shape of an array of them, or as axes of a mesh."""
    _, _, groups = attributes.partition("replica_groups=")
    if not groups or groups.startswith("{}"):
        return devices
    if listed := re.match(r"\{\{([\d, ]+)\}", groups):
        return listed[1].count(",") + 1
    if shaped := re.match(r"\[\d+,(\d+)\]<=", groups):
        return int(shaped[1])
    if meshed := re.match(r"mesh\[(.*?)\].*? \{(.*?)\}", groups):
        sizes = dict(re.findall(r"'(.*?)'=(\d+)", meshed[1]))
        axes = re.findall(r"'(.*?)'(?::\(\d+\)(\d+))?", meshed[2])  # a part of an axis is 'name':(before)size
        return math.prod(int(part or sizes[name]) for name, part in axes)
    raise ShardingError(
        f"This version of XLA writes a collective's groups as {groups[:60]!r}, which cannot be read. "
        "Upgrade jaxshard."
    )
