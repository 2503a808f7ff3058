"""A user's fresh environment: it borrows the libraries that run these tests, and cannot see this checkout."""

import os
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class Environment:
    def __init__(self, folder, without=()):
        """`without` names libraries to leave out. Each of the others is a symbolic link."""
        self.folder, self.prefix = folder, folder / "environment"
        venv.create(self.prefix, symlinks=True)
        self.packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(self.prefix)}))
        sources = [Path(entry).resolve() for entry in dict.fromkeys(sys.path) if any(Path(entry).glob("*.dist-info"))]
        mirrors = [self.prefix / f"borrowed-{number}" for number in range(len(sources))]
        for source, mirror in zip(sources, mirrors, strict=True):
            mirror.mkdir()
            for path in source.iterdir():
                if "qwen_gdn" not in path.name and path.name.partition("-")[0] not in without:
                    (mirror / path.name).symlink_to(path)
        (self.packages / "borrowed.pth").write_text("".join(f"{mirror}\n" for mirror in mirrors))

    def run(self, program, *arguments, **settings):
        """What one of the environment's programs prints. It must succeed."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "HF_"))}
        private = {"HF_HOME": str(self.folder / "huggingface"), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        command = [self.prefix / "bin" / program, *arguments]
        result = subprocess.run(
            command, cwd=self.folder, env=inherited | private | settings, capture_output=True, text=True, check=False
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout


def files_of_package(folder):
    """The content of each file, by its path within `folder`, less what Python and editors leave there."""
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in paths.items() if not re.search(r"__pycache__|(^|/)\.|~$", name)}
