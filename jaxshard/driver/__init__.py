"""Runs the compiler's stages in order, and the loops around them.

A `Task` is a single-device program with the caller's demands. On a mesh it becomes a `Problem`, which
`pipeline` solves and schedules into a `Compilation`. `searching` repeats that over shapes of mesh and
`fitting` over memory targets, and `replay` skips the search. `describe` writes the `Plan` that users read.
"""
