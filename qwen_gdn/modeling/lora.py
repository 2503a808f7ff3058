"""Which modules a LoRA adapter should go on."""

import warnings
from importlib.metadata import version

from packaging.version import Version
from torch import nn
from transformers.utils import is_peft_available

from qwen_gdn.modeling.hybrids.families import register_classes
from qwen_gdn.modeling.registry import OURS


def lora_targets(model: nn.Module) -> list[str]:
    """PEFT's `target_modules` for the attention, Gated DeltaNet and MLP projections of the language model.

    `model` may be ours, or any that `patch` takes. The vision tower, the head, routers and routed experts are left out.
    """
    register_classes(model)
    targets, model_types = set(), set()
    for backbone in model.modules():
        if isinstance(backbone, tuple(OURS)) and hasattr(backbone, "embed_tokens"):
            model_types.add(getattr(backbone.config, "model_type", None))
            for path, _ in backbone.named_modules():
                owner, _, name = path.rpartition(".")
                owner = owner.rpartition(".")[2]
                if "_proj" in name and owner in ("self_attn", "linear_attn", "mlp"):
                    targets.add(name)
                elif "_proj" in name and owner == "shared_expert":  # PEFT takes the bare names for the routed experts
                    targets.add(f"{owner}.{name}")
    if not targets:
        raise ValueError(
            f"{type(model).__name__} holds no Qwen3.5 or Qwen3-Next language model, nor another that patch takes. "
            f"Name its targets yourself."
        )
    if "qwen3_next" in model_types and is_peft_available() and Version(version("peft")) < Version("0.22.0.dev0"):
        warnings.warn(
            "PEFT before 0.22 puts the adapters of Qwen3-Next's shared experts on the routed experts. Upgrade it.",
            stacklevel=2,
        )
    return sorted(targets)
