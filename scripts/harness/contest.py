"""Runs several implementations of one op on the same cases: first the answer, then the time."""

import argparse
import functools
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from harness.cases import Case, Op, Shape
from harness.measure import eager_ms, kernel_times, relative_error
from harness.report import Report, cell, geometric_mean, ratio, summarize, table

OURS = "ours"
WAYS = ("forward", "forward_backward")
PEER_LIMIT = 5e-2  # tells a wrong call from a peer's own rounding, which the tables report


def add_contest_options(parser: argparse.ArgumentParser, peers: Sequence[str]) -> None:
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers, help="name none to run ours alone")
    parser.add_argument("--backend", help="our back end; by default the one that a user gets")
    parser.add_argument("--kernels", action="store_true", help="also print the time of each of our kernels")
    parser.add_argument("--no-check", dest="check", action="store_false", help="for tuning: skip the answers")


def _errors(case: Case, op: Op, want: Mapping[str, Tensor]) -> dict[str, float]:
    errors = {name: relative_error(got, want[name]) for name, got in case.forward_backward(op).items()}
    return errors | {f"{name} (no grad)": relative_error(got, want[name]) for name, got in case.forward(op).items()}


def _times(case: Case, op: Op, eager: bool) -> dict[str, Any]:
    calls = {way: functools.partial(getattr(case, way), op) for way in WAYS}
    found: dict[str, Any] = {f"{way}_eager_ms": eager_ms(call) for way, call in calls.items() if eager}
    for way, call in calls.items():
        kernels = kernel_times(call)
        found[f"{way}_device_ms"] = sum(kernel["ms"] for kernel in kernels.values())
        found[f"{way}_kernels"] = kernels
    return found


def run_contest(
    report: Report,
    cases: Sequence[Case],
    ops: Mapping[str, Op],
    reference: Op | None,
    limit: float,
    eager: bool = False,
) -> None:
    """Adds a row for each op and case. A peer's failure is recorded; a wrong answer from ours ends the run.

    Each op finishes all its cases before the next starts, so a peer that faults the GPU costs no earlier result.
    """
    answers = [case.in_fp32().forward_backward(reference) if reference else None for case in cases]
    for stack, op in ops.items():
        allowed = limit if stack == OURS else PEER_LIMIT
        for case, want in zip(cases, answers, strict=True):
            row: dict[str, Any] = {"stack": stack, "shape": str(case.shape)}
            try:
                row["errors"] = _errors(case, op, want) if want else {}
                if wrong := [f"{name} {error:.1e}" for name, error in row["errors"].items() if error > allowed]:
                    row["failure"] = f"relative error above {allowed:g}: {', '.join(wrong)}"
                else:
                    row |= _times(case, op, eager)
            except Exception as error:
                if stack == OURS:
                    raise
                if report.get("failure", stack=stack) is None:
                    traceback.print_exc()
                row["failure"] = summarize(error)
            report.add(**row)
            outcome = row.get("failure") or cell(row[f"{way}_device_ms"] for way in WAYS) + " ms"
            print(f"{stack} {case.shape}: {outcome}", flush=True)
        if report.get("failure", stack=OURS):
            raise SystemExit(f"Our answer is wrong; {report.path} has every error.")


def time_table(
    report: Report,
    shapes: Sequence[Shape],
    peers: Sequence[str],
    clock: str,
    extra: Mapping[str, Callable[[Shape], str]] | None = None,
) -> str:
    """Every stack's times by one clock, "device" or "eager", and our speed-up over each peer."""
    extra = extra or {}

    def times(stack: str, shape: Shape) -> list[float | None]:
        return [report.get(f"{way}_{clock}_ms", stack=stack, shape=str(shape)) for way in WAYS]

    gains = {peer: [list(map(ratio, times(peer, shape), times(OURS, shape))) for shape in shapes] for peer in peers}
    rows = [
        [*shape, *(cell(times(stack, shape)) for stack in (OURS, *peers))]
        + [cell(gains[peer][index], "{:.2f}x") for peer in peers]
        + [column(shape) for column in extra.values()]
        for index, shape in enumerate(shapes)
    ]
    if peers:
        means = [cell(map(geometric_mean, zip(*gains[peer], strict=True)), "{:.2f}x") for peer in peers]
        rows.append(["Geometric mean", *[""] * (2 + len(peers)), *means, *[""] * len(extra)])
    header = ["Heads", "Tokens", OURS, *peers, *(f"Speed-up over {peer}" for peer in peers), *extra]
    return table(f"{clock.capitalize()} time in ms, forward / forward + backward:", header, rows)


def error_table(report: Report, stacks: Sequence[str]) -> str:
    """Each stack's worst error over the shapes, for each result."""
    checked = [row for row in report.rows if row.get("errors")]
    if not checked:
        return "The answers were not checked."
    names = list(checked[0]["errors"])

    def worst(stack: str, name: str) -> str:
        return cell([max((row["errors"][name] for row in checked if row["stack"] == stack), default=None)], "{:.1e}")

    rows = [[stack, *(worst(stack, name) for name in names)] for stack in stacks]
    return table("Worst relative L2 error against the fp32 reference on the same inputs:", ["", *names], rows)


def kernel_table(report: Report, shapes: Sequence[Shape]) -> str:
    """Our kernels, with a column for each shape."""
    rows = []
    for way in WAYS:
        columns = [report.get(f"{way}_kernels", stack=OURS, shape=str(shape)) for shape in shapes]
        for name in dict.fromkeys(name for column in columns for name in column):
            times = (cell([column.get(name, {}).get("ms")]) for column in columns)
            rows.append([way.replace("_", " + "), f"`{name[:48]}`", *times])
    return table("Our kernels, ms per call:", ["", "Kernel", *map(str, shapes)], rows)
