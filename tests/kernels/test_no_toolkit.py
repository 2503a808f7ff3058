"""A machine with what pip installs and a C compiler, and no CUDA toolkit."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]
TOOLKIT = {"nvcc", "ptxas", "nvlink", "fatbinary", "cuobjdump", "nvdisasm"}

FOR_ABSENT_GPUS = """
import torch
from qwen_gdn import kernels, report
from qwen_gdn.kernels.sm70 import build
from tests.kernels import compile_targets, old_gpus

for capability in (75, 80):
    with old_gpus.reported(capability):
        print(*report._backends(("gated_delta_mixer",), torch.device("cuda", 0), torch.float16, 128, 128))
print("sm70 built", len(build.build("peaks.cu", torch.float16, "sm_75")))
compile_targets.compile_for(
    80,
    lambda: kernels.group_reduce_vector(torch.empty(1, 70, 2, 8), 1, backend="triton"),
    lambda kernel, _: print("triton built", len(kernel.asm["cubin"])),
)
"""
ON_THE_CARD = """
import warnings
import qwen_gdn
from tests.kernels.cases import FP16, dense
from tests.kernels.harness import MIXER, assert_matches_oracle

warnings.filterwarnings("error", "qwen_gdn runs .* on its 'reference'")
assert_matches_oracle(MIXER, None, MIXER.inputs(FP16, dense(1, 70)))
print(qwen_gdn.describe())
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the GPU backends' packages are for Linux")


@pytest.fixture
def run_without_a_toolkit(tmp_path):
    """Runs a program in a fresh process with empty kernel caches, and returns what it printed."""
    programs = tmp_path / "bin"
    programs.mkdir()
    for name, path in {
        path.name: path for folder in os.get_exec_path()[::-1] for path in Path(folder).glob("*")
    }.items():
        if name not in TOOLKIT:
            (programs / name).symlink_to(path)
    dropped = ("CUDA_HOME", "CUDA_PATH", "TRITON_", "TILELANG_", "QWEN_GDN_", "XDG_CACHE_HOME")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    environment |= {"PATH": str(programs), "HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}

    def run(program):
        command = [sys.executable, "-c", program]
        result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-4000:]
        return result.stdout

    return run


@pytest.mark.skipif(torch.cuda.is_available(), reason="the next test does it on the GPU")
def test_the_gpu_backends_are_chosen_and_compile(run_without_a_toolkit):
    printed = run_without_a_toolkit(FOR_ABSENT_GPUS)
    assert re.findall(r"gated_delta_mixer +(\w+)", printed) == ["sm70", "triton"]
    assert re.findall(r"(\w+) built \d{4}", printed) == ["sm70", "triton"]


@pytest.mark.gpu
def test_a_gpu_backend_runs_and_describe_names_it(run_without_a_toolkit):
    assert re.search(r"gated_delta_mixer +(tilelang|triton|sm70)\n", run_without_a_toolkit(ON_THE_CARD))
