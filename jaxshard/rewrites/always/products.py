"""Turns the transpose of a matrix product into the product the other way round, which needs no copy.

JAX's gradient of every weight matrix has this form, and XLA would transpose it after the fact.
"""

import dataclasses
from collections import Counter
from typing import Any

from jaxshard.ir.program import Op, Program
from jaxshard.rewrites.rewriting import with_replaced


def swap_transposed_products(program: Program) -> Program:
    products = {op.outputs[0]: op for op in program.ops if op.name == "dot_general"}
    reads = Counter(value for op in program.ops for value in op.inputs if value in products)
    reads.update(program.outputs)
    replaced: dict[Op, Op | None] = {}
    for op in program.ops:
        product = products.get(op.inputs[0]) if op.name == "transpose" else None
        if product and reads[op.inputs[0]] == 1 and tuple(op.params["permutation"]) == swapping(product):
            replaced[product], replaced[op] = _swapped(product, op), None
    return with_replaced(program, replaced)


def swapping(product: Op) -> tuple[int, ...] | None:
    """The permutation that puts the right operand's free dimensions before the left's."""
    if not isinstance(product.params["precision"], tuple | None):
        return None  # a dot algorithm may treat its two operands differently
    (summed, _), (batch, _) = product.params["dimension_numbers"]
    middle = product.inputs[0].ndim - len(summed)
    return (*range(len(batch)), *range(middle, product.outputs[0].ndim), *range(len(batch), middle))


def swapped_params(product: Op) -> dict[str, Any]:
    precision, (summed, batch) = product.params["precision"], product.params["dimension_numbers"]
    return {"dimension_numbers": (summed[::-1], batch[::-1]), "precision": precision and precision[::-1]}


def _swapped(product: Op, transpose: Op) -> Op:
    params = {**product.params, **swapped_params(product)}
    return dataclasses.replace(product, params=params, inputs=product.inputs[::-1], outputs=transpose.outputs)
