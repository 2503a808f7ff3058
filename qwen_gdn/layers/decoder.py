"""The forwards of the decoder layer and its MLP. A norm that is wrapped or hooked is called as a module, unfused."""

import functools
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from qwen_gdn import kernels
from qwen_gdn.batch.metadata import BatchMetadata
from qwen_gdn.compat.hooks import is_bare, is_library_code
from qwen_gdn.compat.mixin import Mixin
from qwen_gdn.kernels.spec import WIDEST_RESIDUAL
from qwen_gdn.layers.linear import prefill_matrices, project, project_swiglu
from qwen_gdn.layers.norm import is_fusable_norm
from qwen_gdn.layers.types import NormModule


class MLP(Mixin):
    """down(silu(gate(x)) up(x))."""

    def forward(self, x: Tensor) -> Tensor:
        return project(_gated(self, x), self.down_proj)[0]


def _gated(mlp: MLP, x: Tensor) -> Tensor:
    if is_fusable_silu(mlp.act_fn):
        return project_swiglu(x, mlp.gate_proj, mlp.up_proj)
    gate, up = project(x, mlp.gate_proj, mlp.up_proj)
    return mlp.act_fn(gate) * up


def is_fusable_mlp(mlp: nn.Module) -> TypeGuard[MLP]:
    """Whether a decoder layer may compute `mlp` in place of calling it."""
    return type(mlp).forward is MLP.forward and is_bare(mlp)


def is_fusable_silu(activation: nn.Module) -> bool:
    """Whether a fused step may compute SiLU in place of calling `activation`."""
    return is_silu(activation) and is_bare(activation)


def is_silu(activation: nn.Module) -> bool:
    return type(activation).__name__ in ("SiLU", "SiLUActivation") and is_library_code(type(activation).forward)


class DecoderLayer(Mixin):
    """Takes and returns the residual stream, as upstream's does, so that hooks and checkpoints see no difference."""

    def forward(
        self, hidden_states: Tensor, *unnamed: Any, metadata: BatchMetadata | None = None, **kwargs: Any
    ) -> Tensor:
        if metadata is None:
            return super().forward(hidden_states, *unnamed, **kwargs)
        hidden, normed = _add_norm(self.input_layernorm, hidden_states, None, True)
        if self.block_type == "linear_attention":
            update = self.linear_attn(hidden_states=normed, metadata=metadata)
        else:
            update = self.self_attn(hidden_states=normed, metadata=metadata, **kwargs)[0]
        if metadata.last_only:
            hidden, update = (
                metadata.last_tokens(hidden),
                update if update.shape[1] == 1 else metadata.last_tokens(update),
            )
        mlp, norm = self.mlp, self.post_attention_layernorm
        hidden, normed = _add_norm(norm, hidden, update, isinstance(mlp, MLP))
        down = prefill_matrices(normed, mlp.down_proj) if isinstance(mlp, MLP) else None
        # The GEMM adds to the residual stream in place, which nobody else has seen unless the norm is hooked.
        if down and hidden.dtype == normed.dtype and is_fusable_mlp(mlp) and is_fusable_norm(norm):
            gated = _gated(mlp, normed).flatten(0, -2).to(hidden.dtype)  # autocast casts for no op that works in place
            return hidden.flatten(0, -2).addmm_(gated, down[0].T).view_as(hidden)
        update = mlp(normed)
        return hidden + (update[0] if isinstance(update, tuple) else update)


def layer_call(layer: nn.Module) -> Callable[..., Tensor]:
    """What to call for `layer`: itself, but without its gradient checkpointing while gradients are off.

    Older releases of Transformers checkpoint then too. That reads the GPU's random state, which a capture may refuse.
    """
    if not torch.is_grad_enabled() and layer.training and getattr(layer, "gradient_checkpointing", False):
        return functools.partial(nn.Module.__call__, layer)
    return layer


def _add_norm(norm: NormModule, hidden: Tensor, update: Tensor | None, for_projections: bool) -> tuple[Tensor, Tensor]:
    """(hidden + update, its norm). Under autocast, each projection would make and keep a 16-bit copy of the norm."""
    fits = update is None or update.dtype == hidden.dtype or hidden.dtype == torch.float32
    if fits and hidden.shape[-1] <= WIDEST_RESIDUAL and is_fusable_norm(norm):
        dtype = kernels.decoder.matmul_dtype(hidden) if for_projections else hidden.dtype
        return kernels.decoder.add_norm(hidden, update, norm.weight, norm.eps, dtype)
    total = hidden if update is None else hidden + update
    return total, norm(total)
