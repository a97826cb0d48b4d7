"""Exchanges between devices, for use inside any `shard_map`."""
