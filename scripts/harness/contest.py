"""Runs several implementations of one op on the same cases: first the answer, then the time."""

import argparse
import functools
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from harness.cases import Case, Op, Shape
from harness.measure import copy_bandwidth, eager_ms, kernel_times, relative_error
from harness.models import release
from harness.report import Report, cell, geometric_mean, ratio, summarize, table
from harness.turns import take_turn

OURS = "ours"
WAYS = ("forward", "forward_backward")
PEER_LIMIT = 5e-2  # tells a wrong call from a baseline's own rounding, which the tables report


def add_contest_options(parser: argparse.ArgumentParser, baselines: Sequence[str], default: Sequence[str]) -> None:
    parser.add_argument("--peers", nargs="*", choices=baselines, default=default, help="baselines; may be empty")
    parser.add_argument("--backend", help="our backend; by default the one that a user gets")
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


def _check(case: Case, op: Op, want: Mapping[str, Tensor] | None, allowed: float) -> dict[str, Any]:
    errors = _errors(case, op, want) if want else {}
    if wrong := [f"{name} {error:.1e}" for name, error in errors.items() if error > allowed]:
        return {"errors": errors, "failure": f"relative error above {allowed:g}: {', '.join(wrong)}"}
    return {"errors": errors}


def _attempt(stack: str, step: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
    try:
        return step(*args)
    except Exception as error:
        if stack == OURS:
            raise
        traceback.print_exc(-3)
        return {"failure": summarize(error)}


def run_contest(
    report: Report,
    cases: Sequence[Case],
    ops: Mapping[str, Op],
    reference: Op | None,
    limit: float,
    eager: bool = False,
) -> None:
    """Adds a row for each op and case. A baseline's failure is recorded; a wrong answer from ours ends the run.

    Every answer is checked before anything is timed. A case's bandwidth bound, `floor_ms`, is the time that its least
    memory traffic takes at copy bandwidth.
    """
    rows = {(stack, case.shape): dict[str, Any]() for stack in ops for case in cases}
    for case in cases:
        want = case.in_fp32().forward_backward(reference) if reference else None
        for stack, op in ops.items():
            rows[stack, case.shape] = _attempt(stack, _check, case, op, want, limit if stack == OURS else PEER_LIMIT)
        if failure := (row := rows[OURS, case.shape]).get("failure"):
            report.add(stack=OURS, shape=str(case.shape), **row)
            raise SystemExit(f"Our answer is wrong at {case.shape}: {failure}")
    release()
    take_turn()
    report.add(copy_tb_per_s=(bandwidth := copy_bandwidth()) / 1e9)
    for case in cases:
        report.add(shape=str(case.shape), floor_ms=[size / bandwidth for size in case.least_traffic()])
        for stack, op in ops.items():
            row = rows[stack, case.shape]
            row |= {} if "failure" in row else _attempt(stack, _times, case, op, eager)
            report.add(stack=stack, shape=str(case.shape), **row)
            outcome = row.get("failure") or cell(row[f"{way}_device_ms"] for way in WAYS) + " ms"
            print(f"{stack} {case.shape}: {outcome}", flush=True)


def time_table(report: Report, shapes: Sequence[Shape], baselines: Sequence[str], clock: str) -> str:
    """Every stack's times by one clock, "device" or "eager", and our speed-up over each baseline."""

    def times(stack: str, shape: Shape) -> list[float | None]:
        return [report.get(f"{way}_{clock}_ms", stack=stack, shape=str(shape)) for way in WAYS]

    gains = {name: [list(map(ratio, times(name, shape), times(OURS, shape))) for shape in shapes] for name in baselines}
    rows = [
        [*shape, *(cell(times(stack, shape)) for stack in (OURS, *baselines))]
        + [cell(gains[name][index], "{:.2f}x") for name in baselines]
        + [cell(map(ratio, times(OURS, shape), report.get("floor_ms", shape=str(shape))), "{:.2f}x")]
        for index, shape in enumerate(shapes)
    ]
    if baselines:
        means = [cell(map(geometric_mean, zip(*gains[name], strict=True)), "{:.2f}x") for name in baselines]
        rows.append(["Geometric mean", *[""] * (3 + len(baselines)), *means, ""])
    header = [
        "Heads",
        "Tokens",
        "Gates",
        OURS,
        *baselines,
        *(f"Speed-up over {name}" for name in baselines),
        "Over the bandwidth bound",
    ]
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
