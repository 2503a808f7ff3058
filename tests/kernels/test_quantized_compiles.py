"""The kernels for quantized weights compile for GPUs that are not here, fit them and keep to their registers.

python -m tests.kernels.test_quantized_compiles CAPABILITY DTYPE FORMAT ROWS RANK [PART ...]    # prints what each needs
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from qwen_gdn.generation.decode import GROUPED_ROWS
from qwen_gdn.kernels.descriptors import FEW_ROWS, Adapter, Quantization, Weight
from tests.kernels.compile_targets import SHARED_BYTES, compile_for, resources
from tests.kernels.quantized_cases import random_weight

PARTS = ("ops", "dense", "moe")
IN_REGISTERS = ("_project", "_grouped_gemm", "_quantized_linear")
SPILLED_BYTES = {"_quantized_grouped_linear": 16}  # its registers are capped, so that two programs share an SM
VARIANTS = [
    (capability, *variant)
    for capability in SHARED_BYTES
    for variant in [
        ("bfloat16", "fp8", 1, 0), ("float16", "int4-zeros", 1, 16), ("float32", "nvfp4-halves", 1, 0),
        ("float16", "fp8", 32, 16), ("bfloat16", "nvfp4-halves", 64, 0), ("float32", "int4-zeros", 32, 0),
    ]
] + [(90, "bfloat16", "int4", 256, 16), (90, "bfloat16", "fp8", 512, 0), (90, "bfloat16", "int4", 32, 0),
     (90, "bfloat16", "fp8", 32, 0), (90, "float16", "nvfp4", 4, 0)]  # fmt: skip


def compile_and_check(capability, *arguments):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command, root = [sys.executable, "-m", __name__, *map(str, (capability, *arguments))], Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_BYTES[capability]] == []
    assert [kernel for kernel in kernels if kernel["stack"] > SPILLED_BYTES.get(kernel["kernel"], 0)] == []
    assert [kernel for kernel in kernels if kernel["flushes"] or kernel["races"]] == []
    dtype, _, rows, rank = arguments[:4]
    if capability == 90 and dtype != "float32" and rows <= 32 and not rank:  # the weights stay in registers
        assert [kernel for kernel in kernels if kernel["reloads"] and kernel["kernel"] in IN_REGISTERS] == []
    return {kernel["kernel"] for kernel in kernels}


def test_fp8_compiles_for_a_gpu_without_that_type():
    assert compile_and_check(86, "bfloat16", "fp8", 1, 0, "ops") == {"_dequantize", "_quantized_linear"}


@pytest.mark.full
@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: "-".join(map(str, variant)))
def test_the_kernels_fit_their_gpu(variant):
    assert compile_and_check(*variant) >= {"_dequantize", "_quantized_linear", "_project"}


def main(capability, dtype, name, rows, rank, *parts):
    from qwen_gdn.kernels import decode, launch
    from qwen_gdn.kernels.decode import pdl, tiles
    from qwen_gdn.kernels.triton import packing, quantized

    def new(*shape, dtype=getattr(torch, dtype)):  # noqa: B008
        return torch.empty(shape, dtype=dtype)

    def weight(*shape, name=name):
        """Its memory is never touched."""

        def empty(values):
            return [new(*value.shape, dtype=value.dtype) if torch.is_tensor(value) else value for value in values]

        data, adapter, quantization = random_weight(name, *shape, dtype=new().dtype, rank=rank, device="meta")
        return Weight(
            *empty([data]), adapter and Adapter(*empty(adapter)), quantization and Quantization(*empty(quantization))
        )

    low, active, slots = new(1024, dtype=torch.float32), new(rows, dtype=torch.bool), new(rows, dtype=torch.int32)

    def ops():
        codes, _, quantization = weight(248_320, 2048)
        quantized.quantized_linear(new(min(rows, FEW_ROWS), 2048), codes, quantization)
        codes, _, quantization = weight(2, 1024, 2048)
        quantized.dequantize(codes, quantization, new().dtype)
        if rows > 1:
            quantized.quantized_grouped_linear(new(2 * rows, 2048), slots, codes, quantization)

    def dense(hidden=5120, intermediate=17408):
        """The 27B."""
        residual, projected = new(rows, hidden, dtype=torch.float32), new(rows, 16480, dtype=torch.float32)
        norm, scratch = decode.Norm(new(hidden), 1e-6, new(rows, hidden)), decode.split_scratch(residual)
        inputs = [weight(10240, hidden), weight(6144, hidden), *[weight(48, hidden, name="dense")] * 2]
        decode.project(residual, norm, inputs, low, projected, scratch=scratch)
        decode.project_onto(new(rows, 6144), weight(hidden, 6144), low, residual, 48 if rank and rows == 1 else 0)
        decode.project_gated(residual, norm, *[weight(intermediate, hidden)] * 2, low, new(rows, intermediate), scratch)
        decode.project_onto(new(rows, intermediate), weight(hidden, intermediate), low, residual, 0, scratch)

    def moe(hidden=2048, experts=256, top=8, width=512):
        """The 35B-A3B."""
        residual, routed = new(rows, hidden, dtype=torch.float32), new(rows, top, width)
        norm, shared = decode.Norm(new(hidden), 1e-6, new(rows, hidden)), new(rows, width)
        routing = decode.Routing(new(rows, top, dtype=torch.int32), new(rows, top + 1, dtype=torch.float32))
        gate_up, down = weight(1, 2 * width, hidden), weight(1, hidden, width)
        inputs = [*[weight(width, hidden)] * 2, *(weight(size, hidden, name="dense") for size in (experts, 1))]
        logits = new(rows, 2 * width + experts + 1, dtype=torch.float32)
        decode.project(residual, norm, inputs, low, logits, scratch=decode.split_scratch(residual))
        if rows < GROUPED_ROWS:
            decode.expand(residual, norm, gate_up, routing, active, low, routed)
            for shared_down in (weight(hidden, width), weight(hidden, width, name="dense")):
                decode.contract(routed, down, shared, shared_down, routing, active, low, low, residual)
            return
        groups = decode.Groups(new(experts, rows, dtype=torch.int32), new(experts, dtype=torch.int32))
        decode.project(shared, None, [weight(hidden, width)], low, residual)
        decode.expand_grouped(norm.output, gate_up, routing, groups, low, routed)
        decode.contract_grouped(routed, down, routing, groups, low, new(rows, top, hidden, dtype=torch.float32))

    def workload():
        for part in parts or PARTS:
            {"ops": ops, "dense": dense, "moe": moe}[part]()

    def report(compiled, seconds):
        """The kernels multiply subnormal numbers, which must not be flushed to zero."""
        flushes = bool(re.search(r"\b(?:fma|mul|add|sub)\.\S*ftz", compiled.asm["ptx"]))
        reloads = bool(re.search(r"local_load .*dot_op<\{opIdx = 0", compiled.asm["ttgir"]))
        found = {"flushes": flushes, "reloads": reloads, "seconds": round(seconds, 1)}
        print(json.dumps(resources(compiled) | found), flush=True)

    def gpu_info(device):
        return launch.GpuInfo(capability, SHARED_BYTES[capability], 132)

    with (
        mock.patch.object(tiles, "gpu_info", gpu_info),
        mock.patch.object(quantized, "gpu_info", gpu_info),
        mock.patch.object(packing, "gpu_info", gpu_info),
        mock.patch.object(packing, "_converts_fp8", lambda codes: capability >= 89),
        mock.patch.object(pdl, "_has_pdl", lambda like: capability >= 90),
    ):
        compile_for(capability, workload, report)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4]), int(sys.argv[5]), *sys.argv[6:])
