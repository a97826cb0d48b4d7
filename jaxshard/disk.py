"""Local files: a URL is never taken for a path, and what is written reaches the disk."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import BinaryIO

from jaxshard.errors import ShardingError

AnyPath = str | os.PathLike[str]


def is_url(text: str) -> bool:
    """Also one whose slashes a `Path` has merged, and one with a password that lacks its scheme."""
    return bool(re.search(r"://|\w\w:[/\\]|:.*@[\w.-]+:\d", text, re.DOTALL))


def check_local(path: AnyPath, owner: str, kind: str) -> None:
    """The error leaves the path out, since a URL may hold a password."""
    if not isinstance(path, str | os.PathLike) or is_url(os.fsdecode(path)):
        raise ShardingError(
            f"A {owner}'s path must name a local {kind}, and not a URL. Mount the remote storage, or copy "
            f"the {kind} to it or from it."
        )


@contextlib.contextmanager
def new_file(path: AnyPath) -> Iterator[BinaryIO]:
    with open(path, "xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
