"""A plan says how one function, at one set of shapes, runs on one mesh.

It is plain data (`records`), which `views` shows, `file` saves, and `comparison` sets beside others.
"""

from typing import Any

from jaxshard.disk import AnyPath
from jaxshard.plan import file
from jaxshard.plan.records import PlanRecord
from jaxshard.plan.views import page
from jaxshard.plan.views.reading import Reading
from jaxshard.plan.views.text import as_text, printable
from jaxshard.units import format_bytes, format_seconds


class Plan(PlanRecord):
    """Prints as a table, shows as a page in a notebook, and saves as JSON."""

    def save(self, path: AnyPath) -> None:
        """Writes the whole plan as JSON, atomically. `parallelize(plan=path)` runs it with no search."""
        file.save(self, path)

    @classmethod
    def load(cls, path: AnyPath) -> Plan:
        """Needs no devices: the mesh comes back abstract."""
        return file.load(cls, path)

    def save_html(self, path: AnyPath) -> None:
        """Writes the notebook's view as one file, which needs no network."""
        file.write_atomically(path, page.document(Reading(self)))

    def text(self, full: bool = False) -> str:
        """The terminal's view: one screen of the rows that matter most or, if `full`, all of them."""
        return as_text(Reading(self), full)

    __str__ = text

    def __repr__(self) -> str:
        reading = Reading(self)
        return printable(
            f"<Plan for {reading.title}: {format_seconds(self.seconds)}, {reading.traffic}, "
            f"{format_bytes(self.peak_bytes)} at the peak>"
        )

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """IPython's view where there is no HTML. Inside a list, a plan takes one line."""
        printer.text(str(self) if len(printer.stack) == 1 else repr(self))

    def _repr_html_(self) -> str:
        return page.fragment(Reading(self))
