"""Which quantized checkpoints can run: those that we load ourselves, and those whose layers Transformers can build."""

import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeGuard

import transformers
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

Settings = Mapping[str, object]  # the quantization_config of a config.json

OUR_METHODS = ("fp8", "gptq", "awq", "compressed-tensors", "modelopt")
_LAYOUTS = {"gptq": ("gptq", "gptq_v2"), "awq": ("gemm",)}
REMEDY = "Use the 16-bit original, which qwen_gdn.QuantizationConfig or --quantize can quantize as it loads."
OTHER_LIBRARY = (
    f"{REMEDY} Or pass Transformers' config class for this format as quantization_config=, to have its own library "
    f"run the layers."
)


def is_ours(settings: object) -> TypeGuard[Settings]:
    """Whether a `quantization_config` is of a format that we load ourselves."""
    return isinstance(settings, dict) and settings.get("quant_method") in OUR_METHODS


def weight_schemes(settings: Settings) -> list[Settings]:
    """How each group of modules is quantized, in the settings of compressed-tensors and ModelOpt."""
    groups = settings.get("config_groups")
    members = groups.values() if isinstance(groups, dict) else ()
    return [group["weights"] for group in members if isinstance(group, dict) and isinstance(group.get("weights"), dict)]


def stored_layout(settings: Settings) -> str:
    """The layout that the settings of GPTQ or AWQ name, in lower case, or an empty string."""
    version = settings.get("version") if settings.get("quant_method") == "awq" else None
    return str(settings.get("checkpoint_format") or settings.get("format") or version or "").lower()


def check_settings(settings: Settings, source: object) -> None:
    """Refuse those variants of our formats whose tensors could pass for a variant that we run."""
    method, kind = str(settings["quant_method"]), None
    stored_as = stored_layout(settings)
    widths = {str(x.get("num_bits", 4)) for x in weight_schemes(settings) if x.get("type") == "int"} - {"4"}
    if method in _LAYOUTS and str(settings.get("bits", 4)) != "4":
        kind = f"with {settings['bits']} bits for each weight"
    elif method in _LAYOUTS and stored_as not in ("", *_LAYOUTS[method]):
        kind = f"in the layout {stored_as!r}"
    elif settings.get("transform_config") or settings.get("rotation"):
        kind = "after a rotation of its weights"
    elif widths:
        kind = f"with integers of {widths.pop()} bits"
    if kind is not None:
        raise ValueError(f"{source} is quantized by {method} {kind}, which qwen_gdn does not run. {OTHER_LIBRARY}")


def check_quantization(config: dict[str, Any], source: object) -> None:
    """Refuse a format that Transformers does not know. It would only warn, and read the codes as weights."""
    for part in (config, config.get("text_config") or {}):
        settings = part.get("quantization_config") or {}
        if not isinstance(settings, dict) or settings.get("load_in_4bit") or settings.get("load_in_8bit"):
            continue
        method = settings.get("quant_method")
        if method in (*OUR_METHODS, *AUTO_QUANTIZATION_CONFIG_MAPPING) or not (settings or part.get("quantization")):
            continue
        if method is not None:
            kind = f"the format {method!r}"
        elif part.get("quantization"):
            kind = "MLX's format"
        else:
            kind = f"a format with no quant_method (its settings are {', '.join(settings)})"
        raise ValueError(
            f"{source} is quantized in {kind}, which qwen_gdn cannot run, as Transformers {transformers.__version__} "
            f"does not load it. {REMEDY}"
        )


def check_unused_scales(unexpected: Iterable[str], source: object) -> None:
    """Refuse a checkpoint in which no layer took a weight's scale: its codes would pass for the weights."""
    if scales := sorted(name for name in unexpected if re.search(r"\.weight_scale(_inv)?$", name)):
        raise ValueError(
            f"{source} has {scales[0]}, which Transformers {transformers.__version__} did not apply, so that layer's "
            f"weights would be wrong. Check that config.json has a quantization_config with the right quant_method. "
            f"{REMEDY}"
        )


def check_no_codes(dtypes: Mapping[str, str], source: object) -> None:
    """Refuse FP8 tensors where no quantizer runs: Transformers would cast the codes and take them for the weights."""
    if coded := sorted(name for name, dtype in dtypes.items() if dtype.startswith("F8_")):
        raise ValueError(
            f"{coded[0]} of {source} is quantized to {dtypes[coded[0]]}, but config.json has no quantization_config "
            f"that says how. {REMEDY}"
        )


def warn_of_unquantized_experts(model: PreTrainedModel, quantizer: HfQuantizer) -> None:
    """bitsandbytes, like most quantizers, replaces `nn.Linear` modules. Routed experts are 3-D parameters."""
    skipped = [
        parameter
        for name, parameter in model.named_parameters()
        if ".experts." in name and parameter.element_size() > 1 and not quantizer.param_needs_quantization(model, name)
    ]
    if skipped:
        size = sum(parameter.numel() * parameter.element_size() for parameter in skipped)
        warnings.warn(
            f"{type(quantizer.quantization_config).__name__} does not quantize the routed experts (mlp.experts) of "
            f"this MoE model. They stay in {str(skipped[0].dtype).removeprefix('torch.')} and take "
            f"{size / 2**30:.3g} GiB. To save memory, use qwen_gdn.QuantizationConfig, which quantizes them too.",
            stacklevel=2,
        )
