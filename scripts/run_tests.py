"""Sets up .venv if need be, runs the tests on the newest Transformers, then some again on the oldest supported one.

    python3 scripts/run_tests.py
    python3 scripts/run_tests.py --full                       # with the slow tests
    python3 scripts/run_tests.py tests/modeling -k cache -x   # pytest's arguments; paths start at the project's root
    python3 scripts/run_tests.py --install-only

By default the second run takes the tests of version-dependent code. With --full it takes every model test, and with
paths the model tests among them.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence

from harness.environment import PYTHON, ROOT, VENV, ask, pip_install, prepare

OLDEST_TRANSFORMERS = "5.17.0"
# These test the code that differs between versions of Transformers: the cache, the generation loop, activation
# checkpointing, loading and saving, and the private methods that we override.
VERSION_DEPENDENT = (
    "tests/cache",
    "tests/checkpoint/test_checkpoints.py",
    "tests/compat",
    "tests/distributed/test_engines.py",
    "tests/engine/test_generate_batch.py",
    "tests/engine/test_manager.py",
    "tests/finetuning/test_train_mtp.py",
    "tests/generation/test_generate.py",
    "tests/generation/test_never_wrong.py",
    "tests/modeling/test_mtp.py",
    "tests/modeling/test_parity.py",
    "tests/modeling/test_training.py",
    "tests/modeling/test_classes.py",
    "tests/modeling/test_classification.py",
    "tests/quantization/test_formats.py",
    "tests/serving",
    "tests/speculative/test_generate.py",
    "tests/test_compatibility.py",
    "tests/test_docs.py",
)
NEWEST_ONLY = ("tests/kernels", "tests/shipping", "tests/test_scripts.py")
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


def oldest_selection(arguments: Sequence[str]) -> list[str]:
    """The arguments for pytest on the oldest Transformers. It is empty if no test needs to run there."""
    options, paths, tests = [], {}, ROOT / "tests"
    for argument in arguments:
        path = (ROOT / argument.split("::")[0]).resolve()
        if argument and path.exists() and (path == ROOT or path.is_relative_to(tests)):
            paths[argument] = path
        else:
            options.append(argument)
    if not paths and "--full" not in options:
        return [*options, *VERSION_DEPENDENT]
    if not paths or any(map(tests.is_relative_to, paths.values())):
        return [*options, "tests", *(f"--ignore={name}" for name in NEWEST_ONLY)]
    named = [text for text, path in paths.items() if not any(path.is_relative_to(ROOT / name) for name in NEWEST_ONLY)]
    return [*options, *named] if named else []


def pytest(arguments: Sequence[str], settings: dict[str, str]) -> int:
    environment = {**os.environ, **settings}
    workers = []
    if not shutil.which("nvidia-smi"):  # the large GPU tests need the GPU to themselves
        workers = ["--numprocesses=auto", "--maxprocesses=8", "--dist=worksteal"]
        environment.setdefault("OMP_NUM_THREADS", "1")
    banner = "from importlib.metadata import version; print('Testing on Transformers', version('transformers'))"
    subprocess.run([str(PYTHON), "-c", banner], env=environment, check=True)
    return subprocess.run([str(PYTHON), "-m", "pytest", *workers, *arguments], cwd=ROOT, env=environment).returncode


def main() -> int:
    prepare("test", ["--editable", ".[test]", "--upgrade", "transformers"])
    if sys.argv[1:] == ["--install-only"]:
        return 0
    status = pytest(sys.argv[1:], {})
    if status not in (0, 1) or not (selection := oldest_selection(sys.argv[1:])):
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
