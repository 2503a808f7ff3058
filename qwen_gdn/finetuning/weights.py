"""The model to train, and the model to hand back."""

from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from qwen_gdn.conversion import copy_companions
from qwen_gdn.finetuning import output
from qwen_gdn.finetuning.config import FinetuneConfig
from qwen_gdn.modeling import QwenGDNForCausalLM, lora_targets

ADAPTER = "adapter"
DTYPES = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}  # by Accelerate's mixed_precision


def load_for_training(source: Path, recipe: FinetuneConfig, accelerator: Accelerator) -> Any:
    """What is trained is in fp32, as small steps vanish in 16 bits. What is frozen stays in the computation's type."""
    compute = DTYPES[accelerator.mixed_precision]
    model = QwenGDNForCausalLM.from_pretrained(source, dtype=compute if recipe.lora else "auto")
    # Widened on the device, or by Accelerate as it shards: on the host, each process would hold a copy of its own.
    if not recipe.lora and not (accelerator.is_fsdp2 and compute != torch.float32):
        model.to(accelerator.device, torch.float32)
    if recipe.gradient_checkpointing:  # Transformers renamed the call
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    torch.manual_seed(recipe.seed)
    return _with_adapter(model, recipe.lora) if recipe.lora else model


def trained_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def export(source: Path, recipe: FinetuneConfig, log: dict[str, Any]) -> None:
    """Write the source's tensors, in their stored dtypes, with those of the last checkpoint put in or merged in.

    One process does it, on the host, so it is the same however the run was sharded.
    """
    model = QwenGDNForCausalLM.from_pretrained(source)
    if recipe.lora:
        model = _with_adapter(model, recipe.lora)
    weights = {name: parameter.detach() for name, parameter in trained_parameters(model).items()}
    output.load_checkpoint(recipe.out, {"weights": weights}, alone=True)
    with output.finishing(recipe.out, log) as scratch:
        copy_companions(source, scratch)
        if recipe.lora:
            base = str(source.resolve()) if Path(recipe.model).is_dir() else recipe.model
            model.peft_config["default"].base_model_name_or_path = base
            model.save_pretrained(scratch / ADAPTER, save_embedding_layers=False)
            model = model.merge_and_unload()
        model.save_pretrained(scratch)


def _with_adapter(model: Any, rank: int) -> Any:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules=lora_targets(model))
    return get_peft_model(model, config)
