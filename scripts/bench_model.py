"""The 0.8B shape in bf16 with random weights: stock Transformers, stock with FLA and FlashQLA, and ours.

    python scripts/bench_model.py                       # the table; run warm_peers.py once before
    python scripts/bench_model.py --stacks ours stock

Each stack runs in its own process. Its logits and its first layer's gradient are first compared with the fp32 stock
model's; ours may be 1.5 times as far from them as stock in bf16 is. The training step is forward and backward, without
an optimizer, and needs an 80 GB GPU. Writes model.json and model.md.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from harness import models, peers
from harness.backend import forbid_fallback, observe_backend
from harness.measure import DEVICE, ON_GPU, Call, relative_error, seconds
from harness.processes import in_fresh_process
from harness.report import Report, cell, make_parser, ratio, summarize, table

if TYPE_CHECKING:  # the choice of baseline must be made before Transformers is imported
    from transformers import PreTrainedModel

STACKS = ("ours", "stock", "peers")
LIMITS = {"ours": 1.5, "peers": 4.0}  # times stock's own error; the baseline's limit only catches a wrong call
REPEATS = 3


def build(stack: str, args: argparse.Namespace) -> PreTrainedModel:
    peers.pin_caches()
    forbid_fallback()
    if stack == "peers":
        peers.equip_transformers()
    else:
        models.hide_peers()
    return models.random_model(models.read_config(args.config)["text_config"], ours=stack == "ours")


def answers(model: PreTrainedModel, args: argparse.Namespace, low_memory: bool) -> dict[str, torch.Tensor]:
    """The logits at the end of a prompt, and a gradient that has passed through every layer."""
    with torch.no_grad():
        logits = model.eval()(models.random_tokens(model, 1, args.prompts[0]), use_cache=True).logits[:, -64:].clone()
    if low_memory:
        models.set_activation_checkpointing(model, True)
    weight, tokens = model.model.layers[0].linear_attn.in_proj_qkv.weight, models.random_tokens(model, *args.batch)
    gradients = []
    for rows in tokens.split(1) if low_memory else [tokens]:
        models.train_step(model, rows)
        gradients.append(weight.grad.float())
    if low_memory:
        models.set_activation_checkpointing(model, False)
    model.zero_grad()
    return {"logits": logits, "gradient": torch.stack(gradients).mean(0)}


def median_seconds(call: Call) -> float:
    call()
    return statistics.median(seconds(call) for _ in range(REPEATS))


def time_model(model: PreTrainedModel, args: argparse.Namespace) -> dict[str, Any]:
    def generation(length: int, count: int) -> float:
        prompt = models.random_tokens(model, 1, length)
        return median_seconds(lambda: models.generate(model, prompt, count))

    first = [generation(length, 1) for length in args.prompts]
    row: dict[str, Any] = {f"first_token_{n}_ms": time * 1e3 for n, time in zip(args.prompts, first, strict=True)}
    row["decode_tokens_per_s"] = args.decode / (generation(args.prompts[0], args.decode + 1) - first[0])
    tokens = models.random_tokens(model, *args.batch)
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    try:
        row["training_ms"] = median_seconds(lambda: models.train_step(model, tokens)) * 1e3
    except torch.OutOfMemoryError:
        return row | {"failure": "the training step ran out of memory"}
    return row | {"training_peak_gib": torch.cuda.max_memory_allocated() / 2**30 if ON_GPU else None}


def run_stock(args: argparse.Namespace, reference: Path) -> dict[str, Any]:
    """Stock's row. It also writes the fp32 answers and its own distance from them, which the others are held to."""
    model = build("stock", args)
    want = answers(build("stock", args).float(), args, low_memory=True)
    errors = {name: relative_error(got, want[name]) for name, got in answers(model, args, low_memory=True).items()}
    torch.save((want, errors), reference)
    del want
    return {"errors": errors} | (time_model(model, args) if "stock" in args.stacks else {})


def run_checked(stack: str, args: argparse.Namespace, reference: Path) -> dict[str, Any]:
    """The row of another stack. It is timed only if its answers are close enough to the reference."""
    model = build(stack, args)
    want, stock_errors = torch.load(reference, map_location=DEVICE)
    errors = {name: relative_error(got, want[name]) for name, got in answers(model, args, low_memory=False).items()}
    del want
    if any(errors[name] > LIMITS[stack] * stock_errors[name] for name in errors):
        return {"errors": errors, "wrong": True, "failure": f"errors of {errors}, against stock's {stock_errors}"}
    row = {"errors": errors} | time_model(model, args)
    if stack == "ours":
        row["backend"] = observe_backend(lambda: models.train_step(model, models.random_tokens(model, *args.batch)))
    return row


def model_table(report: Report, args: argparse.Namespace) -> str:
    lines = {f"first_token_{length}_ms": f"First token after {length:,}, ms" for length in args.prompts} | {
        "decode_tokens_per_s": f"Decode after {args.prompts[0]:,} tokens, batch 1, tok/s",
        "training_ms": "Training step of {} x {:,}, ms".format(*args.batch),
        "training_peak_gib": "Its peak memory, GiB",
    }
    rows = []
    for key, label in lines.items():
        ours, *others = values = [report.get(key, stack=stack) for stack in STACKS]
        gains = [ratio(ours, other) if key.endswith("per_s") else ratio(other, ours) for other in others]
        rows.append([label, *(cell([x], "{:,.1f}") for x in values), *(cell([x], "{:.2f}x") for x in gains)])
    errors = [cell((report.get("errors", stack=stack) or {"": None}).values(), "{:.1e}") for stack in STACKS]
    rows.append(["Error against fp32: logits / gradient", *errors, "", ""])
    header = ["", "Ours", "Stock", "Stock with FLA and FlashQLA", "Speed-up over stock", "Over FLA and FlashQLA"]
    return table(f"The shape of {args.config.stem}, bf16, random weights:", header, rows)


def main() -> None:
    parser = make_parser(__doc__)
    models.add_config_option(parser)
    parser.add_argument("--stacks", nargs="+", choices=STACKS, default=STACKS, help="those to time")
    parser.add_argument("--prompts", nargs="+", type=int, default=models.PROMPTS, help="prompt lengths")
    parser.add_argument("--decode", type=int, default=32, help="tokens to decode")
    parser.add_argument("--batch", nargs=2, type=int, default=models.TRAINING_BATCH, metavar=("ROWS", "TOKENS"))
    args = parser.parse_args()

    report = Report("model", args.out)
    with tempfile.TemporaryDirectory() as folder:
        reference = Path(folder) / "reference.pt"
        report.add(stack="stock", **in_fresh_process(run_stock, args, reference))
        for stack in (stack for stack in LIMITS if stack in args.stacks):
            print(report.rows[-1], flush=True)
            try:
                report.add(stack=stack, **in_fresh_process(run_checked, stack, args, reference))
            except Exception as error:
                if stack == "ours":
                    raise
                traceback.print_exc()
                report.add(stack=stack, failure=summarize(error))
            if report.get("wrong", stack="ours"):
                raise SystemExit(f"Our answer is wrong: {report.get('failure', stack='ours')}")
    backend = report.get("backend")
    report.finish(model_table(report, args), f"Our backend: {backend}." if backend else "")


if __name__ == "__main__":
    main()
