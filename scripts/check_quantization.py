"""How much our quantizer raises the held-out loss of a trained model.

    python scripts/check_quantization.py
    python scripts/check_quantization.py --pretrained HuggingFaceTB/SmolLM2-135M-Instruct

A small byte-level model trains on English paragraphs, is saved in bf16, and is loaded again in each format. Fails if
its loss rises by 0.5% in FP8 or by 3% in int4. So small a model has few outliers, so --pretrained also rounds the
projections of a model of any family. All losses are computed in fp32. Writes quantization.json and quantization.md.
"""

import copy
import random
import tempfile
from typing import Literal

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from check_packing import LONGEST, padded, train
from check_training import build_runs
from harness import models, small
from harness.measure import DEVICE
from harness.report import Report, make_parser, table
from qwen_gdn import QuantizationConfig, QwenGDNForCausalLM
from qwen_gdn.layers.quantized import expand
from qwen_gdn.quantization.rounding import quantize

LIMITS: dict[Literal["fp8", "int4"], float] = {"fp8": 0.005, "int4": 0.03}
UNQUANTIZED = "bf16"
WINDOW = 512


@torch.no_grad()
def mean_loss(model: nn.Module, batches: list[dict[str, Tensor]]) -> float:
    model.to(DEVICE).eval()
    losses = [model(**{name: value.to(DEVICE) for name, value in batch.items()}).loss.item() for batch in batches]
    return sum(losses) / len(losses)


def small_losses(steps: int) -> dict[str, float]:
    seen, unseen = ([list(line.encode()[:LONGEST]) for line in text.split("\n")] for text in small.split_text())
    model, draw = build_runs(0)["ours"], random.Random(0)
    curve = train(model, padded, [draw.sample(seen, 8) for _ in range(steps)], unseen)
    if not curve[steps] < 0.9 * curve[0]:
        raise SystemExit("The model has hardly learnt, so the comparison shows nothing. Give it more --steps.")
    with tempfile.TemporaryDirectory() as folder:
        model.to(torch.bfloat16).save_pretrained(folder)  # type: ignore[operator]
        settings = {UNQUANTIZED: None} | {format: QuantizationConfig(format) for format in LIMITS}
        return {
            name: mean_loss(
                QwenGDNForCausalLM.from_pretrained(folder, dtype=torch.float32, quantization_config=setting),
                [padded(unseen)],
            )
            for name, setting in settings.items()
        }


def pretrained_losses(name: str, windows: int) -> dict[str, float]:
    original = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    tokens = AutoTokenizer.from_pretrained(name)(small.split_text()[0], return_tensors="pt", verbose=False).input_ids
    batches = [{"input_ids": ids, "labels": ids} for ids in tokens.split(WINDOW, 1)[:windows]]
    losses = {UNQUANTIZED: mean_loss(copy.deepcopy(original).float(), batches)}
    for format in LIMITS:
        model = copy.deepcopy(original).float()
        for path, weight in model.named_parameters():
            if path.endswith("_proj.weight"):
                weight.data = expand(quantize(weight.bfloat16(), format), torch.float32)
        losses[format] = mean_loss(model, batches)
    return losses


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--pretrained", metavar="MODEL", help="the Hub name or folder of a causal language model")
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens, for the pretrained model")
    args = parser.parse_args()
    models.hide_peers()

    report, trained = Report("quantization", args.out), small_losses(args.steps)
    results = {f"The small model after {args.steps} steps": trained}
    if args.pretrained:
        results[args.pretrained] = pretrained_losses(args.pretrained, args.windows)
    rows = []
    for name, losses in results.items():
        report.add(model=name, **losses)
        rises = [f"{losses[format]:.4f} ({losses[format] / losses[UNQUANTIZED] - 1:+.2%})" for format in LIMITS]
        rows.append([name, f"{losses[UNQUANTIZED]:.4f}", *rises])
    report.finish(table("Held-out loss:", ["Model", UNQUANTIZED, *LIMITS], rows))
    for format, limit in LIMITS.items():
        if not trained[format] < (1 + limit) * trained[UNQUANTIZED]:
            raise SystemExit(f"In {format}, the small model's held-out loss rises by more than {limit:.1%}.")


if __name__ == "__main__":
    main()
