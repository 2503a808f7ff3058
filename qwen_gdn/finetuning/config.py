"""The settings of a run."""

import dataclasses
from pathlib import Path
from typing import Literal

TRACKERS = ("tensorboard", "wandb")  # each is also the name of its package, and of our extra that installs it


@dataclasses.dataclass(frozen=True)
class FinetuneConfig:
    """A field for each argument of `qwen-gdn finetune`. None stands for a default that depends on the rest."""

    model: str
    data: str | Path
    out: Path
    lora: int | None = None
    epochs: int | None = None
    steps: int | None = None
    learning_rate: float | None = None
    batch_tokens: int | None = None
    max_length: int = 4096
    held_out: float | Path | None = None
    save_every: int = 200
    gradient_checkpointing: bool = False
    packing: bool = True
    seed: int = 0
    resume: bool = False
    columns: list[tuple[str, str]] | None = None  # our name for a column, or "ignore", and the data's
    split: str | None = None
    subset: str | None = None
    train_vision: bool = False
    dry_run: bool = False
    quantize: Literal["fp8", "int4"] | None = None
    report_to: list[str] | None = None
    context_parallel: int = 1
    train_mtp: bool = False

    def __post_init__(self) -> None:
        if self.epochs is not None and self.steps is not None:
            raise ValueError("--epochs and --steps both set the length of the run. Give one of them.")
        if self.quantize and not self.lora:
            raise ValueError("Quantized weights cannot be trained. Add --lora RANK, or drop --quantize.")
        named = [ours for ours, _ in self.columns or () if ours != "ignore"]
        if repeated := [ours for ours in named if named.count(ours) > 1]:
            raise ValueError(f"--columns names {repeated[0]} twice. Give it one column.")

    @property
    def held_out_fraction(self) -> float | None:
        return None if isinstance(self.held_out, Path) else self.held_out

    @property
    def peak_rate(self) -> float:
        return self.learning_rate or (2e-4 if self.lora else 2e-5)
