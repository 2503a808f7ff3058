"""Sets up .venv if need be, runs the tests on the newest Transformers, then the model tests on the oldest supported.

python3 scripts/run_tests.py
python3 scripts/run_tests.py tests/modeling -k cache -x   # pytest's arguments; paths start at the project's root
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence

from harness.environment import PYTHON, ROOT, VENV, ask, pip_install, prepare

OLDEST_TRANSFORMERS = "5.17.0"
TESTS = ROOT / "tests"
MODEL_TESTS = [TESTS / name for name in ("batch", "cache", "checkpoint", "generation", "layers", "modeling")]
NOTHING_SELECTED = 5  # pytest's exit code


def install_oldest() -> str:
    """A folder to put first on PYTHONPATH: that Transformers and what it needs, which does not include torch."""
    folder = VENV / f"transformers-{OLDEST_TRANSFORMERS}"
    if not folder.exists():
        partial = VENV / "transformers-partial"
        shutil.rmtree(partial, ignore_errors=True)
        numpy = ask("import numpy; print(numpy.__version__)")
        requirements = [f"transformers=={OLDEST_TRANSFORMERS}", f"numpy=={numpy}"]
        pip_install("--target", str(partial), "--no-warn-conflicts", *requirements)
        partial.rename(folder)
    return str(folder)


def model_selection(arguments: Sequence[str]) -> list[str]:
    """The arguments, narrowed to the model tests; empty if their paths include none."""
    options, paths = [], []
    for argument in arguments:
        path = (ROOT / argument.split("::")[0]).resolve()
        if argument and path.exists() and (path == ROOT or path.is_relative_to(TESTS)):
            paths.append((argument, path))
        else:
            options.append(argument)
    if not paths or any(TESTS.is_relative_to(path) for _, path in paths):
        return [*options, *map(str, MODEL_TESTS)]
    inside = [argument for argument, path in paths if any(map(path.is_relative_to, MODEL_TESTS))]
    return [*options, *inside] if inside else []


def pytest(arguments: Sequence[str], settings: dict[str, str]) -> int:
    environment = {**os.environ, **settings}
    workers = []
    if not shutil.which("nvidia-smi"):  # the large GPU tests need the card to themselves
        workers = ["--numprocesses=auto", "--maxprocesses=8", "--dist=worksteal"]
        environment.setdefault("OMP_NUM_THREADS", "1")
    banner = "from importlib.metadata import version; print('Testing on Transformers', version('transformers'))"
    subprocess.run([str(PYTHON), "-c", banner], env=environment, check=True)
    return subprocess.run([str(PYTHON), "-m", "pytest", *workers, *arguments], cwd=ROOT, env=environment).returncode


def main() -> int:
    prepare("test", ["--editable", ".[test]", "--upgrade", "transformers"])
    status = pytest(sys.argv[1:], {})
    if status not in (0, 1) or not (selection := model_selection(sys.argv[1:])):
        return status
    search_path = os.pathsep.join(filter(None, [install_oldest(), os.environ.get("PYTHONPATH")]))
    # The newest Hub client registers a pytest plugin that the older one, which now shadows it, lacks.
    oldest = pytest(["-p", "no:huggingface_hub", *selection], {"PYTHONPATH": search_path})
    return status or (0 if oldest == NOTHING_SELECTED and sys.argv[1:] else oldest)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
