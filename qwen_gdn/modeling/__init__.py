"""Upstream's module trees with our forwards. `families` lists the classes; the other files hold their behaviour."""

from qwen_gdn.generation.runner import release_memory
from qwen_gdn.modeling import families  # noqa: F401  (registers the classes that the three below choose from)
from qwen_gdn.modeling.auto import QwenGDNForCausalLM, QwenGDNForConditionalGeneration, QwenGDNModel
from qwen_gdn.modeling.lora import lora_targets

from qwen_gdn.modeling import _legacy  # noqa: F401  # isort: skip

__all__ = ["QwenGDNForCausalLM", "QwenGDNForConditionalGeneration", "QwenGDNModel", "lora_targets", "release_memory"]
