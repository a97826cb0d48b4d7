"""For each operation, how it can be split and what rewrites may assume of it.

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
    recurrences,
    reductions,
    reshapes,
    shapes,
    shifts,
    slicing,
    sorting,
    windows,
)
