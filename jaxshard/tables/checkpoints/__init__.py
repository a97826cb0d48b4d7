"""Checkpoints of a training state that holds tables."""
