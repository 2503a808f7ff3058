"""Ordinary `generate()` calls, each as a share of the plain call's tokens/s, in bf16 with random weights.

    python scripts/bench_calls.py

The 0.8B shape runs under autocast, after Accelerate prepared it, with an unmerged LoRA, with stop strings, with a
Python logits processor, with `output_scores`, and with its layers split into two stages, for which one GPU stands in
for two. The 35B-A3B shape, cut to 8 layers, runs with and without a LoRA.

The tokens are checked first. Stock Transformers in fp32 scores them, and none may lie further below the best token than
stock's own error in bf16 allows. A decode rate runs from a call's first token to its last, as a streamer sees them;
the whole call includes its prefill. Writes calls.json and calls.md.
"""

import argparse
import contextlib
import copy
import itertools
import statistics
import string
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from bench_generate import Clock
from harness import models
from harness.backend import forbid_fallback
from harness.measure import DEVICE, ON_GPU
from harness.report import Report, make_parser, table
from harness.turns import take_turn

MOE_CONFIG = models.RELEASED_CONFIG.with_name("Qwen3.5-35B-A3B-8-layers.json")
PLAIN, LORA = "Plain", "Unmerged LoRA, rank 16, fp32"
CHECKED_ROWS, CHECKED_TOKENS = 2, 64
REPEATS = 3


class Call(NamedTuple):
    model: Any
    options: dict[str, object] = {}  # noqa: RUF012
    context: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext

    def run(self, prompts: Tensor, count: int, clock: Clock | None = None) -> Tensor:
        with self.context():
            output = models.generate(self.model, prompts, count, streamer=clock, pad_token_id=0, **self.options)
        return output if isinstance(output, Tensor) else output.sequences


def with_lora(model: nn.Module) -> nn.Module:
    """The adapter that `finetune --lora 16` trains, with the same random values on any model."""
    from peft import LoraConfig, get_peft_model

    from qwen_gdn import lora_targets

    wrapped = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules=lora_targets(model)))
    generator = torch.Generator(DEVICE).manual_seed(1)
    for name, parameter in sorted(wrapped.named_parameters()):
        if "lora_" in name:
            parameter.data = 0.02 * torch.randn(parameter.shape, generator=generator, device=DEVICE)
    return wrapped.eval()


def sharing_weights(model: nn.Module) -> Any:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def make_tokenizer(size: int) -> object:
    """A vocabulary of the model's size: the words of one to four letters."""
    from tokenizers import Tokenizer, decoders
    from tokenizers.models import BPE
    from transformers import PreTrainedTokenizerFast

    spellings = (itertools.product(string.ascii_lowercase, repeat=length) for length in range(1, 5))
    words = itertools.islice(map("".join, itertools.chain.from_iterable(spellings)), size)
    backend = Tokenizer(BPE({word: index for index, word in enumerate(words)}, []))
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def in_two_stages() -> contextlib.AbstractContextManager[object]:
    from qwen_gdn.generation import support
    from qwen_gdn.generation.stages import Stage

    def halves(backbone: Any) -> list[Stage]:
        device, count = backbone.norm.weight.device, len(backbone.layers)
        return [Stage(device, range(count // 2), False), Stage(device, range(count // 2, count), True)]

    return mock.patch.object(support, "find_stages", halves)


def dense_calls(model: Any) -> dict[str, Call]:
    from accelerate import Accelerator

    stop = {"stop_strings": ["zzzzzzzzzzzz", "yzyzyzyzyzyz"], "tokenizer": make_tokenizer(model.config.vocab_size)}
    return {
        "Under autocast": Call(model, context=lambda: torch.autocast(DEVICE.type, torch.bfloat16)),
        "Prepared by Accelerate for bf16": Call(Accelerator(mixed_precision="bf16").prepare(sharing_weights(model))),
        "Two stop strings": Call(model, stop),
        "A Python logits processor": Call(model, {"logits_processor": [lambda ids, scores: scores]}),
        "`output_scores`": Call(model, {"output_scores": True, "return_dict_in_generate": True}),
        "Two stages, on one GPU": Call(sharing_weights(model), context=in_two_stages),
    }


@torch.no_grad()
def shortfalls(stock: nn.Module, outputs: dict[tuple[str, int], Tensor]) -> dict[tuple[str, int], float]:
    """How far each call's worst token lies below the best, over what stock's error in bf16 allows. Converts `stock`."""

    def logits(sequences: Tensor) -> Tensor:
        return stock(sequences[:, :-1], use_cache=False, logits_to_keep=CHECKED_TOKENS).logits.float()

    rounded = {key: logits(sequences) for key, sequences in outputs.items()}
    stock.float()
    results = {}
    for key, sequences in outputs.items():
        exact = logits(sequences)
        gaps = exact.amax(-1, keepdim=True) - exact.gather(-1, sequences[:, -CHECKED_TOKENS:, None])
        results[key] = float(gaps.max() / (rounded[key] - exact).abs().max())
    return results


def check_tokens(config: dict[str, Any], calls: dict[str, Call], prompts: dict[int, Tensor]) -> None:
    outputs = {
        (name, rows): call.run(batch, CHECKED_TOKENS)[-CHECKED_ROWS:]
        for name, call in calls.items()
        for rows, batch in prompts.items()
    }
    if any(torch.equal(outputs[PLAIN, rows], outputs[LORA, rows]) for rows in prompts):
        raise SystemExit("The adapter changed no token, so the check would not notice if it were skipped.")
    for adapted in (False, True):
        stock = models.random_model(config, ours=False).eval()
        chosen = {key: sequences for key, sequences in outputs.items() if (key[0] == LORA) == adapted}
        found = shortfalls(with_lora(stock) if adapted else stock, chosen)
        print("Worst token's gap, over stock's error in bf16:", {key: round(x, 2) for key, x in found.items()})
        if not all(shortfall <= 1 for shortfall in found.values()):
            raise SystemExit("A call gave wrong tokens.")
        del stock
        models.release()


def extra_memory(call: Call, prompts: Tensor, count: int) -> int:
    """The peak that a first call allocates beyond the base weights, graphs and adapters included."""
    from qwen_gdn import release_memory

    release_memory(call.model)
    models.release()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call.run(prompts, count)
    adapters = sum(weight.nbytes for name, weight in call.model.named_parameters() if "lora_" in name)
    return torch.cuda.max_memory_allocated() - before + adapters


def rates(call: Call, prompts: Tensor, count: int) -> tuple[float, float]:
    """Tokens/s of the decode steps, and of the whole call."""
    clock, start = Clock(), time.perf_counter()
    output = call.run(prompts, count, clock)
    whole = time.perf_counter() - start
    if output.shape[1] != prompts.shape[1] + count:
        raise SystemExit("A call stopped early.")
    return len(prompts) * (count - 1) / (clock.times[-1] - clock.times[1]), len(prompts) * count / whole


def measure(path: Path, batches: list[int], args: argparse.Namespace, report: Report) -> str:
    config = models.read_config(path)["text_config"]
    model = models.random_model(config, ours=True).eval()
    calls = {PLAIN: Call(model), LORA: Call(with_lora(sharing_weights(model)))}
    if not models.has_experts(path):
        calls |= dense_calls(model)
    prompts = {rows: models.random_tokens(model, rows, args.prompt) for rows in batches}
    check_tokens(config, calls, prompts)
    take_turn()
    weights, lines = sum(weight.nbytes for weight in model.parameters()), {name: [name] for name in calls}
    memory = ["The LoRA's further memory, over the weights"]
    for rows, batch in prompts.items():
        runs = [{name: rates(call, batch, args.decode) for name, call in calls.items()} for _ in range(REPEATS + 1)]
        medians = {name: [statistics.median(run[name][i] for run in runs[1:]) for i in (0, 1)] for name in calls}
        for name, (decode, whole) in medians.items():
            report.add(shape=path.stem, call=name, rows=rows, decode=decode, whole=whole)
            lines[name] += [f"{decode:,.0f} ({decode / medians[PLAIN][0]:.0%})", f"{whole / medians[PLAIN][1]:.0%}"]
        if ON_GPU:
            plain, adapted = (extra_memory(calls[name], batch, args.decode) for name in (PLAIN, LORA))
            report.add(shape=path.stem, call=LORA, rows=rows, memory=(adapted - plain) / weights)
            memory += [f"{(adapted - plain) / weights:.1%}", ""]
    header = ["Call", *(f"{what}, batch {rows}" for rows in batches for what in ("Decode tok/s", "Whole call"))]
    title = f"The shape of {path.stem}; {args.decode} tokens follow {args.prompt}:"
    return table(title, header, [*lines.values(), *[memory] * ON_GPU])


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--configs", nargs="+", type=Path, default=(models.RELEASED_CONFIG, MOE_CONFIG))
    parser.add_argument("--rows", nargs="+", type=int, default=(1, 32), help="batch sizes")
    parser.add_argument("--moe-rows", nargs="*", type=int, default=(128,), help="further batch sizes for an MoE model")
    parser.add_argument("--prompt", type=int, default=512, help="tokens in each prompt")
    parser.add_argument("--decode", type=int, default=256, help="tokens to decode")
    args = parser.parse_args()
    models.hide_peers()
    forbid_fallback()
    from qwen_gdn.generation.fallback import SlowPathWarning

    warnings.simplefilter("error", SlowPathWarning)
    report, tables = Report("calls", args.out), list[str]()
    try:
        for path in args.configs:
            tables.append(measure(path, [*args.rows, *args.moe_rows * models.has_experts(path)], args, report))
            models.release()
    finally:
        report.finish(*tables)


if __name__ == "__main__":
    main()
