"""One account of each operation: the ways in which it can be split, and its traits.

Importing a family's module enters its operations in the table.
"""

from jaxshard.rules import (  # noqa: F401
    contractions,
    dynamic,
    effects,
    elementwise,
    indexing,
    kernels,
    linalg,
    maps,
    pools,
    random,
    reductions,
    shapes,
    shifts,
    slicing,
    sorting,
    windows,
)
