"""`save` and `restore`. Rows are written by id, so they fit any cache, store and number of workers."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxshard.api import placing
from jaxshard.api.arguments import Tree
from jaxshard.api.checking import to_host
from jaxshard.errors import ShardingError
from jaxshard.tables import records
from jaxshard.tables.checkpoints import files
from jaxshard.tables.runtime import workers
from jaxshard.tables.runtime.handle import Handle
from jaxshard.tables.table import handles_in

_KEPT = "Any earlier checkpoint there is as it was. Make room, or save somewhere else."


def save(path: str | os.PathLike[str], state: Any) -> None:
    """Writes a pytree of arrays and tables to a folder, replacing the checkpoint there only once complete.

    With several workers, all call it, and all must see the folder.
    """
    target = Path(path).absolute()
    arrays, tree = Tree.of(state)
    paths, tables = _paths(tree), _grouped(handles_in(tree))
    fields = {h: h.fields_of({paths[i]: arrays[i] for i in leaves}) for h, leaves in tables.items()}
    for handle in tables:
        handle.flush_together()
    # Until it is complete, a first checkpoint has another name: a folder that exists can be restored.
    root, name = _from_first_worker(
        [str(target) if target.exists() else f"{target}.partial", f"data-{uuid.uuid4().hex}"]
    )
    root, folder, is_first = Path(root), Path(root) / name, jax.process_index() == 0
    with _writing(target):
        if is_first:
            root.mkdir(parents=True, exist_ok=True)
            files.remove_unlisted(root)
            folder.mkdir()
    try:
        leaves: dict[int, Any] = {}
        described = []
        for number, (handle, own) in enumerate(tables.items()):
            kept = sorted({0, *fields[handle]})
            described.append(_write_table(folder, f"table{number}", handle, kept))
            leaves |= {i: {"table": number, "field": kept.index(f)} for i, f in zip(own, fields[handle])}
        for i in (i for i in range(len(arrays)) if i not in leaves):
            array = to_host(arrays[i])
            with _writing(target):
                raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
                entry = files.write_array(folder, f"array{i}", raw) if is_first else {}
            leaves[i] = {**_form(arrays[i]), "stored": [list(array.shape), array.dtype.name], **entry}
        with _writing(target):
            if is_first:
                listed = [{"path": path, **leaves[i]} for i, path in enumerate(paths)]
                files.publish(root, {"data": name, "leaves": listed, "tables": described})
    finally:
        if is_first:
            files.remove_unlisted(root)
    with _writing(target):
        if is_first and root != target:
            os.replace(root, target)
            files.sync(target.parent)


def restore(path: str | os.PathLike[str], like: Any) -> Any:
    """The state that was saved, in the form of `like`, whose tables it takes over and refills.

    Nothing changes unless the whole checkpoint is sound and fits. With several workers, all call it.
    """
    root = Path(path)
    arrays, tree = Tree.of(like)
    handles = handles_in(tree)
    with workers.together(), files.explained("read", root, "Nothing was changed."):
        manifest = files.read_manifest(root)
        folder, leaves = root / manifest["data"], manifest["leaves"]
        tables = _matched(root, manifest, _paths(tree), arrays, handles)
        for table in tables.values():
            for entry in (*table["chunks"], *table["sightings"]):
                files.verify(folder, entry)
        for entry in (leaf for leaf in leaves if "file" in leaf):
            files.verify(folder, entry)
    restored = {i: _read_leaf(folder, leaves[i], x) for i, x in enumerate(arrays) if i not in handles}
    for handle, table in tables.items():
        seen = [files.read_array(folder, entry) for entry in table["sightings"]]
        chunks = (files.read_array(folder, entry) for entry in table["chunks"])
        handle.refill(table, ((chunk["id"].copy(), chunk["record"]) for chunk in chunks), *seen)
    restored |= {i: handle.issue(leaves[i]["field"]) for i, handle in handles.items()}
    return tree.fill(restored[i] for i in range(len(arrays)))


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    with workers.together(), files.explained("write", path, _KEPT):
        yield


def _paths(tree: Tree) -> list[str]:
    return ["state" + jax.tree_util.keystr(path).removesuffix(".cache") for path in tree.key_paths()]


def _grouped(handles: Mapping[int, Handle]) -> dict[Handle, list[int]]:
    return {handle: [i for i in handles if handles[i] is handle] for handle in handles.values()}


def _from_all_workers(data: Any) -> list[Any]:
    text = np.frombuffer(json.dumps(data).encode(), np.uint8)
    return [json.loads(part.tobytes()) for part in workers.gathered(text)]


def _from_first_worker(data: Any) -> Any:
    return _from_all_workers(data)[0]


def _write_table(folder: Path, name: str, handle: Handle, kept: Sequence[int]) -> dict[str, Any]:
    backing, chunks, sightings = handle.backing, [], []  # type: ignore[var-annotated]
    with _writing(folder.parent):
        for ids in map(np.unique, backing.store.scan()):
            arrays = records.unpack(backing.fetch(ids, np.True_), backing.fields)
            packed = records.pack([arrays[field] for field in kept])
            chunk = np.empty(len(ids), [("id", "<i8"), ("record", "u1", packed.shape[1:])])
            chunk["id"], chunk["record"] = ids, packed
            chunks.append(files.write_array(folder, f"{name}-{jax.process_index()}-{len(chunks)}", chunk))
        if handle.sightings is not None and jax.process_index() == 0:
            sightings.append(files.write_array(folder, f"{name}-sightings", handle.sightings.entries()))
    return {
        **backing.description(),
        "fields": [backing.fields[field].to_json() for field in kept],
        "chunks": [chunk for part in _from_all_workers(chunks) for chunk in part],
        "sightings": sightings,
    }


def _form(array: Any) -> dict[str, Any]:
    """As JAX sees it, so that a Python number matches the array that a step makes of it."""
    dtype = array.dtype if hasattr(array, "dtype") else np.asarray(array).dtype
    return {"shape": list(np.shape(array)), "dtype": str(jax.dtypes.canonicalize_dtype(dtype, True))}


def _matched(
    root: Path,
    manifest: Mapping[str, Any],
    paths: list[str],
    arrays: Sequence[Any],
    handles: Mapping[int, Handle],
) -> dict[Handle, Any]:
    """The checkpoint's table for each handle. Raises unless `like` has the form of what was saved."""
    saved, tables = [leaf["path"] for leaf in manifest["leaves"]], {}  # type: ignore[var-annotated]
    way_out = "Give `like` the form of the state that was saved."
    if saved != paths:
        raise ShardingError(
            f"{root} does not fit `like`: only the checkpoint has {sorted(set(saved) - set(paths))}, and "
            f"only `like` has {sorted(set(paths) - set(saved))}. {way_out}"
        )
    for i, leaf in enumerate(manifest["leaves"]):
        if (i in handles) != ("table" in leaf):
            raise ShardingError(f"{paths[i]} is a Table in only one of {root} and `like`. {way_out}")
        wanted = _form(arrays[i])
        if i in handles:
            table = manifest["tables"][leaf["table"]]
            handles[i].backing.check(table, f"{root}, at {paths[i]},")
            if tables.setdefault(handles[i], table) is not table or len({*map(id, tables.values())}) < len(
                tables
            ):
                raise ShardingError(
                    f"{paths[i]} belongs to different Tables in {root} and in `like`. {way_out}"
                )
            leaf, wanted["shape"] = table["fields"][leaf["field"]], wanted["shape"][1:]
        if (leaf["shape"], leaf["dtype"]) != (wanted["shape"], wanted["dtype"]):
            raise ShardingError(
                f"{paths[i]} is {leaf['dtype']}{leaf['shape']} in {root}, but "
                f"{wanted['dtype']}{wanted['shape']} in `like`. {way_out}"
            )
    return tables


def _read_leaf(folder: Path, leaf: Mapping[str, Any], like: Any) -> Any:
    shape, dtype = leaf["stored"]
    array = files.read_array(folder, leaf).view(jnp.dtype(dtype)).reshape(shape)
    if not isinstance(like, jax.Array | jax.ShapeDtypeStruct):
        return array if hasattr(like, "dtype") else array.item()
    # An array that was never placed must stay free to join others on any devices.
    is_placed = like.sharding is not None and getattr(like, "committed", True)
    placed = placing.copied(array, like.sharding) if is_placed else jnp.array(array)  # type: ignore[arg-type]
    if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(placed, dtype=like.dtype)  # type: ignore[arg-type]
    return placed
