"""Upstream's module trees with our forwards. `families` lists the classes; the other files hold their behavior."""

from qwen_gdn.generation.runner import release_memory
from qwen_gdn.modeling.auto import (
    QwenGDNForCausalLM,
    QwenGDNForConditionalGeneration,
    QwenGDNForSequenceClassification,
    QwenGDNForTokenClassification,
    QwenGDNModel,
)
from qwen_gdn.modeling.context_parallel import enable_context_parallel
from qwen_gdn.modeling.foreign import foreign_modules
from qwen_gdn.modeling.lora import lora_targets
from qwen_gdn.modeling.stock import original_classes

with original_classes():
    from qwen_gdn.modeling import families  # noqa: F401  (registers the classes that the public ones choose from)

from qwen_gdn.modeling import _legacy  # noqa: F401

__all__ = [
    "QwenGDNForCausalLM",
    "QwenGDNForConditionalGeneration",
    "QwenGDNForSequenceClassification",
    "QwenGDNForTokenClassification",
    "QwenGDNModel",
    "enable_context_parallel",
    "foreign_modules",
    "lora_targets",
    "release_memory",
]
