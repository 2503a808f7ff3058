"""Upstream's module trees with our forwards. `families` lists the classes; the other files hold their behaviour."""

from qwen_gdn.modeling import families  # noqa: F401  (registers the classes that the three below choose from)
from qwen_gdn.modeling.adapters import lora_targets
from qwen_gdn.modeling.fronts import QwenGDNForCausalLM, QwenGDNForConditionalGeneration, QwenGDNModel
from qwen_gdn.modeling.graphed.engine import release_memory

__all__ = ["QwenGDNForCausalLM", "QwenGDNForConditionalGeneration", "QwenGDNModel", "lora_targets", "release_memory"]
