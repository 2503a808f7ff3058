"""Quantized models of the 9B, 27B and 35B-A3B shapes with random weights, beside our own bf16 and other libraries.

    python scripts/bench_quantization.py
    python scripts/bench_quantization.py --works speed --shapes 27B --formats bf16 int4 --peers
    python scripts/bench_quantization.py --works memory --shapes 9B    # this fits a V100 or T4

  speed   decode tokens/s at batch 1 and 32 after 512 tokens, and the first token after 2,048. The peers are stock
          Transformers with each library's 4-bit layers; those that are installed run. bf16 needs an 80 GB GPU
  memory  an int4 model loads, answers a prompt of 8,192 tokens and takes QLoRA steps on 2,048 with gradient
          checkpointing, while torch's allocator is capped at 23 GiB. The 9B does so in fp16 on the sm70 backend, under
          14 GiB. The cap does not count the CUDA context. The checkpoint is a sparse file of zeros, of up to 20 GiB, in
          the temporary folder; the model gets its random values once it has loaded

Each format is first run on four layers and a smaller vocabulary. Its logits, and for QLoRA its gradients, are compared
with those of stock Transformers in fp32 with the dequantized weights, and may be as far from them as bench_generate.py
and bench_training.py allow. Writes quantized_models.json and quantized_models.md.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

import bench_generate
import bench_training
from bench_calls import with_lora
from bench_generate import decoding_rate, first_token_ms, stepped_logits
from bench_training import run
from harness import models, peers, quantized, quantized_peers
from harness.backend import fill_kernel_cache, forbid_fallback, forbid_slow_paths
from harness.environment import ROOT
from harness.measure import DEVICE, ON_GPU, relative_error
from harness.processes import in_fresh_process
from harness.quantized import Config
from harness.report import MISSING, Report, cell, make_parser, ratio, table
from harness.sparse_checkpoint import write_int4_checkpoint
from harness.turns import take_turn
from qwen_gdn import env
from qwen_gdn.kernels.descriptors import Format

if TYPE_CHECKING:  # the choice of baseline must be made before Transformers is imported
    from transformers import PreTrainedModel

Row = dict[str, object]

SHAPES = ("9B", "27B", "35B-A3B")
UNQUANTIZED = "bf16"
STAGES = ("load", "prompt", "qlora")
CHECKED_VOCABULARY = 2**15
LOSS_SCALE = 1024  # keeps fp16 gradients from underflowing


class Sizes(NamedTuple):
    rows: int = 32
    prompt: int = 512
    decode: int = 128
    prefill: int = 2048  # and the tokens of a QLoRA step
    long_prompt: int = 8192


class Cap(NamedTuple):
    gib: int
    dtype: torch.dtype
    backend: str | None

    @classmethod
    def of(cls, shape: str) -> Cap:
        return cls(14, torch.float16, "sm70") if shape == "9B" else cls(23, torch.bfloat16, None)


def start() -> None:
    peers.pin_caches()
    models.hide_peers()
    forbid_fallback()
    forbid_slow_paths()


def checked_config(config: Config) -> Config:
    layers, vocabulary = config["layer_types"], config["vocab_size"]
    assert isinstance(layers, list) and isinstance(vocabulary, int)
    changes = {"layer_types": layers[:4], "num_hidden_layers": len(layers[:4]), "eos_token_id": None}
    return {**config, **changes, "vocab_size": min(vocabulary, CHECKED_VOCABULARY)}


@torch.no_grad()
def last_logits(model: PreTrainedModel, rows: int, length: int, count: int, use_cache: bool = False) -> Tensor:
    """Those of `count` tokens after `length`, in one pass."""
    return model(models.random_tokens(model, rows, length + count), use_cache=use_cache, logits_to_keep=count).logits


def qlora_backward(model: nn.Module, tokens: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """The adapter's gradients, times LOSS_SCALE."""
    with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
        loss = model.train()(input_ids=tokens, labels=tokens, use_cache=False).loss
    (LOSS_SCALE * loss).backward()
    return [parameter.grad for _, parameter in sorted(model.named_parameters()) if parameter.grad is not None]


def adapter_gradients(model: PreTrainedModel, length: int) -> Tensor:
    """Leaves an adapter on the model."""
    tokens, dtype = models.random_tokens(model, 1, length), model.dtype
    models.set_activation_checkpointing(model, True)
    return torch.cat([grad.flatten() for grad in qlora_backward(with_lora(model), tokens, dtype)])


def errors_of(model: PreTrainedModel, config: Config, sizes: Sizes, trains: bool) -> dict[str, float]:
    """Each error over what is allowed, for a model of `config`. One that `trains` is checked at batch 1 alone."""
    # A single row takes more steps, or a handful of flipped routes would decide an MoE model's error.
    steps = {1: 4 * sizes.decode} | ({} if trains else {sizes.rows: sizes.decode})

    def stock_values(dtype: torch.dtype) -> dict[str, Tensor]:
        stock = quantized.dequantized_stock(model, config, dtype)
        values = {f"decode, batch {rows}": last_logits(stock, rows, sizes.prompt, steps[rows]) for rows in steps}
        values["prefill"] = last_logits(stock, 1, 0, sizes.prefill)
        return values | ({"gradients": adapter_gradients(stock, sizes.prefill)} if trains else {})

    own, want = stock_values(model.dtype), stock_values(torch.float32)
    got = {f"decode, batch {rows}": stepped_logits(model, rows, sizes.prompt, steps[rows]) for rows in steps}
    got["prefill"] = last_logits(model, 1, 0, sizes.prefill, use_cache=True)
    got |= {"gradients": adapter_gradients(model, sizes.prefill)} if trains else {}
    limits = {name: bench_training.LIMIT if name == "gradients" else bench_generate.LIMITS["ours"] for name in want}
    return {
        name: relative_error(got[name], x) / (limits[name] * relative_error(own[name], x)) for name, x in want.items()
    }


def verdict(errors: dict[str, float]) -> Row:
    is_right = all(error <= 1 for error in errors.values())
    return {"errors": errors} | ({} if is_right else {"failure": f"errors of {errors}, where 1 is allowed"})


def check(config: Config, format: Format | None, dtype: torch.dtype, sizes: Sizes, trains: bool) -> Row:
    config = checked_config(config)
    return verdict(errors_of(quantized.random_quantized_model(config, format, dtype), config, sizes, trains))


def speeds(model: PreTrainedModel, sizes: Sizes, repeats: int, **options: str) -> Row:
    calls: dict[str, Callable[[], float]] = {
        "one_row": lambda: decoding_rate(model, 1, sizes.prompt, sizes.decode, **options),
        "batch": lambda: decoding_rate(model, sizes.rows, sizes.prompt, sizes.decode, **options),
        "prefill_ms": lambda: first_token_ms(model, sizes.prefill),
    }
    row: Row = {"weights_gib": torch.cuda.memory_allocated() / 2**30 if ON_GPU else None}
    for call in (*calls.values(), calls["prefill_ms"]):  # these compile and tune; a second prefill captures its graph
        call()
    models.release()
    take_turn()
    return row | {name: statistics.median(call() for _ in range(repeats)) for name, call in calls.items()}


def our_speeds(config: Config, format: Format | None, sizes: Sizes, repeats: int) -> Row:
    return speeds(quantized.random_quantized_model(config, format, torch.bfloat16), sizes, repeats)


# Each of the next two functions runs in a process of its own.


def peer_speeds(config: Config, peer: str, sizes: Sizes, repeats: int, compiles: bool) -> Row:
    start()
    begun = time.perf_counter()
    model, error = quantized_peers.random_peer_model(config, peer, [1, sizes.rows, sizes.prefill], tunes=compiles)
    print(f"Built and checked the model of {peer} in {time.perf_counter() - begun:.0f} s.", flush=True)
    if "failure" in (row := verdict({"projections": error})):
        return row
    if compiles:
        return row | speeds(model, sizes, repeats, cache_implementation="static")
    return row | speeds(model, sizes._replace(decode=min(sizes.decode, 16)), repeats)  # it is bound by the host


def under_cap(config: Config, cap: Cap, sizes: Sizes) -> Row:
    """The peak memory and the time of each stage, up to the first that does not fit."""
    if ON_GPU and cap.backend:
        os.environ[env.BACKEND] = cap.backend
    start()
    from qwen_gdn import QwenGDNForCausalLM, release_memory

    if "failure" in (row := run(check, config, "int4", cap.dtype, sizes, True)):
        return row
    if ON_GPU:
        torch.cuda.set_per_process_memory_fraction(min(cap.gib * 2**30 / torch.cuda.mem_get_info()[1], 1.0))

    @contextlib.contextmanager
    def stage(name: str) -> Iterator[None]:
        row["stage"], begun = name, time.perf_counter()
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats()
        yield
        row[name] = torch.cuda.max_memory_reserved() / 2**30 if ON_GPU else None
        row[f"{name}_seconds"] = time.perf_counter() - begun

    def run_stages() -> None:
        with tempfile.TemporaryDirectory() as folder:
            write_int4_checkpoint(config, cap.dtype, Path(folder))
            with stage("load"):
                model = QwenGDNForCausalLM.from_pretrained(folder, dtype=cap.dtype, device_map={"": DEVICE})
            quantized.randomize(model)
        with stage("prompt"):
            row["one_row"] = [decoding_rate(model, 1, sizes.long_prompt, sizes.decode) for _ in range(2)][-1]
        release_memory(model)
        models.release()
        with stage("qlora"):
            train(model, sizes.prefill)

    failed = run(run_stages)
    return row | ({"failure": f"{failed['failure']}, in the stage {row.get('stage')!r}"} if failed else {})


def train(model: PreTrainedModel, length: int) -> None:
    """Two steps, so that the second has the optimizer's states beside its activations."""
    tokens, dtype = models.random_tokens(model, 1, length), model.dtype
    models.set_activation_checkpointing(model, True)
    adapted = with_lora(model)
    optimizer = torch.optim.AdamW([x for x in adapted.parameters() if x.requires_grad], 1e-5, fused=True)
    for _ in range(2):
        norms = torch.stack([grad.div_(LOSS_SCALE).norm() for grad in qlora_backward(adapted, tokens, dtype)])
        if not (norms.isfinite() & (norms > 0)).all():
            raise RuntimeError("An adapter's gradient is zero or not finite.")
        optimizer.step()
        optimizer.zero_grad()


def speed_rows(config: Config, sizes: Sizes, args: argparse.Namespace) -> Iterator[tuple[str, Row]]:
    if args.formats:
        fill_kernel_cache()
    formats = {name: None if name == UNQUANTIZED else name for name in args.formats}
    checks = {name: run(check, config, format, torch.bfloat16, sizes, False) for name, format in formats.items()}
    for name, row in checks.items():
        models.release()
        take_turn()
        yield name, row if "failure" in row else row | run(our_speeds, config, formats[name], sizes, args.repeats)
    for peer in args.peers:
        yield peer, run(in_fresh_process, peer_speeds, config, peer, sizes, args.repeats, args.compile_peers)


def speed_table(report: Report, sizes: Sizes, args: argparse.Namespace) -> str:
    def figure(key: str, shape: str, stack: str) -> str:
        value, base = (report.get(key, work="speed", shape=shape, stack=name) for name in (stack, UNQUANTIZED))
        share = ratio(value, base)
        return cell([value], "{:,.1f}") + ("" if share is None or stack == UNQUANTIZED else f" ({share:.2f}x)")

    keys, stacks = ("weights_gib", "one_row", "batch", "prefill_ms"), (*args.formats, *args.peers)
    lines = [[shape, stack, *(figure(key, shape, stack) for key in keys)] for shape in args.shapes for stack in stacks]
    header = ["Shape", "", "GiB", "Batch 1, tok/s", f"Batch {sizes.rows}, tok/s", f"Prefill of {sizes.prefill:,}, ms"]
    title = f"Decoding follows {sizes.prompt:,} tokens. In brackets is each figure over that of our bf16."
    if args.peers:
        how = "with a static cache and torch.compile" if args.compile_peers else "without torch.compile"
        title += f" The other libraries run in stock Transformers {how}, and leave routed experts in bf16."
    if "gemlite" in args.peers:
        title += f" GemLite has {'autotuned' if args.compile_peers else 'its default'} tiles."
    return table(title, header, lines)


def memory_table(report: Report, sizes: Sizes, args: argparse.Namespace) -> str:
    lines = []
    for shape in args.shapes:
        cap, where = Cap.of(shape), {"work": "memory", "shape": shape}
        setting = str(cap.dtype).removeprefix("torch.") + (f" on {cap.backend}" if cap.backend and ON_GPU else "")
        figures = [cell([report.get(key, **where)], "{:.1f}") for key in (*STAGES, "one_row")]
        fits = "no" if report.get("failure", **where) else "yes" if report.get(STAGES[-1], **where) else MISSING
        lines.append([shape, setting, str(cap.gib), *figures, fits])
    stages = ["Load", f"Prompt of {sizes.long_prompt:,}", f"QLoRA on {sizes.prefill:,}"]
    header = ["Shape", "", "Cap", *stages, "Decode after that prompt, tok/s", "Passed"]
    return table("int4 under a cap, in peak reserved GiB:", header, lines)


def main() -> None:
    parser, formats = make_parser(__doc__), (UNQUANTIZED, *quantized.FORMATS)
    installed = [peer for peer in quantized_peers.LAYERS if importlib.util.find_spec(peer)]
    parser.add_argument("--works", nargs="+", choices=("speed", "memory"), default=("speed", "memory"))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--formats", nargs="*", choices=formats, default=formats, help="ours, for the speed")
    parser.add_argument("--peers", nargs="*", choices=quantized_peers.LAYERS, default=installed)
    parser.add_argument("--compile-peers", action="store_true", help="their fastest form; it takes minutes for each")
    parser.add_argument("--repeats", type=int, default=3, help="the timed calls, of which the median counts")
    parser.add_argument("--configs", type=Path, default=ROOT / "tests/data/configs", help="holds Qwen3.5-SHAPE.json")
    parser.add_argument("--shrink", type=int, default=1, help="divides every length and count, for a dry run")
    args = parser.parse_args()
    start()
    report, sizes = Report("quantized_models", args.out), Sizes(*(max(size // args.shrink, 3) for size in Sizes()))

    def add(work: str, shape: str, stack: str, row: Row) -> None:
        report.add(work=work, shape=shape, stack=stack, **row)
        print(work, shape, stack, row, flush=True)

    try:
        for shape in args.shapes:
            config = models.read_config(args.configs / f"Qwen3.5-{shape}.json")["text_config"]
            for stack, row in speed_rows(config, sizes, args) if "speed" in args.works else ():
                add("speed", shape, stack, row)
            if "memory" in args.works:
                take_turn()
                add("memory", shape, "int4", run(in_fresh_process, under_cap, config, Cap.of(shape), sizes))
    finally:
        tables = {"speed": speed_table, "memory": memory_table}
        report.finish(*(tables[work](report, sizes, args) for work in args.works))
    if any("failure" in row and row["stack"] in formats for row in report.rows):
        raise SystemExit("Ours failed.")


if __name__ == "__main__":
    main()
