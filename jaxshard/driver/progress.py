"""Tells the user what a long planning run is doing."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

QUIET_SECONDS = 4.0

Report = Callable[[str], None]


@contextlib.contextmanager
def progress(name: str) -> Iterator[Report]:
    """Gives a function that names the current stage, which is printed every few seconds."""
    stages, done, start = ["tracing"], threading.Event(), time.monotonic()

    def announce() -> None:
        while not done.wait(QUIET_SECONDS):
            print(
                f"jaxshard: planning {name}, {time.monotonic() - start:.0f} s: {stages[-1]}", file=sys.stderr
            )

    thread = threading.Thread(target=announce, daemon=True)
    thread.start()
    try:
        yield stages.append
    finally:
        done.set()
        thread.join()
