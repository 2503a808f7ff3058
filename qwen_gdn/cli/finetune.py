"""`qwen-gdn finetune`."""

import argparse
import dataclasses

from qwen_gdn.finetuning.config import FinetuneConfig
from qwen_gdn.finetuning.inputs import Inputs, is_main_process, say


def run(args: argparse.Namespace) -> None:
    config = FinetuneConfig(**{field.name: getattr(args, field.name) for field in dataclasses.fields(FinetuneConfig)})
    inputs = Inputs(config)

    # These imports take seconds, which a mistake in the data should not wait for.
    if not config.dry_run:
        from qwen_gdn.finetuning.job import finetune

        finetune(config, inputs)
    elif is_main_process():
        from qwen_gdn.finetuning.preparing import prepare
        from qwen_gdn.finetuning.preview import preview

        prepared = prepare(config, inputs)
        say(*prepared.report)
        print(preview(prepared))
