"""Embedding tables larger than the devices.

`table` is what the user holds, and `handle` moves its rows between the `cache` on the devices and one of
the `stores`. `uses` finds a step's lookups, `ids` computes their ids on the host, `rewrite` runs the step
on those rows alone, and `step` puts these together.
"""
