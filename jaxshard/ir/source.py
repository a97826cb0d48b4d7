"""Where an operation came from: the line of the user's code, and the scopes and annotations around it."""

import contextlib
import functools
import os
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import source_info_util

from jaxshard import jax_internals

_NO_SCOPES = source_info_util.new_name_stack()
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_LIBRARY_FOLDERS = (_PACKAGE + os.sep, sysconfig.get_path("stdlib") + os.sep, "<frozen")


@functools.cache
def is_users_file(path: str) -> bool:
    return not (path.startswith(_LIBRARY_FOLDERS) or "site-packages" in path or "dist-packages" in path)


class Annotations(NamedTuple):
    """What the user tells XLA of an operation."""

    metadata: frozendict[str, Any] = frozendict()
    compute_type: str | None = None

    def __bool__(self) -> bool:
        return bool(self.metadata or self.compute_type)

    def __or__(self, inner: Annotations) -> Annotations:
        return Annotations(self.metadata | inner.metadata, inner.compute_type or self.compute_type)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """What is traced within it has these."""
        with contextlib.ExitStack() as stack:
            if self.metadata:
                stack.enter_context(set_xla_metadata(**self.metadata))
            if self.compute_type:
                stack.enter_context(jax_internals.computing_on(self.compute_type))
            yield


_NO_ANNOTATIONS = Annotations()


@dataclass(slots=True, eq=False)
class Source:
    """Prints as `file:line`. The traceback is read on demand, since most are never shown.

    A rewrite gives its new operations the source of the old one, so none of this is lost.
    """

    traceback: Any = None
    caller: Source | None = None
    scopes: Any = _NO_SCOPES  # JAX's name stack, from the start of the enclosing region
    annotations: Annotations = _NO_ANNOTATIONS

    def __str__(self) -> str:
        if self.traceback is not None:
            for code, instruction in zip(*self.traceback.raw_frames()):
                if is_users_file(code.co_filename):
                    return f"{code.co_filename}:{self.traceback.code_addr2line(code, instruction)}"
        return str(self.caller or "")

    def restored(self) -> contextlib.AbstractContextManager[Any]:
        """What is traced within it has this line and these scopes in a profile."""
        return source_info_util.user_context(self.traceback, name_stack=self.scopes)
