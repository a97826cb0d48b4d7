"""Turns the dense update of a table, of which a step looked up a few rows, into an update of those rows.

Most of an optimizer's work on such a table computes zeros and adds them to rows that then stay as they were.
`lookups` finds the gradients of lookups, `untouched` works out what each later value holds in the rows
that were not looked up, `emit` computes the other rows alone, and `update` puts these together.
"""

from jaxshard.rewrites.sparse.update import RowUpdate, update_by_rows

__all__ = ["RowUpdate", "update_by_rows"]
