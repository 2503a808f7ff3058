"""An end-to-end check on a full-size checkpoint: convert, load through Auto, generate, save, and compare with stock.

    python scripts/check_checkpoint.py                     # the released 0.8B config and tensors, with random values
    python scripts/check_checkpoint.py Qwen/Qwen3.5-0.8B   # a Hub name or a folder

Fails unless every tensor survives converting and saving bit for bit, and our bf16 logits are within 1.2 times as far
from the fp32 stock model's as stock's own bf16 logits are, both over a prompt and while decoding. Needs three times
the checkpoint's size in the temporary folder. Writes checkpoint.json and checkpoint.md.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from harness import models
from harness.backend import forbid_fallback, observe_backend
from harness.checkpoints import compare_checkpoints, write_random_checkpoint
from harness.measure import DEVICE, relative_error
from harness.report import Report, make_parser, table
from harness.small import split_text

LIMIT = 1.2
NEW_TOKENS = 16


def find_source(args: argparse.Namespace, work: Path) -> Path:
    if args.model is None:
        return write_random_checkpoint(models.read_config(args.config), work / "source")
    if Path(args.model).is_dir():
        return Path(args.model)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(args.model))


def make_prompt(source: Path, length: int) -> Tensor:
    """English text: in the checkpoint's tokens, or as bytes if it has no tokenizer."""
    from transformers import AutoTokenizer

    text = split_text()[1]
    has_tokenizer = (source / "tokenizer_config.json").exists()
    tokens = AutoTokenizer.from_pretrained(source)(text).input_ids if has_tokenizer else list(text.encode())
    return torch.tensor([tokens[:length]], device=DEVICE)


@torch.no_grad()
def stock_logits(source: Path, dtype: torch.dtype, tokens: Tensor) -> Tensor:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype, device_map=DEVICE, trust_remote_code=False)
    return model(tokens, use_cache=False).logits[0]


def run_job(source: Path, work: Path, length: int, report: Report) -> None:
    from transformers import AutoModelForCausalLM

    import qwen_gdn

    qwen_gdn.convert(str(source), str(work / "converted"))
    model = AutoModelForCausalLM.from_pretrained(
        work / "converted", trust_remote_code=True, dtype=torch.bfloat16, device_map=DEVICE
    )
    if not isinstance(model, qwen_gdn.QwenGDNForCausalLM):
        raise SystemExit(f"The converted folder loaded as {type(model)}, which is not a QwenGDNForCausalLM.")
    prompt = make_prompt(source, length)
    output = models.generate(model, prompt, NEW_TOKENS, output_logits=True, return_dict_in_generate=True)
    report.add(backend=observe_backend(lambda: models.generate(model, prompt, 2)))

    # Stock reads our tokens in one pass, so that a near tie between two tokens cannot send it down another path.
    start, tokens = prompt.shape[1], output.sequences[:, :-1]
    with torch.no_grad():
        ours = torch.cat([model(prompt).logits[0], *output.logits[1:]])
    want, stock = (stock_logits(source, dtype, tokens) for dtype in (torch.float32, torch.bfloat16))
    for part, span in ((f"{start:,} prompt tokens", slice(start)), (f"{NEW_TOKENS - 1} decoded", slice(start, None))):
        errors = {"ours": relative_error(ours[span], want[span]), "stock": relative_error(stock[span], want[span])}
        report.add(part=part, **errors, ratio=errors["ours"] / errors["stock"])

    model.save_pretrained(work / "saved")
    for stage in ("converted", "saved"):
        count, faults = compare_checkpoints(source, work / stage)
        report.add(stage=stage, tensors=count, faults=faults)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("model", nargs="?", help="a Hub name or a folder")
    models.add_config_option(parser)
    parser.add_argument("--prompt", type=int, default=models.PROMPTS[0], help="the prompt's length")
    args = parser.parse_args()
    models.hide_peers()
    forbid_fallback()

    report = Report("checkpoint", args.out)
    with tempfile.TemporaryDirectory() as folder:
        run_job(find_source(args, Path(folder)), Path(folder), args.prompt, report)
    parts, stages = ([row for row in report.rows if key in row] for key in ("part", "stage"))
    forms = ("{part}", "{ours:.2e}", "{stock:.2e}", "{ratio:.2f}")
    report.finish(
        f"{args.model or args.config.stem + ' with random values'}. Backend: {report.get('backend')}.",
        table(
            "Relative L2 error of the bf16 logits against the fp32 stock model:",
            ["", "Ours", "Stock", f"Ratio (limit {LIMIT})"],
            ([form.format(**row) for form in forms] for row in parts),
        ),
        "\n".join(
            f"- {row['stage']} folder: {len(row['faults'])} faults in {row['tensors']} tensors." for row in stages
        ),
    )
    misses = [f"In the {row['stage']} folder, {fault}." for row in stages for fault in row["faults"][:5]]
    misses += [f"The logits of {row['part']} miss the limit." for row in parts if not row["ratio"] <= LIMIT]
    if misses:
        raise SystemExit("\n".join(misses))


if __name__ == "__main__":
    main()
