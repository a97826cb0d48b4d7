"""Seconds and bytes: of the hardware, of what a function sends, and of a reshard."""
