"""Turns a step that was written for whole tables into one that runs on the rows that it looks up.

`uses` shows that no other row matters, `rewrite` shortens the tables, and `ids` computes the ids on the host.
`working` lays the short tables out, and `split` makes the function that the devices run.
"""
