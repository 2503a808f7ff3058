"""A training step in bf16 with random weights: ours beside the fastest and the smallest baseline.

    python scripts/bench_training.py                    # the 0.8B shape; run warm_peers.py --tables model before
    python scripts/bench_training.py --config scripts/harness/Qwen3.5-4B.json --jobs full packed lora
    python scripts/bench_training.py --config scripts/harness/Qwen3.5-35B-A3B-8-layers.json
    python scripts/bench_training.py --peers --kernels  # ours alone, with the time of each kernel

The baselines are stock Transformers with FLA, FlashQLA and Liger: "liger" without Liger's fused loss, "liger-fused"
with it. On an MoE both take Liger's experts, and "liger-grouped" is "liger" with Transformers' `grouped_mm` instead.
A step is forward and backward, without an optimizer, timed back to back; peak memory is the first step's, with
the weights. LoRA has PEFT's fp32 adapters under autocast, as in Trainer.

Each job is first run on four layers, and its gradients are compared with those of the fp32 stock model, which takes
each sequence alone; ours may be 1.5 times as far from them as stock in bf16 is. Stock cannot hold the long sequence,
so that is compared with our own pass in segments. Needs an 80 GB GPU. Writes step.json and step.md.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import math
import multiprocessing
import random
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from harness import models, peers
from harness.backend import forbid_fallback
from harness.contest import OURS, PEER_LIMIT
from harness.measure import DEVICE, ON_GPU, eager_ms, kernel_times, relative_error, seconds
from harness.models import release
from harness.report import Report, cell, make_parser, ratio, summarize, table
from harness.turns import take_turn

if TYPE_CHECKING:  # the choice of baseline must be made before Transformers is imported
    from transformers import PreTrainedModel

BASELINES = ("liger", "liger-fused", "liger-grouped")
JOBS = ("full", "packed", "lora", "long")
LIMIT, BASELINE_FACTOR = 1.5, 4.0  # times stock's own error; the baselines' limit only catches a wrong call
SAMPLE_LENGTHS = (30, 2000)
RANK = 16
SEGMENTS = 16


def lengths_of(job: str, args: argparse.Namespace) -> list[int]:
    rows, width = args.batch
    if job != "packed":
        return [args.long] if job == "long" else [width] * rows
    draw, lengths = random.Random(0), list[int]()
    while (left := rows * width - sum(lengths)) > 0:
        lengths.append(min(draw.randint(*SAMPLE_LENGTHS), width // 2, left))
    return lengths


def make_batch(model: PreTrainedModel, job: str, args: argparse.Namespace) -> dict[str, Any]:
    """A packed batch marks its boundaries in every way, since the baselines need all of the marks."""
    from transformers import DataCollatorWithFlattening

    lengths = lengths_of(job, args)
    tokens = models.random_tokens(model, 1, sum(lengths))
    if job != "packed":
        return dict.fromkeys(("input_ids", "labels"), tokens.view(len(lengths), -1))
    collator = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = collator([{"input_ids": sample.tolist()} for sample in tokens[0].split(lengths)])
    return {name: value.to(DEVICE) if isinstance(value, Tensor) else value for name, value in batch.items()}


def build(stack: str, job: str, args: argparse.Namespace, **changes: Any) -> Any:
    model = models.random_model(models.read_config(args.config)["text_config"] | changes, ours=stack == OURS).train()
    if job == "long":
        models.set_activation_checkpointing(model, True)
    if job == "lora":
        from peft import LoraConfig, get_peft_model

        # In a dense text model these are the `lora_targets`, and the baselines' processes need not import our package.
        model = get_peft_model(model, LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"))
        generator = torch.Generator(DEVICE).manual_seed(1)
        for name, parameter in sorted(model.named_parameters()):
            if parameter.requires_grad:
                parameter.data.copy_(models.draw(name, tuple(parameter.shape), generator))
    return model


def first_layers(args: argparse.Namespace) -> dict[str, Any]:
    layers = models.read_config(args.config)["text_config"]["layer_types"][:4]
    return {"num_hidden_layers": len(layers), "layer_types": layers}


def loss_of(model: PreTrainedModel, job: str, batch: dict[str, Any]) -> Tensor:
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=job == "lora" and model.dtype == torch.bfloat16):
        return model(**batch, use_cache=False).loss


def step(model: PreTrainedModel, job: str, batch: dict[str, Any], trained: list[Tensor]) -> Tensor:
    loss = loss_of(model, job, batch)
    loss.backward()
    for parameter in trained:
        parameter.grad = None
    return loss.detach()


def gradients(model: PreTrainedModel) -> dict[str, Tensor]:
    """Those of the first layer, which have passed through all the others, and of the head. Large ones are sliced."""
    grads = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    first = [grads[name][:: 16 if ".experts." in name else 1] for name in sorted(grads) if "layers.0." in name]
    found = {"first layer": torch.cat([grad.flatten() for grad in first])}
    if (head := model.get_output_embeddings().weight.grad) is not None:
        found["head"] = head[::16].contiguous()
    return {name: grad.float() for name, grad in found.items()}


# Each of the next four functions runs in the process of its stack.


def start(stack: str, args: argparse.Namespace) -> None:
    """Imports the stack and compiles most of its kernels, while the others do the same."""
    peers.pin_caches()
    forbid_fallback()
    if stack in BASELINES:
        peers.equip_transformers()
        model_type = models.read_config(args.config)["model_type"]
        peers.apply_liger(model_type, fused_loss=stack == "liger-fused", swiglu=stack != "liger-grouped")
    else:
        models.hide_peers()
    vocabulary = min(models.read_config(args.config)["text_config"]["vocab_size"], 2**15)
    for job in (job for job in ("full", "lora") if job in args.jobs):
        model = build(stack, job, args, **models.one_layer_of_each_kind(vocabulary))
        loss_of(model, job, make_batch(model, job, args)).backward()
        del model
    release()


def write_reference(job: str, args: argparse.Namespace, reference: Path) -> None:
    """The right gradients, and the errors that ours and the baselines may have."""

    def by_sequence(model: PreTrainedModel) -> dict[str, Tensor]:
        if models.has_experts(args.config):  # in fp32, their weights and gradients leave little room
            models.set_activation_checkpointing(model, True)
        lengths = lengths_of(job, args)
        for sample in models.random_tokens(model, 1, sum(lengths)).split(lengths, 1):
            batch = {"input_ids": sample, "labels": sample, "num_items_in_batch": sum(lengths) - len(lengths)}
            loss_of(model, job, batch).backward()
        return gradients(model)

    def in_segments(model: PreTrainedModel) -> dict[str, Tensor]:
        from transformers import DynamicCache

        tokens, cache = models.random_tokens(model, 1, args.long), DynamicCache()
        targets = torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=-100)
        options = {models.cache_keyword(): cache, "num_items_in_batch": args.long - 1}
        segments = zip(tokens.chunk(SEGMENTS, 1), targets.chunk(SEGMENTS, 1), strict=True)
        losses = [model(ids, labels=ids, shift_labels=shifted, **options).loss for ids, shifted in segments]
        torch.stack(losses).sum().backward()
        return gradients(model)

    if job == "long":
        want = in_segments(build(OURS, job, args, **first_layers(args)))
        limits = dict.fromkeys(want, (PEER_LIMIT, PEER_LIMIT))
    else:
        want = by_sequence(build("stock", job, args, **first_layers(args)).float())
        stock = by_sequence(build("stock", job, args, **first_layers(args)))
        errors = {name: relative_error(stock[name], want[name]) for name in want}
        limits = {name: (LIMIT * error, BASELINE_FACTOR * error) for name, error in errors.items()}
    torch.save((want, limits), reference)


def check(stack: str, job: str, args: argparse.Namespace, reference: Path) -> dict[str, Any]:
    model = build(stack, job, args, **first_layers(args))
    batch, (want, limits) = make_batch(model, job, args), torch.load(reference, map_location=DEVICE)
    for _ in range(2 if stack == OURS else 1):  # the second step takes our graphs, if any does
        model.zero_grad()
        loss_of(model, job, batch).backward()
    errors = {name: relative_error(got, want[name]) for name, got in gradients(model).items()}
    allowed = {name: limit[stack != OURS] for name, limit in limits.items()}
    if any(errors[name] > allowed[name] for name in errors):
        return {"errors": errors, "failure": f"errors of {errors}, where {allowed} are allowed"}
    return {"errors": errors, "allowed": allowed}


def measure(stack: str, job: str, args: argparse.Namespace) -> dict[str, Any]:
    model = build(stack, job, args)
    batch = make_batch(model, job, args)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    call = functools.partial(step, model, job, batch, trained)
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    row: dict[str, Any] = {"loss": call().item()}
    # Only the first step shows the activations: torch does not count the memory of graphs as allocated.
    row["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30 if ON_GPU else None
    if stack == OURS and job != "long":
        call()  # captures the graphs
    alone = seconds(call)
    row["alone_ms"] = alone * 1e3
    row["ms"] = alone * 1e3 if alone > 2 else eager_ms(call, calls=min(math.ceil(0.6 / alone), 6), rounds=3)
    if args.kernels and stack == OURS and job != "long":
        row["kernels"] = kernel_times(call, calls=1)
    return row


def run(function: Callable[..., dict[str, Any] | None], *args: object) -> dict[str, Any]:
    """Leaves the GPU empty for the next stack. An exception would keep its frames' tensors, so it becomes a row."""
    try:
        result = function(*args) or {}
    except torch.OutOfMemoryError:
        result = {"failure": "out of memory"}
    except Exception as error:
        traceback.print_exc()
        result = {"failure": summarize(error)}
    release()
    return result


def step_table(report: Report, args: argparse.Namespace) -> str:
    (rows, width), packed = args.batch, lengths_of("packed", args)
    labels = {
        "full": f"{rows} x {width:,} tokens",
        "packed": f"{rows * width:,} tokens, packed from {len(packed)} samples",
        "lora": f"{rows} x {width:,} tokens, LoRA of rank {RANK}",
        "long": f"{args.long:,} tokens, gradient checkpointing",
    }
    stacks, lines = (OURS, *args.peers), []
    for job in args.jobs:
        times, peaks = ([report.get(key, stack=stack, shape=job) for stack in stacks] for key in ("ms", "peak_gib"))
        gain = ratio(min((time for time in times[1:] if time is not None), default=None), times[0])
        errors = (report.get("errors", stack=OURS, shape=job) or {"": None}).values()
        figures = [cell(pair, "{:,.1f}") for pair in zip(times, peaks, strict=True)]
        lines.append([labels[job], *figures, cell([gain], "{:.2f}x"), cell(errors, "{:.1e}")])
    header = ["", *stacks, "Speed-up over the fastest baseline", "Our gradients' error: first layer / head"]
    return table(f"Forward and backward of the shape of {args.config.stem}, ms / peak GiB:", header, lines)


def kernel_table(report: Report, job: str) -> str:
    kernels = report.get("kernels", stack=OURS, shape=job)
    if not kernels:
        return ""
    rows = [[f"`{name[:110]}`", f"{x['launches']:.0f}", f"{x['ms']:.2f}"] for name, x in kernels.items()]
    rows.sort(key=lambda row: -float(row[2]))
    total = ["All", *(f"{sum(x[key] for x in kernels.values()):.0f}" for key in ("launches", "ms"))]
    return table(f"Our kernels in the job {job!r}:", ["Kernel", "Launches", "ms"], [total, *rows])


def main() -> None:
    parser = make_parser(__doc__)
    models.add_config_option(parser)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, help="default: all, or for an MoE full and packed")
    parser.add_argument("--peers", nargs="*", choices=BASELINES, help="the baselines; name none to run ours alone")
    parser.add_argument("--peer-jobs", nargs="+", choices=JOBS, default=JOBS, help="those that the baselines run too")
    parser.add_argument("--batch", nargs=2, type=int, default=models.TRAINING_BATCH, metavar=("ROWS", "TOKENS"))
    parser.add_argument("--long", type=int, default=131072, help="the tokens of the long sequence")
    parser.add_argument("--kernels", action="store_true", help="also print the time of each of our kernels")
    args = parser.parse_args()
    jobs, stacks = (JOBS[:2], BASELINES) if models.has_experts(args.config) else (JOBS, BASELINES[:2])
    args.jobs, args.peers = args.jobs or jobs, stacks if args.peers is None else args.peers

    report, spawn = Report("step", args.out), multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as scope:
        reference = Path(scope.enter_context(tempfile.TemporaryDirectory())) / "reference.pt"
        # Our process also serves the stock model, which the baselines patch.
        pools = {stack: scope.enter_context(ProcessPoolExecutor(1, spawn)) for stack in (OURS, *args.peers)}
        for stack, started in [(stack, pool.submit(run, start, stack, args)) for stack, pool in pools.items()]:
            if failed := started.result():
                report.add(stack=stack, **failed)
                del pools[stack]
        checked = {}
        for job in args.jobs if OURS in pools else ():
            if failed := pools[OURS].submit(run, write_reference, job, args, reference).result():
                report.add(stack=OURS, shape=job, **failed)
                continue
            for stack in pools if job in args.peer_jobs else [OURS]:
                checked[stack, job] = pools[stack].submit(run, check, stack, job, args, reference).result()
        take_turn()
        for (stack, job), row in checked.items():
            row |= {} if "failure" in row else pools[stack].submit(run, measure, stack, job, args).result()
            report.add(stack=stack, shape=job, **row)
            print(stack, job, {key: value for key, value in row.items() if key != "kernels"}, flush=True)
    report.finish(*(kernel_table(report, job) for job in args.jobs), step_table(report, args))
    if failure := report.get("failure", stack=OURS):
        raise SystemExit(f"Our stack failed: {failure}")


if __name__ == "__main__":
    main()
