"""The model to train, and the model to hand back."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from accelerate import Accelerator
from torch import nn
from transformers import PreTrainedModel

from qwen_gdn.checkpoint.companions import copy_companions
from qwen_gdn.checkpoint.config import load_config
from qwen_gdn.checkpoint.end_of_turn import stop_at_end_of_turn
from qwen_gdn.checkpoint.files import ADAPTER_CONFIG, read_json, write_json
from qwen_gdn.checkpoint.quantizer import stored_settings
from qwen_gdn.finetuning import output
from qwen_gdn.finetuning.config import FinetuneConfig
from qwen_gdn.finetuning.log import Log
from qwen_gdn.finetuning.mtp import ModelWithHead
from qwen_gdn.finetuning.preparing import Prepared
from qwen_gdn.layers.mtp import MTPHead
from qwen_gdn.modeling import QwenGDNForCausalLM, QwenGDNForConditionalGeneration, enable_context_parallel, lora_targets
from qwen_gdn.modeling.mtp import read_head, store_head
from qwen_gdn.quantization.config import QuantizationConfig

if TYPE_CHECKING:
    from peft import PeftModel

ADAPTER = "adapter"
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
_TOWER = "model.visual"
DTYPES = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}  # by Accelerate's mixed_precision


def load_for_training(source: Path, config: FinetuneConfig, prepared: Prepared, accelerator: Accelerator) -> nn.Module:
    """What is trained is in fp32, as small steps vanish in 16 bits. What is frozen stays in the computation's type."""
    compute = DTYPES[accelerator.mixed_precision]
    if accelerator.is_fsdp2 and is_quantized(source, config):
        raise ValueError("FSDP2 cannot shard quantized weights. Launch without it: each GPU then holds a copy.")
    model = _load(source, config, prepared, compute if config.lora else "auto", accelerator.device)
    # Widened on the device, or by Accelerate as it shards: on the host, each process would hold a copy of its own.
    if not config.lora and not (accelerator.is_fsdp2 and compute != torch.float32):
        model.to(accelerator.device, torch.float32)
    head = read_head(model, model.device, compute if config.lora else torch.float32) if config.train_mtp else None
    if config.gradient_checkpointing:  # Transformers renamed the call, which reaches the layers of any submodule
        model.add_module("mtp", head)
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
        del model.mtp
    enable_context_parallel(model, config.context_parallel)
    torch.manual_seed(config.seed)
    adapted = _with_adapter(model, config) if config.lora else model
    if head is None:
        return adapted
    _make_trainable(head, config)
    return ModelWithHead(adapted, head)


def is_quantized(source: Path, config: FinetuneConfig) -> bool:
    return bool(config.quantize or stored_settings(load_config(source, {})))


def trained_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def export(source: Path, config: FinetuneConfig, prepared: Prepared, log: Log, device: torch.device) -> None:
    """Write the source's tensors, in their stored dtypes, with those of the last checkpoint put in or merged in.

    One process does it, on the host, so it is the same however the run was sharded. An adapter is never merged into
    quantized weights: it is written beside them, where `from_pretrained` finds it. `device` is where they were rounded.
    The MTP head is not quantized, so its adapter is always merged.
    """
    model, merges = _load(source, config, prepared, "auto", device).cpu(), not is_quantized(source, config)
    stop_at_end_of_turn(model.generation_config, prepared.tokenizer)
    adapted = _with_adapter(model, config) if config.lora else None
    head = read_head(model, model.device, torch.float32) if config.train_mtp else None
    adapted_head = None if head is None else _make_trainable(head, config)
    trained = (adapted or model) if head is None else ModelWithHead(adapted or model, head)
    weights = {name: parameter.detach() for name, parameter in trained_parameters(trained).items()}
    output.load_checkpoint(config.out, {"weights": weights}, alone=True)
    if head is not None:
        store_head(model, head if adapted_head is None else adapted_head.merge_and_unload())
    with output.finishing(config.out, log) as scratch:
        copy_companions(source, scratch)
        if adapted is not None:
            base = str(source.resolve()) if Path(config.model).is_dir() else config.model
            adapted.peft_config["default"].base_model_name_or_path = base
            adapted.save_pretrained(scratch / ADAPTER, save_embedding_layers=False)
            if not merges:  # this copy's base is the quantized model beside it
                shutil.copyfile(scratch / ADAPTER / _ADAPTER_WEIGHTS, scratch / _ADAPTER_WEIGHTS)
                settings = read_json(scratch / ADAPTER / ADAPTER_CONFIG)
                write_json(scratch / ADAPTER_CONFIG, settings | {"base_model_name_or_path": str(config.out.resolve())})
            model = adapted.merge_and_unload() if merges else adapted.unload()
        model.save_pretrained(scratch)


def _load(
    source: Path, config: FinetuneConfig, prepared: Prepared, dtype: torch.dtype | str, device: torch.device
) -> PreTrainedModel:
    """The vision tower is loaded only for data with images. Only a model that is to be quantized goes to `device`."""
    options: dict[str, object] = {"dtype": dtype}
    if config.quantize:
        options |= {"quantization_config": QuantizationConfig(config.quantize), "device_map": {"": device}}
    if prepared.images is None:
        return QwenGDNForCausalLM.from_pretrained(source, **options)
    model = QwenGDNForConditionalGeneration.from_pretrained(source, **options)
    model.get_submodule(_TOWER).requires_grad_(config.train_vision and not config.lora)
    return model


def _with_adapter(model: PreTrainedModel, config: FinetuneConfig) -> "PeftModel":
    from peft import LoraConfig, get_peft_model

    rank, targets = config.lora or 0, lora_targets(model)
    if config.train_vision:
        tower = model.get_submodule(_TOWER).named_modules(prefix=_TOWER)
        targets += [name for name, module in tower if isinstance(module, nn.Linear)]
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules=targets))


def _make_trainable(head: MTPHead, config: FinetuneConfig) -> "PeftModel | None":
    """Unfreezes `head`, or with --lora puts an adapter into its projections and returns PEFT's wrapper of it."""
    if not config.lora:
        head.requires_grad_()
        return None
    from peft import LoraConfig, get_peft_model

    linears = [name for name, module in head.named_modules() if isinstance(module, nn.Linear)]
    targets = [name for name in linears if name.endswith(("fc", "_proj"))]
    return get_peft_model(head, LoraConfig(r=config.lora, lora_alpha=2 * config.lora, target_modules=targets))
