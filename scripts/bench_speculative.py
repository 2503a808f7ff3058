"""Rounds of speculative decoding with the MTP head, in `generate()`, on released shapes in bf16 with random weights.

    python scripts/bench_speculative.py                          # the table
    python scripts/bench_speculative.py --shapes 9B --rows 1     # one shape, and only batch 1
    python scripts/bench_speculative.py --shapes 0.8B --profile  # also the kernels of one round

A random head is never right. So the acceptance is FORCED: three small kernels in each round replace the model's tokens
with the drafts, or with other tokens, by a fixed schedule. All other work is real. The forced rates say what a head
with that acceptance would give; they are no speed-up on any released model. The run whose drafts never match is not
forced, and chooses its own number of drafts. The break-even acceptance is a round's time over a plain step's.

Before any timing, the states after forced rounds and the tokens of real ones are compared with a prefill's. A rate runs
from a call's first token to its last, in the fastest of three calls. Writes speculative.json and speculative.md.
"""

import argparse
import collections
import contextlib
import itertools
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity

from bench_generate import NINE_B, Clock
from harness import models
from harness.backend import forbid_fallback, forbid_slow_paths
from harness.measure import DEVICE, ON_GPU, Call, eager_ms, relative_error, seconds
from harness.processes import in_fresh_process
from harness.report import Report, cell, make_parser, summarize, table
from harness.turns import take_turn

MOE_CONFIG = models.RELEASED_CONFIG.with_name("Qwen3.5-35B-A3B-8-layers.json")
DRAFTS, CHECKED_TOKENS, REPEATS = 3, 48, 3
LOOKUP_DRAFTS = 7
STATE_LIMIT = 1.5  # times the error of plain decoding's states
# How much further than plain decoding's a chosen token's logit may lie below the largest, on average and in standard
# deviations of the logits. A wrong token's lies about 4 below.
GAP_LIMIT = 0.2


class Shape(NamedTuple):
    acceptance: float  # the forced tokens a round
    rows: tuple[int, ...]


SHAPES = {"0.8B": Shape(2.6, (1,)), "9B": Shape(2.9, (1, 32)), "35B-A3B": Shape(2.9, (1,))}


def text_config(shape: str, args: argparse.Namespace) -> dict[str, Any]:
    if shape == "35B-A3B":
        config = models.read_config(MOE_CONFIG)["text_config"]
        kinds = config["layer_types"][:4] * 10
        return config | {"num_hidden_layers": len(kinds), "layer_types": kinds}
    return models.read_config(args.config)["text_config"] | (NINE_B if shape == "9B" else {})


def model_with_head(config: dict[str, Any]) -> Any:
    from qwen_gdn.modeling.mtp import empty_head, store_head

    model = models.random_model(config, ours=True).eval()
    head, generator = empty_head(model.config).to(model.dtype).to_empty(device=DEVICE), torch.Generator(DEVICE)
    generator.manual_seed(1)
    for name, parameter in head.named_parameters():
        parameter.data.copy_(models.draw(name, tuple(parameter.shape), generator))
    store_head(model, head)
    return model


@contextlib.contextmanager
def fixed_drafts(model: Any, acceptance: float | None, first: int = 0, count: int = 0) -> Iterator[None]:
    """Each round takes DRAFTS drafts. With an `acceptance`, so many of the `count` tokens from `first` on are kept."""
    from qwen_gdn.generation.runner import runner_of
    from qwen_gdn.generation.speculative.policy import DraftPolicy
    from qwen_gdn.generation.speculative.rounds import Rounds

    differs = torch.zeros(first + count + DRAFTS + 2, dtype=torch.int64)
    differs[[first - 1 + int(n * acceptance) for n in range(1, int(count / acceptance) + 1)] if acceptance else []] = 1
    schedule, choose = differs.unfold(0, DRAFTS + 1, 1).contiguous().to(DEVICE), Rounds._choose

    def forced(rounds: Rounds, width: int) -> None:
        choose(rounds, width)
        ids, chosen = rounds.inputs.ids, rounds._buffers[width].chosen.view(-1, width, 2)
        chosen[:, :, 0] = ids[:, 1 : width + 1] ^ schedule.index_select(0, rounds.inputs.lengths[0, : len(ids)])

    def drop_graphs() -> None:
        for bucket in runner_of(model.model).buckets:
            bucket.drafting.clear()

    drop_graphs()
    with (
        mock.patch.object(DraftPolicy, "choose", lambda policy, rows: DRAFTS),
        mock.patch.object(Rounds, "_choose", forced if acceptance else choose),
    ):
        yield
    drop_graphs()


def states_of(output: Any) -> Tensor:
    layers = output[models.cache_keyword()].layers
    return torch.stack([layer.recurrent_states[0][:2] for layer in layers if hasattr(layer, "recurrent_states")])


def gap_of(model: Any, sequences: Tensor) -> float:
    logits = model(sequences[:2, :-1], use_cache=False, logits_to_keep=CHECKED_TOKENS).logits.float()
    chosen = logits.gather(2, sequences[:2, -CHECKED_TOKENS:, None])[..., 0]
    return ((logits.amax(2) - chosen) / logits.std(2)).mean().item()


def check(model: Any, prompt: Tensor, acceptance: float) -> dict[str, float]:
    """The error of the states over that of one-token steps, and how far real rounds' tokens are from the likeliest."""
    length, keyword, count = prompt.shape[1], models.cache_keyword(), CHECKED_TOKENS
    with fixed_drafts(model, acceptance, length, count):
        forced = models.generate(model, prompt, count, use_mtp=True, return_dict_in_generate=True)
    got, read = states_of(forced), forced.sequences[:2, :-1]
    stepped = model(read[:, :length], use_cache=True, logits_to_keep=1)
    for token in read[:, length:].split(1, 1):
        stepped = model(token, **{keyword: stepped[keyword]})
    want = states_of(model(read, use_cache=True, logits_to_keep=1))
    with fixed_drafts(model, None):
        drafters = ({"use_mtp": True}, {"prompt_lookup_num_tokens": LOOKUP_DRAFTS})[: 2 if len(prompt) == 1 else 1]
        gap = max(gap_of(model, models.generate(model, prompt, count, **drafter)) for drafter in drafters)
    gap -= gap_of(model, models.generate(model, prompt, count))
    return {"states": relative_error(got, want) / relative_error(states_of(stepped), want), "gap": gap}


def decoding_seconds(model: Any, prompt: Tensor, count: int, **options: Any) -> float:
    """From the first token to the last, in the fastest call. The first call captures the graphs."""
    clocks = [Clock() for _ in range(REPEATS)]
    for clock in clocks:
        models.generate(model, prompt, count, streamer=clock, **options)
    return min(clock.times[-1] - clock.times[1] for clock in clocks)


class _Ended(Exception):
    """Ends a call whose rounds have run on without its loop."""


def replay_rounds(model: Any, prompt: Tensor, count: int, use: Callable[[Call], None]) -> None:
    """Gives `use` a function that queues the next round of a call for `count` tokens, whose graph is captured."""
    from qwen_gdn.generation.speculative.rounds import Rounds

    run = Rounds.run

    def taking_over(rounds: Rounds, width: int) -> Tensor:
        seconds(lambda: run(rounds, width))
        use(lambda: run(rounds, width))
        raise _Ended

    with mock.patch.object(Rounds, "run", taking_over), contextlib.suppress(_Ended):
        models.generate(model, prompt, count, use_mtp=True)


def measure(model: Any, prompt: Tensor, count: int, acceptance: float) -> dict[str, float]:
    rows, steps = len(prompt), count - 1
    plain = decoding_seconds(model, prompt, count)
    never = decoding_seconds(model, prompt, count, use_mtp=True)
    unforced = model.last_acceptance
    lookup = decoding_seconds(model, prompt, count, prompt_lookup_num_tokens=LOOKUP_DRAFTS) if rows == 1 else None
    looked_up = model.last_acceptance.accepted / steps
    with fixed_drafts(model, acceptance, prompt.shape[1], count):
        forced = decoding_seconds(model, prompt, count, use_mtp=True)
        rounds, bare = max(model.last_acceptance.rounds / rows, 1), list[float]()
        replay_rounds(model, prompt, count, lambda queue: bare.append(eager_ms(queue, max(count // 16, 1), 3)))
    return {
        "step_ms": plain / steps * 1e3,
        "plain": rows * steps / plain,
        "round_ms": forced / rounds * 1e3,
        "graph_ms": bare[0],
        "forced_acceptance": steps / rounds,
        "forced": rows * steps / forced,
        "break_even": forced / rounds / (plain / steps),
        "never": plain / never,
        "never_acceptance": unforced.tokens_per_round,
    } | ({} if lookup is None else {"lookup": plain / lookup, "looked_up": looked_up})


def profile(model: Any, prompt: Tensor, acceptance: float) -> list[tuple[str, float]]:
    """Each kernel of one round, with the microseconds from the end of the one before to its own end.

    With programmatic dependent launch kernels overlap, so their own durations would add up to more than the round.
    """
    activity = ProfilerActivity.CUDA if ON_GPU else ProfilerActivity.CPU
    trace = torch.profiler.profile(activities=[activity])

    def traced(queue: Call) -> None:
        with trace:
            seconds(lambda: (queue(), queue()))

    with fixed_drafts(model, acceptance, prompt.shape[1], CHECKED_TOKENS):
        replay_rounds(model, prompt, CHECKED_TOKENS, traced)
    ends = sorted((x.time_range.end, x.name) for x in trace.events() or [] if x.device_type.name == activity.name)
    gaps = [(name, end - before) for (before, _), (end, name) in itertools.pairwise(ends)]
    return gaps[len(gaps) // 2 :]  # the second round


def profile_table(row: dict[str, Any]) -> str:
    times = collections.defaultdict(list)
    for name, microseconds in row["kernels"]:
        times[name[:60]].append(microseconds)
    lines = [[name, str(len(spans)), f"{sum(spans):.1f}"] for name, spans in times.items()]
    return table(f"One round, {row['shape']}, batch {row['rows']}:", ["Kernel", "Launches", "Microseconds"], lines)


@torch.no_grad()
def run_shape(shape: str, args: argparse.Namespace) -> list[dict[str, Any]]:
    models.hide_peers()
    forbid_fallback()
    forbid_slow_paths()
    warnings.filterwarnings("ignore", "The MTP head's drafts are almost never right")
    model, acceptance, results = model_with_head(text_config(shape, args)), SHAPES[shape].acceptance, []
    prompts = [models.random_tokens(model, rows, args.prompt) for rows in args.rows or SHAPES[shape].rows]
    for prompt in prompts:
        errors = check(model, prompt, acceptance)
        results.append({"shape": shape, "rows": len(prompt), "errors": errors})
        if not (errors["states"] <= STATE_LIMIT and errors["gap"] <= GAP_LIMIT):
            results[-1]["failure"] = f"with {len(prompt)} rows its errors are {errors}"
        models.generate(model, prompt, CHECKED_TOKENS, use_mtp=True)  # compiles the rest
    models.release()
    take_turn()
    for prompt, result in zip(prompts, results, strict=True):
        if "failure" not in result:
            start, count = time.perf_counter(), args.decode if len(prompt) == 1 else args.decode // 2
            result |= measure(model, prompt, count, acceptance)
            result["seconds"] = time.perf_counter() - start
            result["peak_gib"] = torch.cuda.max_memory_reserved() / 2**30 if ON_GPU else None
            print(result, flush=True)
    for prompt, result in zip(prompts, results, strict=True) if args.profile else ():  # a profiler slows later launches
        result["kernels"] = profile(model, prompt, acceptance)
    return results


def speed_table(report: Report, args: argparse.Namespace) -> str:
    lines = {
        "step_ms": ("A plain step, ms", "{:.2f}"),
        "round_ms": (f"A round of {DRAFTS} drafts, ms", "{:.2f}"),
        "graph_ms": ("Its graph alone, back to back, ms", "{:.2f}"),
        "break_even": ("Break-even acceptance, tokens a round", "{:.2f}"),
        "plain": ("Plain decoding, tokens/s", "{:,.0f}"),
        "forced_acceptance": ("Forced acceptance, tokens a round", "{:.2f}"),
        "forced": ("At that forced acceptance, tokens/s", "{:,.0f}"),
        "never": ("With a random head, as a share of plain decoding", "{:.0%}"),
        "never_acceptance": ("That head's acceptance, tokens a round", "{:.2f}"),
        "lookup": ("With prompt lookup on random tokens, as a share of plain decoding", "{:.0%}"),
        "looked_up": ("The share of those tokens that were drafts", "{:.0%}"),
        "peak_gib": ("GPU memory of this benchmark, GiB", "{:.1f}"),
        "seconds": ("Its timed part, s", "{:.1f}"),
    }
    header = ["", *(f"{row['shape']}, batch {row.get('rows', '-')}" for row in report.rows)]
    body = [[label, *(cell([row.get(key)], form) for row in report.rows)] for key, (label, form) in lines.items()]
    return table(f"Greedy decoding after {args.prompt:,} tokens, with random weights:", header, body)


def main() -> None:
    parser = make_parser(__doc__)
    models.add_config_option(parser)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES), help="35B-A3B needs an 80 GB GPU")
    parser.add_argument("--rows", nargs="+", type=int, help="batch sizes (default: 1, and for the 9B also 32)")
    parser.add_argument("--prompt", type=int, default=512, help="the prompt's length")
    parser.add_argument("--decode", type=int, default=256, help="tokens to decode; half as many with several rows")
    parser.add_argument("--profile", action="store_true", help="print the kernels of one round")
    args = parser.parse_args()

    report = Report("speculative", args.out)
    for shape in args.shapes:
        try:
            results = in_fresh_process(run_shape, shape, args) if len(args.shapes) > 1 else run_shape(shape, args)
        except torch.OutOfMemoryError as error:
            results = [{"shape": shape, "failure": summarize(error)}]
        for result in results:
            report.add(**result)
    report.finish(speed_table(report, args), *(profile_table(row) for row in report.rows if "kernels" in row))
    if any("failure" in row for row in report.rows):
        raise SystemExit("A shape failed.")


if __name__ == "__main__":
    main()
