"""Checks that graphed decoding is accurate, takes very long prompts, and neither leaks nor compiles as calls vary.

    python scripts/check_generate.py
    python scripts/check_generate.py --checks accuracy

accuracy: a small model is trained on English text, then fed held-out text a token at a time. Our bf16 logits may be 1.2
times as far from the fp32 stock model's as stock's own are; a control that loses its state at each step must miss.
long: the 0.8B shape continues a very long prompt.
calls: four layers of that shape serve calls of varied lengths and batch sizes, after one call for each batch size. From
the first half of the calls to the second, neither the peak of reserved memory nor what stays allocated may grow by more
than 5%. The JSON says where each half's memory lies, and which calls reserved more.
The last two need a GPU. Writes decoding.json and decoding.md.
"""

import argparse
import copy
import gc
import random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from check_training import LENGTH, build_runs, train
from harness import models, small
from harness.backend import forbid_fallback
from harness.measure import DEVICE, ON_GPU, relative_error, seconds
from harness.report import Report, make_parser

LIMIT = 1.2
GROWTH = 1.05
PROMPT = 64
BATCHES = (1, 2, 3, 5, 8, 13, 24, 32)
FUSED = "a CUDA graph of the fused step"


class Outcome(NamedTuple):
    result: str
    passed: bool
    details: dict[str, Any] | None = None


@torch.no_grad()
def forced_logits(model: Any, tokens: Tensor, forgets: bool = False) -> Tensor:
    keyword, logits = models.cache_keyword(), []
    cache = {keyword: model.eval()(tokens[:, :PROMPT], use_cache=True)[keyword]}
    for token in tokens[:, PROMPT:].split(1, 1):
        for layer in cache[keyword].layers if forgets else ():
            if hasattr(layer, "recurrent_states"):
                layer.recurrent_states[0].zero_()
        logits.append(model(token, **cache).logits)
    return torch.cat(logits, 1)


def require_fused_step(model: Any) -> None:
    from qwen_gdn import describe

    if ON_GPU and FUSED not in (description := describe(model.eval())):
        raise SystemExit(f"The fused step does not run here:\n{description}")


def check_accuracy(args: argparse.Namespace) -> Outcome:
    runs = build_runs(0)
    ours, stock = runs["ours"], runs["stock"]
    seen, unseen = (torch.tensor(list(text.encode())) for text in small.split_text())
    train(
        ours,
        small.windows(seen, args.training_steps * 8, LENGTH).view(-1, 8, LENGTH).to(DEVICE),
        False,
        torch.bfloat16 if ON_GPU else torch.float32,
    )
    for parameter in ours.parameters():
        parameter.data = parameter.data.bfloat16()
    stock.load_state_dict(ours.state_dict())
    narrow = copy.deepcopy(stock)
    for parameter in narrow.parameters():
        parameter.data = parameter.data.bfloat16()
    require_fused_step(ours)

    tokens = small.windows(unseen, 4, PROMPT + args.steps).to(DEVICE)
    with torch.no_grad():
        want = stock.eval()(tokens, use_cache=False).logits[:, PROMPT:]
    own = forced_logits(narrow, tokens)
    one, four, control = (
        relative_error(forced_logits(ours, tokens[:rows], forgets), want[:rows])
        / relative_error(own[:rows], want[:rows])
        for rows, forgets in [(1, False), (4, False), (1, True)]
    )
    text = f"Over {args.steps:,} steps our error is {one:.2f} of stock's for one row and {four:.2f} for four; "
    return Outcome(text + f"the control's is {control:.1f}.", max(one, four) <= LIMIT < control)


def check_long(args: argparse.Namespace) -> Outcome:
    model = models.random_model(models.read_config(args.config)["text_config"], ours=True)
    prompt, outputs = models.random_tokens(model, 1, args.tokens), []
    torch.cuda.reset_peak_memory_stats()
    time = seconds(lambda: outputs.append(models.generate(model, prompt, 8, return_dict_in_generate=True)))
    peak, (output,) = torch.cuda.max_memory_allocated() / 2**30, outputs
    with torch.no_grad():
        cache = {models.cache_keyword(): output[models.cache_keyword()]}
        finite = bool(model(output.sequences[:, -1:], **cache).logits.isfinite().all())
    text = f"8 tokens after {args.tokens:,} take {time:.1f} s, compiling included, and {peak:.1f} GiB at the peak."
    return Outcome(text, finite and output.sequences.shape[1] == args.tokens + 8)


def memory_of(model: Any) -> dict[str, float]:
    """The number of graphs alive, and GiB: at the peaks, and now."""
    from qwen_gdn.generation.runner import runner_of

    private = [segment for segment in torch.cuda.memory_snapshot() if any(segment["segment_pool_id"])]
    sizes = {
        "peak reserved": torch.cuda.max_memory_reserved(),
        "peak allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.memory_reserved(),
        "allocated": torch.cuda.memory_allocated(),
        "reserved by graphs": sum(segment["total_size"] for segment in private),
        "cache pools": sum(bucket.nbytes for bucket in runner_of(model.model).buckets),
    }
    graphs = sum(type(thing) is torch.cuda.CUDAGraph for thing in gc.get_objects())
    return {"graphs": graphs} | {name: size / 2**30 for name, size in sizes.items()}


def check_calls(args: argparse.Namespace) -> Outcome:
    import triton

    config = models.read_config(args.config)["text_config"]
    model = models.random_model(config | {"num_hidden_layers": 4, "layer_types": config["layer_types"][:4]}, ours=True)
    require_fused_step(model)
    for rows in BATCHES:
        models.generate(model, models.random_tokens(model, rows, PROMPT), 3)
    compiled, draw, halves, growth = [], random.Random(0), [], []
    triton.knobs.runtime.jit_post_compile_hook = lambda **details: compiled.append(details["fn"].name)
    for half in range(2):
        torch.cuda.reset_peak_memory_stats()
        for index in range(half * (args.calls // 2), (half + 1) * (args.calls // 2)):
            length, rows, count = round(2 ** draw.uniform(0, 10)), draw.choice(BATCHES), draw.randint(1, 12)
            before = torch.cuda.memory_reserved()
            models.generate(model, models.random_tokens(model, rows, length), count)
            if added := torch.cuda.memory_reserved() - before:
                growth.append({"call": index, "rows": rows, "length": length, "tokens": count, "MiB": added / 2**20})
        halves.append(memory_of(model))
    gc.collect()
    garbage = halves[1]["allocated"] - torch.cuda.memory_allocated() / 2**30
    first, second = halves
    text = (
        f"In {args.calls:,} calls, reserved memory peaks at {first['peak reserved']:.2f} GiB in the first half and "
        f"{second['peak reserved']:.2f} in the second; {first['allocated']:.2f} and {second['allocated']:.2f} stay "
        f"allocated after them; compiled: {', '.join(compiled) or 'nothing'}."
    )
    flat = all(second[name] <= GROWTH * first[name] for name in ("peak reserved", "allocated"))
    return Outcome(text, flat and not compiled, {"halves": halves, "growth": growth, "held by cycles": garbage})


CHECKS = {"accuracy": check_accuracy, "calls": check_calls, "long": check_long}


def main() -> None:
    parser = make_parser(__doc__)
    models.add_config_option(parser)
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--training-steps", type=int, default=200)
    parser.add_argument("--steps", type=int, default=1000, help="tokens fed one at a time")
    parser.add_argument("--tokens", type=int, default=262144, help="of the long prompt")
    parser.add_argument("--calls", type=int, default=1000)
    args = parser.parse_args()
    if not ON_GPU and args.checks != ["accuracy"]:
        parser.error("without a CUDA device, only --checks accuracy runs")
    models.hide_peers()
    forbid_fallback()

    report = Report("decoding", args.out)
    for name in args.checks:
        report.add(check=name, **CHECKS[name](args)._asdict())
    report.finish("\n".join(f"- {row['result']}{'' if row['passed'] else ' MISSED.'}" for row in report.rows))
    if missed := [row["check"] for row in report.rows if not row["passed"]]:
        raise SystemExit(f"Missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
