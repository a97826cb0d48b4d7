"""Keeps a table's rows where they are needed: the busy ones on the devices, and the rest in a store.

A `handle` is the one owner of a table's state. It has a `cache` on the devices, and a `backing` store.
"""
