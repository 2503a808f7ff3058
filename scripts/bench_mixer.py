"""The mixer beside a baseline: device time, eager time and memory.

    python scripts/bench_mixer.py                              # the tables; run warm_peers.py once before
    python scripts/bench_mixer.py --peers --kernels --memory   # ours alone, kernel by kernel, no memory table
    python scripts/bench_mixer.py --backend triton --peers FLA # Triton against Triton

The baseline is FLA's convolution, a split, gates in PyTorch, FlashQLA and FLA's gated norm. `--peers FLA`
has FLA's own rule in place of FlashQLA. Outputs and gradients
are first compared with the fp32 reference on the same inputs. Memory is measured for the first head layout; at
327,680 tokens it needs an 80 GB GPU. Writes mixer.json and mixer.md.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from harness import peers
from harness.backend import forbid_fallback
from harness.cases import EVEN_TOKENS, MEMORY_TOKENS, Op, Shape, add_shape_options, grid, mixer_case
from harness.contest import (
    OURS,
    WAYS,
    add_contest_options,
    error_table,
    kernel_table,
    run_contest,
    time_table,
)
from harness.measure import ON_GPU, peak_bytes, saved_bytes
from harness.report import Report, cell, make_parser, ratio, summarize, table
from qwen_gdn.kernels import gated_delta_mixer

LIMIT = 1.2e-2
BASELINES: dict[str, Op] = {"peers": peers.stack_mixer, "FLA": peers.fla_mixer}
CAVEAT = "The baseline's convolution is FLA's. The `causal-conv1d` extension may be faster; it was not measured."


def ours(backend: str | None) -> Op:
    def op(**inputs: Any) -> tuple[torch.Tensor, ...]:
        return gated_delta_mixer(**inputs, backend=backend)[:1]

    return op


def measure_memory(report: Report, shapes: Sequence[Shape], ops: Mapping[str, Op]) -> None:
    for stack, op in ops.items():
        for shape in shapes:
            row: dict[str, Any] = {"stack": stack, "shape": str(shape)}
            try:
                case = mixer_case(shape)
                if not all(result.isfinite().all() for result in case.forward_backward(op).values()):
                    raise ArithmeticError("a result is not finite")
                row["saved_bytes"] = saved_bytes(functools.partial(case.call, op))
                for way in WAYS if ON_GPU else ():
                    row[f"{way}_peak_bytes"] = peak_bytes(functools.partial(getattr(case, way), op))
                del case
            except Exception as error:
                if stack == OURS:
                    raise
                row["failure"] = summarize(error)
            report.add(**row)


def memory_table(report: Report, shapes: Sequence[Shape], stacks: Sequence[str]) -> str:
    rows = []
    for shape in shapes:
        for stack in stacks:
            keys = [*(f"{way}_peak_bytes" for way in WAYS), "saved_bytes"]
            sizes = [report.get(key, stack=stack, shape=str(shape)) for key in keys]
            total, each = ([ratio(size, unit) for size in sizes] for unit in (2**30, 2**10 * sum(shape.lengths)))
            rows.append([*shape[:2], stack, cell(total[:2]), cell(each[:2], "{:.1f}"), cell(total[2:]), cell(each[2:])])
    title = "Memory. Peaks are forward / forward + backward, beyond the inputs; saved tensors include the inputs:"
    return table(title, ["Heads", "Tokens", "", "Peak GiB", "KiB a token", "Saved GiB", "KiB a token"], rows)


def main() -> None:
    parser = make_parser(__doc__)
    add_shape_options(parser, EVEN_TOKENS)
    add_contest_options(parser, list(BASELINES), ["peers"])
    parser.add_argument("--memory", nargs="*", default=MEMORY_TOKENS, help="the memory table's tokens; none skips it")
    args = parser.parse_args()
    peers.pin_caches()
    forbid_fallback()

    report, shapes = Report("mixer", args.out), grid(args.heads, args.tokens, args.gates)
    ops = {OURS: ours(args.backend)} | {name: BASELINES[name] for name in args.peers}
    reference = ours("reference") if args.check else None
    run_contest(report, [mixer_case(shape) for shape in shapes], ops, reference, LIMIT, eager=True)
    long_shapes = grid(args.heads[:1], args.memory)
    try:
        measure_memory(report, long_shapes, ops)
    finally:
        report.finish(
            time_table(report, shapes, args.peers, "device"),
            time_table(report, shapes, args.peers, "eager"),
            CAVEAT if args.peers else "",
            memory_table(report, long_shapes, list(ops)) if long_shapes else "",
            error_table(report, list(ops)),
            kernel_table(report, shapes) if args.kernels else "",
        )


if __name__ == "__main__":
    main()
