"""The text model's forward: cache, sequence boundaries and positions are settled here, once, for all the layers."""

import contextlib
import inspect
import itertools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, cast

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, StaticCache
from transformers.masking_utils import create_causal_mask
from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast
from transformers.utils.output_capturing import _CAN_RECORD_REGISTRY, _active_collector, capture_outputs

from qwen_gdn import kernels
from qwen_gdn.batch.inputs import (
    check_call,
    check_packed_call,
    check_size,
    default_positions,
    marking_positions,
    read_mask,
)
from qwen_gdn.batch.metadata import BatchMetadata, SequenceInfo, find_sequences, sequences_in_mask
from qwen_gdn.batch.transfer import fetch
from qwen_gdn.cache.pool import Layers
from qwen_gdn.cache.recompute import RecomputeCache
from qwen_gdn.cache.state import open_cache
from qwen_gdn.compat.hooks import is_watched
from qwen_gdn.generation.guards import Snapshot
from qwen_gdn.generation.runner import release_memory, run_graphed
from qwen_gdn.kernels.dispatch import check_torch
from qwen_gdn.layers.attention import has_flash, rotation
from qwen_gdn.modeling.registry import Upstream

# Transformers renamed this keyword, and the output field with it.
CACHE_KEYWORD = "cache" if "cache" in inspect.signature(create_causal_mask).parameters else "past_key_values"

PREFILL_CHUNK_TOKENS = 32768  # the most that pass through the layers at once, without gradients
_SHORTEST_CHUNK = 1024
_prompt_cache: ContextVar[Cache | None] = ContextVar("prompt_cache", default=None)


@contextlib.contextmanager
def reading_last_token(cache: Cache | None) -> Iterator[None]:
    """Inside, a forward that fills `cache`, a plain growing one, may return only its last hidden state."""
    previous = _prompt_cache.set(cache)
    try:
        yield
    finally:
        _prompt_cache.reset(previous)


class TextModel(Upstream):
    """Goes in front of a stock text model, and keeps its hidden states and other optional outputs."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Upstream does this in __init__, which a module that is given its class afterwards never runs.
        _CAN_RECORD_REGISTRY.update({str(cls): getattr(cls, "_can_record_outputs", None)})


class Backbone(TextModel):
    """Embedding, decoder layers and final norm."""

    output_class: Any = BaseModelOutputWithPast
    rotary_axes = 3  # time, height and width; 0 for plain [B, T] positions

    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | dict[str, Tensor | None] | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        cache: Cache | None = None,
        seq_idx: Tensor | None = None,
        cu_seq_lens_q: Tensor | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        config = self.config
        check_call(config, input_ids, inputs_embeds, kwargs)
        # They follow from cu_seq_lens_q.
        longest, *_ = [kwargs.pop(name, None) for name in ("max_length_q", "max_length_k", "cu_seq_lens_k")]
        if input_ids is not None:
            check_torch(input_ids.device)
        hidden = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        rows, width, _ = hidden.shape
        check_size(rows, width)

        cache = past_key_values if cache is None else cache
        recomputes = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
        if cache is not None:
            open_cache(cache, config)
        past = 0 if cache is None else cache.get_seq_length()
        given_mask = attention_mask
        if isinstance(attention_mask, Tensor) and attention_mask.ndim == 2:
            if isinstance(cache, StaticCache):
                attention_mask = attention_mask[:, : int(past) + width]  # it may span the whole allocation
            given_mask = attention_mask.cpu()  # one wait for the device serves both padding and packs

        real, ready_mask, padded = read_mask(given_mask, rows, width, past)
        marks = marking_positions(position_ids, width)
        if seq_idx is None and cu_seq_lens_q is None and width > 1 and isinstance(given_mask, Tensor) and past == 0:
            seq_idx = sequences_in_mask(given_mask, rows, width)
        if use_cache is None:  # a training step seldom wants one, and would pay for the final states
            use_cache = config.use_cache and not self.training
        if cu_seq_lens_q is not None and attention_mask is None and cache is None and not use_cache:
            output = self._run_as_marked(hidden, position_ids, cu_seq_lens_q, longest, kwargs)
            if output is not None:
                return self.output_class(last_hidden_state=output)
        sequences = None
        if real is not None or marks is not None or seq_idx is not None or cu_seq_lens_q is not None:
            sequences = find_sequences(hidden, real, marks, seq_idx, cu_seq_lens_q)
        if sequences is not None and sequences.packed:
            check_packed_call(cache, kwargs.get("output_attentions", config.output_attentions))
        elif use_cache and cache is None and not recomputes:
            cache = DynamicCache(config=config)
            open_cache(cache, config)

        padding: Any = attention_mask if padded else None
        if position_ids is None:
            position_ids = default_positions(hidden, past, sequences, padding)
        positions = self._rotary_positions(position_ids, width, attention_mask)
        if sequences is None and ready_mask is None and cache is not None and not _collects_outputs():
            output = run_graphed(self, hidden, positions, padding, cache)
            if output is None and padding is None:
                output = self._run_chunked_prefill(hidden, positions, cache)
            if output is not None:
                return self.output_class(last_hidden_state=output, **{CACHE_KEYWORD: cache})
        metadata, mask = self._plan_attention(hidden, cache, past, sequences, padding, ready_mask)
        if recomputes and cache is not None:
            with contextlib.closing(RecomputeCache(cache)) as repeatable:
                hidden = self.run_layers(
                    hidden, positions, mask, metadata._replace(cache=cast(Cache, repeatable)), **kwargs
                )
        else:
            hidden = self.run_layers(hidden, positions, mask, metadata, **kwargs)
        return self.output_class(last_hidden_state=hidden, **{CACHE_KEYWORD: cache})

    def run_layers(
        self, hidden: Tensor, positions: Tensor, mask: Any, metadata: BatchMetadata, **kwargs: Any
    ) -> Tensor:
        """The decoder layers and the final norm, at `positions` [B, T] or [3, B, T]. Never waits for the device.

        Padding goes round the layers, unless a hook, or a gradient of their outputs, may count on [B, T, ...].
        """
        if positions.ndim == 2 and self.rotary_axes:
            positions = positions.expand(self.rotary_axes, -1, -1)
        layers = list(itertools.islice(self.layers, self.config.num_hidden_layers))
        sequences, batch, (rows, width, _) = metadata.sequences, hidden, hidden.shape
        if positions.shape[-2] not in (1, rows):
            raise ValueError(f"position_ids has {positions.shape[-2]} rows, but the input has {rows}.")
        cos, sin = rotation(*self.rotary_emb(hidden, positions))
        real = None if sequences is None or not sequences.longest else sequences.real
        if torch.is_grad_enabled() and _collects_outputs() and "hidden_states" in _active_collector.get():
            real = None
        if sequences is not None and real is not None and not any(is_watched(layer, depth=2) for layer in layers):
            hidden, cos, sin = (sequences.gather(x.expand(rows, *x.shape[1:]))[None] for x in (hidden, cos, sin))
            metadata = metadata._replace(compacted=(rows, width))
        for layer in layers:
            if layer is layers[-1] and width > 1 and mask is None and self._needs_last_only(layers, metadata):
                metadata = metadata._replace(last_only=True)
            hidden = layer(hidden, position_embeddings=(cos, sin), attention_mask=mask, metadata=metadata, **kwargs)
        if sequences is not None and metadata.compacted is not None:
            hidden = sequences.restore(hidden, batch)
            _restore_collected(sequences, batch)
        return self.norm(hidden)

    def _needs_last_only(self, layers: list[Any], metadata: BatchMetadata) -> bool:
        """Whether nobody would see what the last layer and the final norm make of the earlier tokens."""
        if torch.compiler.is_compiling() or metadata.cache is None or metadata.cache is not _prompt_cache.get():
            return False
        if metadata.sequences is not None or _collects_outputs() or self.config._attn_implementation != "sdpa":
            return False
        return layers.count(layers[-1]) == 1 and not Snapshot([layers[-1], self.norm]).obstacle()

    def _run_as_marked(
        self, hidden: Tensor, position_ids: Tensor | None, offsets: Any, longest: Any, options: dict[str, Any]
    ) -> Tensor | None:
        """Queues the layers for a collator's pack before it waits to read the offsets, so the device never runs dry.

        None if the call is of another kind, or if `longest` turns out to be too small.
        """
        config, width = self.config, hidden.shape[1]
        if torch.compiler.is_compiling() or _collects_outputs() or position_ids is None or len(hidden) > 1:
            return None
        if not isinstance(offsets, Tensor) or offsets.device != hidden.device or offsets.ndim != 1 or len(offsets) < 3:
            return None
        if type(longest) is not int or longest < 1 or config.attention_dropout:
            return None
        if not has_flash(hidden.device, kernels.decoder.product_dtype(hidden), config.head_dim):
            return None
        fetched, harmless = fetch(offsets), offsets.clamp(0, width).cummax(0).values.int()
        metadata = BatchMetadata(None, SequenceInfo(harmless, (), min(longest, width), None, True), varlen=True)
        output = self.run_layers(hidden, self._rotary_positions(position_ids, width, None), None, metadata, **options)
        sequences = find_sequences(
            torch.empty(1, width, 0, device="cpu"), None, cu_seqlens=fetched() if fetched else offsets
        )
        return output if (width if sequences is None else sequences.longest) <= longest else None

    def _run_chunked_prefill(self, hidden: Tensor, positions: Tensor, cache: Cache) -> Tensor | None:
        """Bounds the activations of a long, unpadded prompt. None if it is short, or the call is of another kind."""
        rows, width, _ = hidden.shape
        size = max(PREFILL_CHUNK_TOKENS // rows, _SHORTEST_CHUNK)
        if width <= size or torch.is_grad_enabled() or self.config._attn_implementation != "sdpa":
            return None
        if Layers.of(cache) is None or any(is_watched(layer, depth=2) for layer in self.layers):
            return None
        output, last_only = None, not torch.compiler.is_compiling() and cache is _prompt_cache.get()
        for start in range(0, width, size):
            piece = hidden[:, start : start + size]
            metadata, mask = self._plan_attention(piece, cache, cache.get_seq_length(), None, None, None)
            piece = self.run_layers(piece, positions[..., start : start + size], mask, metadata)
            if last_only:
                output = piece[:, -1:].clone()
            else:
                output = piece.new_empty(hidden.shape) if output is None else output
                output[:, start : start + size] = piece
        return output

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        release_memory(self)  # a model that leaves its GPU takes its graphs along
        return super()._apply(*args, **kwargs)

    def _plan_attention(
        self,
        hidden: Tensor,
        cache: Cache | None,
        past: Any,
        sequences: SequenceInfo | None,
        padding: Any,
        ready_mask: Any,
    ) -> tuple[BatchMetadata, Any]:
        """The layout, and a mask for the attention layers if they cannot do without one."""
        if sequences is not None and sequences.packed:
            if isinstance(ready_mask, Tensor) and ready_mask.ndim == 4:
                return BatchMetadata(cache, sequences), sequences.confine(ready_mask, *hidden.shape[:2])
            return BatchMetadata(cache, sequences, varlen=True), None
        if ready_mask is not None:
            return BatchMetadata(cache, sequences), ready_mask
        preallocated = isinstance(cache, StaticCache) or getattr(cache, "is_compileable", False)
        if self.config._attn_implementation == "sdpa" and not preallocated:
            if past == 0:
                return BatchMetadata(cache, sequences, varlen=True), None
            if padding is None:
                return BatchMetadata(cache, sequences, continues=True), None
        mask = create_causal_mask(self.config, hidden, padding, **{CACHE_KEYWORD: cache})  # type: ignore[arg-type]
        return BatchMetadata(cache, sequences), mask

    def _rotary_positions(self, positions: Tensor, width: int, attention_mask: Any) -> Tensor:
        if positions.ndim == 3 and positions.shape[-1] == getattr(attention_mask, "shape", (width,))[-1]:
            positions = positions[..., -width:]  # the multimodal model numbers the cached tokens too
        if positions.ndim not in (2, 3) or positions.shape[-1] != width:
            raise ValueError(
                f"position_ids has shape {tuple(positions.shape)}, but the input has {width} tokens a row."
            )
        return positions[1:] if positions.ndim == 3 and positions.shape[0] == 4 else positions


class MoeBackbone(Backbone):
    """Its output has a place for the router's logits."""

    output_class = MoeModelOutputWithPast


def _collects_outputs() -> bool:
    """Whether the call asks for hidden states, attention weights or router logits."""
    return bool(_active_collector.get())


def _restore_collected(sequences: SequenceInfo, batch: Tensor) -> None:
    """Puts the padding back into the hidden states and router logits that Transformers has noted for the output."""
    collected = _active_collector.get() or {}
    if states := collected.get("hidden_states"):
        states[:] = [None if state is None else sequences.restore(state, batch) for state in states]
    if logits := collected.get("router_logits"):
        logits[:] = [sequences.scatter(layer, *batch.shape[:2]).flatten(0, 1) for layer in logits]
