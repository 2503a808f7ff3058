"""Sets up the project's virtual environment. It needs only the standard library, and a rerun resumes it."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import venv
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
OLDEST_PYTHON = (3, 10)
OLDEST_TORCH = (2, 11)
TESTED_TORCH = "torch==2.13.0"  # installed where there is no torch to reuse


def ask(code: str, python: Path = PYTHON) -> str:
    """What the code prints; nothing if it fails."""
    try:
        result = subprocess.run([str(python), "-c", code], capture_output=True, text=True)
    except OSError:
        return ""
    return result.stdout.strip() if result.returncode == 0 else ""


def pip_install(*arguments: str) -> None:
    # Compiling every module to bytecode makes an install slow. Python compiles the few that are imported,
    # but with PYTHONDONTWRITEBYTECODE it would do so again at every start.
    options = [] if sys.dont_write_bytecode else ["--no-compile"]
    print(f"pip install {' '.join(arguments)}", flush=True)
    if subprocess.run([str(PYTHON), "-m", "pip", "install", *options, *arguments], cwd=ROOT).returncode:
        raise SystemExit("pip failed; its reason is above. Run this command again to resume.")


def installed_version(package: str, python: Path = PYTHON) -> str:
    """The version of a package, or an empty string if it is not installed."""
    return ask(f"from importlib.metadata import version; print(version({package!r}))", python)


def has_recent_torch(python: Path) -> bool:
    return tuple(map(int, re.findall(r"\d+", installed_version("torch", python))[:2])) >= OLDEST_TORCH


def windows_gpu_advice() -> str | None:
    """What the environment lacks to use an NVIDIA GPU on Windows, where PyPI's torch has neither CUDA nor Triton."""
    if sys.platform != "win32" or not shutil.which("nvidia-smi"):
        return None
    missing = []
    if "+cu" not in installed_version("torch"):
        missing.append("a CUDA build of torch (https://pytorch.org/get-started/locally/ gives the command)")
    if not installed_version("triton-windows"):
        missing.append("the package triton-windows, in the version that matches torch")
    if not missing:
        return None
    return (
        f"The GPU kernels cannot run yet. Use `{PYTHON} -m pip install` to add {' and '.join(missing)}. "
        f"This project is untested on Windows."
    )


def drop_unfinished(packages: Path) -> None:
    """Makes pip forget what it was installing when it was interrupted: it writes INSTALLER after a package's files."""
    for record in packages.glob("*.dist-info"):
        if not (record / "INSTALLER").exists():
            shutil.rmtree(record)


def _create() -> Path:
    """Creates or repairs the environment, and returns its site-packages folder."""
    locate = "import sysconfig; print(sysconfig.get_path('purelib'))"
    if (VENV / "pyvenv.cfg").exists() and (packages := ask(locate)):
        drop_unfinished(Path(packages))
        if installed_version("pip"):
            return Path(packages)
    print(f"Creating {VENV}", flush=True)
    try:
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    except (OSError, subprocess.CalledProcessError) as error:
        advice = "Delete that folder if it exists. On Debian and Ubuntu, install the package python3-venv."
        raise SystemExit(f"Cannot create {VENV}: {error}\n{advice}") from None
    return Path(ask(locate))


def _provide_torch(packages: Path) -> None:
    """Puts the packages of the Python that runs this on the environment's path, if they include a recent torch."""
    if has_recent_torch(PYTHON):
        return
    torch = importlib.util.find_spec("torch")
    same_python = ask("import sys; print(sys.implementation.cache_tag)") == sys.implementation.cache_tag
    if torch and torch.origin and same_python and has_recent_torch(Path(sys.executable)):
        folder = Path(torch.origin).parents[1]
        print(f"Reusing the torch in {folder}", flush=True)
        (packages / "reused-torch.pth").write_text(f"{folder}\n")
    else:
        pip_install(TESTED_TORCH)


def prepare(name: str, requirements: Sequence[str]) -> None:
    """Has pip install the requirements, unless that was done under this name for the present pyproject.toml."""
    if sys.version_info < OLDEST_PYTHON:
        raise SystemExit("This needs Python {}.{} or later.".format(*OLDEST_PYTHON))
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + repr((ROOT, requirements)).encode()).hexdigest()
    stamp = VENV / f"ready-{name}"
    if stamp.exists() and stamp.read_text() == wanted and has_recent_torch(PYTHON):
        return
    stamp.unlink(missing_ok=True)
    _provide_torch(_create())
    pip_install(*requirements)
    stamp.write_text(wanted)
