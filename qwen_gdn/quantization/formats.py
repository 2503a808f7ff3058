"""Which quantized checkpoints can run: those whose layers Transformers can build, since we call them as modules."""

import re
import warnings
from collections.abc import Iterable
from typing import Any

import transformers
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

REMEDY = "Use the 16-bit original, which bitsandbytes can quantize as it loads."


def check_quantization(config: dict[str, Any], source: object) -> None:
    """Refuse a format that Transformers does not know. It would only warn, and read the codes as weights."""
    for part in (config, config.get("text_config") or {}):
        settings = part.get("quantization_config") or {}
        if not isinstance(settings, dict) or settings.get("load_in_4bit") or settings.get("load_in_8bit"):
            continue
        method = settings.get("quant_method")
        if method in list(AUTO_QUANTIZATION_CONFIG_MAPPING) or not (settings or part.get("quantization")):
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
            f"weights would be wrong. Upgrade Transformers, and check the quantization_config in config.json. {REMEDY}"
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
            f"{size / 2**30:.3g} GiB. To save memory, use a dense model or a checkpoint whose experts are quantized.",
            stacklevel=2,
        )
