"""How the benchmarks call the baselines: flash-linear-attention (FLA), FlashQLA and Liger, each imported on use."""

import functools
import importlib
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from harness.cases import HEAD_SIZE


def pin_caches() -> None:
    """Keeps everything that Triton compiles or tunes under ~/.triton.

    FlashQLA's L2 norm uses torch.compile, which would move Triton's cache to a temporary folder in mid-run.
    """
    home = Path.home() / ".triton"
    os.environ.setdefault("TRITON_CACHE_DIR", str(home / "cache"))
    os.environ.setdefault("TRITON_CACHE_AUTOTUNING", "1")  # Liger would tune its experts again in every process
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(home / "inductor"))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # a pool is slower to start than its two kernels


@functools.cache
def _find(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def fla_rule(**inputs: Tensor) -> tuple[Tensor, ...]:
    os.environ["FLA_FLASH_QLA"] = "0"  # read on every call; otherwise FLA hands the call to FlashQLA
    return _find("fla.ops.gated_delta_rule", "chunk_gated_delta_rule")(**inputs, output_final_state=True)


def flashqla_rule(**inputs: Tensor) -> tuple[Tensor, ...]:
    return _find("flash_qla", "chunk_gated_delta_rule")(**inputs, output_final_state=True)


def cudnn_rule(cu_seqlens: Tensor, beta: Tensor, **inputs: Tensor) -> tuple[Tensor, ...]:
    """cuDNN's Hopper engine. It takes equal head counts only, no batch axis, and states as [V, K]."""
    rows = {name: tensor.squeeze(0) for name, tensor in (inputs | {"beta": beta.float()}).items()}
    rule = _find("cudnn.linear_attention", "gated_delta_net")
    o, state = rule(**rows, cu_seqlens=cu_seqlens, output_final_state=True)
    return o[None], state.mT


def _convolve(x: Tensor, weight: Tensor, **options: Any) -> Tensor:
    return _find("fla.modules.causal_conv1d", "causal_conv1d")(x, weight, **options)[0]


def stack_mixer(
    x: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    cu_seqlens: Tensor,
    rule_module: str = "flash_qla",
) -> tuple[Tensor, ...]:
    """FLA's convolution, a split, gates in PyTorch, FlashQLA with its L2 norm, then FLA's gated RMS norm."""
    value_width = z.shape[2] * HEAD_SIZE
    key_width = (x.shape[2] - value_width) // 2
    mixed = _convolve(x, conv_weight, activation="silu", cu_seqlens=cu_seqlens)
    q, k, v = (part.unflatten(2, (-1, HEAD_SIZE)) for part in mixed.split([key_width, key_width, value_width], 2))
    g = -A_log.exp() * functional.softplus(a.float() + dt_bias)
    rule = _find(rule_module, "chunk_gated_delta_rule")
    o, _ = rule(q, k, v, g, b.sigmoid(), use_qk_l2norm_in_kernel=True, cu_seqlens=cu_seqlens)
    gated_norm = _find("fla.modules.norm.fused_norm_gate", "rms_norm_gated")  # what FusedRMSNormGated calls
    return (gated_norm(o, z, norm_weight, None, eps=1e-6),)


def fla_mixer(**inputs: Tensor) -> tuple[Tensor, ...]:
    """As `stack_mixer`, with FLA's own rule in place of FlashQLA."""
    os.environ["FLA_FLASH_QLA"] = "0"
    return stack_mixer(**inputs, rule_module="fla.ops.gated_delta_rule")


def equip_transformers() -> None:
    """Gives stock Qwen3.5 all that FLA and FlashQLA offer it.

    Transformers finds FLA's gated delta rule, and FLA finds FlashQLA, but each goes on silently without the other, so
    both are imported here. The convolution would stay in PyTorch, so it is replaced.
    """
    os.environ["FLA_FLASH_QLA"] = "1"
    _find("flash_qla", "chunk_gated_delta_rule")
    _find("fla.ops.gated_delta_rule", "chunk_gated_delta_rule")

    def convolve(
        x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Any = None, **kwargs: Any
    ) -> Tensor:
        options = {"bias": bias, "activation": activation, "cu_seqlens": kwargs.get("cu_seq_lens_q")}
        return torch.transpose(_convolve(x.mT, weight, **options), 1, 2)

    for family in ("qwen3_5", "qwen3_5_moe"):
        modeling: Any = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        modeling.causal_conv1d_fn = convolve


def apply_liger(model_type: str, fused_loss: bool, swiglu: bool = True) -> None:
    """Gives the stock Qwen3.5 models built from now on Liger's norms, SwiGLU, rotation and one of its two losses.

    In an MoE, its SwiGLU replaces the routed experts, and with them Transformers' `grouped_mm`.
    """
    apply = _find("liger_kernel.transformers", f"apply_liger_kernel_to_{model_type}")
    apply(cross_entropy=not fused_loss, fused_linear_cross_entropy=fused_loss, swiglu=swiglu)


def liger_routing(chosen: Tensor, experts: int) -> None:
    """Runs the kernels that sort [tokens, choices] for Liger's experts."""
    _find("liger_kernel.ops.fused_moe", "compute_routing_metadata")(chosen, experts)


def liger_experts(x: Tensor, gate_up: Tensor, down: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    return _find("liger_kernel.ops.fused_moe", "LigerFusedMoEFunction").apply(x, gate_up, down, chosen, weights)
