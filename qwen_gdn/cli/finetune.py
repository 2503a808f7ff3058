"""`qwen-gdn finetune`."""

import argparse
import dataclasses
from pathlib import Path

from qwen_gdn.data.records import read_records
from qwen_gdn.finetuning.config import FinetuneConfig


def run(args: argparse.Namespace) -> None:
    recipe = FinetuneConfig(**{field.name: getattr(args, field.name) for field in dataclasses.fields(FinetuneConfig)})
    records = read_records(recipe.data)
    held_out = read_records(recipe.held_out) if isinstance(recipe.held_out, Path) else None

    from qwen_gdn.finetuning.job import finetune  # takes seconds, which a mistake in the data should not wait for

    finetune(recipe, records, held_out)
