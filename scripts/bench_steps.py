"""Whole training steps at small and medium sizes, and the memory of LoRA, in bf16 with random weights.

    python scripts/bench_steps.py                   # run warm_peers.py --tables steps before
    python scripts/bench_steps.py --works speed --peers
    python scripts/bench_steps.py --works memory --shapes 0.8B 4B 9B

  speed   steps of the 0.8B shape under autocast with fused AdamW, through a plain loop and through `Trainer`, at one
          length and with a new length at every step, from 3/4 to 5/4 of that. Beside them are our steps without CUDA
          graphs, and the fastest baseline of bench_training.py. The times leave out the capture, which is given apart
  memory  the peak of LoRA steps on 2,048 tokens with gradient checkpointing, in GB of 10^9 bytes: by default, without
          graphs, with the checkpoints on the host, and with bitsandbytes' 8-bit AdamW as well if it is installed

The gradients of each size are first checked on four layers, as in bench_training.py. Writes steps.json and steps.md.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import itertools
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

import bench_training
from bench_training import run
from harness import models
from harness.backend import require_training_graphs
from harness.contest import OURS
from harness.environment import ROOT
from harness.measure import DEVICE, ON_GPU
from harness.report import Report, cell, make_parser, table
from harness.turns import take_turn

if TYPE_CHECKING:  # the choice of baseline must be made before Transformers is imported
    from transformers import PreTrainedModel

Row = dict[str, object]
Batch = dict[str, Tensor]

NO_GRAPHS, BASELINE = "ours without graphs", bench_training.BASELINES[0]
SHAPES = ("0.8B", "4B", "9B", "27B", "35B-A3B")
SIZES = {"full": models.STEP_SIZES[:2], "lora": models.STEP_SIZES}
LEARNING_RATE = 1e-6
MEMORY_TOKENS = 2048
OFFLOADED, EIGHT_BITS = "checkpoints on the host", "that with 8-bit AdamW"
MEMORY_SETTINGS = (OURS, NO_GRAPHS, OFFLOADED, EIGHT_BITS)


class Series(NamedTuple):
    """Steps that are timed together."""

    rows: int
    width: int
    varies: bool

    @property
    def name(self) -> str:
        return f"{self.rows} x {self.width:,}" + (", varied" if self.varies else "")

    def widths(self, graphs: bool, steps: int) -> tuple[list[int], list[int]]:
        """Those of the steps that warm up, and of those that are timed. The latter have `width` as their mean."""
        if not self.varies:
            return [self.width] * (3 if graphs else 2), [self.width] * steps
        quarter, draw = self.width // 4, random.Random(0)
        offsets = [sign * offset for offset in draw.sample(range(1, quarter), steps // 2) for sign in (1, -1)]
        draw.shuffle(offsets)
        sweep = range(self.width + quarter, self.width - quarter, -max(self.width // 16, 1)) if graphs else [self.width]
        return [self.width + quarter, *sweep], [self.width + offset for offset in offsets]


class Stopwatch:
    """Hands out the batches of several series, and notes each one's time and peak memory."""

    def __init__(self, model: PreTrainedModel, stack: str, series: list[Series], steps: int) -> None:
        self._model, self._stack = model, stack
        self._plan = {each: each.widths(stack == OURS, steps) for each in series}
        self.rows: dict[str, Row] = {}
        self.batches: list[Batch] = [
            dict.fromkeys(("input_ids", "labels"), models.random_tokens(model, each.rows, width).cpu())
            for each, widths in self._plan.items()
            for width in itertools.chain(*widths)
        ]
        self._laps = self._follow()

    def lap(self) -> None:
        """Call it before each step, and after the last."""
        next(self._laps, None)

    def _follow(self) -> Iterator[None]:
        for series, (warming, timed) in self._plan.items():
            start_afresh(self._model, self._stack)
            begun = now()
            yield from itertools.repeat(None, len(warming))
            warm = now()
            yield from itertools.repeat(None, len(timed))
            ms = (now() - warm) / len(timed) * 1e3
            if self._stack == OURS and ON_GPU:
                require_training_graphs(self._model)
            peak = torch.cuda.max_memory_reserved() / 2**30 if ON_GPU else None
            self.rows[series.name] = {"ms": ms, "warm_up": warm - begun - len(warming) * ms / 1e3, "peak_gib": peak}


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def start_afresh(model: nn.Module, stack: str) -> None:
    if stack != BASELINE:
        from qwen_gdn import release_memory

        os.environ["QWEN_GDN_GRAPHS"] = str(int(stack == OURS))
        release_memory(model)
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def adamw(model: nn.Module, eight_bits: bool = False) -> torch.optim.Optimizer:
    trained = [x for x in model.parameters() if x.requires_grad]
    if eight_bits:
        return importlib.import_module("bitsandbytes.optim").AdamW8bit(trained, LEARNING_RATE)
    return torch.optim.AdamW(trained, LEARNING_RATE, fused=True)


def take_step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Batch) -> Tensor:
    with torch.autocast(DEVICE.type, torch.bfloat16):
        loss = model(**{name: x.to(DEVICE, non_blocking=True) for name, x in batch.items()}, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def plain_loop(model: PreTrainedModel, stopwatch: Stopwatch) -> None:
    optimizer = adamw(model)
    for batch in stopwatch.batches:
        stopwatch.lap()
        take_step(model, optimizer, batch)
    stopwatch.lap()


def through_trainer(model: PreTrainedModel, stopwatch: Stopwatch) -> None:
    """With Trainer's defaults, which include gradient clipping and a wait for the loss at each step."""
    import transformers

    class Laps(transformers.TrainerCallback):
        def on_step_begin(self, *args: object, **kwargs: object) -> None:
            stopwatch.lap()

        on_epoch_end = on_step_begin

    batches = iter(stopwatch.batches)
    with tempfile.TemporaryDirectory() as folder:
        options = transformers.TrainingArguments(
            folder, per_device_train_batch_size=1, num_train_epochs=1, learning_rate=LEARNING_RATE, bf16=ON_GPU,
            optim="adamw_torch_fused", save_strategy="no", report_to=[], disable_tqdm=True, remove_unused_columns=False,
        )  # fmt: skip
        samples = torch.utils.data.TensorDataset(torch.arange(len(stopwatch.batches)))
        trainer = transformers.Trainer(model, options, lambda _: next(batches), samples, callbacks=[Laps()])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


DRIVERS: dict[str, Callable[[PreTrainedModel, Stopwatch], None]] = {"loop": plain_loop, "Trainer": through_trainer}


def sizes_of(job: str, args: argparse.Namespace) -> list[tuple[int, int]]:
    return [(rows, width // args.shrink) for rows, width in SIZES[job]]


def sized(args: argparse.Namespace, **changes: object) -> argparse.Namespace:
    return argparse.Namespace(**vars(args) | changes)


# Each of the next two functions runs in the process of its stack.


def measure_speed(stack: str, job: str, driver: str, args: argparse.Namespace) -> dict[str, Row]:
    model = bench_training.build(OURS if stack == NO_GRAPHS else stack, job, args)
    series = [Series(*size, varies) for varies in (False, True) for size in sizes_of(job, args)]
    stopwatch = Stopwatch(model, stack, series, args.steps if stack == OURS else max(args.steps // 3, 2))
    DRIVERS[driver](model, stopwatch)
    if not all(x.isfinite().all() for x in model.parameters() if x.requires_grad):
        raise RuntimeError("A trained weight is no longer finite.")
    return stopwatch.rows


def measure_memory(shape: str, args: argparse.Namespace) -> Row:
    from peft import LoraConfig, get_peft_model

    from qwen_gdn import lora_targets
    from qwen_gdn.training.graphs import existing_graphs

    base = models.random_model(models.read_config(args.configs / f"Qwen3.5-{shape}.json")["text_config"], ours=True)
    models.set_activation_checkpointing(base, True)
    model = get_peft_model(base, LoraConfig(r=bench_training.RANK, target_modules=lora_targets(base))).train()
    batch = dict.fromkeys(("input_ids", "labels"), models.random_tokens(base, 1, MEMORY_TOKENS // args.shrink))
    row = Row()
    for setting in MEMORY_SETTINGS[: None if ON_GPU else 2]:  # offloading needs pinned memory
        if setting == OFFLOADED:
            models.set_activation_checkpointing(base, True, offload=True)
        if setting == EIGHT_BITS and not importlib.util.find_spec("bitsandbytes"):
            continue
        optimizer = adamw(model, eight_bits=setting == EIGHT_BITS)
        start_afresh(model, OURS if setting == OURS else NO_GRAPHS)
        losses = [take_step(model, optimizer, batch) for _ in range(2)]
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats()
        if not take_step(model, optimizer, batch) < losses[0] + 0.1:
            raise RuntimeError("The loss has risen, or is not finite.")
        if ON_GPU and (graphs := existing_graphs(base.model)):
            in_use = torch.cuda.max_memory_allocated() + graphs.nbytes
            row[setting] = [in_use / 1e9, torch.cuda.max_memory_reserved() / 1e9]
    return row


def speed_table(report: Report, args: argparse.Namespace) -> str:
    lines = []
    for job in args.jobs:
        for size in sizes_of(job, args):
            names = [Series(*size, varies).name for varies in (False, True)]

            def figures(key: str, stack: str, driver: str, job: str = job, names: list[str] = names) -> str:
                return cell([report.get(key, stack=stack, shape=f"{job} {x}", driver=driver) for x in names], "{:.1f}")

            times = [figures("ms", stack, driver) for driver in DRIVERS for stack in (OURS, *args.peers)]
            peaks = [figures("peak_gib", stack, "loop") for stack in (OURS, NO_GRAPHS)]
            others = [figures("ms", NO_GRAPHS, "loop"), figures("warm_up", OURS, "loop"), *peaks]
            lines.append([f"{job} {names[0]}", *times, *others])
    timed = [f"{driver}, {stack}, ms" for driver in DRIVERS for stack in (OURS, *args.peers)]
    header = ["", *timed, f"loop, {NO_GRAPHS}, ms", "Warm-up, s", "Peak reserved GiB", "The same without graphs"]
    return table(f"A step of the shape of {args.config.stem}, at one length / at a new one each time:", header, lines)


def memory_table(report: Report, args: argparse.Namespace) -> str:
    lines = [[x, *(cell(report.get(y, shape=x) or [None], "{:.2f}") for y in MEMORY_SETTINGS)] for x in args.shapes]
    title = f"LoRA on {MEMORY_TOKENS // args.shrink:,} tokens with gradient checkpointing, peak GB in use / reserved:"
    return table(title, ["Shape", *MEMORY_SETTINGS], lines)


def check_gradients(pools: dict[str, ProcessPoolExecutor], report: Report, args: argparse.Namespace) -> None:
    """Drops a stack that fails from `pools`. A baseline is checked at the first size alone."""
    with tempfile.TemporaryDirectory() as folder:
        reference = Path(folder) / "reference.pt"
        for job in args.jobs:
            for number, size in enumerate(sizes_of(job, args)):
                own = sized(args, batch=size)
                pools[OURS].submit(bench_training.write_reference, job, own, reference).result()
                for stack in [OURS] if number else list(pools):
                    row = pools[stack].submit(run, bench_training.check, stack, job, own, reference).result()
                    report.add(stack=stack, shape=f"{job} {Series(*size, False).name}", **row)
                    if "failure" in row and stack == OURS:
                        raise SystemExit(f"Our stack failed: {row['failure']}")
                    if "failure" in row:
                        del pools[stack]


def main() -> None:
    parser = make_parser(__doc__)
    models.add_config_option(parser)
    parser.add_argument("--works", nargs="+", choices=("speed", "memory"), default=("speed", "memory"))
    parser.add_argument("--jobs", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument(
        "--peers", nargs="*", choices=[BASELINE], default=[BASELINE], help="name none to run ours alone"
    )
    parser.add_argument("--steps", type=int, default=12, help="timed for each figure of ours; a third for the others")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES, help="for the memory")
    parser.add_argument("--configs", type=Path, default=ROOT / "tests/data/configs", help="holds Qwen3.5-SHAPE.json")
    parser.add_argument("--shrink", type=int, default=1, help="divides every length, for a dry run")
    args = parser.parse_args()
    args.peers = args.peers if "speed" in args.works else []

    report, spawn = Report("steps", args.out), multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as scope:
        pools = {stack: scope.enter_context(ProcessPoolExecutor(1, spawn)) for stack in (OURS, *args.peers)}
        first = sized(args, batch=sizes_of(args.jobs[0], args)[0])
        for started in [pool.submit(bench_training.start, stack, first) for stack, pool in pools.items()]:
            started.result()
        if "speed" in args.works:
            check_gradients(pools, report, args)
        take_turn()
        runs = [(OURS, "loop"), (OURS, "Trainer"), (NO_GRAPHS, "loop"), *itertools.product(list(pools)[1:], DRIVERS)]
        for (stack, driver), job in itertools.product(runs, args.jobs) if "speed" in args.works else ():
            rows = pools.get(stack, pools[OURS]).submit(run, measure_speed, stack, job, driver, args).result()
            for name, row in {"": rows}.items() if "failure" in rows else rows.items():
                report.add(stack=stack, shape=f"{job} {name}", driver=driver, **row)
                print(stack, driver, job, name, row, flush=True)
        for shape in args.shapes if "memory" in args.works else ():
            report.add(stack=OURS, shape=shape, **pools[OURS].submit(run, measure_memory, shape, args).result())
            print(report.rows[-1], flush=True)
    report.finish(*({"speed": speed_table, "memory": memory_table}[work](report, args) for work in args.works))
    if failure := report.get("failure", stack=OURS):
        raise SystemExit(f"Our stack failed: {failure}")


if __name__ == "__main__":
    main()
