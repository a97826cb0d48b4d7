"""The folders show the design: imports run down through them, and never in a circle."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = [
    *("errors", "disk", "jax_internals", "units"),
    *("ir", "cost", "collectives", "rules", "rewrites", "search", "schedule", "backend"),
    *("plan", "driver", "api", "tables"),
]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "jaxshard").rglob("*.py")
}


def imported_by(path):
    """The package's modules that a file imports anywhere: inside functions and for type checkers too."""
    found = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in FILES else node.module for name in names}
    return found & FILES.keys()


IMPORTS = {module: imported_by(path) for module, path in FILES.items()}


def height(module):
    return len(LAYERS) if module == "jaxshard" else LAYERS.index(module.split(".")[1])


def test_imports_run_down():
    upward = {(user, used) for user in IMPORTS for used in IMPORTS[user] if height(used) > height(user)}
    assert not upward


def test_no_module_imports_itself_through_others():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == FILES.keys()


def test_few_files_lie_loose():
    assert len([path for path in (ROOT / "jaxshard").iterdir() if path.is_file()]) <= 6


def test_private_jax_is_named_in_one_module():
    private = {module for module, path in FILES.items() if "jax._src" in path.read_text("utf-8")}
    assert private == {"jaxshard.jax_internals"}
