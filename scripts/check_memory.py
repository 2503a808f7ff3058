"""Compares the estimate of memory that `qwen-gdn finetune` prints with the peak of its real steps.

    python scripts/check_memory.py                  # the 0.8B shape
    python scripts/check_memory.py --jobs int4 fp8  # QLoRA
    python scripts/check_memory.py --config scripts/harness/Qwen3.5-4B.json --jobs lora lora-checkpointed

It writes random weights to a temporary folder. Each job loads them as the command does, and takes optimizer steps on
random tokens. It fails if an estimate is more than 10% from the peak that torch allocated, since that is the margin
that the command's advice leaves. Without a GPU it runs the steps and gives the estimates alone. Writes memory.json and
memory.md.
"""

import argparse
import dataclasses
import os
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from accelerate import Accelerator
from transformers import ByT5Tokenizer
from transformers.utils import logging

from harness import models
from harness.measure import ON_GPU
from harness.report import Report, cell, make_parser, table
from qwen_gdn import env
from qwen_gdn.finetuning import job, weights
from qwen_gdn.finetuning.config import FinetuneConfig
from qwen_gdn.finetuning.preparing import Prepared
from qwen_gdn.finetuning.samples import Sample, Samples
from qwen_gdn.finetuning.trainer import Trainer

LIMIT = 0.1
_FULL = FinetuneConfig("", "", Path())
_LORA = dataclasses.replace(_FULL, lora=16)
JOBS = {
    "full": _FULL,
    "full-checkpointed": dataclasses.replace(_FULL, gradient_checkpointing=True),
    "lora": _LORA,
    "lora-checkpointed": dataclasses.replace(_LORA, gradient_checkpointing=True),
    "fp8": dataclasses.replace(_LORA, gradient_checkpointing=True, quantize="fp8"),
    "int4": dataclasses.replace(_LORA, gradient_checkpointing=True, quantize="int4"),
}


def random_data(args: argparse.Namespace, vocabulary: int) -> Prepared:
    """One step of samples that pack four to a row. Training does not read the tokenizer."""
    length = args.max_length // 4
    rows = np.random.RandomState(0).randint(vocabulary // 2, size=(args.batch_tokens // length, length))
    samples = Samples.store(Sample(row, np.arange(length) > 0) for row in rows)
    return Prepared(samples, samples[:0], ByT5Tokenizer(), None, [])


# The estimate says whether a job fits, and graphs exist only where there is room.
@mock.patch.dict(os.environ, {env.GRAPHS: "0"})
def measure(config: FinetuneConfig, data: Prepared, steps: int) -> dict[str, float | None]:
    """In GiB. The peaks include the loading."""
    models.release()
    forecast = job.forecast_memory(config, data)
    precision = next(name for name, dtype in weights.DTYPES.items() if dtype == forecast.machine.compute)
    accelerator = Accelerator(mixed_precision=precision)
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    model = weights.load_for_training(Path(config.model), config, data, accelerator)
    trainer = Trainer(model, config, accelerator, None)
    for _ in range(steps):
        trainer.step(data.training, config.peak_rate)
    accelerator.free_memory()
    return {
        "estimate": forecast.estimate.total / 2**30,
        "allocated": torch.cuda.max_memory_allocated() / 2**30 if ON_GPU else None,
        "reserved": torch.cuda.max_memory_reserved() / 2**30 if ON_GPU else None,
    }


def main() -> None:
    parser = make_parser(__doc__)
    models.add_config_option(parser)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS)[:4], help="default: all but QLoRA")
    parser.add_argument("--max-length", type=int, default=4096, help="the tokens of a forward pass")
    parser.add_argument("--batch-tokens", type=int, default=8192, help="the tokens of a step")
    parser.add_argument("--steps", type=int, default=2)
    args = parser.parse_args()
    if not 8 <= args.max_length <= args.batch_tokens:
        parser.error("--max-length must be from 8 to --batch-tokens.")
    logging.disable_progress_bar()
    report, text_config = Report("memory", args.out), models.read_config(args.config)["text_config"]
    data, lines, wrong = random_data(args, text_config["vocab_size"]), [], []
    with tempfile.TemporaryDirectory() as folder:
        models.random_model(text_config, ours=True).save_pretrained(folder)
        for name in args.jobs:
            config = dataclasses.replace(
                JOBS[name], model=folder, max_length=args.max_length, batch_tokens=args.batch_tokens
            )
            sizes = measure(config, data, args.steps)
            error = sizes["estimate"] / sizes["allocated"] - 1 if sizes["estimate"] and sizes["allocated"] else None
            report.add(shape=name, **sizes, error=error)
            lines.append([name, *(cell([size], "{:.2f}") for size in sizes.values()), cell([error], "{:+.1%}")])
            print(*lines[-1], flush=True)
            if error is not None and abs(error) > LIMIT:
                wrong.append(name)
    title = f"Steps of {args.batch_tokens:,} tokens in rows of {args.max_length:,} on {args.config.stem}, GiB:"
    report.finish(table(title, ["", "Estimate", "Peak allocated", "Peak reserved", "The estimate's error"], lines))
    if wrong:
        raise SystemExit(f"The estimate is off by more than {LIMIT:.0%} for {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
