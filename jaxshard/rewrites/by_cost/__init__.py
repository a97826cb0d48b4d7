"""Rewrites that pay on some meshes only. Each is kept if the search then finds a faster plan."""
