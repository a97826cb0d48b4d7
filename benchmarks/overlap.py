"""How much of a mixture of experts' traffic XLA schedules beside the experts' products, on eight H100s.

Run `python benchmarks/overlap.py` with `jax[cuda13]` 0.12 installed. It only compiles, so it needs no GPU,
and it gives no times. A transfer counts as hidden if an expert's product lies between its start and its end.
"""

import argparse
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxshard

DEVICES, LAYERS, SEQUENCES, TOKENS = 8, 2, 32, 4096
EXPERTS, WIDTH, HIDDEN, CAPACITY = 8, 4096, 14336, 640

# What XLA would otherwise ask of an attached H100 SXM.
TARGET = """
platform_name: "CUDA"
device_description_str: "H100 SXM"
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  device_memory_size: 80000000000
  memory_bandwidth: 3350000000000
  l2_cache_size: 50000000
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}
"""


def forward(layers, x):
    for layer in layers:
        gates = jax.nn.softmax(x @ layer["router"])
        chosen = jax.nn.one_hot(gates.argmax(-1), EXPERTS, dtype=jnp.int32)
        slots = jax.nn.one_hot(chosen * jnp.cumsum(chosen, 1) - 1, CAPACITY, dtype=x.dtype)
        inbox = jnp.einsum("bsec,bsd->ebcd", slots, x)
        hidden = jax.nn.gelu(jnp.einsum("ebcd,edf->ebcf", inbox, layer["up"]))
        outbox = jnp.einsum("ebcf,efd->ebcd", hidden, layer["down"])
        x = x + jnp.einsum("bsec,ebcd->bsd", slots * gates[..., None], outbox)
    return x


def training(layers, x):
    gradients = jax.grad(lambda layers: jnp.mean(forward(layers, x).astype(jnp.float32) ** 2))(layers)
    return jax.tree.map(lambda weight, gradient: weight - 0.01 * gradient, layers, gradients)


INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)")
IS_PRODUCT = re.compile(r"__cublas|gemm|triton")


def exchanged_bytes(hlo):
    """Bytes that one device receives beside an expert's product, and in all."""
    shapes, in_flight, hidden, total = {}, {}, 0, 0
    for line in hlo[hlo.index("\nENTRY ") :].splitlines():
        if not (match := INSTRUCTION.match(line)):
            continue
        name, shapes[name], operation, listed, attributes = match[1], *match.groups()[1:]
        operands = re.findall(r"%([\w.-]+)", listed)
        label = f"{operation} {name}".replace("_", "-")
        if operation.endswith("-done"):
            count, is_hidden = in_flight.pop(operands[0], (0, False))
            hidden += count * is_hidden
        elif re.search("all-to-all|collective-permute", label) and operation != "get-tuple-element":
            count = sum(map(size_of, (shapes[operand] for operand in operands)))
            count *= (DEVICES - 1) / DEVICES if "all-to-all" in label else 1
            total += count
            if operation.endswith("-start") and '"is_sync":true' not in attributes:
                in_flight[name] = count, False
        elif operation in ("custom-call", "fusion") and IS_PRODUCT.search(name + attributes):
            is_expert = any(re.search(rf"\b{HIDDEN}\b", shapes[operand]) for operand in operands)
            in_flight = {start: (count, was or is_expert) for start, (count, was) in in_flight.items()}
    return hidden, total


def size_of(shape):
    bits, sizes = re.match(r"\D+(\d+)\[([\d,]*)\]", shape).groups()
    return int(bits) // 8 * math.prod(map(int, sizes.split(",")))


def compiled(fn, groups, mesh):
    array = lambda *shape: jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    layer = {
        "router": array(WIDTH, EXPERTS),
        "up": array(EXPERTS, WIDTH, HIDDEN),
        "down": array(EXPERTS, HIDDEN, WIDTH),
    }
    # Two layers would fit on every device. A whole model would not, so the experts are pinned apart.
    pins = [{"router": P(), "up": P("x"), "down": P("x")}] * LAYERS, P("x")
    step = jaxshard.parallelize(fn, mesh=mesh, in_shardings=pins, exchange_groups=groups)
    return step.lower([layer] * LAYERS, array(SEQUENCES, TOKENS, WIDTH)).compile()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--groups", type=int, nargs="+", default=[1, 2, 4, 8], help="1 is the plain all-to-all"
    )
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    topology = topologies.get_topology_desc(platform="cuda", target_config=TARGET, topology=f"1x1x{DEVICES}")
    mesh = Mesh(np.array(topology.devices), ("x",))
    print(f"{'':10} {'groups':>6} {'exchanged':>12} {'hidden':>7} {'temporaries':>12}")
    for name, fn in {"inference": forward, "training": training}.items():
        for groups in options.groups:
            program = compiled(fn, groups, mesh)
            hidden, total = exchanged_bytes(program.as_text())
            held = program.memory_analysis().temp_size_in_bytes
            print(
                f"{name:10} {groups:6} {total / 2**20:8.0f} MiB {hidden / total:7.0%} {held / 2**20:8.0f} MiB"
            )


if __name__ == "__main__":
    main()
