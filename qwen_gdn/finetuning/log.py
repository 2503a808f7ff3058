"""The content of training.json. Its keys are fixed, as unfinished runs of earlier versions resume from them."""

from pathlib import Path
from typing import TypedDict

from qwen_gdn.finetuning.config import FinetuneConfig

CHECKSUM = "the checksum of DATA and --held-out"

Settings = dict[str, str | int | float | None]


class _HeldOutLoss(TypedDict):
    step: int
    loss: float


class HeldOutLoss(_HeldOutLoss, total=False):
    mtp_loss: float  # with --train-mtp


class _Progress(TypedDict):
    settings: Settings
    step: int
    loss: list[float]
    held_out_loss: list[HeldOutLoss]


class Log(_Progress, total=False):
    scaler: dict[str, float] | None  # the state of fp16's loss scaler
    mtp_loss: list[float]  # with --train-mtp


def settings_of(config: FinetuneConfig, batch_tokens: int, checksum: str, steps: int) -> Settings:
    """All that has to be the same for a run to resume."""
    settings: Settings = {
        "MODEL": str(Path(config.model).resolve()) if Path(config.model).is_dir() else config.model,
        "--lora": config.lora,
        "--learning-rate": config.peak_rate,
        "--batch-tokens": batch_tokens,
        "--max-length": config.max_length,
        "--seed": config.seed,
        CHECKSUM: checksum,
        "the number of steps": steps,
    }
    later: Settings = {
        "--train-vision": config.train_vision,
        "--quantize": config.quantize,
        "--train-mtp": config.train_mtp,
    }
    return settings | {name: value for name, value in later.items() if value}


def check_same_settings(out: Path, earlier: Settings, settings: Settings) -> None:
    for name in settings | earlier:
        if earlier.get(name) != settings.get(name):
            hint = " If the run left out a field that is now read, add --columns ignore=NAME."
            raise ValueError(
                f"Cannot resume {out}: {name} was {earlier.get(name)} and is now {settings.get(name)}. Repeat the "
                f"first command with --resume, or give another folder.{hint if name == CHECKSUM else ''}"
            )
