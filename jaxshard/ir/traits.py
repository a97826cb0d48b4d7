"""What a rewrite may assume of an operation.

Each operation states its traits beside its rule. A trait only ever permits something, so an operation that
states none, such as another library's primitive, is left as it is.
"""

import enum
from collections.abc import Callable
from typing import Any


class Trait(enum.Flag):
    PURE = enum.auto()  # needs no other device or host, and may be repeated or dropped
    TOTAL = enum.auto()  # ends for any operands, so it may run on padding
    BATCHABLE = enum.auto()  # `vmap` over it gives what separate calls give

    ELEMENTWISE = enum.auto()  # each element follows from the operands' elements in the same place
    REDUCES = enum.auto()  # combines the elements along `axes`, in any order
    COPIES = enum.auto()  # each element is a copy of an element of an operand
    REARRANGES = enum.auto()  # gives its one operand's dimensions another order or shape, or repeats them
    READS_NEIGHBOURS = enum.auto()  # moves elements along a dimension, as the terms of a stencil do
    MULTIPLIES = enum.auto()  # a product of matrices
    FACTORIZES = enum.auto()  # a factorization of a matrix, or a solve

    KEEPS_ZEROS = enum.auto()  # is zero wherever an operand is, if the others are finite
    ODD = enum.auto()  # changes sign with any one operand
    EVEN = enum.auto()  # ignores its operand's sign
    NO_BRANCH_CUT = enum.auto()  # gives equal results for 0.0 and -0.0, also as parts of complex numbers
    ACCUMULATES = enum.auto()  # gives its first operand plus a term that follows from the others
    COMMUTES = enum.auto()
    IDEMPOTENT = enum.auto()  # a reduction that a repeated element does not change
    ANY_WIDTH = enum.auto()  # means the same for integers of any width

    PLAIN = PURE | TOTAL | BATCHABLE
    MOVES = PLAIN | COPIES | ANY_WIDTH


NO_TRAITS = Trait(0)

# By operation: its traits, or a function of the `Op` where they depend on its types or parameters.
TRAITS: dict[str, Trait | Callable[[Any], Trait]] = {}
