"""Fused Gated DeltaNet kernels for Qwen3.5 in Hugging Face Transformers."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from qwen_gdn.conversion import convert
    from qwen_gdn.modeling import (
        QwenGDNForCausalLM,
        QwenGDNForConditionalGeneration,
        QwenGDNForSequenceClassification,
        QwenGDNForTokenClassification,
        QwenGDNModel,
        enable_context_parallel,
        lora_targets,
        release_memory,
    )
    from qwen_gdn.patching import patch
    from qwen_gdn.quantization.config import QuantizationConfig
    from qwen_gdn.report import describe

__version__ = "0.1.0"  # pyproject.toml reads it here: a clone and a standalone folder have no package metadata

__all__ = [
    "QuantizationConfig",
    "QwenGDNForCausalLM",
    "QwenGDNForConditionalGeneration",
    "QwenGDNForSequenceClassification",
    "QwenGDNForTokenClassification",
    "QwenGDNModel",
    "convert",
    "describe",
    "enable_context_parallel",
    "lora_targets",
    "patch",
    "release_memory",
]

# Loaded on first use, so that `import qwen_gdn.kernels` does not pay for Transformers.
_HOMES = {
    "QuantizationConfig": "quantization.config",
    "QwenGDNForCausalLM": "modeling",
    "QwenGDNForConditionalGeneration": "modeling",
    "QwenGDNForSequenceClassification": "modeling",
    "QwenGDNForTokenClassification": "modeling",
    "QwenGDNModel": "modeling",
    "convert": "conversion",
    "describe": "report",
    "enable_context_parallel": "modeling",
    "lora_targets": "modeling",
    "patch": "patching",
    "release_memory": "modeling",
}


def __getattr__(name: str) -> object:
    if name == "kernels":
        return importlib.import_module(f"{__name__}.kernels")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
