"""Every Triton kernel compiles for every supported GPU, within its shared memory. No GPU is needed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import qwen_gdn
from tests.kernels.cases import full
from tests.kernels.compile_targets import SHARED_BYTES

TRITON_VERSION = tuple(map(int, pytest.importorskip("triton").__version__.split(".")[:2]))

ROOT = Path(__file__).resolve().parents[2]
TENSOR_MEMORY_COLUMNS = 512  # SM100
WITH_MATMULS = {"_prepare", "_scan", "_scan_backward", "_within_chunk", "_through_states"}
# The largest heads of each tile size, and odd ones.
GEOMETRIES = [
    ("float16", 128, 128), ("float32", 128, 128), ("bfloat16", 64, 64), ("float32", 64, 64), ("bfloat16", 96, 192),
    ("bfloat16", 128, 256), ("bfloat16", 256, 256), ("float32", 256, 256),
]  # fmt: skip


def compile_and_check(capability, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_targets", *map(str, (capability, *arguments))]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    expected = WITH_MATMULS | ({"_quantized_grouped_linear"} if "quantized" in arguments else set())
    expected |= {"_swiglu_gemm"} if "mlp" in arguments else set()
    assert {kernel["kernel"] for kernel in kernels if kernel["tensor_cores"]} == expected
    assert not [kernel for kernel in kernels if kernel["shared"] > SHARED_BYTES[capability]]
    assert not [kernel for kernel in kernels if kernel["tensor_memory"] > TENSOR_MEMORY_COLUMNS]
    assert not [kernel for kernel in kernels if kernel["races"]]
    if TRITON_VERSION < (3, 8):
        assert not [kernel for kernel in kernels if kernel["tcgen05"]]
    return kernels


def launched_kernels():
    sources = (Path(qwen_gdn.__file__).parent / "kernels" / "triton").glob("*.py")
    return {name for path in sources for name in re.findall(r"\blaunch\(\s*(_\w+)", path.read_text(encoding="utf-8"))}


@pytest.mark.parametrize("capability", [x if x == 90 else full(x) for x in SHARED_BYTES])
def test_every_kernel_compiles_for_the_released_heads(capability):
    workloads = ["mixer", "small", "decoder", "quantized", *(["mlp"] if capability == 90 else [])]
    kernels = compile_and_check(capability, "bfloat16", 128, 128, *workloads)
    assert {kernel["kernel"] for kernel in kernels} | {"_swiglu_gemm"} == launched_kernels()


@pytest.mark.parametrize("capability", [86, 100])
def test_the_matmul_kernels_compile_with_the_other_tensor_core_instructions(capability):
    """SM80 and SM120 have the instructions and the settings of SM86, and at least its shared memory."""
    compile_and_check(capability, "bfloat16", 128, 128, "rule")


@pytest.mark.full
@pytest.mark.parametrize("capability", SHARED_BYTES)
@pytest.mark.parametrize(("dtype", "key_dim", "value_dim"), [("bfloat16", 128, 128), *GEOMETRIES])
def test_other_dtypes_and_heads(capability, dtype, key_dim, value_dim):
    compile_and_check(capability, dtype, key_dim, value_dim, "rule", "mixer", "decoder4096", "decoder8192")
