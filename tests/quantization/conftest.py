"""The fixtures of the model and fine-tuning tests."""

from tests.finetuning.conftest import checkpoints, cli, exact_and_private, fresh_accelerate, in_fp32, models  # noqa: F401
