"""Rewrites that never make a program worse, so every program gets them."""
