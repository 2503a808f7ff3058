"""`qwen-gdn finetune`."""

import argparse
import dataclasses
import importlib.metadata

from qwen_gdn.finetuning.config import FinetuneConfig
from qwen_gdn.finetuning.inputs import Inputs, is_main_process, say


def run(args: argparse.Namespace) -> None:
    config = FinetuneConfig(**{field.name: getattr(args, field.name) for field in dataclasses.fields(FinetuneConfig)})
    for tracker in config.report_to or ():
        # wandb leaves a folder of its own name in the working directory, which an import would take for the package.
        if not list(importlib.metadata.distributions(name=tracker)):
            raise ImportError(f"--report-to {tracker} needs that package. Run: pip install {tracker}")
    inputs = Inputs(config)

    # These imports take seconds, which a mistake in the data should not wait for.
    if not config.dry_run:
        from qwen_gdn.finetuning.job import finetune

        finetune(config, inputs)
    elif is_main_process():
        from qwen_gdn.finetuning.job import forecast_memory
        from qwen_gdn.finetuning.preparing import prepare
        from qwen_gdn.finetuning.preview import preview

        prepared = prepare(config, inputs)
        say(*prepared.report, *forecast_memory(config, prepared).report())
        print(preview(prepared))
