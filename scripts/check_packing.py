"""Packed training on our class learns as padded training on stock Transformers does.

    python scripts/check_packing.py

A small byte-level model trains twice on English paragraphs, from the same weights and with the same samples in each
step. Fails unless both learn and the final held-out losses are within 2%. On a GPU it trains under bf16 autocast.
Writes packing.json and packing.md.
"""

import random
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from check_training import LEARNING_RATE, LIMIT, build_runs
from harness import models, small
from harness.backend import forbid_fallback, observe_backend
from harness.measure import DEVICE, ON_GPU
from harness.report import Report, make_parser, table

LONGEST = 256
POINTS = 8  # of each curve, besides its start

Samples = list[list[int]]


def padded(samples: Samples) -> dict[str, Tensor]:
    labels = pad_sequence([torch.tensor(sample) for sample in samples], batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp_min(0), "attention_mask": (labels >= 0).long(), "labels": labels}


def packed(samples: Samples) -> dict[str, Tensor]:
    from transformers import DataCollatorWithFlattening

    return DataCollatorWithFlattening()([{"input_ids": sample} for sample in samples])


def loss_of(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU):
        return model(**{name: value.to(DEVICE) for name, value in batch.items()}, use_cache=False).loss


def train(
    model: nn.Module, collate: Callable[[Samples], dict[str, Tensor]], batches: list[Samples], unseen: Samples
) -> dict[int, float]:
    """The held-out loss, by the number of steps before it."""
    steps = len(batches)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(10 * (step + 1) / steps, 1 - step / steps))
    held_out = torch.no_grad()(lambda: loss_of(model.eval(), collate(unseen)).item())
    curve = {0: held_out()}
    for step, samples in enumerate(batches, 1):
        optimizer.zero_grad()
        loss_of(model.train(), collate(samples)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step * POINTS // steps > (step - 1) * POINTS // steps:
            curve[step] = held_out()
    return curve


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--samples", type=int, default=8, help=f"paragraphs of up to {LONGEST} bytes in a step")
    parser.add_argument("--seed", type=int, default=0, help="for the initial weights and the order of the samples")
    args = parser.parse_args()
    models.hide_peers()
    forbid_fallback()

    report, runs, draw = Report("packing", args.out), build_runs(args.seed), random.Random(args.seed)
    seen, unseen = ([list(line.encode()[:LONGEST]) for line in text.split("\n")] for text in small.split_text())
    batches = [draw.sample(seen, args.samples) for _ in range(args.steps)]
    backend = observe_backend(lambda: loss_of(runs["ours"].train(), packed(batches[0])).backward())
    stock, ours = train(runs["stock"], padded, batches, unseen), train(runs["ours"], packed, batches, unseen)
    gaps = {step: ours[step] / stock[step] - 1 for step in stock}
    report.add(stock=stock, ours=ours, backend=backend)
    rows = [[str(step), f"{stock[step]:.4f}", f"{ours[step]:.4f}", f"{gap:+.2%}"] for step, gap in gaps.items()]
    title = f"Held-out loss, {args.samples} paragraphs a step, {'bf16 autocast' if ON_GPU else 'fp32'}:"
    report.finish(table(title, ["Steps", "Stock, padded", "Ours, packed", "Gap"], rows), f"Backend: {backend}.")
    if not stock[args.steps] < (1 - 5 * LIMIT) * stock[0]:
        raise SystemExit("The stock model has hardly learnt, so the comparison shows nothing. Give it more --steps.")
    if not abs(gaps[args.steps]) <= LIMIT:
        raise SystemExit(f"Our held-out loss is not within {LIMIT:.0%} of stock's.")


if __name__ == "__main__":
    main()
