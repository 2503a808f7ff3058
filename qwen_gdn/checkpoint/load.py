"""Loading: stored precision is kept, a missing tensor is noted, and a saved state dict fits the model again."""

import re
import warnings
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils.loading_report import LoadStateDictInfo

from qwen_gdn.checkpoint.extra import GATES, ExtraTensors, collect, is_spare
from qwen_gdn.checkpoint.files import Stored, missing_tensors, read_headers
from qwen_gdn.checkpoint.placement import gpu_that_fits
from qwen_gdn.checkpoint.quantizer import Quantizer, lazy_tensors
from qwen_gdn.compat.mixin import Mixin
from qwen_gdn.distributed.fsdp import Shardable
from qwen_gdn.kernels.dispatch import check_torch
from qwen_gdn.quantization.formats import check_no_codes, check_unused_scales, warn_of_unquantized_experts

_TEXT_PREFIX = re.compile(r"^model\.(?!language_model\.|visual\.)")
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
# Whether the `from_pretrained` that is running left the choice of devices to us.
_CHOOSES_DEVICES = ContextVar("chooses_devices", default=False)


class Loading(Mixin):
    """Overrides of the steps of `PreTrainedModel.from_pretrained`."""

    _carried = ExtraTensors()
    _missing: frozenset[str] = frozenset()  # in the checkpoint's spelling
    _stored_prefix = "model."
    _no_split_modules: set[str]

    def post_init(self) -> None:
        super().post_init()
        # The text class also lists the vision block, and Accelerate 1.15 shards no model that lacks a listed one.
        self._no_split_modules = {type(module).__name__ for module in self.modules()} & set(self._no_split_modules)

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        token = _CHOOSES_DEVICES.set(kwargs.get("device_map") == "auto" and kwargs.get("max_memory") is None)
        try:
            return super().from_pretrained(*args, **kwargs)
        finally:
            _CHOOSES_DEVICES.reset(token)

    @classmethod
    def _load_pretrained_model(
        cls,
        model: Any,
        state_dict: dict[str, Tensor] | None,
        checkpoint_files: list[str] | None,
        load_config: LoadStateDictConfig,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[LoadStateDictInfo, dict]:
        # Loading an adapter comes through here a second time, with only the adapter's file.
        is_base = "_carried" not in vars(model) and not getattr(model, "_hf_peft_config_loaded", False)
        quantizer = load_config.hf_quantizer
        if is_base and _CHOOSES_DEVICES.get():
            _prefer_one_gpu(model, load_config)
        ours = quantizer if is_base and isinstance(quantizer, Quantizer) else None
        if is_base and quantizer is not None and ours is None and not quantizer.pre_quantized:
            warn_of_unquantized_experts(model, quantizer)
        _check_devices(load_config.device_map or {})
        stored = read_headers(Path(file) for file in checkpoint_files or () if str(file).endswith(".safetensors"))
        if is_base and quantizer is None:
            check_no_codes(
                {name: x.dtype for name, x in stored.items() if not is_spare(name, model)}, model.name_or_path
            )
        quantized, kept = ours.sort_tensors(model) if ours else (set(), set())
        plain = {name: entry for name, entry in stored.items() if name not in quantized and name not in kept}
        _check_experts(model, plain, quantized)
        if load_config.dtype in (torch.bfloat16, torch.float16):
            for suffix in GATES:
                if any(name.endswith(suffix) and entry.dtype == "F32" for name, entry in stored.items()):
                    load_config.dtype_plan[suffix] = torch.float32
        with lazy_tensors({} if ours is None else stored) as tensors:
            given = state_dict if ours is None else {name: tensors[name] for name in plain}
            result = super()._load_pretrained_model(model, given, checkpoint_files, load_config, *args, **kwargs)
            if ours is not None:
                result[0].missing_keys.difference_update(ours.load(model, tensors, load_config, result[1]))
        if is_base:
            check_unused_scales(_within_layers(model, result[0].unexpected_keys), model.name_or_path)
            if checkpoint_files and not stored:
                warnings.warn(
                    f"{model.name_or_path} is not in safetensors format, so a save will lack any tensor that the "
                    f"model does not use, such as mtp.*. Load a safetensors checkpoint to keep them.",
                    stacklevel=2,
                )
            model._carried = collect(model, stored, None if ours is None else (quantized, kept))
            if any(name.startswith("model.language_model.layers.") for name in stored):
                model._stored_prefix = "model.language_model."
        return result

    @classmethod
    def _finalize_model_loading(cls, model: Any, *args: Any, **kwargs: Any) -> LoadStateDictInfo:
        report = super()._finalize_model_loading(model, *args, **kwargs)
        model._missing = frozenset(_TEXT_PREFIX.sub(model._stored_prefix, name) for name in report.missing_keys)
        for module in model.modules():
            if isinstance(module, Shardable):  # with a distributed_config, the shards were there before their values
                module.match_sharded_gates()
        return report

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        fit_state_dict(self, state_dict, prefix, "model.")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _prefer_one_gpu(model: PreTrainedModel, load_config: LoadStateDictConfig) -> None:
    """Only now are the dtype and the quantized sizes known. The map changes in place, as upstream goes on to use it."""
    places, dtype = load_config.device_map, load_config.dtype or model.dtype
    if places is None or len(set(places.values())) == 1:
        return
    if (gpu := gpu_that_fits(model, dtype, load_config.hf_quantizer)) is not None:
        places.clear()
        places[""] = gpu


def _check_devices(places: dict[str, int | str | torch.device]) -> None:
    for place in set(places.values()) - {"disk"}:
        check_torch(torch.device(place))


def _within_layers(model: PreTrainedModel, names: set[str]) -> list[str]:
    """Those of `names` that would belong to a module that `model` has."""
    modules = dict(model.named_modules())
    return [name for name in names if name.rpartition(".")[0] in modules]


def _check_experts(model: PreTrainedModel, stored: dict[str, Stored], quantized: set[str]) -> None:
    """Where experts are stored one by one, upstream would report a gap only as a stack of the wrong shape."""
    owners = {match[1] for name in stored if (match := _ONE_EXPERT.fullmatch(name)) and not is_spare(name, model)}
    numbers = range(model.config.get_text_config().num_experts) if owners else ()
    wanted = {f"{owner}.{n}.{part}_proj.weight" for owner in owners for n in numbers for part in ("gate", "up", "down")}
    matrices = {name.rpartition(".")[0] for name in quantized}  # the plan has checked these
    if missing := [name for name in wanted - stored.keys() if name.removesuffix(".weight") not in matrices]:
        raise missing_tensors(model.name_or_path, missing)


def fit_state_dict(model: PreTrainedModel, state_dict: dict[str, Tensor], prefix: str, body: str) -> None:
    """Rename a checkpoint's tensors to those of `model`, whose body is at `body`, in place.

    `Trainer` resumes by `load_state_dict(strict=False)` of the saved files, and would skip every one that it misses.
    """
    text_only = not hasattr(model.config, "vision_config")
    for key in [key for key in state_dict if key.startswith(prefix)]:
        name, tensor = key.removeprefix(prefix), state_dict.pop(key)
        if is_spare(name, model):
            continue
        name = re.sub(r"^model\.(language_model\.)?" if text_only else r"^model\.", body, name)
        if expert := _ONE_EXPERT.fullmatch(name):
            name, tensor = _place_expert(model, name, tensor, *expert.groups())
        state_dict[prefix + name] = tensor


def _place_expert(
    model: PreTrainedModel, name: str, tensor: Tensor, owner: str, number: str, part: str
) -> tuple[str, Tensor]:
    """Copy one expert's matrix into the stack of all. The other experts may come later, with another shard."""
    stack_name = "down_proj" if part == "down" else "gate_up_proj"
    stack = getattr(model.get_submodule(owner), stack_name, None)
    if not isinstance(stack, Tensor) or not stack.is_floating_point():  # a quantizer has other names for them
        return name, tensor
    matrix = stack.detach()[int(number)]
    (matrix if part == "down" else matrix.chunk(2)[part == "up"]).copy_(tensor)
    return f"{owner}.{stack_name}", stack
