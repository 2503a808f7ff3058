"""Training parity: a small byte-level model learns English as well on our kernels as on stock Transformers.

    python scripts/check_training.py
    python scripts/check_training.py --fp16   # for a V100 or T4

The runs share their initial weights and samples, whose length changes at every step: stock, ours, and a control, which
is ours with the gradients of the Gated DeltaNet layers' parameters zeroed. Fails unless our held-out loss is within 2%
of stock's and the control's is not.

On a GPU they train under bf16 autocast, and a fourth run, ours without CUDA graphs, must end within 2% of ours.
Rounding drives any two runs apart, so each step under graphs is also repeated without them, from the same weights.
There the losses and the gradients may differ only by rounding. With --fp16, our runs train under fp16 autocast with
loss scaling, and stock in fp32. Writes training.json and training.md.
"""

import copy
import math
import os
import time
from collections.abc import Collection
from unittest import mock

import torch
from torch import Tensor, nn

from harness import models, small
from harness.backend import forbid_fallback, observe_backend, require_training_graphs
from harness.measure import DEVICE, ON_GPU, relative_error
from harness.report import Report, make_parser, table

LIMIT = 0.02
ROUNDING = {"loss": 2**-8, "gradients": 2**-5}  # relative: one rounding in bf16, and a few in each layer
LEARNING_RATE = 3e-3
LENGTH = 160  # two and a half chunks, so that gradients cross chunk edges and the last chunk is partial
SHORTEST = 130
NO_GRAPHS = "ours without graphs"


def loss_of(model: nn.Module, tokens: Tensor, dtype: torch.dtype) -> Tensor:
    with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss


class Shadow:
    """A copy of a model that repeats each of its steps without graphs, and notes the largest differences."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self._model, self._copy, self._dtype = model, copy.deepcopy(model).train(), dtype
        self.worst = dict.fromkeys(ROUNDING, 0.0)

    def repeat(self, tokens: Tensor, loss: Tensor, scale: float) -> None:
        self._copy.load_state_dict(self._model.state_dict())
        self._copy.zero_grad()
        with mock.patch.dict(os.environ, QWEN_GDN_GRAPHS="0"):
            own = loss_of(self._copy, tokens, self._dtype)
        (own * scale).backward()
        got, want = (torch.cat([x.grad.flatten() for x in m.parameters()]) for m in (self._model, self._copy))  # type: ignore[union-attr]
        if want.isfinite().all():  # a loss scaler skips the other steps
            errors = {"loss": relative_error(loss, own), "gradients": relative_error(got, want)}
            self.worst = {name: max(error, self.worst[name]) for name, error in errors.items()}


def train(
    model: nn.Module,
    batches: Collection[Tensor] | Tensor,
    control: bool,
    dtype: torch.dtype,
    shadow: Shadow | None = None,
) -> list[float]:
    """Returns each step's loss. The rate falls to zero, so that no single step decides the final loss."""
    steps = len(batches)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(10 * (step + 1) / steps, 1 - step / steps))
    zeroed = [parameter for name, parameter in model.named_parameters() if control and ".linear_attn." in name]
    scaler = torch.amp.GradScaler(DEVICE.type, enabled=dtype == torch.float16)
    losses = []
    model.train()
    for tokens in batches:
        optimizer.zero_grad()
        loss = loss_of(model, tokens, dtype)
        scaler.scale(loss).backward()
        if shadow is not None:
            shadow.repeat(tokens, loss, scaler.get_scale())
        scaler.unscale_(optimizer)
        for parameter in zeroed:
            parameter.grad = torch.zeros_like(parameter)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


@torch.no_grad()
def held_out_loss(model: nn.Module, tokens: Tensor, rows: int, dtype: torch.dtype) -> float:
    batches = tokens[: len(tokens) // (rows * LENGTH) * rows * LENGTH].view(-1, rows, LENGTH)
    return torch.stack([loss_of(model.eval(), batch, dtype) for batch in batches]).mean().item()


def build_runs(seed: int) -> dict[str, nn.Module]:
    from transformers import AutoModelForCausalLM

    from qwen_gdn import QwenGDNForCausalLM

    torch.manual_seed(seed)
    stock = AutoModelForCausalLM.from_config(small.small_config())
    small.prepare_for_training(stock)
    ours = QwenGDNForCausalLM.from_config(small.small_config())
    ours.load_state_dict(stock.state_dict())
    runs: dict[str, nn.Module] = {"stock": stock, "ours": ours, "control": copy.deepcopy(ours)}
    return {name: model.to(DEVICE) for name, model in runs.items()}


def find_misses(gaps: dict[str, float]) -> list[str]:
    """Takes each run's held-out loss relative to stock's, minus one."""
    misses = []
    if not abs(gaps["ours"]) <= LIMIT:
        misses.append(f"Our held-out loss is not within {LIMIT:.0%} of stock's.")
    if NO_GRAPHS in gaps and not abs(gaps[NO_GRAPHS] - gaps["ours"]) <= LIMIT:
        misses.append(f"Our held-out losses with and without graphs are not within {LIMIT:.0%} of each other.")
    if not LIMIT < gaps["control"] < math.inf:
        misses.append(f"The control is not over {LIMIT:.0%} worse than stock, so the comparison shows nothing.")
    return misses


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rows", type=int, default=8, help=f"samples of up to {LENGTH} bytes in a step")
    parser.add_argument("--seed", type=int, default=0, help="for the initial weights")
    parser.add_argument("--fp16", action="store_true", help="ours in fp16 with loss scaling, against stock in fp32")
    args = parser.parse_args()
    dtype = torch.float16 if args.fp16 else torch.bfloat16 if ON_GPU else torch.float32
    models.hide_peers()
    forbid_fallback()

    report, runs = Report("training", args.out), build_runs(args.seed)
    seen, unseen = (torch.tensor(list(text.encode())) for text in small.split_text())
    windows = small.windows(seen, args.steps * args.rows, LENGTH).view(args.steps, args.rows, LENGTH).to(DEVICE)
    batches = [tokens[:, : LENGTH - 7 * step % (LENGTH - SHORTEST + 1)] for step, tokens in enumerate(windows)]
    backend = observe_backend(lambda: loss_of(runs["ours"].train(), batches[0], dtype).backward())
    runs |= {NO_GRAPHS: copy.deepcopy(runs["ours"])} if ON_GPU else {}
    shadow = Shadow(runs["ours"], dtype) if ON_GPU else None
    for name, model in runs.items():
        start = time.perf_counter()
        own_dtype = torch.float32 if args.fp16 and name == "stock" else dtype
        if name == NO_GRAPHS:
            os.environ["QWEN_GDN_GRAPHS"] = "0"
        losses = train(model, batches, name == "control", own_dtype, shadow if name == "ours" else None)
        if name == "ours" and ON_GPU:
            require_training_graphs(model)
        held_out = held_out_loss(model, unseen.to(DEVICE), args.rows, own_dtype)
        gap = held_out / (report.get("held_out", run="stock") or held_out) - 1
        report.add(run=name, held_out=held_out, gap=gap, seconds=time.perf_counter() - start, losses=losses)
        print(f"{name}: held-out loss {held_out:.4f}", flush=True)

    forms = ("{run}", "{losses[0]:.3f}", "{held_out:.4f}", "{gap:+.2%}")
    rows = [[form.format(**row) for form in forms] for row in report.rows]
    report.add(backend=backend)
    precision = "fp16 autocast with loss scaling against fp32" if args.fp16 else "bf16 autocast" if ON_GPU else "fp32"
    title = f"{args.steps} steps of {args.rows} x {SHORTEST} to {LENGTH} bytes, {precision}:"
    sections = [table(title, ["", "First loss", "Held-out loss", "Against stock"], rows), f"Backend: {backend}."]
    misses = find_misses({name: report.get("gap", run=name) for name in runs})
    for name, error in shadow.worst.items() if shadow else ():
        sections.append(f"From the same weights, the graphs change the {name} by at most {error:.1e}.")
        misses += [] if error <= ROUNDING[name] else [f"The graphs change the {name} by over {ROUNDING[name]:.1e}."]
    report.finish(*sections)
    if misses:
        raise SystemExit("\n".join(misses))


if __name__ == "__main__":
    main()
