"""`save` and `restore`.

A checkpoint lists a table's rows by id, so it fits any cache, store and number of workers. New data is
written beside the old, and one rename of the manifest then switches from one to the other.
"""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxshard.api.arguments import Tree
from jaxshard.api.placing import to_host
from jaxshard.disk import AnyPath, check_local
from jaxshard.errors import ShardingError
from jaxshard.tables import records
from jaxshard.tables.checkpoints import files
from jaxshard.tables.checkpoints.leaves import (
    check_array,
    describe_other,
    form_of,
    restored_array,
    restored_other,
)
from jaxshard.tables.records import Field
from jaxshard.tables.runtime import workers
from jaxshard.tables.runtime.exclusion import Signals, exclusive
from jaxshard.tables.runtime.handle import Handle
from jaxshard.tables.table import by_handle, handles_in

_KEPT = "Any earlier checkpoint there is as it was. Make room, or save somewhere else."


def save(path: AnyPath, state: Any) -> None:
    """Writes a pytree of arrays and tables to a folder, replacing the checkpoint there only once complete.

    With several workers, all call it, and all must see the folder.
    """
    check_local(path, "checkpoint", "folder")
    arrays, tree = Tree.of(state)
    tables = by_handle(handles_in(tree))
    with exclusive(*tables) as signals:
        _write(Path(path).absolute(), arrays, tree, tables, signals)


def _write(
    target: Path, arrays: list[Any], tree: Tree, tables: Mapping[Handle, list[int]], signals: Signals
) -> None:
    paths, dense = _paths(tree), sorted(set(range(len(arrays))).difference(*tables.values()))
    for i in dense:
        check_array(arrays[i], paths[i])
    others = {at: describe_other(leaf, at) for at, leaf in _others(tree).items()}
    # A Table that a step has consumed gives its current rows, which would not go with any other array.
    fields = {h: h.fields_of({paths[i]: arrays[i] for i in own}, not dense) for h, own in tables.items()}
    for handle in tables:
        handle.flush_together()
    # Until it is complete, a first checkpoint has another name: a folder that exists can be restored.
    root, name = _from_all_workers(
        [str(target) if target.exists() else f"{target}.partial", f"data-{uuid.uuid4().hex}"]
    )[0]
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
            kept: list[int | Field] = [0]
            for i, field in zip(own, fields[handle]):
                is_new = isinstance(field, Field) or field not in kept
                leaves[i] = {"table": number, "field": len(kept) if is_new else kept.index(field)}
                kept += [field] * is_new
            described.append(_write_table(folder, f"table{number}", handle, kept, signals))
        for i in dense:
            signals.deliver()
            array = to_host(arrays[i])
            with _writing(target):
                raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
                entry = files.write_array(folder, f"array{i}", raw) if is_first else {}
            leaves[i] = {**form_of(arrays[i]), "stored": [list(array.shape), array.dtype.name], **entry}
        with _writing(target):
            if is_first:
                listed = [{"path": path, **leaves[i]} for i, path in enumerate(paths)]
                files.publish(root, {"data": name, "leaves": listed, "tables": described, "others": others})
    finally:
        if is_first:
            files.remove_unlisted(root)
    with _writing(target):
        if is_first and root != target:
            os.replace(root, target)
            files.sync(target.parent)


def restore(path: AnyPath, like: Any) -> Any:
    """The state that was saved, in the form of `like`, whose tables it takes over and refills.

    Nothing changes unless the whole checkpoint is sound and fits. With several workers, all call it.
    """
    check_local(path, "checkpoint", "folder")
    root = Path(path).absolute()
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
    dense = [i for i in range(len(arrays)) if i not in handles]
    restored = {i: restored_array(files.read_array(folder, leaves[i]), leaves[i], arrays[i]) for i in dense}
    others = [restored_other(manifest.get("others", {}).get(at), x, at) for at, x in _others(tree).items()]
    tree = tree._replace(others=tuple(zip(dict(tree.others), others)))
    state = None
    try:
        with exclusive(*tables):
            for handle, table in tables.items():
                seen = [files.read_array(folder, entry) for entry in table["sightings"]]
                chunks = (files.read_array(folder, entry) for entry in table["chunks"])
                handle.refill(table, ((chunk["id"].copy(), chunk["record"]) for chunk in chunks), *seen)
            restored |= {i: handle.issue(leaves[i]["field"]) for i, handle in handles.items()}
            state = tree.fill(restored[i] for i in range(len(arrays)))
    except KeyboardInterrupt:
        if state is None or not tables:
            raise
        for handle in tables:  # `like` is consumed, so the caller must get the state first
            handle.is_interrupted = True
    return state


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    with workers.together(), files.explained("write", path, _KEPT):
        yield


def _paths(tree: Tree) -> list[str]:
    return ["state" + jax.tree_util.keystr(path).removesuffix(".cache") for path in tree.key_paths()]


def _others(tree: Tree) -> dict[str, Any]:
    """The leaves that are no arrays, by path."""
    paths = _paths(Tree(tree.treedef, ())) if tree.others else []
    return {paths[position]: leaf for position, leaf in tree.others}


def _from_all_workers(data: Any) -> list[Any]:
    text = np.frombuffer(json.dumps(data).encode(), np.uint8)
    return [json.loads(part.tobytes()) for part in workers.gathered(text)]


def _write_table(
    folder: Path, name: str, handle: Handle, kept: Sequence[int | Field], signals: Signals
) -> dict[str, Any]:
    backing, chunks, sightings = handle.backing, [], []  # type: ignore[var-annotated]
    with _writing(folder.parent):
        for ids in map(np.unique, backing.store.scan()):
            signals.deliver()
            arrays = records.unpack(backing.fetch(ids, np.True_), backing.fields)
            packed = records.pack([records.contents_of(field, arrays) for field in kept])
            chunk = np.empty(len(ids), [("id", "<i8"), ("record", "u1", packed.shape[1:])])
            chunk["id"], chunk["record"] = ids, packed
            chunks.append(files.write_array(folder, f"{name}-{jax.process_index()}-{len(chunks)}", chunk))
        if handle.sightings is not None and jax.process_index() == 0:
            sightings.append(files.write_array(folder, f"{name}-sightings", handle.sightings.entries()))
    return {
        **backing.description(),
        "fields": [(x if isinstance(x, Field) else backing.fields[x]).to_json() for x in kept],
        "chunks": [chunk for part in _from_all_workers(chunks) for chunk in part],
        "sightings": sightings,
    }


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
        wanted = form_of(arrays[i])
        if i in handles:
            table = manifest["tables"][leaf["table"]]
            handles[i].backing.check(table, f"{root}, at {paths[i]},")
            is_split = tables.setdefault(handles[i], table) is not table
            if is_split or sum(other is table for other in tables.values()) > 1:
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
