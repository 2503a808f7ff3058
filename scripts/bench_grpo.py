"""A GRPO step on the 0.8B shape in bf16 with random weights: ours beside stock Transformers with FLA and FlashQLA.

    python scripts/bench_grpo.py                  # run warm_peers.py --tables steps before
    python scripts/bench_grpo.py --peers stock    # beside Transformers with no kernel package
    python scripts/bench_grpo.py --peers          # ours alone

This does not run TRL. It is a loop of our own, with the calls that `GRPOTrainer` makes under its default settings:

  rollouts   8 samples from each of 8 prompts. Ours come from `generate_batch`, which frees its memory afterwards. The
             baselines' come from padded `generate()`, since their `generate_batch` raises on these models
  gradients  log-probabilities, the clipped loss and its backward pass, in micro-batches of 8 rows, under autocast and
             with gradient checkpointing
  optimizer  gradient clipping and a step of fused AdamW

Random weights never end an answer, so every rollout has all 512 tokens and every stack does the same work. TRL has a
kernel of its own for the log-probabilities; here every stack computes them in PyTorch.

Each stack is first run on four layers. Stock Transformers in fp32 scores its greedy rollouts, as in bench_calls.py, and
gives the right log-probabilities and gradients, as in bench_training.py. Writes grpo.json and grpo.md.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from bench_calls import CHECKED_TOKENS, shortfalls
from bench_training import BASELINE_FACTOR, LIMIT, first_layers, gradients
from harness import models, peers
from harness.backend import forbid_fallback, forbid_slow_paths
from harness.contest import OURS
from harness.measure import DEVICE, ON_GPU, relative_error, seconds
from harness.report import Report, cell, make_parser, ratio, summarize, table
from harness.turns import take_turn

if TYPE_CHECKING:  # the choice of baseline must be made before Transformers is imported
    from transformers import PreTrainedModel

BASELINES = ("peers", "stock")
LABELS = {OURS: "Ours", "peers": "Stock with FLA and FlashQLA", "stock": "Stock"}
PHASES = ("rollouts", "gradients", "optimizer")
GROUP = 8  # the samples from one prompt, and the rows of a micro-batch
PAD = 0
PAD_MULTIPLE = 128  # of a batch's prompts
CLIP = 0.2


class Rollouts(NamedTuple):
    prompts: Tensor  # [rows, tokens], padded on the left
    completions: Tensor  # [rows, new tokens]
    advantages: Tensor  # [rows]


class Answers(NamedTuple):
    """What a stack is judged by, on the CPU."""

    sequences: list[Tensor]  # each prompt with its greedy tokens, [1, tokens]
    values: dict[str, Tensor]  # log-probabilities and gradients


def make_prompts(model: PreTrainedModel, args: argparse.Namespace) -> list[Tensor]:
    """Prompts from half of the greatest length up to all of it, each repeated for its group. None holds `PAD`."""
    lengths = torch.linspace(args.prompt, args.prompt // 2, args.prompts).long().tolist()
    tokens = models.random_tokens(model, args.prompts, args.prompt).cpu() + 1
    return [row[:length] for row, length in zip(tokens, lengths, strict=True) for _ in range(GROUP)]


def padded(prompts: list[Tensor]) -> Tensor:
    ids = pad_sequence(prompts, batch_first=True, padding_value=PAD, padding_side="left")
    return functional.pad(ids, (-ids.shape[1] % PAD_MULTIPLE, 0), value=PAD).to(DEVICE)


@torch.no_grad()
def complete(stack: str, model: PreTrainedModel, prompts: list[Tensor], count: int, do_sample: bool) -> Tensor:
    """`count` new tokens for each prompt. The model is left ready for training."""
    from transformers import ContinuousBatchingConfig, GenerationConfig

    models.set_activation_checkpointing(model, False)
    sampling = {"do_sample": True, "top_k": 0} if do_sample else {}
    settings = GenerationConfig(max_new_tokens=count, pad_token_id=PAD, **sampling)
    if stack == OURS:
        options = ContinuousBatchingConfig(max_memory_percent=0.5)
        results = model.generate_batch([prompt.tolist() for prompt in prompts], settings, options)  # type: ignore[operator]
        completions = torch.tensor([result.generated_tokens for result in results.values()], device=DEVICE)
    else:
        ids = padded(prompts)
        output = model.generate(ids, attention_mask=(ids != PAD).long(), generation_config=settings)  # type: ignore[operator]
        completions = output[:, ids.shape[1] :]
    if completions.shape != (len(prompts), count):
        raise RuntimeError(f"{len(prompts)} rollouts of {count} tokens came back as {tuple(completions.shape)}.")
    models.set_activation_checkpointing(model.train(), True)
    return completions


def rewarded(prompts: list[Tensor], completions: Tensor) -> Rollouts:
    """The reward is the share of odd tokens, standardized within each group."""
    rewards = (completions % 2).float().mean(1).view(-1, GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    return Rollouts(padded(prompts), completions, advantages.flatten())


def log_probabilities(model: PreTrainedModel, prompts: Tensor, completions: Tensor) -> Tensor:
    ids = torch.cat([prompts, completions], 1)
    mask = torch.cat([prompts != PAD, torch.ones_like(completions)], 1)
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=model.dtype == torch.bfloat16):
        hidden = model.base_model(input_ids=ids, attention_mask=mask, use_cache=False).last_hidden_state
        logits = model.get_output_embeddings()(hidden[:, prompts.shape[1] - 1 : -1].flatten(0, 1))
    return -functional.cross_entropy(logits.float(), completions.flatten(), reduction="none").view_as(completions)


def accumulate_gradients(model: PreTrainedModel, rollouts: Rollouts) -> Tensor:
    """The rollouts serve one optimizer step, so the old policy is the present one. Returns the log-probabilities."""
    found = []
    for prompts, completions, advantages in zip(*(tensor.split(GROUP) for tensor in rollouts), strict=True):
        new = log_probabilities(model, prompts, completions)
        ratios, advantages = (new - new.detach()).exp(), advantages[:, None]
        gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
        (-gains.sum() / rollouts.completions.numel()).backward()
        found.append(new.detach())
    return torch.cat(found)


def build(stack: str, args: argparse.Namespace, whole: bool) -> PreTrainedModel:
    config = models.read_config(args.config)["text_config"] | {"eos_token_id": None}
    return models.random_model(config if whole else config | first_layers(args), ours=stack == OURS).train()


def training_values(model: PreTrainedModel, args: argparse.Namespace) -> dict[str, Tensor]:
    """Log-probabilities and gradients on fixed rollouts: two micro-batches, of the longest and the shortest prompt."""
    prompts = make_prompts(model, args)
    rollouts = rewarded(prompts[:GROUP] + prompts[-GROUP:], models.random_tokens(model, 2 * GROUP, args.tokens))
    # Most of a log-probability is the logarithm of the vocabulary's size, which would hide a relative error.
    values = {"log-probabilities": (found := accumulate_gradients(model, rollouts)) - found.mean()}
    return {name: value.cpu() for name, value in (values | gradients(model)).items()}


# Each of the next four functions runs in the process of its stack.


def start(stack: str) -> None:
    peers.pin_caches()
    forbid_fallback()
    if stack == "peers":
        peers.equip_transformers()
    else:
        models.hide_peers()
    if stack == OURS:
        forbid_slow_paths()


def answer(stack: str, args: argparse.Namespace) -> Answers:
    model = build(stack, args, whole=False)
    values, prompts = training_values(model, args), make_prompts(model, args)
    completions = complete(stack, model, prompts, CHECKED_TOKENS, do_sample=False).cpu()
    del model
    models.release()
    return Answers([torch.cat([prompts[row], completions[row]])[None] for row in (0, -1)], values)


def judge(answers: dict[str, Answers], args: argparse.Namespace) -> dict[str, dict[str, float]]:
    """Each stack's errors over what is allowed. It needs a process in which stock has no kernel package."""
    own = training_values(build("stock", args, whole=False), args)
    want = training_values(build("stock", args, whole=False).float(), args)
    sequences = {(stack, row): x.to(DEVICE) for stack in answers for row, x in enumerate(answers[stack].sequences)}
    gaps, errors = shortfalls(build("stock", args, whole=False).eval(), sequences), {}
    for stack, (_, values) in answers.items():
        token_limit, limit = (1, LIMIT) if stack == OURS else (BASELINE_FACTOR, BASELINE_FACTOR)
        errors[stack] = {f"rollout {row}": gap / token_limit for (name, row), gap in gaps.items() if name == stack} | {
            name: relative_error(values[name], x) / (limit * relative_error(own[name], x)) for name, x in want.items()
        }
    models.release()
    return errors


def measure(stack: str, args: argparse.Namespace) -> dict[str, float]:
    """The median seconds of a step and of its phases. A first step compiles and tunes, and does not count."""
    model = build(stack, args, whole=True)
    prompts, optimizer = make_prompts(model, args), torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    sampled = list[Rollouts]()

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
        optimizer.step()
        optimizer.zero_grad()

    calls = {
        "rollouts": lambda: sampled.append(rewarded(prompts, complete(stack, model, prompts, args.tokens, True))),
        "gradients": lambda: accumulate_gradients(model, sampled.pop()),
        "optimizer": update,
    }
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    steps = [{phase: seconds(calls[phase]) for phase in PHASES} for _ in range(args.steps + 1)][1:]
    row = {phase: statistics.median(step[phase] for step in steps) for phase in PHASES}
    row["step"] = statistics.median(sum(step.values()) for step in steps)
    return row | ({"peak_gib": torch.cuda.max_memory_allocated() / 2**30} if ON_GPU else {})


def step_table(report: Report, args: argparse.Namespace) -> str:
    lines = []
    for stack in (OURS, *args.peers):
        figures = [cell([report.get(key, stack=stack)], "{:.2f}") for key in (*PHASES, "step", "peak_gib")]
        gain = ratio(report.get("step", stack=stack), report.get("step", stack=OURS))
        lines.append([LABELS[stack], *figures, "" if stack == OURS else cell([gain], "{:.1f}x")])
    title = (
        f"A GRPO step in a loop of our own, without TRL, on the shape of {args.config.stem}: "
        f"{GROUP * args.prompts} rollouts of {args.tokens} tokens. Times are in seconds."
    )
    return table(title, ["", *map(str.capitalize, PHASES), "Step", "Peak GiB", "Our speed-up"], lines)


def main() -> None:
    parser = make_parser(__doc__)
    models.add_config_option(parser)
    parser.add_argument("--peers", nargs="*", choices=BASELINES, default=BASELINES[:1], help="the baselines")
    parser.add_argument("--prompts", type=int, default=8, help=f"each is sampled {GROUP} times")
    parser.add_argument("--prompt", type=int, default=256, help="the tokens of the longest prompt")
    parser.add_argument("--tokens", type=int, default=512, help="the tokens of a rollout")
    parser.add_argument("--steps", type=int, default=3, help="the steps that are timed")
    args = parser.parse_args()

    report, spawn, answers = Report("grpo", args.out), multiprocessing.get_context("spawn"), dict[str, Answers]()
    with contextlib.ExitStack() as scope:
        pools = {x: scope.enter_context(ProcessPoolExecutor(1, spawn, start, (x,))) for x in (OURS, *args.peers)}
        for stack, future in [(stack, pool.submit(answer, stack, args)) for stack, pool in pools.items()]:
            if stack != OURS and (error := future.exception()):
                report.add(stack=stack, failure=summarize(error))
            else:
                answers[stack] = future.result()
        verdicts = pools[OURS].submit(judge, answers, args).result()
        take_turn()
        for stack, errors in verdicts.items():
            if all(error <= 1 for error in errors.values()):
                row = pools[stack].submit(measure, stack, args).result()
                report.add(stack=stack, errors=errors, **row)
                print(stack, row, flush=True)
            else:
                report.add(stack=stack, failure=f"errors of {errors}, where 1 is allowed")
            pools[stack].shutdown()
    report.finish(step_table(report, args))
    if failure := report.get("failure", stack=OURS):
        raise SystemExit(f"Our stack failed: {failure}")


if __name__ == "__main__":
    main()
