"""Sets up .venv if need be, then runs the main job there. The arguments are those of demo.py.

python3 scripts/run.py                     # train a small model, save it, reload it, stream text
python3 scripts/run.py Qwen/Qwen3.5-0.8B   # generate with a Hub model or a folder
"""

import subprocess
import sys

from harness.environment import PYTHON, ROOT, prepare, windows_gpu_advice


def main() -> int:
    prepare("run", ["--editable", "."])
    if advice := windows_gpu_advice():
        print(advice, file=sys.stderr, flush=True)
    return subprocess.run([str(PYTHON), str(ROOT / "scripts" / "demo.py"), *sys.argv[1:]]).returncode


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
