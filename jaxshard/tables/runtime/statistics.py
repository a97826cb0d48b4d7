"""What training has cost a table."""

from dataclasses import dataclass

from jaxshard.units import format_seconds


@dataclass
class Statistics:
    """Counts are of the whole table, and take an id once for each training step that looks it up."""

    steps: int = 0
    hits: int = 0
    rows_loaded: int = 0
    rows_prefetched: int = 0  # of those loaded
    rows_written: int = 0
    rows_expired: int = 0
    seconds_waited: float = 0.0  # on this worker, between a step's call and its launch

    @property
    def hit_rate(self) -> float:
        return self.hits / max(self.hits + self.rows_loaded, 1)

    def __str__(self) -> str:
        return (
            f"{self.steps:,} steps, hit rate {self.hit_rate:.1%}, {self.rows_loaded:,} rows loaded "
            f"({self.rows_prefetched:,} prefetched), {self.rows_written:,} written back, "
            f"{self.rows_expired:,} expired, waited {format_seconds(self.seconds_waited)}"
        )
