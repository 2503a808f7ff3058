"""The decode step's kernels compile for cards that are not here, and fit them.

python -m tests.kernels.test_decode_compiles CAPABILITY DTYPE ROWS HIDDEN INTERMEDIATE    # prints what each needs
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.kernels.compile_targets import SHARED_BYTES, compile_for, resources

SMALLEST, LARGEST = (1024, 3584), (5120, 17408)  # of the released dense models
EXPERTS = {1024: (2048, 256, 8, 512), 5120: (4096, 512, 10, 1024)}  # likewise: hidden size, count, top and width
STREAMING = ("_project", "_regroup", "_route", "_expand", "_contract")  # these may not spill
VARIANTS = [
    (capability, dtype, rows, *sizes)
    for capability in SHARED_BYTES
    for dtype, rows, sizes in [
        ("bfloat16", 1, SMALLEST), ("bfloat16", 32, SMALLEST), ("float16", 1, LARGEST), ("float16", 2, LARGEST),
        ("float32", 1, SMALLEST), ("float32", 64, SMALLEST),
    ]
]  # fmt: skip


@pytest.mark.parametrize(
    "variant",
    [x if x[:3] == (90, "bfloat16", 32) else pytest.param(x, marks=pytest.mark.full) for x in VARIANTS],
    ids=lambda variant: "-".join(map(str, variant)),
)
def test_the_step_fits_its_card(variant):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command, root = [sys.executable, "-m", __name__, *map(str, variant)], Path(__file__).resolve().parents[2]
    result = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert {kernel["kernel"] for kernel in kernels} >= {"_advance", "_attend", "_merge", *STREAMING}
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_BYTES[variant[0]]] == []
    assert [kernel for kernel in kernels if kernel["kernel"] in STREAMING and kernel["stack"]] == []


def main(capability, dtype, rows, hidden, intermediate):
    from qwen_gdn.kernels import decode, launch
    from qwen_gdn.kernels.decode import pdl, tiles

    def new(*shape, dtype=getattr(torch, dtype)):  # noqa: B008
        return torch.empty(shape, dtype=dtype)

    def workload():
        residual, projected = new(rows, hidden, dtype=torch.float32), new(rows, 8224, dtype=torch.float32)
        norm, live = decode.Norm(new(hidden), 1e-6, new(rows, hidden)), new(rows, dtype=torch.bool)
        convolution = decode.Convolution(new(6144, 4), new(rows, 6144, 4), live)
        weights = [new(size, hidden) for size in (6144, 2048, 16, 16)]
        decode.project(residual, norm, weights, projected, convolution, first=False)
        states = new(rows, 16, 128, 128, dtype=torch.float32)
        decode.advance(projected, states, new(16), new(16), new(128), 1e-6, live, new(rows, 2048))
        decode.project_gated(residual, norm, *[new(intermediate, hidden)] * 2, new(rows, intermediate))
        decode.project_onto(new(rows, intermediate), new(hidden, intermediate), residual)
        keys, rotary = new(rows, 2, 256, 256), decode.Rotary(new(32, dtype=torch.float32), 1.0, 11, 10)
        decode.attend(
            projected, new(256), new(256), 1e-6, 0.06, rotary, keys, keys, new(rows, 256, dtype=torch.bool),
            new(1 + 3 * rows, dtype=torch.int64), live, decode.attention_scratch(keys, 8), new(rows, 2048),
        )  # fmt: skip
        decode.regroup(projected, new(8224, dtype=torch.int32), convolution, projected)
        mixture(live, *EXPERTS[hidden])

    def mixture(live, hidden, experts, top, width):
        residual, logits = new(rows, hidden, dtype=torch.float32), new(rows, experts + 1, dtype=torch.float32)
        norm, routed = decode.Norm(new(hidden), 1e-6, new(rows, hidden)), new(rows, top, width)
        routing = decode.Routing(new(rows, top, dtype=torch.int32), new(rows, top + 1, dtype=torch.float32))
        decode.project_gated(residual, norm, *[new(width, hidden)] * 2, new(rows, width))
        decode.project(residual, norm, [new(experts, hidden), new(1, hidden)], logits, None, first=False)
        decode.route(logits, True, routing)
        decode.expand(residual, norm, new(1, 2 * width, hidden), routing, live, routed)
        decode.contract(routed, new(1, hidden, width), new(rows, width), new(hidden, width), routing, live, residual)

    def report(compiled, seconds):
        print(json.dumps({**resources(compiled), "seconds": round(seconds, 1)}), flush=True)

    with (
        mock.patch.object(tiles, "card", lambda device: launch.Card(capability, SHARED_BYTES[capability], 132)),
        mock.patch.object(pdl, "_can_overlap", lambda like: capability >= 90),
    ):
        compile_for(capability, workload, report)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:]))
