"""What a checkpoint holds and the model does not (`mtp.*`, a vision tower), kept so that a save loses nothing."""

import dataclasses
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor, nn

from qwen_gdn.modeling.folder import CONFIG, Stored, read_json

HEAD = "lm_head.weight"


@dataclasses.dataclass(frozen=True)
class Carried:
    """Held in host memory, since the source may be saved over or deleted while the model lives."""

    tensors: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    outer_config: dict[str, Any] | None = None  # the multimodal config around a text model's own
    stores_head: bool = False  # true of some tied checkpoints too

    def __deepcopy__(self, memo: dict) -> "Carried":
        return self


def is_spare(name: str, model: Any) -> bool:
    """Whether `model` has no place for the checkpoint's tensor `name`."""
    return name.startswith("mtp.") or (not _sees(model) and re.match(r"(model\.)?visual\.", name) is not None)


def collect(model: nn.Module, stored: dict[str, Stored], unexpected: Collection[str] = ()) -> Carried:
    """Read what `model` left behind in `stored`. Of the `unexpected` names, those outside the model are kept too."""
    if not stored:
        return Carried()
    spare = [name for name in stored if is_spare(name, model) or (name in unexpected and "layers." not in name)]
    tensors = {}
    for file in {stored[name].file for name in spare}:
        with safe_open(file, framework="pt") as opened:
            for name in spare:
                if stored[name].file == file:  # a checkpoint without a head has no "model." prefix; a saved one will
                    tensors[re.sub(r"^visual\.", "model.visual.", name)] = opened.get_tensor(name).clone()
    config_file: Path = next(iter(stored.values())).file.with_name(CONFIG)
    config = read_json(config_file) if config_file.is_file() and not _sees(model) else {}
    return Carried(tensors, config if "text_config" in config else None, HEAD in stored)


def _sees(model: Any) -> bool:
    return hasattr(model.config, "vision_config")
