"""Keeps other threads and Ctrl-C from meeting a table in the middle of a change.

Each public operation runs in one `exclusive` block, which holds the locks of its tables. Signal handlers can
raise at any bytecode, so they wait too: until the block ends, or says that its tables are whole.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from jaxshard.tables.runtime.handle import Handle

_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGALRM")]


class Signals:
    """Stands in for the process's signal handlers. Python runs those in the main thread alone."""

    def __init__(self) -> None:
        self._handlers: dict[int, Callable[..., Any]] = {}
        self._waiting: dict[int, Any] = {}  # the frame that each signal met
        self._is_holding = False

    def hold(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    signal.signal(number, self._receive)
        self._is_holding = True

    def release(self) -> None:
        try:
            for number, handler in reversed(self._handlers.items()):
                signal.signal(number, handler)
        finally:
            self._is_holding = False
        self.deliver()

    def deliver(self) -> None:
        """Runs the handlers of the signals that have come: all of them, even if one raises."""
        if self._waiting:
            number, frame = self._waiting.popitem()
            try:
                self._handlers[number](number, frame)
            finally:
                self.deliver()

    def during[T](self, work: Callable[[], T]) -> T:
        """Lets signals interrupt long work that changes no table."""
        try:
            self._is_holding = False
            self.deliver()
            return work()
        finally:
            self._is_holding = True

    def _receive(self, number: int, frame: Any) -> None:
        self._waiting[number] = frame
        if not self._is_holding:
            self.deliver()


@contextlib.contextmanager
def exclusive(*handles: Handle) -> Iterator[Signals]:
    signals = Signals()
    try:
        signals.hold()
        with contextlib.ExitStack() as held:
            for handle in sorted(handles, key=id):  # one order, so two threads cannot wait for each other
                held.enter_context(handle.lock)
            yield signals
    finally:
        signals.release()
