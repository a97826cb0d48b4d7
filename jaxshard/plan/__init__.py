"""The plan as users see it: its rows, its views and its file."""

from jaxshard.plan.plan import Plan

__all__ = ["Plan"]
