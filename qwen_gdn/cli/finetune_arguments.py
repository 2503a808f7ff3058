"""The arguments of `qwen-gdn finetune`."""

import argparse
from pathlib import Path
from typing import Any

from qwen_gdn.cli import argument_types as types
from qwen_gdn.finetuning.config import TRACKERS, FinetuneConfig


def _share_or_file(text: str) -> float | Path:
    path = Path(text)
    is_number = text.replace(".", "", 1).isdigit()  # a folder named 0 is less likely than that share
    return path if path.is_file() or (text and path.is_dir() and not is_number) else types.share(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, help: str, **options: Any) -> None:
        name = options.setdefault("dest", flag.removeprefix("--").replace("-", "_"))
        parser.add_argument(flag, default=getattr(FinetuneConfig, name), help=help, **options)

    parser.add_argument("model", metavar="MODEL", help=types.MODEL_HELP)
    parser.add_argument(
        "data",
        metavar="DATA",
        help="texts or chats: a .txt, .md, .jsonl, .json, .csv, .tsv, .parquet or .arrow file, gzipped or not; a "
        "folder of them or from save_to_disk; or the Hub name of a data set",
    )
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder for the trained model")
    add(
        "--dry-run",
        "check DATA, estimate the memory and show the first samples, without loading weights or writing",
        action="store_true",
    )
    add(
        "--columns",
        f"the names of the columns of DATA, such as prompt=q,completion=a; FIELD is {types.FIELDS}",
        metavar="FIELD=NAME,...",
        type=types.columns,
        action="extend",
    )
    add("--split", "the split of a Hub or saved data set (default: train)", metavar="NAME")
    add("--subset", "the subset of a Hub data set that has several", metavar="NAME")
    add("--train-vision", "train the vision tower too, on chats with images (default: frozen)", action="store_true")
    add(
        "--train-mtp",
        "train the checkpoint's MTP head too, so that it drafts for the tuned model (default: it is copied)",
        action="store_true",
    )
    add("--lora", "train a LoRA adapter of this rank (default: train every weight)", metavar="RANK", type=types.count)
    add("--quantize", f"with --lora, {types.QUANTIZE_HELP} (QLoRA)", choices=types.FORMATS)
    add("--epochs", "passes over DATA (default: 1)", metavar="N", type=types.count)
    add("--steps", "optimizer steps, in place of --epochs", metavar="N", type=types.count)
    add("--learning-rate", "its peak (default: 2e-5, or 2e-4 with --lora)", metavar="RATE", type=types.rate)
    add("--batch-tokens", "tokens in a step, over all GPUs (default: 8192 for each)", metavar="N", type=types.count)
    add(
        "--max-length",
        "the most tokens in a sample, and in one forward pass (default: %(default)s)",
        metavar="N",
        type=types.length,
    )
    add(
        "--held-out",
        "the samples to measure the loss on: a file, a folder or a share of DATA (default: 0.05, at most 500; 0: none)",
        metavar="FILE|SHARE",
        type=_share_or_file,
    )
    add(
        "--save-every",
        "steps between checkpoints and held-out losses (default: %(default)s)",
        metavar="N",
        type=types.count,
    )
    add("--gradient-checkpointing", "use less memory, and more time", action="store_true")
    add(
        "--context-parallel",
        "share each sequence, and so its activations, among N of the launcher's processes (default: %(default)s)",
        metavar="N",
        type=types.count,
    )
    add("--no-packing", "give each sample its own forward pass", action="store_false", dest="packing")
    add("--seed", "of the samples' order and of the adapter (default: %(default)s)", metavar="N", type=types.seed)
    add("--report-to", "send the losses to this tracker; repeat the flag for both", choices=TRACKERS, action="append")
    add("--resume", "go on from the checkpoint in OUT, if there is one", action="store_true")
