"""The settings of a run."""

import dataclasses
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class FinetuneConfig:
    """A field for each argument of `qwen-gdn finetune`. None stands for a default that depends on the rest."""

    model: str
    data: Path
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

    def __post_init__(self) -> None:
        if self.epochs is not None and self.steps is not None:
            raise ValueError("--epochs and --steps both set the length of the run. Give one of them.")

    @property
    def peak_rate(self) -> float:
        return self.learning_rate or (2e-4 if self.lora else 2e-5)
