"""Plain `generate()` on the 0.8B shape in bf16 with random weights: ours beside stock Transformers in three forms.

    python scripts/bench_generate.py                 # the tables; run warm_peers.py once before
    python scripts/bench_generate.py --stacks ours
    python scripts/bench_generate.py --config scripts/harness/Qwen3.5-35B-A3B-8-layers.json --no-9b \\
        --stacks ours compiled                       # a GPU holds two stacks of that shape; likewise stock and peers

"compiled" is stock with a static cache and torch.compile; "peers" is stock with FLA and FlashQLA. The stacks warm up
side by side, each in its own process, and are timed one at a time once all are ready. Logits of one-token steps are
first compared with the fp32 stock model's. A decoding rate runs from a call's first token to its last, as a streamer
sees them. Ours is also timed on the 9B shape, against the time to read its weights. Writes generate.json and
generate.md.
"""

import argparse
import multiprocessing
import statistics
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import Tensor

from harness import models, peers
from harness.backend import fill_kernel_cache, forbid_fallback
from harness.measure import ON_GPU, copy_bandwidth, relative_error, seconds
from harness.processes import in_fresh_process
from harness.report import Report, cell, make_parser, ratio, summarize, table
from harness.turns import take_turn

STACKS = ("ours", "stock", "compiled", "peers")
LIMITS = {"ours": 1.2, "peers": 4.0}  # times stock's own error; that of FLA and FlashQLA only tells a wrong call
SAMPLING = {"do_sample": True, "top_k": 20, "top_p": 0.95, "temperature": 0.7}
CHECKED_STEPS = 128  # fewer leave an MoE model's error to a handful of flipped routes
REPEATS = 3
WARMING_SECONDS = 3600  # ends the wait for a process that was killed
NINE_B = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8,
    "linear_num_value_heads": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
}


class Clock:
    """A streamer that notes when the prompt and each token arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def decoding_rate(model: Any, rows: int, length: int, count: int, **options: Any) -> float:
    prompt, clock = models.random_tokens(model, rows, length), Clock()
    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0} | options
    model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, streamer=clock, **options)
    return rows * (len(clock.times) - 2) / (clock.times[-1] - clock.times[1])


def first_token_ms(model: Any, length: int) -> float:
    prompt = models.random_tokens(model, 1, length)
    options = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "eos_token_id": None}
    return seconds(lambda: model.generate(prompt, max_new_tokens=1, **options)) * 1e3


@torch.no_grad()
def stepped_logits(model: Any, rows: int, length: int, steps: int = CHECKED_STEPS) -> Tensor:
    """The logits of the tokens after `length`, fed one at a time."""
    tokens = models.random_tokens(model, rows, length + steps)
    keyword = models.cache_keyword()
    cache = {keyword: model.eval()(tokens[:, :length], use_cache=True, logits_to_keep=1)[keyword]}
    return torch.cat([model(token, **cache).logits for token in tokens[:, length:].split(1, 1)], 1)


@torch.no_grad()
def errors_of(model: Any, config: dict[str, Any], batches: list[int], length: int) -> dict[str, float]:
    """The model's error over that of stock in bf16, by batch size."""
    stock, gots = models.random_model(config, ours=False).eval(), [stepped_logits(model, n, length) for n in batches]

    def logits(rows: int) -> Tensor:
        tokens = models.random_tokens(stock, rows, length + CHECKED_STEPS)
        return stock(tokens, use_cache=False, logits_to_keep=CHECKED_STEPS).logits

    owns = [logits(rows) for rows in batches]
    stock.float()
    wants = [logits(rows) for rows in batches]
    pairs = zip(batches, gots, owns, wants, strict=True)
    return {str(rows): relative_error(got, want) / relative_error(own, want) for rows, got, own, want in pairs}


def measurements(stack: str, model: Any, args: argparse.Namespace) -> dict[str, Any]:
    count = args.decode if stack in ("ours", "compiled") else min(args.decode, 32)  # the others take 40 ms a token
    options = {"cache_implementation": "static"} if stack == "compiled" else {}
    calls: dict[str, Any] = {
        "greedy": lambda: decoding_rate(model, 1, args.prompts[0], count, **options),
        "sampled": lambda: decoding_rate(model, 1, args.prompts[0], count, **options | SAMPLING),
        "batch": lambda: decoding_rate(model, args.rows, args.prompts[0], count, **options),
    }
    lengths = () if stack == "compiled" else args.prompts
    return calls | {f"first_{length}": lambda length=length: first_token_ms(model, length) for length in lengths}


def run_stack(stack: str, args: argparse.Namespace, ready: Any, turn: Any) -> dict[str, Any]:
    row: dict[str, Any] = {}
    try:
        peers.pin_caches()
        forbid_fallback()
        if stack == "peers":
            peers.equip_transformers()
        else:
            models.hide_peers()
        if stack == "ours":
            fill_kernel_cache()
        config = models.read_config(args.config)["text_config"]
        model = models.random_model(config, ours=stack == "ours").eval()
        if stack == "ours":
            row["errors"] = errors_of(model, config, [1, args.rows], args.prompts[0])
        elif stack == "peers":  # their kernels take no fp32, so stock's error comes from a process without them
            row["logits"] = stepped_logits(model, 1, args.prompts[0]).cpu()
        elif stack == "stock":
            row["logits"] = stepped_logits(model, 1, args.prompts[0]).cpu()
            row["truth"] = stepped_logits(models.random_model(config, ours=False).float(), 1, args.prompts[0]).cpu()
        calls = measurements(stack, model, args)
        for call in calls.values():
            call()
    finally:
        models.release()
        ready.wait()
    with turn:
        repeats = REPEATS if stack == "stock" else 2 * REPEATS - 1
        return row | {name: statistics.median(call() for _ in range(repeats)) for name, call in calls.items()}


def run_large(args: argparse.Namespace) -> dict[str, Any]:
    models.hide_peers()
    forbid_fallback()
    config = models.read_config(args.config)["text_config"] | NINE_B
    model = models.random_model(config, ours=True).eval()
    errors = errors_of(model, config, [1], args.prompts[0])
    read = sum(weight.nbytes for name, weight in model.named_parameters() if "embed_tokens" not in name)
    rates = [decoding_rate(model, 1, args.prompts[0], args.decode // 4) for _ in range(REPEATS + 1)]
    return {"errors": errors, "greedy": statistics.median(rates[1:]), "limit": copy_bandwidth() * 1e3 / read}


def collect(args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    context, rows = multiprocessing.get_context("spawn"), {}
    with context.Manager() as manager, ProcessPoolExecutor(len(args.stacks), context) as pool:
        ready, turn = manager.Barrier(len(args.stacks) + 1), manager.Lock()
        with turn:
            futures = {stack: pool.submit(run_stack, stack, args, ready, turn) for stack in args.stacks}
            ready.wait(WARMING_SECONDS)
            take_turn()
        for stack, future in futures.items():
            try:
                rows[stack] = future.result()
            except Exception as error:
                traceback.print_exc()
                rows[stack] = {"failure": summarize(error)}
    truth = rows.get("stock", {}).pop("truth", None)
    logits = {stack: row.pop("logits") for stack, row in rows.items() if "logits" in row}
    if truth is not None and "peers" in logits:
        rows["peers"]["errors"] = {"1": relative_error(logits["peers"], truth) / relative_error(logits["stock"], truth)}
    return rows


def checked(stack: str, row: dict[str, Any]) -> dict[str, Any]:
    """The row, or without its times if the answer was wrong."""
    if any(error > LIMITS[stack] for error in row.get("errors", {}).values()):
        return {"errors": row["errors"], "failure": f"its errors over stock's, by batch size, are {row['errors']}"}
    return row


def speed_table(report: Report, args: argparse.Namespace) -> str:
    lines = {
        "greedy": "Decode, batch 1, greedy, tok/s",
        "sampled": "Decode, batch 1, top-k and top-p, tok/s",
        "batch": f"Decode, batch {args.rows}, tok/s",
    } | {f"first_{length}": f"First token after {length:,}, ms" for length in args.prompts}
    rows = []
    for key, label in lines.items():
        ours, *others = values = [report.get(key, stack=stack) for stack in STACKS]
        gains = [ratio(x, ours) if key.startswith("first") else ratio(ours, x) for x in others if x and ours]
        rows.append([label, *(cell([x], "{:,.1f}") for x in values), cell([min(gains, default=None)], "{:.2f}x")])  # type: ignore[type-var]
    errors = [cell((report.get("errors", stack=stack) or {"": None}).values(), "{:.2f}") for stack in STACKS]
    rows.append([f"Error over stock's, batch 1 / {args.rows}", *errors, ""])
    header = ["", "Ours", "Stock", "Stock, compiled", "Stock with FLA and FlashQLA", "Gain over the best"]
    return table(f"The shape of {args.config.stem}; decoding follows {args.prompts[0]:,} tokens:", header, rows)


def main() -> None:
    parser = make_parser(__doc__)
    models.add_config_option(parser)
    parser.add_argument("--stacks", nargs="+", choices=STACKS, default=STACKS)
    parser.add_argument("--prompts", nargs="+", type=int, default=(512, 8192, 32768), help="prompt lengths")
    parser.add_argument("--decode", type=int, default=256, help="tokens to decode")
    parser.add_argument("--rows", type=int, default=32, help="the larger batch")
    parser.add_argument("--no-9b", dest="large", action="store_false", help="the 9B shape needs an 80 GB GPU")
    args = parser.parse_args()

    report, notes = Report("generate", args.out), []
    for stack, row in collect(args).items():
        report.add(stack=stack, **checked(stack, row))
    try:
        if args.large and ON_GPU and "ours" in args.stacks:
            report.add(stack="ours 9B", **(row := checked("ours", in_fresh_process(run_large, args))))
            if "failure" not in row:
                notes.append(
                    f"The 9B shape, batch 1: {row['greedy']:.1f} tok/s, {row['greedy'] / row['limit']:.0%} of the "
                    f"{row['limit']:.1f} that copy bandwidth allows; error over stock's {row['errors']['1']:.2f}."
                )
    finally:
        report.finish(speed_table(report, args), *notes)
    if any("failure" in row for row in report.rows if row["stack"].startswith("ours")):
        raise SystemExit("Ours failed.")


if __name__ == "__main__":
    main()
