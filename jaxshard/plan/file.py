"""A plan's file: versioned JSON with a checksum. docs/plans.md describes it."""

import dataclasses
import functools
import hashlib
import json
import os
import shutil
import typing
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax.sharding import AbstractMesh, AxisType

from jaxshard.disk import AnyPath, check_local, new_file
from jaxshard.errors import ShardingError
from jaxshard.plan import trees
from jaxshard.units import format_bytes

FORMAT = "jaxshard-plan"
VERSION = 1
_MOST_BYTES = 128 << 20  # so that a model's weights, given by mistake, are not read whole
_TREES = ("in_shardings", "out_shardings")


def save(plan: Any, path: AnyPath) -> None:
    mesh = plan.mesh
    fields = {
        **_as_json(plan),
        "mesh": [[name, size, kind.name] for (name, size), kind in zip(mesh.shape.items(), mesh.axis_types)],
        **{name: trees.to_json(getattr(plan, name)) for name in _TREES},
    }
    # One field a line, so that two plans differ in few lines.
    body = ",\n".join(f"  {_dumps(name)}: {_dumps(value)}" for name, value in fields.items())
    checksum = _checksum(json.loads(f"{{{body}}}", parse_int=float))
    head = _dumps({"format": FORMAT, "version": VERSION, "sha256": checksum})
    write_atomically(path, f'{head[:-1]}, "plan": {{\n{body}\n}}}}\n')


def load(plan_type: type, path: AnyPath) -> Any:
    check_local(path, "plan", "file")
    try:
        with open(path, "rb") as stream:
            content = stream.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ShardingError(
            f"{path} cannot be read: {error.strerror}. Give the path of a saved plan."
        ) from error
    if len(content) > _MOST_BYTES:
        raise _foreign(path, f"it is larger than {format_bytes(_MOST_BYTES)}, which no plan is")
    try:
        document = json.loads(content, parse_float=_number)
    except (ValueError, RecursionError) as error:
        if FORMAT.encode() in content:
            raise _damaged(path, f"it is not whole JSON ({error})") from error
        raise _foreign(path, f"it is not JSON ({error})" if content else "it is empty") from error
    if not isinstance(document, dict) or "format" not in document:
        raise _foreign(path, f'it is JSON, but has no "format": "{FORMAT}"')
    if document["format"] != FORMAT:
        raise _foreign(path, f"its format is {document['format']!r:.60}")
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise _damaged(path, f"its version is {version!r:.60}")
    if version > VERSION:
        raise ShardingError(
            f"{path} is a plan of version {version}, and this jaxshard reads up to version {VERSION}. "
            "Upgrade jaxshard, or plan again and save that."
        )
    if _checksum(json.loads(content, parse_int=float).get("plan")) != document.get("sha256"):
        raise _damaged(path, "its values do not match its checksum, so it has changed since it was saved")
    try:
        return _plan(plan_type, document["plan"])
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise _damaged(path, f"a field is missing or malformed ({error!r})") from error


def write_atomically(path: AnyPath, text: str) -> None:
    """A reader sees the old file or the new one, whatever happens, and whoever else is writing."""
    check_local(path, "plan", "file")
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with new_file(draft) as stream:
            stream.write(text.encode())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError as error:
        raise ShardingError(
            f"{path} cannot be written: {error.strerror}. Name a file in a folder that you can write to."
        ) from error
    finally:
        if os.path.exists(draft):
            draft.unlink()


def _plan(plan_type: type, fields: dict[str, Any]) -> Any:
    names, sizes, kinds = (tuple(axis[i] for axis in fields["mesh"]) for i in range(3))
    mesh = AbstractMesh(sizes, names, tuple(AxisType[kind] for kind in kinds))
    shardings = {name: trees.from_json(fields[name], mesh) for name in _TREES}
    return dataclasses.replace(_typed(plan_type, fields), mesh=mesh, **shardings)


def _number(text: str) -> float:
    """A formatter may have written 8 as 8.0."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _typed(hint: Any, data: Any) -> Any:
    """JSON as the records and tuples that `hint` names. A field added since the file keeps its default."""
    if dataclasses.is_dataclass(hint) and isinstance(hint, type):
        return hint(**{name: _typed(_hints(hint)[name], value) for name, value in data.items()})
    if typing.get_origin(hint) is tuple:
        return tuple(_typed(typing.get_args(hint)[0], item) for item in data)
    return float(data) if hint is float else data


_hints = functools.cache(typing.get_type_hints)


def _as_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(value) if isinstance(value, Mapping) else value.item()  # a NumPy scalar


_dumps = functools.partial(json.dumps, default=_as_json)


def _checksum(fields: Any) -> str:
    """Of values, with every number a float: a formatter may reorder keys, and write 1.0 as 1."""
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _damaged(path: AnyPath, cause: str) -> ShardingError:
    return ShardingError(f"{path} is damaged: {cause}. Restore it, or plan again and save that.")


def _foreign(path: AnyPath, cause: str) -> ShardingError:
    return ShardingError(f"{path} is not a jaxshard plan: {cause}. Give a file that Plan.save wrote.")
