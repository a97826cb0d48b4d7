"""Runs the notebooks, and fails on any error. With --write, stores their outputs in them."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from traitlets.config import Config

FOLDER = Path(__file__).resolve().parent
LOCAL_FOLDERS = (FOLDER.parent, Path.home(), Path(sys.prefix), Path(tempfile.gettempdir()))


def run(path: Path, write: bool) -> str | None:
    """Gives what went wrong, if anything."""
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(
        notebook,
        config=Config(KernelManager={"transport_encryption": "auto"}),
        timeout=600,
        record_timing=False,
        coalesce_streams=True,
        resources={"metadata": {"path": FOLDER}},
    )
    try:
        client.execute()
    except CellExecutionError as error:
        return str(error)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
            texts = [output.get("text") or dict(output.data, **{"image/png": ""}) for output in cell.outputs]
            for folder in LOCAL_FOLDERS:
                if len(folder.parts) > 1 and f"{folder}/" in json.dumps(texts):
                    return f"The output of cell {cell.execution_count} names the local folder {folder}."
    if write:
        nbformat.write(notebook, path)
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, help="default: all")
    parser.add_argument("--write", action="store_true", help="store the outputs")
    options = parser.parse_args()
    failures = 0
    for path in options.notebooks or sorted(FOLDER.glob("*.ipynb")):
        fault = run(path, options.write)
        print(f"{path.name}: FAILED\n{fault}" if fault else f"{path.name}: ok", flush=True)
        failures += fault is not None
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
