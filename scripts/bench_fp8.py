"""What FP8 GEMMs would gain in a full training step of the 4B shape. The package does not use them for training.

    python scripts/bench_fp8.py

The decoder layers' large projections are replaced by ones whose three GEMMs take e4m3 operands, with a scale for each
row along the summed axis. `torch.compile` makes the casts. The step is that of bench_training.py, and the three
GEMMs are first compared with those in bf16. Needs an 80 GB Hopper GPU. Writes fp8.json and fp8.md.
"""

from __future__ import annotations

import argparse
import functools
import math
from pathlib import Path

import torch
from torch import Tensor, nn

import bench_training
from harness import models, peers
from harness.contest import OURS
from harness.measure import DEVICE, ON_GPU, eager_ms, kernel_times, relative_error
from harness.report import Report, make_parser, table
from harness.turns import take_turn
from qwen_gdn.kernels.autograd.context import Context

LIMIT = 0.05  # of one GEMM; e4m3 rounds each of its operands by 2.7%
FEWEST_OUTPUTS = 1024  # the gates stay in bf16
LARGEST_CODE = 448


@torch.compile(dynamic=False)
def to_fp8(matrix: Tensor) -> tuple[Tensor, Tensor]:
    scales = matrix.abs().amax(1, keepdim=True).float().clamp_min(1e-30) / LARGEST_CODE
    return (matrix / scales).to(torch.float8_e4m3fn, memory_format=torch.contiguous_format), scales


def product(left: Tensor, right: Tensor, fast: bool = False) -> Tensor:
    """left right^T. The forward pass may sum in the tensor cores' own precision, which is `fast`."""
    (left_codes, left_scales), (right_codes, right_scales) = to_fp8(left.detach()), to_fp8(right.detach())
    return torch._scaled_mm(left_codes, right_codes.T, left_scales, right_scales.T, None, None, left.dtype, fast)


class Projection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight, fast=True)

    @staticmethod
    def backward(ctx: Context, doutput: Tensor) -> tuple[Tensor, Tensor]:
        (x, weight), doutput = ctx.saved_tensors, doutput.contiguous()
        return product(doutput, weight.T), product(doutput.T, x.T)


class FP8Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return Projection.apply(x.flatten(0, -2), self.weight).unflatten(0, x.shape[:-1])


def use_fp8(model: nn.Module) -> None:
    for module in model.get_submodule("model.layers").modules():
        if type(module) is nn.Linear and module.out_features >= FEWEST_OUTPUTS:
            module.__class__ = FP8Linear


def gemm_error(tokens: int, size: int) -> float:
    x, weight, doutput = (torch.randn(rows, size, device=DEVICE).bfloat16() for rows in (tokens, size, tokens))
    leaves = x.requires_grad_(), weight.requires_grad_()
    got, want = ((y, *torch.autograd.grad(y, leaves, doutput)) for y in (Projection.apply(*leaves), x @ weight.T))
    return max(map(relative_error, got, want))


def gradient_error(args: argparse.Namespace) -> float:
    model, found = bench_training.build(OURS, "full", args, **bench_training.first_layers(args)), []
    for _ in range(2):
        model.zero_grad()
        bench_training.loss_of(model, "full", bench_training.make_batch(model, "full", args)).backward()
        found.append(bench_training.gradients(model)["first layer"])
        use_fp8(model)
    return relative_error(found[1], found[0])


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--config", type=Path, default=models.RELEASED_CONFIG.with_name("Qwen3.5-4B.json"))
    parser.set_defaults(batch=models.TRAINING_BATCH)
    args = parser.parse_args()
    if not ON_GPU:
        parser.error("FP8 GEMMs need a CUDA device")
    peers.pin_caches()
    models.hide_peers()
    torch.compiler.config.recompile_limit = 64  # one for each shape of an operand
    size = models.read_config(args.config)["text_config"]["hidden_size"]
    if not (error := gemm_error(math.prod(args.batch), size)) < LIMIT:
        raise SystemExit(f"A GEMM in FP8 has an error of {error:.3f}, where {LIMIT} is allowed.")
    error = gradient_error(args)
    models.release()
    take_turn()

    report, model = Report("fp8", args.out), bench_training.build(OURS, "full", args)
    batch = bench_training.make_batch(model, "full", args)
    step = functools.partial(bench_training.step, model, "full", batch, list(model.parameters()))
    for stack in ("bf16", "FP8"):
        ms, kernels = eager_ms(step, calls=2, rounds=1), kernel_times(step, calls=1)
        casts = sum(x["ms"] for name, x in kernels.items() if name.startswith("triton_"))
        report.add(stack=stack, ms=ms, casts=casts, kernels=kernels)
        use_fp8(model)
    rows = [[row["stack"], f"{row['ms']:.0f}", f"{row['casts']:.0f}"] for row in report.rows]
    title = f"Forward and backward of the shape of {args.config.stem}. FP8 moves the gradients by {error:.0%}."
    report.finish(table(title, ["", "Step, ms", "Of which casts, ms"], rows))


if __name__ == "__main__":
    main()
