"""The arguments of `qwen-gdn finetune`."""

import argparse
from pathlib import Path
from typing import Any

from qwen_gdn.cli import argument_types as types
from qwen_gdn.finetuning.config import FinetuneConfig


def _share_or_file(text: str) -> float | Path:
    return Path(text) if Path(text).is_file() else types.share(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, help: str, **options: Any) -> None:
        name = options.setdefault("dest", flag.removeprefix("--").replace("-", "_"))
        parser.add_argument(flag, default=getattr(FinetuneConfig, name), help=help, **options)

    parser.add_argument("model", metavar="MODEL", help=types.MODEL_HELP)
    parser.add_argument(
        "data",
        metavar="DATA",
        type=Path,
        help="a .txt or .md file, or a .jsonl, .json, .csv, .tsv or .parquet file whose records have text, messages, "
        "or prompt and completion",
    )
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder for the trained model")
    add("--lora", "train a LoRA adapter of this rank (default: train every weight)", metavar="RANK", type=types.count)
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
        "the samples to measure the loss on: a file, or a share of DATA; 0 for none (default: 0.05, at most 500)",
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
    add("--no-packing", "give each sample its own forward pass", action="store_false", dest="packing")
    add("--seed", "of the samples' order and of the adapter (default: %(default)s)", metavar="N", type=types.seed)
    add("--resume", "go on from the checkpoint in OUT, if there is one", action="store_true")
