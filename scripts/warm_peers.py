"""Compiles and tunes the baselines' kernels for the benchmarks, on every core. Run it once per machine.

    python scripts/warm_peers.py                     # for all the tables
    python scripts/warm_peers.py --tables rule --heads 16/16
    python scripts/warm_peers.py --tables model experts --config scripts/harness/Qwen3.5-35B-A3B-8-layers.json
    python scripts/warm_peers.py --stages compile    # the GPU may be busy meanwhile
    python scripts/warm_peers.py --stages tune       # the GPU should be idle: FLA picks its kernels by timing them

The first stage walks through the benchmarks' calls with every launch skipped, and hands each kernel variant to a pool
of compilers. The second makes the calls for real. All that they produce, tuning results included, lies in ~/.triton
and ~/.tilelang, and stays valid on a like machine if it is unpacked at the same paths.
"""

import argparse
import functools
import math
import multiprocessing
import os
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import torch

from harness import models, peers
from harness.cases import EVEN_TOKENS, HEADS, MEMORY_TOKENS, TOKENS, Case, Op, Shape, grid, mixer_case, rule_case
from harness.deferred import defer_tilelang, defer_triton
from harness.measure import DEVICE
from harness.report import summarize

TABLES = ("rule", "mixer", "model", "steps", "experts")
STAGES = ("compile", "tune")
TUNING_TOKENS = "1x8192"  # FLA tunes on the first length that it meets, so that is one of medium size
START = time.perf_counter()

Workloads = dict[str, Callable[[], None]]


def say(text: str) -> None:
    print(f"{time.perf_counter() - START:4.0f} s  {text}", flush=True)


def call_op(make_case: Callable[[Shape], Case], shape: Shape, op: Op) -> None:
    case = make_case(shape)
    case.forward(op)
    case.forward_backward(op)


def call_model(config: Path) -> None:
    peers.equip_transformers()
    smaller = models.one_layer_of_each_kind(vocabulary=1024)
    model = models.random_model(models.read_config(config)["text_config"] | smaller, ours=False)
    models.train_step(model, models.random_tokens(model, *models.TRAINING_BATCH))
    for length in models.PROMPTS:
        models.generate(model, models.random_tokens(model, 1, length), 3)


def call_steps(config: Path) -> None:
    """The batches of bench_steps.py, and the padded ones of bench_grpo.py."""
    peers.equip_transformers()
    smaller = models.one_layer_of_each_kind(vocabulary=1024)
    model = models.random_model(models.read_config(config)["text_config"] | smaller, ours=False)
    for rows, width in (*models.STEP_SIZES, (8, 768)):
        for length in (width, width * 3 // 4 + 1, width - 1, width + 1, width * 5 // 4):
            with torch.autocast(DEVICE.type, torch.bfloat16):
                models.train_step(model, models.random_tokens(model, rows, length))
    models.generate(model, models.random_tokens(model, 64, 256), 3)


def experts_workload(config: Path) -> Callable[[], None]:
    """Liger's experts in a training step. Their routing sizes their buffers, so it is compiled now, never skipped."""
    text, tokens = models.read_config(config)["text_config"], math.prod(models.TRAINING_BATCH)
    experts, hidden, inner = text["num_experts"], text["hidden_size"], text["moe_intermediate_size"]
    chosen = torch.rand(tokens, experts, device=DEVICE).topk(text["num_experts_per_tok"]).indices.int()
    peers.liger_routing(chosen, experts)

    def call() -> None:
        x, gate_up, down, routing_weights = (
            torch.randn(size, device=DEVICE, dtype=torch.bfloat16).mul_(0.02).requires_grad_()
            for size in [(tokens, hidden), (experts, 2 * inner, hidden), (experts, hidden, inner), chosen.shape]
        )
        peers.liger_experts(x, gate_up, down, chosen, routing_weights).backward(torch.randn_like(x))

    return call


def list_workloads(tables: list[str], heads: list[str], config: Path) -> Workloads:
    """FlashQLA's come first, as its kernels take longest to compile."""
    plan: list[tuple[str, Callable[[Shape], Case], Op, tuple[str, ...]]] = [
        ("rule", rule_case, peers.flashqla_rule, TOKENS),
        ("mixer", mixer_case, peers.stack_mixer, EVEN_TOKENS),
        ("rule", rule_case, peers.fla_rule, TOKENS),
        ("mixer", mixer_case, peers.fla_mixer, EVEN_TOKENS),
    ]
    workloads: Workloads = {}
    for name, make_case, op, tokens in plan:
        for shape in grid(heads, sorted(tokens, key=lambda text: text != TUNING_TOKENS)) if name in tables else ():
            workloads[f"{op.__name__} {shape}"] = functools.partial(call_op, make_case, shape, op)
    if "model" in tables:
        workloads["model"] = functools.partial(call_model, config)
    if "steps" in tables:
        workloads["steps"] = functools.partial(call_steps, config)
    if "experts" in tables and models.has_experts(config):
        workloads["experts"] = experts_workload(config)
    return workloads


def run_all(workloads: Workloads) -> list[str]:
    """Returns the names of those that failed."""
    failed: list[str] = []
    for name, workload in workloads.items():
        try:
            workload()
            torch.cuda.synchronize()
            say(name)
        except Exception as error:
            if len(failed) < 2:
                traceback.print_exc()
            say(f"{name} FAILED: {summarize(error)}")
            failed.append(name)
    torch.cuda.empty_cache()
    return failed


def compile_all(workloads: Workloads, jobs: int) -> list[str]:
    futures: dict[str, Future[None]] = {}
    names: dict[Future[None], str] = {}
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:

        def submit(compiler: Callable[..., None], module: str, name: str, *variant: Any) -> None:
            key = repr((module, name, variant))
            if key not in futures:
                futures[key] = pool.submit(compiler, module, name, *variant)
                names[futures[key]] = name

        with defer_triton(submit), defer_tilelang(submit):
            failed = run_all(workloads)
        for done, future in enumerate(as_completed(names), 1):
            if error := future.exception():  # an autotuner also skips a configuration that does not compile
                say(f"{names[future]} did not compile: {summarize(error)}")
            if done % 50 == 0 or len(names) - done < 5:
                say(f"compiled {done} of {len(names)} variants")
    return failed


def tune_all(workloads: Workloads) -> list[str]:
    from triton.runtime.autotuner import Autotuner
    from triton.testing import do_bench

    Autotuner.do_bench = staticmethod(functools.partial(do_bench, warmup=5, rep=20))  # ms; a fifth of the default
    return run_all(workloads)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--heads", nargs="+", default=HEADS, help="default: " + " ".join(HEADS))
    parser.add_argument("--jobs", type=int, default=max((os.cpu_count() or 2) - 1, 1), help="compiler processes")
    models.add_config_option(parser)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the baselines need a CUDA device")
    peers.pin_caches()
    os.environ.setdefault("OMP_NUM_THREADS", "1")

    workloads, failed = list_workloads(args.tables, args.heads, args.config), []
    if "compile" in args.stages:
        failed += compile_all(workloads, args.jobs)
    if "tune" in args.stages:
        if "mixer" in args.tables:  # FLA's norm tunes again for each size class
            shape = Shape(args.heads[0], MEMORY_TOKENS[-1])
            workloads[f"stack_mixer {shape}"] = functools.partial(call_op, mixer_case, shape, peers.stack_mixer)
        failed += tune_all(workloads)
    if failed:
        raise SystemExit(f"Failed: {', '.join(dict.fromkeys(failed))}")
    say("done")


if __name__ == "__main__":
    main()
