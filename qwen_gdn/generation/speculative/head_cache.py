"""The MTP head through its own modules: its keys and values for a prompt, and its drafts where no graph runs.

The entries are numbered as `head_steps.py` explains.
"""

import functools
from typing import cast

import torch
from torch import Tensor, nn

from qwen_gdn import kernels
from qwen_gdn.batch.metadata import BatchMetadata
from qwen_gdn.cache.protocol import LayerCache
from qwen_gdn.generation.cuda_graph import autocast_to
from qwen_gdn.generation.speculative.forwards import Forward
from qwen_gdn.layers.attention import Attention
from qwen_gdn.layers.mtp import MTPHead, rotary_tables
from qwen_gdn.layers.types import DecoderLayerModule, TextBackbone

_CHUNK_TOKENS = 16384  # in the whole batch, which bounds the activations


def head_entries(
    backbone: TextBackbone, head: MTPHead, embeddings: Tensor, before: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """The keys and values [B, T, heads, D] of tokens that follow the hidden states `before`. Never waits."""
    layer = cast(DecoderLayerModule, head.layers[0])
    attention, normed = cast(Attention, layer.self_attn), layer.input_layernorm(head.layer_input(embeddings, before))
    keys, values = (x(normed).unflatten(2, (-1, attention.head_dim)) for x in (attention.k_proj, attention.v_proj))
    tables, norm = rotary_tables(backbone, before, positions), attention.k_norm
    return kernels.decoder.norm_rotate(keys, norm.weight, *tables, norm.eps).to(values.dtype), values


class HeadCache:
    """The entries of the tokens that the model has read in this call, and the hidden state [B, 1, H] of the last."""

    def __init__(self, backbone: TextBackbone, head: MTPHead, autocast: torch.dtype | None) -> None:
        """`autocast` is that of the model's forward, which a wrapper may enter only there."""
        self._backbone, self._head = backbone, head
        self._autocast = functools.partial(autocast_to, backbone.norm.weight.device, autocast)
        self._parts: list[Tensor] = []
        self._hidden: Tensor | None = None

    @property
    def hidden(self) -> Tensor:
        if self._hidden is None:
            raise ValueError(
                "use_mtp=True needs the hidden states of the prompt, which a compiled forward does not show. Generate "
                "with the model itself, or without use_mtp."
            )
        return self._hidden

    @property
    def kv(self) -> Tensor:
        """The keys and the values, as [2, B, heads, T, D]."""
        if len(self._parts) > 1:
            self._parts = [torch.cat(self._parts, 3)]
        return self._parts[0]

    def extend(self, forward: Forward) -> None:
        rows, width, _ = forward.hidden.shape
        size = max(_CHUNK_TOKENS // rows, 1)
        for start in range(0, width, size):
            embeddings, positions, hidden = forward.part(slice(start, start + size))
            first = torch.zeros_like(hidden[:, :1]) if self._hidden is None else self._hidden
            before, self._hidden = torch.cat([first, hidden[:, :-1]], 1), hidden[:, -1:].clone()
            with self._autocast():
                entries = head_entries(self._backbone, self._head, embeddings.to(hidden), before, positions)
            self._parts.append(torch.stack(entries).transpose(2, 3))

    def visible(self, length: int, padding: Tensor | None) -> Tensor:
        """Which entries [B, T] follow a real token that this call has read. They end the model's `length` tokens."""
        _, rows, _, count, _ = self.kv.shape
        visible = torch.ones((rows, count), dtype=torch.bool, device=self.kv.device)
        if padding is not None:
            real = padding[:, length - count : length].to(visible)
            visible[:, : real.shape[1]] &= real & real.roll(1, 1)
        visible[:, 0] = False
        return visible

    def draft(self, lm_head: nn.Module, tokens: Tensor, positions: Tensor, visible: Tensor, count: int) -> Tensor:
        """The likeliest `count` tokens after the newest `tokens` [B, 1], which are at `positions` [..., B, 1]."""
        backbone, hidden, drafts, cache = self._backbone, self.hidden, [], _Growing(self.kv)
        embedding, hides = backbone.embed_tokens, torch.finfo(self.kv.dtype).min
        mask = self.kv.new_zeros((len(tokens), 1, 1, visible.shape[1] + count))
        mask[:, 0, 0, : visible.shape[1]].masked_fill_(~visible, hides)
        metadata = BatchMetadata(cast(LayerCache, cache), None)
        for depth in range(count):
            embeddings = embedding(tokens if embedding.weight.is_meta else tokens.to(embedding.weight.device))
            tables, seen = rotary_tables(backbone, hidden, positions + depth), visible.shape[1] + depth + 1
            with self._autocast():
                hidden = self._head(embeddings.to(hidden), hidden, tables, metadata, mask[..., :seen].contiguous())
                drafts.append(tokens := lm_head(hidden).argmax(2))
        return torch.cat(drafts, 1)


class _Growing:
    """The KV cache of one chain of drafts."""

    def __init__(self, kv: Tensor) -> None:
        self._kv = kv

    def update(self, keys: Tensor, values: Tensor, index: int) -> tuple[Tensor, Tensor]:
        self._kv = torch.cat([self._kv, torch.stack([keys, values])], 3)
        return self._kv[0], self._kv[1]
