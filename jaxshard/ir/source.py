"""Finds the line of the user's code that an operation came from."""

import functools
import os
import sysconfig
from dataclasses import dataclass
from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_LIBRARY_FOLDERS = (_PACKAGE + os.sep, sysconfig.get_path("stdlib") + os.sep, "<frozen")


@functools.cache
def is_users_file(path: str) -> bool:
    return not (path.startswith(_LIBRARY_FOLDERS) or "site-packages" in path or "dist-packages" in path)


@dataclass(slots=True, eq=False)
class Source:
    """Prints as `file:line`. The traceback is read on demand, since most are never shown."""

    traceback: Any = None
    caller: Source | None = None

    def __str__(self) -> str:
        if self.traceback is not None:
            for code, instruction in zip(*self.traceback.raw_frames()):
                if is_users_file(code.co_filename):
                    return f"{code.co_filename}:{self.traceback.code_addr2line(code, instruction)}"
        return str(self.caller or "")
