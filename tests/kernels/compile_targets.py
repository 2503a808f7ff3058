"""Compiles the Triton kernels for GPUs that are not here, and prints what each needs as a line of JSON.

    python -m tests.kernels.compile_targets CAPABILITY DTYPE KEY_DIM VALUE_DIM [WORKLOAD ...]

The public ops run on CPU tensors with every launch turned into a compilation, so these are the variants that a real
call would build. It needs a process of its own, without the interpreter.
"""

import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from unittest import mock

import torch

from qwen_gdn import env

SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
TOKENS, KEY_HEADS, VALUE_HEADS = 70, 16, 32


def differentiate(outputs, inputs):
    torch.autograd.grad(outputs[0], inputs, torch.empty_like(outputs[0]))


def mixer(kernels, new, key_dim, value_dim):
    channels = 2 * KEY_HEADS * key_dim + VALUE_HEADS * value_dim
    inputs = [new(1, TOKENS, channels), new(1, TOKENS, VALUE_HEADS, value_dim)]
    inputs += [new(1, TOKENS, VALUE_HEADS), new(1, TOKENS, VALUE_HEADS)]
    inputs += [new(channels, 4), new(VALUE_HEADS), new(VALUE_HEADS), new(value_dim)]
    differentiate(kernels.gated_delta_mixer(*inputs, key_dim=key_dim, backend="triton"), inputs)


def rule(kernels, new, key_dim, value_dim):
    inputs = [new(1, TOKENS, KEY_HEADS, key_dim), new(1, TOKENS, KEY_HEADS, key_dim)]
    inputs += [new(1, TOKENS, VALUE_HEADS, value_dim), new(1, TOKENS, VALUE_HEADS), new(1, TOKENS, VALUE_HEADS)]
    differentiate(kernels.chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True, backend="triton"), inputs)


def small(kernels, new, key_dim, value_dim):
    from qwen_gdn.kernels.triton.l2norm import l2norm

    for size in (1024, 16384):  # the second is wider than a tile
        inputs = [new(1, TOKENS, size), new(size), new(size)]
        differentiate([kernels.norm_add(*inputs, backend="triton")], inputs)
    with torch.no_grad():
        l2norm(new(1, TOKENS, KEY_HEADS, key_dim))
        gate = new(2, VALUE_HEADS)
        kernels.gdn_decode_pool(
            new(2, 2 * KEY_HEADS * key_dim + VALUE_HEADS * value_dim), gate, gate, gate[0].float(), gate[0],
            torch.empty(2, VALUE_HEADS, value_dim, key_dim), torch.arange(2, dtype=torch.int32), backend="triton",
        )  # fmt: skip
        kernels.chunk_local_cumsum(new(1, TOKENS, VALUE_HEADS), backend="triton")
        kernels.group_reduce_vector(new(1, TOKENS, VALUE_HEADS, key_dim), KEY_HEADS, backend="triton")


def decoder(kernels, new, key_dim, value_dim, size=1024):
    x, heads, tables = new(1, TOKENS, size), new(1, TOKENS, 8, 256), new(1, TOKENS, 1, 64).detach()
    inputs = [x, new(size)]
    outputs = kernels.decoder.add_norm(x, x, inputs[1], 1e-6, x.dtype)
    torch.autograd.grad(outputs, inputs, outputs)
    differentiate([kernels.decoder.gated(x, x, True)], [x])
    differentiate([kernels.decoder.norm_rotate(heads, new(256), tables, tables, 1e-6)], [heads])
    inputs = [new(1, 1), new(248320, 1)]
    differentiate([kernels.fused_linear_cross_entropy(*inputs, torch.zeros(1).long(), backend="triton")], inputs)
    inputs = [new(16, size), new(16)]
    differentiate([kernels.experts.weighted_swiglu(*inputs)], inputs)
    kernels.experts.collect(inputs[0], kernels.experts.sort_routes(torch.arange(16).view(2, 8), 256))


def quantized(kernels, new, key_dim, value_dim):
    """test_quantized_compiles.py has the other formats and the products of several rows."""
    from qwen_gdn.kernels.ops import quantized
    from tests.kernels.quantized_cases import random_weight

    x, (codes, _, quantization) = new(1, 1024).detach(), random_weight("int4", 64, 1024, device="cpu")
    quantized.dequantize(codes, quantization, x.dtype)
    quantized.linear(x, codes, quantization)
    codes, _, quantization = random_weight("int4", 2, 128, 1024, device="cpu")
    quantized.grouped_linear(new(128, 1024).detach(), torch.empty(2, dtype=torch.int32), codes, quantization)


WORKLOADS = {"mixer": mixer, "rule": rule, "small": small, "decoder": decoder, "quantized": quantized}
WORKLOADS |= {f"decoder{size}": functools.partial(decoder, size=size) for size in (4096, 8192)}


def hopper(kernels, new, key_dim, value_dim):
    """The Triton stage that only the TileLang backend has."""
    from qwen_gdn.kernels.tilelang import schedule
    from qwen_gdn.kernels.triton.operands import gates_of, operands_of
    from qwen_gdn.kernels.triton.sequences import sequences_of

    heads, gate = new(1, TOKENS, 16, 128), new(1, TOKENS, 16)
    for gates, l2norm in ((gates_of(gate, gate), True), (gates_of(gate, gate, new(16), new(16)), False)):
        operands = operands_of(heads, heads, heads, gates, sequences_of(heads, None), 1.0, l2norm)
        schedule.schedule(operands, new(128), heads)


def mlp(kernels, new, key_dim, value_dim):
    """Only Hopper takes it."""
    kernels.decoder.swiglu_gemm(new(1, TOKENS, 1024), new(3584, 1024), new(3584, 1024))


def overwrites_wgmma_operands(ir):
    """Whether a loop computes a wgmma's left operand while an earlier wgmma may still read it. See `awaited_dot`."""
    awaited = r"warp_group_dot_wait .*pendings = 0"
    for dot in re.finditer(r"warp_group_dot (%\w+),.*isAsync = true.*#ttg.dot_op", ir):
        if "scf.for" in (before := ir[: dot.start()]) and "scf.yield" in (after := ir[dot.end() :]):
            until_operand = before.rpartition("scf.for")[2].partition(f"{dot[1]} = ")[0]
            if not re.search(awaited, until_operand + after.partition("scf.yield")[0]):
                return True
    return False


def resources(compiled):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {
        "kernel": compiled.name,
        "shared": compiled.metadata.shared,
        "tensor_memory": getattr(compiled.metadata, "tmem_size", None) or 0,
        "registers": int(registers),
        "stack": int(stack),
        "tcgen05": "tcgen05" in compiled.asm["ptx"],
        "tensor_cores": "mma" in compiled.asm["ptx"],
        "races": overwrites_wgmma_operands(compiled.asm["ttgir"]),
    }


def compile_for(capability, workload, report):
    """Calls `workload`, and `report(compiled kernel, seconds)` in place of each of its launches."""
    import triton
    from triton.backends.compiler import GPUTarget

    from qwen_gdn.kernels import dispatch, launch
    from qwen_gdn.kernels.triton import operands, runtime

    def build(kernel, args, constants):
        start = time.perf_counter()
        report(
            kernel.run(*args, grid=(1,), warmup=True, enable_fp_fusion=True, **constants), time.perf_counter() - start
        )

    driver = mock.Mock(get_current_target=lambda: GPUTarget("cuda", capability, 32), get_current_device=lambda: 0)
    triton.runtime.driver.set_active(driver)
    with (
        mock.patch.object(
            operands, "gpu_info", lambda device: launch.GpuInfo(capability, SHARED_BYTES[capability], 132)
        ),
        mock.patch.object(dispatch, "decline", lambda backend, request: None),
        mock.patch.dict(os.environ, {env.BACKEND: "triton"}),
        runtime.tracing(build),
    ):
        workload()


def print_decode_resources(capability, workload):
    """Compiles the decode kernels that `workload` launches, and prints what each needs."""
    from qwen_gdn.kernels import launch
    from qwen_gdn.kernels.decode import pdl, tiles

    def report(compiled, seconds):
        print(json.dumps({**resources(compiled), "seconds": round(seconds, 1)}), flush=True)

    with (
        mock.patch.object(tiles, "gpu_info", lambda device: launch.GpuInfo(capability, SHARED_BYTES[capability], 132)),
        mock.patch.object(pdl, "_has_pdl", lambda like: capability >= 90),
    ):
        compile_for(capability, workload, report)


def main(capability, dtype, key_dim, value_dim, *names):
    from qwen_gdn import kernels

    def new(*shape):
        return torch.empty(shape, dtype=getattr(torch, dtype), requires_grad=True)

    def workload():
        for name in names or WORKLOADS:
            (WORKLOADS | {"hopper": hopper, "mlp": mlp})[name](kernels, new, int(key_dim), int(value_dim))

    def report(compiled, seconds):
        print(json.dumps({**resources(compiled), "seconds": round(seconds, 1)}), flush=True)

    compile_for(int(capability), workload, report)


if __name__ == "__main__":
    main(*sys.argv[1:])
