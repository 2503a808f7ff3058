"""Loads and saves the quantized weights of a model. Transformers does the rest of the checkpoint, as usual."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import cast

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import LoadStateDictConfig
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.utils import logging

from qwen_gdn.checkpoint.extra import HEAD, ExtraTensors, is_spare
from qwen_gdn.checkpoint.files import Stored, read_headers
from qwen_gdn.kernels.descriptors import Weight
from qwen_gdn.layers.moe import QuantizedExperts
from qwen_gdn.layers.quantized import PARTS, Quantized, QuantizedLinear
from qwen_gdn.quantization import packing, stacks
from qwen_gdn.quantization.config import METHOD, QuantizationConfig, StoredQuantization, saved_settings
from qwen_gdn.quantization.formats import REMEDY, Settings, check_settings, is_ours
from qwen_gdn.quantization.layouts import Header, activation_order
from qwen_gdn.quantization.plan import Plan, Planned, plan_quantized, plan_rounded
from qwen_gdn.quantization.spare import expand_spare
from qwen_gdn.quantization.stacks import LazyTensor


def stored_settings(config: PreTrainedConfig) -> object:
    """The checkpoint's `quantization_config`, or None."""
    return getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )


def already_quantized(source: object) -> ValueError:
    return ValueError(f"{source} is already quantized. Use it as it is, or quantize its 16-bit original.")


def choose_quantizer(config: PreTrainedConfig, options: dict[str, object], source: object) -> None:
    """Changes `config` and the options of `from_pretrained` so that our formats come to `Quantizer`.

    A caller who passes another library's `quantization_config` gets that library.
    """
    settings, asked = stored_settings(config), options.get("quantization_config")
    if isinstance(asked, str):
        raise TypeError(f"quantization_config is the string {asked!r}. Pass qwen_gdn.QuantizationConfig({asked!r}).")
    if settings and isinstance(asked, QuantizationConfig):
        raise already_quantized(source)
    if asked is None and is_ours(settings):
        check_settings(settings, source)
        options["quantization_config"] = StoredQuantization(settings)
        config.dtype = config.dtype or config.get_text_config().dtype  # or Transformers would take that of a scale
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)


def make_plan(model: PreTrainedModel, stored: Mapping[str, Stored], how: Settings | str, source: object) -> Plan:
    """`how` is the checkpoint's settings, or the format to which a 16-bit checkpoint is rounded."""
    headers = {name: Header(entry.dtype, entry.shape) for name, entry in stored.items()}
    if isinstance(how, str):
        return plan_rounded(model, headers, QuantizationConfig(how).format, source)  # type: ignore[arg-type]
    layers = model.config.get_text_config().num_hidden_layers

    def is_left_out(name: str) -> bool:
        layer = re.search(r"layers\.(\d+)\.", name)
        is_unused_head = name.startswith("lm_head.") and not hasattr(model, "lm_head")
        return is_spare(name, model) or is_unused_head or bool(layer and int(layer[1]) >= layers)

    plan = plan_quantized(model, headers, how, is_left_out, source)
    if HEAD in model.all_tied_weights_keys and any(weight.module == "lm_head" for weight in plan.weights):
        raise ValueError(
            f"{source} has a quantized lm_head, but its config ties the head to the embedding. Set "
            f"tie_word_embeddings to false in config.json."
        )
    return plan


def settings_of(plan: Plan, stored: Mapping[str, Stored]) -> Settings:
    """The `quantization_config` for a checkpoint that `plan` has rounded."""
    left = [name for name in stored.keys() - plan.rounded if len(stored[name].shape) > 1]
    return saved_settings(str(plan.rounds), (name.rpartition(".")[0] for name in left))


@contextlib.contextmanager
def lazy_tensors(stored: Mapping[str, Stored]) -> Iterator[dict[str, LazyTensor]]:
    with contextlib.ExitStack() as stack:
        files = {entry.file for entry in stored.values()}
        opened = {file: stack.enter_context(safe_open(file, framework="pt")) for file in files}
        yield {name: opened[entry.file].get_slice(name) for name, entry in stored.items()}


def check_group_order(plan: Plan, stored: Mapping[str, Stored], source: object) -> None:
    """Refuse GPTQ's activation order, which shows only in the values of `g_idx`, without reading a weight."""
    with lazy_tensors({name: entry for name, entry in stored.items() if name.endswith(".g_idx")}) as tensors:
        for planned, origin in zip(plan.weights, plan.sources, strict=True):
            for name in (parts["g_idx"] for parts in origin.matrices if "g_idx" in parts):
                if packing.is_reordered(planned.layout, tensors[name][...]):
                    raise ValueError(f"{name.removesuffix('.g_idx')} of {source} {activation_order()}")


class Quantizer(HfQuantizer):
    """Transformers calls it before and after the weights load. `Loading` and `Saving` call the public methods."""

    quantization_config: QuantizationConfig | StoredQuantization
    is_trainable = True  # through adapters

    def is_serializable(self, *args: object, **kwargs: object) -> bool:
        return True

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, checkpoint_files: Sequence[str] | None = None, **kwargs: object
    ) -> None:
        """Gives the model its quantized modules, without values, so that a device map counts their true sizes."""
        source, asked = model.name_or_path, self.quantization_config
        if not hasattr(model, "_carried"):
            raise ValueError(
                "QuantizationConfig needs qwen_gdn's own classes. Load with qwen_gdn.QwenGDNForCausalLM. Give TRL "
                "that model, since from a name it loads the stock class."
            )
        if not checkpoint_files or not all(str(file).endswith(".safetensors") for file in checkpoint_files):
            raise ValueError(f"Weights are quantized only from safetensors files. Save {source} in that format first.")
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError("Quantized weights cannot be sharded by a distributed_config. Use device_map='auto'.")
        stored = read_headers(map(Path, checkpoint_files))
        how = asked.format if isinstance(asked, QuantizationConfig) else asked.settings
        self._plan: Plan | None = make_plan(model, stored, how, source)
        self.weights = self._plan.weights
        self.settings = settings_of(self._plan, stored) if isinstance(how, str) else how
        for planned in self.weights:
            adopt(model, planned, stacks.empty(planned, torch.device("meta")))

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: object) -> PreTrainedModel:
        model.config.quantization_config = dict(self.settings)
        for module in model.modules():
            if isinstance(module, PreTrainedModel):  # the language model's forward looks for this
                vars(module)["was_quantized"] = True
        return model

    def sort_tensors(self, model: PreTrainedModel) -> tuple[set[str], set[str]]:
        """The names of the tensors that `load` reads, and of those beside them that are only kept for a save."""
        assert self._plan is not None
        read, self.kept = set[str](), dict[str, str]()  # the module to which each kept tensor belongs
        for planned, source in zip(self.weights, self._plan.sources, strict=True):
            has_bias = getattr(model.get_submodule(planned.module), "bias", None) is not None
            for part, name in (item for parts in source.matrices for item in parts.items()):
                if part in ("weight", *planned.layout.parts):
                    read.add(name)
                if (name not in read or part == packing.KEPT_PART) and not (part == "bias" and has_bias):
                    self.kept[name] = planned.module
        return read, set(self.kept)

    def outdated(self, model: PreTrainedModel) -> set[str]:
        """The kept tensors of modules that have been replaced since, as the head is when the vocabulary is resized."""
        quantized = {path for path, module in model.named_modules() if isinstance(module, Quantized)}
        return {name for name, module in self.kept.items() if module not in quantized}

    def load(
        self, model: PreTrainedModel, tensors: Mapping[str, LazyTensor], config: LoadStateDictConfig, offloaded: dict
    ) -> set[str]:
        """Fills the quantized weights, and returns their parameters' names. `offloaded` indexes those on disk."""
        assert self._plan is not None
        (weights, sources, rounds), self._plan, names = self._plan, None, set[str]()
        for name in self.kept:
            if name.endswith(".bias") and tensors[name][...].any():
                raise ValueError(f"{model.name_or_path} has {name}, but the model has no such bias. {REMEDY}")
        for planned, source in zip(logging.tqdm(weights, desc="Loading quantized weights"), sources, strict=True):
            place = _place_of(planned, config.device_map or {"": "cpu"})
            device = torch.device("cpu" if place == "disk" else place)
            matrices = stacks.read_matrices(planned, source, rounds, tensors.__getitem__, device)
            module = adopt(model, planned, stacks.join(planned, matrices, device))
            names.update(f"{planned.module}.{name}" for name in _parameter_names(planned))
            if place == "disk":
                _offload(module, planned, config.disk_offload_folder, offloaded)
        return names

    def export(self, model: PreTrainedModel, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """`state` with each quantized weight in the checkpoint's own tensors, on the CPU."""
        state = dict(state)
        for planned in self.weights:
            prefix = f"{planned.module}.{planned.name}_"
            if f"{prefix}codes" not in state:  # the module was replaced, or this is an adapter's state
                continue
            module = cast(Quantized, model.get_submodule(planned.module))
            parts = [state.pop(f"{planned.module}.{name}", None) for name in _parameter_names(planned)][: len(PARTS)]
            with _onloaded(module):
                is_offloaded = cast(Tensor, parts[0]).is_meta
                encoding = module.encodings[planned.name]
                whole = module.descriptor(planned.name) if is_offloaded else encoding.weight(*parts)  # type: ignore[arg-type]
                for name, matrix in zip(planned.matrices(planned.module), stacks.part(planned, whole), strict=True):
                    written = packing.write(planned.layout, matrix)
                    state |= {planned.tensor_name(name, part): tensor for part, tensor in written.items()}
        return state

    def dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> PreTrainedModel:
        """Each weight takes its module's dtype by default. So do the quantized tensors that only a save would write."""
        modules = [module for module in model.modules() if isinstance(module, Quantized)]
        if any(part.is_meta for module in modules for part in module.parameters()):
            raise ValueError("Offloaded weights cannot be dequantized. Load the model with device_map='cpu'.")
        carried = cast(ExtraTensors, model._carried)
        spare = {name: tensor for name, tensor in carried.tensors.items() if name not in self.kept}
        spare = expand_spare(spare, self.settings, dtype or model.dtype)
        for module in modules:
            module.dequantize(dtype or module.weight_dtype)
        renamings = model._weight_conversions  # upstream forgets them, and a save would have the wrong names
        self.remove_quantization_config(model)
        vars(model).update(_weight_conversions=renamings, _carried=dataclasses.replace(carried, tensors=spare))
        return model


AUTO_QUANTIZER_MAPPING[METHOD] = Quantizer


def adopt(model: nn.Module, planned: Planned, weight: Weight) -> nn.Module:
    """Puts `weight` in its planned place, and returns the module that now holds it."""
    module = model.get_submodule(planned.module)
    (QuantizedLinear if planned.name == "weight" else QuantizedExperts).adopt(module, planned.name, weight)
    return module


def _parameter_names(planned: Planned) -> list[str]:
    """Routed experts also keep a placeholder under the weight's own name."""
    parts = [f"{planned.name}_{part}" for part in PARTS]
    return parts if planned.name == "weight" else [*parts, planned.name]


def _place_of(planned: Planned, device_map: Mapping[str, int | str | torch.device]) -> int | str | torch.device:
    name = f"{planned.module}.{planned.name}"
    return device_map[max((key for key in device_map if not key or f"{name}.".startswith(f"{key}.")), key=len)]


def _offload(module: nn.Module, planned: Planned, folder: str | None, index: dict) -> None:
    from accelerate.utils import offload_weight

    if folder is None:
        raise ValueError("The device_map puts quantized weights on disk. Pass offload_folder= to say where.")
    for name in _parameter_names(planned):
        if (parameter := getattr(module, name)) is not None:
            offload_weight(parameter.data, f"{planned.module}.{name}", folder, index)
            module.register_parameter(name, nn.Parameter(parameter.to("meta"), False))


def _onloaded(module: nn.Module) -> contextlib.AbstractContextManager[object]:
    if not any(parameter.is_meta for parameter in module.parameters()):
        return contextlib.nullcontext()
    from accelerate.utils import align_module_device

    return align_module_device(module, "cpu")
