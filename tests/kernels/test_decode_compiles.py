"""The decode step's kernels compile for GPUs that are not here, and fit them.

python -m tests.kernels.test_decode_compiles CAPABILITY DTYPE ROWS HIDDEN INTERMEDIATE RANK    # prints what each needs
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from qwen_gdn.generation.decode import GROUPED_ROWS
from tests.kernels.compile_targets import SHARED_BYTES, print_decode_resources

SMALLEST, LARGEST = (1024, 3584), (5120, 17408)  # of the released dense models
EXPERTS = {1024: (2048, 256, 8, 512), 5120: (4096, 512, 10, 1024)}  # likewise: hidden size, count, top and width
MAY_SPILL = ("_advance", "_attend", "_merge", "_attend_chunks")  # the others stream weights
VARIANTS = [
    (capability, dtype, rows, *sizes, rank)
    for capability in SHARED_BYTES
    for dtype, rows, sizes, rank in [
        ("bfloat16", 1, SMALLEST, 16), ("bfloat16", 32, SMALLEST, 16), ("float16", 1, LARGEST, 0),
        ("float16", 2, LARGEST, 0), ("bfloat16", 8, SMALLEST, 0), ("float32", 1, SMALLEST, 0),
        ("float32", 64, SMALLEST, 0),
    ]
] + [(90, "bfloat16", 256, *SMALLEST, 16), (90, "float16", 512, *LARGEST, 0)]  # fmt: skip


@pytest.mark.parametrize(
    "variant",
    [x if x[:3] == (90, "bfloat16", 32) else pytest.param(x, marks=pytest.mark.full) for x in VARIANTS],
    ids=lambda variant: "-".join(map(str, variant)),
)
def test_the_step_fits_its_gpu(variant):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command, root = [sys.executable, "-m", __name__, *map(str, variant)], Path(__file__).resolve().parents[2]
    result = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert {kernel["kernel"] for kernel in kernels} >= {"_project", "_regroup", "_route", "_score", "_draw", *MAY_SPILL}
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_BYTES[variant[0]]] == []
    assert [kernel for kernel in kernels if kernel["kernel"] not in MAY_SPILL and kernel["stack"]] == []
    assert [kernel for kernel in kernels if kernel["races"]] == []


def main(capability, dtype, rows, hidden, intermediate, rank):
    from qwen_gdn.kernels import decode
    from qwen_gdn.kernels.descriptors import Adapter, RowMetadata, SamplingTables, Weight

    def new(*shape, dtype=getattr(torch, dtype)):  # noqa: B008
        return torch.empty(shape, dtype=dtype)

    def weight(*shape):
        *experts, outputs, inputs = shape
        down, up = new(*experts, rank, inputs, dtype=torch.float32), new(*experts, outputs, rank, dtype=torch.float32)
        return Weight(new(*shape), Adapter(down, up, 2.0) if rank else None)

    low, active, slots = new(1024, dtype=torch.float32), new(rows, dtype=torch.bool), new(rows, dtype=torch.int32)

    def workload():
        residual, projected = new(rows, hidden, dtype=torch.float32), new(rows, 8224, dtype=torch.float32)
        norm, counters = decode.Norm(new(hidden), 1e-6, new(rows, hidden)), new(4, rows, dtype=torch.int64)
        pages, token_mask = new(rows, 1, dtype=torch.int32), new(rows, 256, dtype=torch.bool)
        metadata = RowMetadata(active, slots, counters[0], counters[1:], pages, token_mask)
        convolution = decode.Convolution(new(6144, 4), new(rows, 6144, 4), slots, active)
        decode.project(residual, norm, [weight(n, hidden) for n in (6144, 2048, 16, 16)], low, projected, convolution)
        states = new(rows, 16, 128, 128, dtype=torch.float32)
        mixed, output = new(rows, 2048), weight(hidden, 2048)
        parts = decode.advance(projected, states, new(16), new(16), new(128), 1e-6, metadata, output, low, mixed)
        decode.project_onto(mixed, output, low, residual, parts)
        decode.project_gated(residual, norm, *[weight(intermediate, hidden)] * 2, low, new(rows, intermediate))
        decode.project_onto(new(rows, intermediate), weight(hidden, intermediate), low, residual)
        keys, rotary = new(rows, 2, 256, 256), decode.Rotary(new(32, dtype=torch.float32), 1.0, 11, 10)
        scratch = decode.attention_scratch(keys, metadata, 8)
        decode.attend(
            projected, new(256), new(256), 1e-6, 0.06, rotary, keys, keys, metadata, scratch, output, low, mixed
        )
        decode.project(residual, norm, [Weight(new(2048, hidden, dtype=torch.float32))], low, projected)  # autocast
        decode.regroup(projected, None, convolution, projected)
        decode.project(residual, norm, [weight(n, hidden) for n in (6144, 2048, 16, 16)], low, projected)
        decode.regroup(projected, new(8224, dtype=torch.int32), convolution, projected)
        moe(*EXPERTS[hidden])
        unpadded = metadata._replace(token_mask=None)
        decode.attend(
            projected, new(256), new(256), 1e-6, 0.06, rotary, keys, keys, unpadded, scratch, output, low, mixed
        )
        for queries in (new(1, 100, 8, 256), new(1, 300, 8, 256)):
            decode.attend_chunks(queries, keys[:1], keys[:1], new(rows + 1, dtype=torch.int32), slots, pages, 0.06)
        tables = SamplingTables(low, counters, pages, counters)
        decode.sample(new(rows, 248_320), slots, counters[0], tables)
        decode.argmax(new(rows, 248_320))
        decode.checksums(counters)

    def moe(hidden, experts, top, width):
        residual, logits = (new(rows, size, dtype=torch.float32) for size in (hidden, 2 * width + experts + 1))
        norm, routed = decode.Norm(new(hidden), 1e-6, new(rows, hidden)), new(rows, top, width)
        routing = decode.Routing(new(rows, top, dtype=torch.int32), new(rows, top + 1, dtype=torch.float32))
        gate_up, down, shared = weight(1, 2 * width, hidden), weight(1, hidden, width), new(rows, width)
        decode.project(residual, norm, [weight(size, hidden) for size in (width, width, experts, 1)], low, logits)
        decode.route(logits, True, routing, shared)
        if rows < GROUPED_ROWS:
            decode.expand(residual, norm, gate_up, routing, active, low, routed)
            decode.contract(routed, down, shared, weight(hidden, width), routing, active, low, low, residual)
            return
        groups = decode.Groups(new(experts, rows, dtype=torch.int32), new(experts, dtype=torch.int32))
        outputs = new(rows, top, hidden, dtype=torch.float32)
        decode.group(routing, active, groups)
        decode.expand_grouped(norm.output, gate_up, routing, groups, low, routed)
        decode.contract_grouped(routed, down, routing, groups, low, outputs)
        decode.combine(outputs, residual, routing, active, residual)

    print_decode_resources(capability, workload)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:]))
