"""`qwen-gdn finetune`."""

import argparse
import dataclasses
from pathlib import Path

from qwen_gdn.finetuning.recipe import Recipe
from qwen_gdn.finetuning.records import read_records


def run(args: argparse.Namespace) -> None:
    recipe = Recipe(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Recipe)})
    records = read_records(recipe.data)
    held_out = read_records(recipe.held_out) if isinstance(recipe.held_out, Path) else None

    from qwen_gdn.finetuning.job import finetune  # takes seconds, which a mistake in the data should not wait for

    finetune(recipe, records, held_out)
