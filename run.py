"""Sets up a virtual environment beside this file, then runs the demo or the tests in it.

python3 run.py demo     plans a training step, shows the plan and checks it against one device
python3 run.py test     runs the tests; further arguments go to pytest
"""

import glob
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

# An older Python must get this far, so the file keeps to syntax that it can parse.
if sys.version_info < (3, 15):  # noqa: UP036
    sys.exit(f"jaxshard needs Python 3.15 or newer, and {sys.executable} is {sys.version.split()[0]}.")

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / f".venv-{sys.version_info.major}.{sys.version_info.minor}"
PYTHON = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin") / "python"


def accelerator_support() -> list[str]:
    if shutil.which("nvidia-smi"):
        return ["jax[cuda13]"]
    return ["jax[tpu]"] if glob.glob("/dev/accel[0-9]*") or "TPU_ACCELERATOR_TYPE" in os.environ else []


def install(*requirements: str) -> None:
    """Does nothing if the same requirements, and the same project file, were installed last time."""
    stamp = ENVIRONMENT / "installed.txt"
    wanted = "\n".join([*requirements, (ROOT / "pyproject.toml").read_text()])
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing into {ENVIRONMENT.name}", flush=True)
    if not shutil.which("pip", path=PYTHON.parent):
        venv.create(ENVIRONMENT, clear=True, symlinks=os.name != "nt", with_pip=True)
    if subprocess.call([PYTHON, "-m", "pip", "install", "--quiet", "--editable", *requirements], cwd=ROOT):
        sys.exit("pip could not install jaxshard; its error is above.")
    stamp.write_text(wanted)


def main() -> int:
    if sys.argv[1:] == ["demo"]:
        install(".[examples]", *accelerator_support())
        return subprocess.call([PYTHON, "examples/train.py"], cwd=ROOT)
    if sys.argv[1:2] == ["test"]:
        install(".[test]")
        return subprocess.call(
            [PYTHON, "-m", "pytest", "--numprocesses=auto", "--maxprocesses=8", *sys.argv[2:]], cwd=ROOT
        )
    sys.exit(__doc__)


if __name__ == "__main__":
    sys.exit(main())
