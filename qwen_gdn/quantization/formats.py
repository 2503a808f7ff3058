"""Which quantized checkpoints can run: those whose layers Transformers can build, since we call them as modules."""

from typing import Any

import transformers
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

REMEDY = "Use the 16-bit original, which bitsandbytes can quantize as it loads."


def check_quantization(config: dict[str, Any], source: object) -> None:
    """Refuse a format that Transformers does not know. It would only warn, and read the codes as weights."""
    for part in (config, config.get("text_config") or {}):
        settings = part.get("quantization_config") or {}
        if not isinstance(settings, dict) or settings.get("load_in_4bit") or settings.get("load_in_8bit"):
            continue
        method = settings.get("quant_method")
        if method in AUTO_QUANTIZATION_CONFIG_MAPPING or not (settings or part.get("quantization")):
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
