"""What a checkpoint holds and the model does not (`mtp.*`, a vision tower), kept so that a save loses nothing."""

import dataclasses
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor, nn

from qwen_gdn.checkpoint.files import CONFIG, Stored, read_json

HEAD = "lm_head.weight"
GATES = ("linear_attn.A_log", "linear_attn.dt_bias", "linear_attn.norm.weight")  # may be stored in fp32


@dataclasses.dataclass(frozen=True)
class ExtraTensors:
    """Held in host memory, since the source may be saved over or deleted while the model lives."""

    tensors: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    outer_config: dict[str, Any] | None = None  # the multimodal config around a text model's own
    stores_head: bool = False  # true of some tied checkpoints too
    gates: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # those stored in fp32, by `_within_body`

    def __deepcopy__(self, memo: dict) -> "ExtraTensors":
        return self

    def unrounded(self, name: str, tensor: Tensor) -> Tensor:
        """A 16-bit gate that was stored in fp32, in fp32 again, with each stored value that rounds to its own."""
        stored = self.gates.get(_within_body(name)) if name.endswith(GATES) else None
        if stored is None or tensor.is_meta or tensor.element_size() != 2 or tensor.shape != stored.shape:
            return tensor
        stored = stored.to(tensor.device)
        return stored.where(stored.to(tensor.dtype) == tensor, tensor.float())


def is_spare(name: str, model: Any) -> bool:
    """Whether `model` has no place for the checkpoint's tensor `name`."""
    return name.startswith("mtp.") or (not _sees(model) and re.match(r"(model\.)?visual\.", name) is not None)


def collect(model: nn.Module, stored: dict[str, Stored], unexpected: Collection[str] = ()) -> ExtraTensors:
    """Read what `model` left behind in `stored`. Of the `unexpected` names, those outside the model are kept too."""
    if not stored:
        return ExtraTensors()
    spare = [name for name in stored if is_spare(name, model) or (name in unexpected and "layers." not in name)]
    # A checkpoint without a head has no "model." prefix; a saved one will.
    tensors = {re.sub(r"^visual\.", "model.visual.", name): tensor for name, tensor in _read(stored, spare)}
    precise = [name for name in stored if name.endswith(GATES) and stored[name].dtype == "F32" and name not in spare]
    gates = {_within_body(name): tensor for name, tensor in _read(stored, precise)}
    config_file: Path = next(iter(stored.values())).file.with_name(CONFIG)
    config = read_json(config_file) if config_file.is_file() and not _sees(model) else {}
    return ExtraTensors(tensors, config if "text_config" in config else None, HEAD in stored, gates)


def _read(stored: dict[str, Stored], names: list[str]) -> Iterator[tuple[str, Tensor]]:
    for file in {stored[name].file for name in names}:
        with safe_open(file, framework="pt") as opened:
            yield from ((name, opened.get_tensor(name).clone()) for name in names if stored[name].file == file)


def _within_body(name: str) -> str:
    """A layer's tensor by the part of its name that every class and checkpoint shares."""
    return name.partition("layers.")[2]


def _sees(model: Any) -> bool:
    return hasattr(model.config, "vision_config")
