"""Which modules a LoRA adapter should go on."""

from torch import nn

from qwen_gdn.modeling.swap import OURS


def lora_targets(model: nn.Module) -> list[str]:
    """PEFT's `target_modules` for the attention, Gated DeltaNet and MLP projections of the language model.

    `model` may be ours or stock. The vision tower, the head, routers and routed experts are left out.
    """
    targets = set()
    for backbone in model.modules():
        if isinstance(backbone, tuple(OURS)) and hasattr(backbone, "embed_tokens"):
            for path, _ in backbone.named_modules():
                owner, _, name = path.rpartition(".")
                owner = owner.rpartition(".")[2]
                if "_proj" in name and owner in ("self_attn", "linear_attn", "mlp"):
                    targets.add(name)
                elif "_proj" in name and owner == "shared_expert":  # PEFT takes the bare names for the routed experts
                    targets.add(f"{owner}.{name}")
    if not targets:
        raise ValueError(
            f"{type(model).__name__} holds no Qwen3.5 or Qwen3-Next language model. Name its targets yourself."
        )
    return sorted(targets)
