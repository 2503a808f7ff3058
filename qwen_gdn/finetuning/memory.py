"""Estimates the peak memory of a training step on one device, from a model's config alone.

The activations are those that the GPU kernels save for the backward pass. `scripts/check_memory.py` compares the
estimate with a real step.
"""

from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedConfig

from qwen_gdn import kernels
from qwen_gdn.checkpoint.quantizer import stored_settings
from qwen_gdn.finetuning.config import FinetuneConfig
from qwen_gdn.modeling import QwenGDNForCausalLM, QwenGDNForConditionalGeneration, lora_targets
from qwen_gdn.quantization.formats import weight_schemes

_FP32 = 4
_QUANTIZED_BYTES = {"fp8": 1.0, "int4": 4.5 / 8}  # of a weight, with its share of the scales


class Group(NamedTuple):
    """The language model, or the vision tower."""

    parameters: int = 0
    projections: int = 0  # the parameters of the linear layers that take an adapter
    adapters: int = 0  # the parameters of those adapters at rank 1


class Shape(NamedTuple):
    """All that the estimate needs to know of a model."""

    text: PreTrainedConfig
    language: Group
    tower: Group
    experts: int  # the parameters of the routed experts
    stored_format: str | None  # of a quantized checkpoint, the one of our formats that is nearest in size

    @classmethod
    def of(cls, config: PreTrainedConfig, with_tower: bool) -> "Shape":
        with torch.device("meta"):
            model = (QwenGDNForConditionalGeneration if with_tower else QwenGDNForCausalLM).from_config(config)
        targets = tuple(f".{name}" for name in lora_targets(model))
        modules = dict(model.named_modules())
        visual = modules.get("model.visual", nn.Module())
        tower = _group(visual, [module for module in visual.modules() if isinstance(module, nn.Linear)])
        whole = _group(model, [module for name, module in modules.items() if name.endswith(targets)])
        experts = sum(weight.numel() for name, weight in model.named_parameters() if ".experts." in name)
        language = whole._replace(parameters=whole.parameters - tower.parameters)
        return cls(config.get_text_config(), language, tower, experts, _nearest_format(stored_settings(config)))


class Step(NamedTuple):
    """How one process takes a step. Sizes are in bytes."""

    tokens: int  # in its longest forward pass; under context parallelism, its own part of them
    accumulates: bool  # whether it has gradients from an earlier pass by then
    compute_size: int = 2
    trained_size: int = _FP32
    processes: int = 1
    sharded: bool = False


class Estimate(NamedTuple):
    """In bytes."""

    weights: int
    optimizer: int
    step: int  # the gradients, activations and buffers at their common peak

    @property
    def total(self) -> int:
        return sum(self)


def estimate(shape: Shape, config: FinetuneConfig, step: Step) -> Estimate:
    """The peak comes at the loss, in the backward pass of a layer, or at the embedding's gradient."""
    text, size, shards = shape.text, step.compute_size, step.processes if step.sharded else 1
    groups = [shape.language, shape.tower] if config.train_vision else [shape.language]
    trained = sum(config.lora * group.adapters if config.lora else group.parameters for group in groups)
    weights = _base_weights(shape, config, step) + (trained * _FP32 if config.lora else 0)
    gradients = trained * (_FP32 if config.lora else step.trained_size) / shards
    # The size of what the model's own weights compute in outside autocast: the residual stream and routed experts.
    wide = size if config.lora or step.sharded else step.trained_size
    embedding, layers = text.vocab_size * text.hidden_size, text.num_hidden_layers
    embeddings = embedding * (1 if text.tie_word_embeddings else 2)

    saved = [step.tokens * _saved_by_layer(text, kind, size, wide, not config.lora) for kind in text.layer_types]
    checkpoints = layers * step.tokens * text.hidden_size * wide
    activations = checkpoints if config.gradient_checkpointing else sum(saved)
    working = max(saved) // 4  # the gradients of one layer's activations
    if config.quantize or shape.stored_format:  # a weight is dequantized for its GEMM
        working += size * max(shape.experts * 2 // 3, shape.language.projections // 5) // layers
    recomputed = max(saved) if config.gradient_checkpointing else 0

    block = min(step.tokens, kernels.decoder.loss_block_rows(step.tokens, text.vocab_size * size, not config.lora))
    logits = block * text.vocab_size * size + 3 * step.tokens * text.hidden_size * _FP32
    head_gradient = 0 if config.lora else embedding * _FP32  # the loss sums it in fp32, and then makes a scaled copy
    head_copy = 0 if config.lora else embedding * wide
    # Autocast keeps a 16-bit copy of each weight that it has converted.
    converted = size * shape.language.projections if wide > size else 0
    loss = head_gradient + max(logits + (embedding * size if wide > size else 0), head_copy)
    if config.context_parallel > 1:  # the whole row: its embeddings, and both buffers that gather its last states
        row = config.context_parallel * step.tokens * text.hidden_size * wide
        loss = max(3 * row, loss + row)
    earlier = gradients if step.accumulates else 0
    in_backward = activations + recomputed + working + (0 if config.gradient_checkpointing else converted)
    peak = max(
        earlier + activations + converted + loss,
        earlier + in_backward + (head_copy if text.tie_word_embeddings or not earlier else 0),
        gradients + recomputed + working,
        gradients + head_copy * (bool(earlier) + text.tie_word_embeddings),
    )
    if shards > 1:  # FSDP2 gathers the embedding, the head and two layers, and reduces their gradients in fp32
        gathered = embeddings + 2 * (shape.language.parameters - embeddings) // layers
        peak += gathered * (size if config.lora else size + _FP32)
    elif step.processes > 1:  # DDP's buckets are a second copy of the gradients
        peak += gradients
    return Estimate(round(weights / shards), 2 * trained * _FP32 // shards, round(peak))


def _base_weights(shape: Shape, config: FinetuneConfig, step: Step) -> float:
    """The bytes of the model without an adapter."""
    parameters, format = shape.language.parameters + shape.tower.parameters, config.quantize or shape.stored_format
    if not config.lora:
        return parameters * step.trained_size
    if format is None:
        return parameters * step.compute_size
    quantized = shape.language.projections + shape.experts
    return quantized * _QUANTIZED_BYTES[format] + (parameters - quantized) * step.compute_size


def _saved_by_layer(text: PreTrainedConfig, kind: str, size: int, wide: int, trains_experts: bool) -> int:
    """The bytes that a decoder layer saves for each token."""
    hidden = text.hidden_size
    if kind == "linear_attention":  # q, k and v on both sides of the convolution; z; both sides of the gated norm
        keys = text.linear_num_key_heads * text.linear_key_head_dim
        mixer = 4 * keys + 5 * text.linear_num_value_heads * text.linear_value_head_dim
    else:  # q and k on both sides of the rotation; v; the gate, and the output on both sides of it
        mixer = (5 * text.num_attention_heads + 3 * text.num_key_value_heads) * text.head_dim
    norms = 2 * hidden * (wide + size)
    if not getattr(text, "num_experts", 0):
        return norms + size * (mixer + 3 * text.intermediate_size)
    route = 2 * text.moe_intermediate_size + (hidden + text.moe_intermediate_size if trains_experts else 0)
    shared = hidden + 3 * text.shared_expert_intermediate_size
    return norms + size * (mixer + shared) + wide * text.num_experts_per_tok * route + _FP32 * text.num_experts


def _group(module: nn.Module, linears: list[nn.Linear]) -> Group:
    return Group(
        sum(parameter.numel() for parameter in module.parameters()),
        sum(linear.weight.numel() for linear in linears),
        sum(linear.in_features + linear.out_features for linear in linears),
    )


def _nearest_format(settings: object) -> str | None:
    if not isinstance(settings, dict) or not settings:
        return None
    has_8_bits = (
        settings.get("quant_method") == "fp8"
        or settings.get("quant_algo") == "FP8"
        or settings.get("load_in_8bit")
        or any(scheme.get("num_bits") == 8 for scheme in weight_schemes(settings))
    )
    return "fp8" if has_8_bits else "int4"
