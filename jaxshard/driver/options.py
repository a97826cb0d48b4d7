"""The decorator's options, checked when it is applied."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

from jaxshard.cost import hardware as chips
from jaxshard.cost.hardware import Hardware
from jaxshard.driver.pins import each_pin
from jaxshard.errors import ShardingError
from jaxshard.ir.layout import Grid
from jaxshard.plan import Plan
from jaxshard.units import parse_bytes


@dataclass
class Options:
    mesh: Any = None
    in_shardings: Any = None
    out_shardings: Any = None
    memory_limit: Any = None
    hardware: Hardware | str | None = None
    exchange_groups: int | None = None
    plan: Any = None
    strict: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.mesh, Mesh | AbstractMesh | None):
            raise ShardingError(f"mesh is {self.mesh!r}. Give a Mesh, an AbstractMesh or None.")
        if not isinstance(self.hardware, Hardware | None):
            chips.profile(str(self.hardware), Grid((), ()))
        if self.memory_limit is not None:
            self.memory_limit = parse_bytes(self.memory_limit, "memory_limit")
        groups = self.exchange_groups
        if groups is not None and (isinstance(groups, bool) or not isinstance(groups, int) or groups < 1):
            raise ShardingError(f"exchange_groups is {groups!r}. Give a whole number from 1 up, or None.")
        if isinstance(self.plan, str | os.PathLike):
            self.plan = Plan.load(self.plan)
        if not isinstance(self.plan, Plan | None):
            shown = self.plan if isinstance(self.plan, int) else f"a {type(self.plan).__name__}"  # no URL
            raise ShardingError(f"plan is {shown}. Give a Plan, or the path of a saved one.")
        if isinstance(self.in_shardings, list):
            self.in_shardings = tuple(self.in_shardings)
        self.pins = each_pin("in_shardings", self.in_shardings)
        self.pins += each_pin("out_shardings", self.out_shardings)

    @property
    def has_links_by_axis(self) -> bool:
        given = self.hardware
        return isinstance(given, Hardware) and any(
            isinstance(figure, Mapping) for figure in (given.link_bandwidth, given.link_latency)
        )

    @property
    def platform(self) -> str:
        """To lower for, where the mesh has no devices to tell it."""
        name = self.hardware.lower() if isinstance(self.hardware, str) else jax.default_backend()
        return "tpu" if name.startswith("tpu") else "cpu" if name == "cpu" else "cuda"

    def limit_for(self, mesh: Any) -> int | None:
        return self.memory_limit or self.hardware_for(mesh).memory

    def hardware_for(self, mesh: Any) -> Hardware:
        if isinstance(self.hardware, Hardware):
            return self.hardware
        if self.hardware is not None:
            return chips.profile(self.hardware, Grid.of(mesh))
        if self.plan is not None:
            return self.plan.hardware
        devices = (mesh.local_devices or mesh.devices.flat) if isinstance(mesh, Mesh) else jax.local_devices()
        return chips.of_device(devices[0], Grid.of(mesh))
