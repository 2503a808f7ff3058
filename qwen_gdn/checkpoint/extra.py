"""What a checkpoint holds and the model does not (`mtp.*`, a vision tower), kept so that a save loses nothing."""

import dataclasses
import re
from collections.abc import Iterator

from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel

from qwen_gdn.checkpoint.files import CONFIG, Json, Stored, read_json
from qwen_gdn.compat.weight_names import loaded_name

HEAD = "lm_head.weight"
GATES = ("linear_attn.A_log", "linear_attn.dt_bias", "linear_attn.norm.weight")  # may be stored in fp32

_LAYER = re.compile(r"(?:model\.)?(?:language_model\.)?layers\.(\d+)\.")


@dataclasses.dataclass(frozen=True)
class ExtraTensors:
    """Held in host memory, since the source may be saved over or deleted while the model lives."""

    tensors: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    outer_config: Json | None = None  # the multimodal config around a text model's own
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


def is_spare(name: str, model: PreTrainedModel) -> bool:
    """Whether `name` belongs to the MTP head, or to a vision tower that `model` lacks, under whatever prefix."""
    parts = name.split(".")
    return "mtp" in parts or ("visual" in parts and not _has_tower(model))


def collect(
    model: PreTrainedModel, stored: dict[str, Stored], sorted_names: tuple[set[str], set[str]] | None = None
) -> ExtraTensors:
    """Read every tensor of `stored` that `model` has no place for.

    The only ones that are not kept are the layers that the caller cut off by asking for fewer. Where our own
    quantizer has loaded the model, `sorted_names` are the tensors that it read and those that it wants kept.
    """
    if not stored:
        return ExtraTensors()
    config_file = next(iter(stored.values())).file.with_name(CONFIG)
    config = read_json(config_file) if config_file.is_file() else {}
    text = config.get("text_config") or config
    foreign = sorted_names is None and any(x.get("quantization_config") for x in (config, text, vars(model.config)))
    read, wanted = sorted_names or (set(), set())
    cut_off = range(model.config.get_text_config().num_hidden_layers, text.get("num_hidden_layers") or 0)

    unused = wanted | {name for name in stored.keys() - read - wanted if not _is_used(model, name, foreign)}
    kept = [name for name in unused if not ((layer := _LAYER.match(name)) and int(layer[1]) in cut_off)]
    # A checkpoint without a head has no "model." prefix; a saved one will.
    tensors = {re.sub(r"^visual\.", "model.visual.", name): tensor for name, tensor in _read(stored, kept)}
    precise = [name for name in stored if name.endswith(GATES) and stored[name].dtype == "F32" and name not in unused]
    gates = {_within_body(name): tensor for name, tensor in _read(stored, precise)}
    outer = config if "text_config" in config and not _has_tower(model) else None
    return ExtraTensors(tensors, outer, HEAD in stored, gates)


def _is_used(model: PreTrainedModel, stored_name: str, quantized: bool) -> bool:
    """Transformers renames a tensor, and then adds or drops the prefix of the base model if that makes it fit."""
    name = loaded_name(model, stored_name)
    if not _has_tower(model):
        name = re.sub(r"^model\.language_model\.", "model.", name)
    spellings = {stored_name, name, f"model.{name}", name.removeprefix("model.")}
    return any(_has_place(model, spelling.split("."), quantized) for spelling in spellings)


def _has_place(module: nn.Module, path: list[str], quantized: bool) -> bool:
    """Whether the tensor at `path` below `module` is one of its own, or was converted into one."""
    if hasattr(type(module), "get_base_layer"):  # PEFT's wrapper
        module = module.get_base_layer()  # type: ignore[operator]
    child = getattr(module, path[0], None)
    if isinstance(child, Tensor) or isinstance(module, nn.Identity):  # the latter stands for another rank's layer
        return True
    if isinstance(child, nn.Module) and len(path) > 1:
        stored_one_by_one = path[0] == "experts" and path[1].isdigit()
        return stored_one_by_one or _has_place(child, path[1:], quantized)
    # Each quantized format has its own names for the tensors of a layer.
    return quantized and not isinstance(module, PreTrainedModel | nn.ModuleList)


def _read(stored: dict[str, Stored], names: list[str]) -> Iterator[tuple[str, Tensor]]:
    for file in {stored[name].file for name in names}:
        with safe_open(file, framework="pt") as opened:
            yield from ((name, opened.get_tensor(name).clone()) for name in names if stored[name].file == file)


def _within_body(name: str) -> str:
    """A layer's tensor by the part of its name that every class and checkpoint shares."""
    return name.partition("layers.")[2]


def _has_tower(model: PreTrainedModel) -> bool:
    return hasattr(model.config, "vision_config")
