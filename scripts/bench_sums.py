"""The two small sums on large inputs, in TileLang and in Triton, against the GPU's copy bandwidth.

    python scripts/bench_sums.py

Each answer is first compared with the reference's in fp32. A rate is the bytes read and written over the device time.
Writes sums.json and sums.md.
"""

import functools
from collections.abc import Callable

import torch

from harness.measure import DEVICE, copy_bandwidth, kernel_times, relative_error
from harness.report import Report, cell, make_parser, table
from harness.turns import take_turn
from qwen_gdn import kernels

LIMITS = {torch.bfloat16: 4e-3, torch.float32: 1e-5}
CASES: list[tuple[Callable[..., torch.Tensor], tuple[int, ...], tuple[int, ...]]] = [
    (kernels.chunk_local_cumsum, (1, 2**22, 16), ()),
    (kernels.chunk_local_cumsum, (1, 2**22, 32), ()),
    (kernels.group_reduce_vector, (1, 2**15, 32, 128), (16,)),
]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--backends", nargs="+", default=["tilelang", "triton"])
    parser.add_argument("--shrink", type=int, default=1, help="divides the tokens, for a dry run")
    args = parser.parse_args()

    calls = {}
    for op, (rows, tokens, *rest), options in CASES:
        for dtype, limit in LIMITS.items():
            x = torch.randn(rows, tokens // args.shrink, *rest, device=DEVICE).to(dtype)
            want = op(x.float(), *options, backend="reference")
            ways = [functools.partial(op, x, *options, backend=backend) for backend in args.backends]
            if (error := max(relative_error(way(), want) for way in ways)) > limit:
                raise SystemExit(f"{op.__name__} errs by {error:.1e} in {dtype}, where {limit} is allowed.")
            label = op.__name__, str(list(x.shape)), str(dtype).removeprefix("torch.")
            calls[label] = ways, (x.numel() + want.numel()) * x.itemsize
    take_turn()
    report, bandwidth, lines = Report("sums", args.out), copy_bandwidth(), []
    for label, (ways, moved) in calls.items():
        fractions = [moved / sum(kernel["ms"] for kernel in kernel_times(way).values()) / bandwidth for way in ways]
        report.add(case=label, share_of_copy=dict(zip(args.backends, fractions, strict=True)))
        lines.append([*label, *(cell([fraction], "{:.0%}") for fraction in fractions)])
    title = f"Fraction of the copy bandwidth, {bandwidth / 1e9:.2f} TB/s:"
    report.finish(table(title, ["Op", "Input", "Dtype", *args.backends], lines))


if __name__ == "__main__":
    main()
