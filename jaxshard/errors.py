"""The one exception that jaxshard raises."""


class ShardingError(ValueError):
    """A refusal. The message gives the place, the values and the way out."""
