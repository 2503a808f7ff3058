"""The real acceptance and speed-up of speculative decoding, on a small model that is trained with its MTP head.

    python scripts/check_speculative.py

A byte-level model and its head train on English text with the loss of `finetune --train-mtp`, on a GPU under bf16
autocast. The saved checkpoint then continues held-out prompts in fp32, one at a time: plainly, with the head and with
prompt lookup. Fails unless all greedy tokens agree and the head reaches --least-acceptance. So small a model repeats
itself when it decodes greedily, which helps any drafter, so sampling is measured too. None of these figures is
Qwen3.5's. Writes speculative.json and speculative.md.
"""

from __future__ import annotations

import contextlib
import tempfile
from typing import TYPE_CHECKING
from unittest import mock

import torch
from torch import Tensor, nn

from check_training import LEARNING_RATE
from harness import models, small
from harness.backend import forbid_fallback
from harness.measure import DEVICE, ON_GPU, seconds
from harness.report import Report, cell, make_parser, ratio, table

if TYPE_CHECKING:  # the choice of baseline must be made before Transformers is imported
    from qwen_gdn import QwenGDNForCausalLM
    from qwen_gdn.finetuning.mtp import ModelWithHead

LENGTH = 256  # of a sample
PROMPT = 64
DRAFTS = 3
PLAIN, FIXED = "None", f"MTP head, always {DRAFTS} drafts"
DRAFTERS: dict[str, dict[str, int]] = {
    PLAIN: {},
    f"MTP head, up to {DRAFTS} drafts": {"use_mtp": True, "num_assistant_tokens": DRAFTS},
    FIXED: {"use_mtp": True, "num_assistant_tokens": DRAFTS},
    f"Prompt lookup, up to {DRAFTS} drafts": {"prompt_lookup_num_tokens": DRAFTS},
}
GREEDY = "Greedy"
DECODINGS: dict[str, dict[str, float]] = {
    GREEDY: {"do_sample": False},
    "Temperature 0.7": {"do_sample": True, "temperature": 0.7},
}
COLUMNS = {
    "drafts_per_round": ("Drafts a round", "{:.2f}"),
    "tokens_per_round": ("Tokens a round", "{:.2f}"),
    "share_from_drafts": ("Tokens that were drafts", "{:.0%}"),
    "tokens_per_second": ("Tokens/s", "{:,.0f}"),
    "speed_up": ("Speed-up", "{:.2f}x"),
}


def build(layers: int) -> ModelWithHead:
    """Every fourth layer is an attention layer, as in Qwen3.5, and so is the last."""
    from qwen_gdn import QwenGDNForCausalLM
    from qwen_gdn.finetuning.mtp import ModelWithHead
    from qwen_gdn.modeling.mtp import empty_head

    config = small.small_config()
    config.num_hidden_layers = layers
    config.layer_types = ["linear_attention" if left % 4 else "full_attention" for left in reversed(range(layers))]
    torch.manual_seed(0)
    model, head = QwenGDNForCausalLM.from_config(config), empty_head(config).to_empty(device="cpu")
    small.prepare_for_training(model)
    for parameter in head.parameters():  # the norms scale by 1 + weight
        nn.init.normal_(parameter, std=config.initializer_range if parameter.ndim > 1 else 0.0)
    return ModelWithHead(model, head).to(DEVICE)


def losses_of(both: ModelWithHead, samples: Tensor) -> Tensor:
    """The mean losses of the model and of the head on `samples` [N, LENGTH], which are packed into one row."""
    from qwen_gdn.finetuning.mtp import DRAFT_WEIGHTS

    row, offsets = samples.reshape(1, -1), torch.arange(0, samples.numel() + 1, LENGTH, dtype=torch.int32)
    labels = samples.clone()
    labels[:, 0] = -100
    count = len(samples) * sum(weight * (LENGTH - draft - 2) for draft, weight in enumerate(DRAFT_WEIGHTS))
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU):
        return torch.stack(both(row, labels.view_as(row), offsets, count, use_cache=False, return_logits=False))


def train(both: ModelWithHead, batches: Tensor) -> None:
    steps = len(batches)
    optimizer = torch.optim.AdamW(both.parameters(), LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0, fused=ON_GPU)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(10 * (step + 1) / steps, 1 - step / steps))
    groups = [list(module.parameters()) for module in both.train().children()]
    for samples in batches:
        optimizer.zero_grad()
        losses_of(both, samples).sum().backward()
        for parameters in groups:
            nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()


def reload(both: ModelWithHead) -> QwenGDNForCausalLM:
    """The model as a user gets it from a checkpoint."""
    from qwen_gdn import QwenGDNForCausalLM
    from qwen_gdn.modeling.mtp import store_head

    store_head(both.target, both.mtp)
    with tempfile.TemporaryDirectory() as folder:
        both.target.save_pretrained(folder)  # type: ignore[operator]
        return QwenGDNForCausalLM.from_pretrained(folder).to(DEVICE)


def measure(
    model: QwenGDNForCausalLM, prompts: Tensor, count: int, decoding: str, drafter: str
) -> tuple[Tensor, dict[str, float | None]]:
    """The new tokens and the figures of a pass over the prompts. An earlier pass compiles and captures."""
    from qwen_gdn.generation.speculative.policy import DraftPolicy

    options, outputs, tallies = DECODINGS[decoding] | DRAFTERS[drafter], list[Tensor](), []

    def continue_all() -> None:
        torch.manual_seed(0)
        for prompt in prompts:
            outputs.append(model.generate(prompt[None], max_new_tokens=count, pad_token_id=0, **options)[0, PROMPT:])
            tallies.append(None if drafter == PLAIN else model.last_acceptance)

    with mock.patch.object(DraftPolicy, "choose", lambda *_: DRAFTS) if drafter == FIXED else contextlib.nullcontext():
        continue_all()
        del outputs[:], tallies[:]
        elapsed = seconds(continue_all)
    rounds, drafted, accepted = (
        sum(getattr(tally, name) for tally in tallies if tally is not None)
        for name in ("rounds", "drafted", "accepted")
    )
    tokens = torch.stack(outputs)
    return tokens, {
        "tokens_per_second": tokens.numel() / elapsed,
        "tokens_per_round": 1 + accepted / rounds if rounds else None,
        "drafts_per_round": drafted / rounds if rounds else None,
        "share_from_drafts": accepted / tokens.numel(),
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--samples", type=int, default=24, help=f"of {LENGTH} bytes in a step")
    parser.add_argument("--prompts", type=int, default=6, help=f"of {PROMPT} held-out bytes")
    parser.add_argument("--tokens", type=int, default=LENGTH - PROMPT, help="to generate after each prompt")
    parser.add_argument("--least-acceptance", type=float, default=1.5, help=f"greedy tokens a round of {DRAFTS} drafts")
    args = parser.parse_args()
    if min(args.layers, args.tokens) < 2 or min(args.steps, args.samples, args.prompts) < 1:
        parser.error("--layers and --tokens must be at least 2, and --steps, --samples and --prompts at least 1")
    models.hide_peers()
    forbid_fallback()

    report, both = Report("speculative", args.out), build(args.layers)
    seen, unseen = (torch.tensor(list(text.encode())) for text in small.split_text())
    batches = small.windows(seen, args.steps * args.samples, LENGTH).view(args.steps, -1, LENGTH).to(DEVICE)
    training = seconds(lambda: train(both, batches))
    with torch.no_grad():
        loss, head_loss = losses_of(both.eval(), small.windows(unseen, args.samples, LENGTH).to(DEVICE)).tolist()
    report.add(layers=args.layers, steps=args.steps, seconds=training, loss=loss, mtp_loss=head_loss)

    model, prompts, rows = reload(both), small.windows(unseen, args.prompts, PROMPT).to(DEVICE), []
    for decoding in DECODINGS:
        results = {drafter: measure(model, prompts, args.tokens, decoding, drafter) for drafter in DRAFTERS}
        plain, baseline = results[PLAIN]
        report.add(decoding=decoding, text=bytes(plain[0].clamp_max(255).tolist()).decode(errors="replace"))
        for drafter, (tokens, figures) in results.items():
            if decoding == GREEDY and not tokens.equal(plain):
                prompt, place = (tokens != plain).nonzero()[0].tolist()
                raise SystemExit(f"{drafter}: token {place} after prompt {prompt} is not that of plain decoding.")
            figures["speed_up"] = ratio(figures["tokens_per_second"], baseline["tokens_per_second"])
            report.add(decoding=decoding, drafter=drafter, **figures)
            rows.append([decoding, drafter, *(cell([figures[name]], form) for name, (_, form) in COLUMNS.items())])
    title = (
        f"A byte-level model of {args.layers} layers after {args.steps} steps, with a held-out loss of {loss:.3f} and "
        f"{head_loss:.3f} for its head. Batch size 1, fp32, {args.prompts} x {args.tokens} tokens, prefill included:"
    )
    header = ["Decoding", "Drafter", *(heading for heading, _ in COLUMNS.values())]
    report.finish(table(title, header, rows), "Every drafter's greedy tokens equal plain decoding's.")
    if not (report.get("tokens_per_round", decoding=GREEDY, drafter=FIXED) or 1) >= args.least_acceptance:
        raise SystemExit(f"The head gains fewer than {args.least_acceptance} tokens a round. Give it more --steps.")


if __name__ == "__main__":
    main()
