"""The gated delta rule beside flash-linear-attention (FLA) and FlashQLA: device time, forward and with backward.

    python scripts/bench_rule.py                     # the table; run warm_peers.py once before
    python scripts/bench_rule.py --peers --kernels   # ours alone, kernel by kernel
    python scripts/bench_rule.py --peers --heads 16/32 --tokens 8x4096 ragged --no-check
    python scripts/bench_rule.py --peers FlashQLA --heads 16/48 2/8 --gates fading lasting mixed
    python scripts/bench_rule.py --peers cuDNN --heads 16/16    # needs nvidia-cudnn-frontend 1.35 and Hopper

Outputs, final states and gradients are first compared with the fp32 reference on the same inputs. The bandwidth
bound is the time to move each pass's arguments and results at the GPU's measured copy bandwidth. `--peers` selects the
baselines. Writes rule.json and rule.md.
"""

import functools

from harness import peers
from harness.backend import forbid_fallback
from harness.cases import TOKENS, Op, add_shape_options, grid, rule_case
from harness.contest import (
    OURS,
    add_contest_options,
    error_table,
    kernel_table,
    run_contest,
    time_table,
)
from harness.report import Report, make_parser
from qwen_gdn.kernels import chunk_gated_delta_rule

LIMIT = 6e-3
BASELINES: dict[str, Op] = {"FLA": peers.fla_rule, "FlashQLA": peers.flashqla_rule, "cuDNN": peers.cudnn_rule}


def ours(backend: str | None) -> Op:
    return functools.partial(chunk_gated_delta_rule, output_final_state=True, backend=backend)


def main() -> None:
    parser = make_parser(__doc__)
    add_shape_options(parser, TOKENS)
    add_contest_options(parser, list(BASELINES), ["FLA", "FlashQLA"])
    args = parser.parse_args()
    peers.pin_caches()
    forbid_fallback()

    report, shapes = Report("rule", args.out), grid(args.heads, args.tokens, args.gates)
    cases = [rule_case(shape) for shape in shapes]
    ops = {OURS: ours(args.backend)} | {name: BASELINES[name] for name in args.peers}
    run_contest(report, cases, ops, ours("reference") if args.check else None, LIMIT)
    report.finish(
        time_table(report, shapes, args.peers, "device"),
        error_table(report, list(ops)),
        kernel_table(report, shapes) if args.kernels else "",
    )


if __name__ == "__main__":
    main()
