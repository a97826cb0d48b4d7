"""The files of a checkpoint: NumPy arrays with checksums, and a manifest that is written last."""

import contextlib
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxshard.disk import new_file
from jaxshard.errors import ShardingError

MANIFEST = "jaxshard-checkpoint.json"
FORMAT, VERSION = "jaxshard checkpoint", 1
_DATA_FOLDER = re.compile(r"data-[0-9a-f]{32}")
_FILE = re.compile(r"[\w-]+\.npy")


@contextlib.contextmanager
def explained(action: str, path: Path, consequence: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ShardingError(f"Could not {action} {path}: {error}. {consequence}") from error


def write_array(folder: Path, name: str, array: np.ndarray) -> dict[str, Any]:
    """Gives the manifest's entry for the file."""
    path = folder / f"{name}.npy"
    with new_file(path) as file:
        np.save(file, array, allow_pickle=False)
    return {"file": path.name, "crc32": _checksum(path)}


def read_array(folder: Path, entry: Mapping[str, Any]) -> np.ndarray:
    return np.load(folder / entry["file"], allow_pickle=False)


def verify(folder: Path, entry: Mapping[str, Any]) -> None:
    if not _FILE.fullmatch(entry["file"]) or _checksum(folder / entry["file"]) != entry["crc32"]:
        raise ShardingError(
            f"{folder / entry['file']} is damaged. Nothing was changed. Restore another checkpoint."
        )


def _checksum(path: Path) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _digest(manifest: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def publish(root: Path, manifest: Mapping[str, Any]) -> None:
    """The one step that replaces the old checkpoint by the new."""
    draft = root / manifest["data"] / MANIFEST
    with new_file(draft) as file:
        whole = {"format": FORMAT, "version": VERSION, **manifest}
        file.write(json.dumps({**whole, "crc32": _digest(whole)}, indent=1).encode())
    sync(draft.parent)
    os.replace(draft, root / MANIFEST)
    sync(root)


def sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_manifest(root: Path) -> dict[str, Any]:
    if not (root / MANIFEST).is_file():
        raise ShardingError(f"There is no checkpoint at {root}. Give the path that jaxshard.save was given.")
    try:
        manifest = json.loads((root / MANIFEST).read_bytes())
        is_ours, is_newer = manifest["format"] == FORMAT, manifest["version"] > VERSION
        if is_ours and not is_newer:
            is_ours = manifest.pop("crc32") == _digest(manifest) and _DATA_FOLDER.fullmatch(manifest["data"])
    except ValueError, KeyError, TypeError:
        is_ours = False
    if not is_ours:
        raise ShardingError(f"{root / MANIFEST} is damaged. Use another checkpoint.")
    if is_newer:
        raise ShardingError(
            f"{root} has format {manifest['version']}, newer than {VERSION}. Upgrade jaxshard."
        )
    return manifest


def remove_unlisted(root: Path) -> None:
    """Deletes the data of older checkpoints and of saves that did not finish, and nothing else."""
    try:
        listed = read_manifest(root)["data"] if (root / MANIFEST).exists() else None
    except ShardingError:
        return  # the data of a damaged checkpoint stays until a new one is complete
    for folder in root.iterdir():
        if _DATA_FOLDER.fullmatch(folder.name) and folder.name != listed:
            shutil.rmtree(folder, ignore_errors=True)
