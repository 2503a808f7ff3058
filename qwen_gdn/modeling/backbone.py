"""The text model's forward: it settles the cache, sequence boundaries and positions once, then runs one path."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, TypeGuard, cast

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, StaticCache
from transformers.masking_utils import create_causal_mask
from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast
from transformers.utils.output_capturing import capture_outputs

from qwen_gdn import kernels
from qwen_gdn.batch.inputs import (
    Mask,
    check_call,
    check_packed_call,
    check_size,
    default_positions,
    marking_positions,
    read_mask,
)
from qwen_gdn.batch.metadata import BatchMetadata, SequenceInfo, find_sequences, sequences_in_mask
from qwen_gdn.batch.shard import TokenShard
from qwen_gdn.batch.transfer import fetch
from qwen_gdn.cache.history import note_tokens
from qwen_gdn.cache.protocol import LayerCache
from qwen_gdn.cache.recompute import RecomputeCache
from qwen_gdn.cache.state import open_cache
from qwen_gdn.compat.modes import call_observer
from qwen_gdn.compat.module_tree import named_descendants, set_training
from qwen_gdn.compat.transformers import (
    CACHE_KEYWORD,
    attention_implementation,
    collected_outputs,
    register_recordable_outputs,
)
from qwen_gdn.distributed.context_parallel import ContextParallel
from qwen_gdn.distributed.deepspeed import refuse_ulysses
from qwen_gdn.generation.guards import Snapshot
from qwen_gdn.generation.paths import Choice, ForwardBatch, Path, choose_path, chunk_tokens, sees_shapes
from qwen_gdn.generation.runner import release_memory
from qwen_gdn.generation.speculative.acceptance import Acceptance
from qwen_gdn.generation.speculative.forwards import report_forward
from qwen_gdn.kernels.dispatch import check_torch
from qwen_gdn.layers.attention import has_flash, rotation
from qwen_gdn.layers.decoder import layer_call
from qwen_gdn.layers.quantized import refuse_full_finetuning
from qwen_gdn.layers.warm_up import compile_layers
from qwen_gdn.modeling.registry import Upstream
from qwen_gdn.training.graphs import make_way, run_graphed
from qwen_gdn.training.support import decoder_layers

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
        register_recordable_outputs(cls)


class Backbone(TextModel):
    """Embedding, decoder layers and final norm."""

    output_class: type[BaseModelOutputWithPast] = BaseModelOutputWithPast
    rotary_axes = 3  # time, height and width; 0 for plain [B, T] positions
    was_quantized = False  # whether our quantizer loaded it
    context_parallel: ContextParallel | None = None
    last_acceptance: Acceptance | None = None  # of the last call that drafted

    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Mask = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        cache: Cache | None = None,
        seq_idx: Tensor | None = None,
        cu_seq_lens_q: Tensor | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        check_call(self.config, input_ids, inputs_embeds, kwargs)
        refuse_ulysses(self.config)
        if self.training and self.was_quantized and torch.is_grad_enabled():
            refuse_full_finetuning(self)
        if not (self._trains or torch.compiler.is_compiling()):
            make_way()
        # They follow from cu_seq_lens_q.
        longest, *_ = [kwargs.pop(name, None) for name in ("max_length_q", "max_length_k", "cu_seq_lens_k")]
        if input_ids is not None:
            check_torch(input_ids.device)
        hidden = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        check_size(*hidden.shape[:2])
        cache = past_key_values if cache is None else cache
        parallel = self.context_parallel
        if parallel is not None and parallel.begin_forward(self.training, cache is not None or bool(use_cache)):
            batch = self._make_batch(hidden, attention_mask, position_ids, None, False, seq_idx, cu_seq_lens_q, kwargs)
            return self.output_class(last_hidden_state=self._run_shared(batch, parallel, input_ids, kwargs))
        if use_cache is None:  # a training step seldom wants one, and would pay for the final states
            use_cache = self.config.use_cache and not self.training

        plain = attention_mask is None and cache is None and not use_cache and position_ids is not None
        if plain and self._may_read_offsets_later(cu_seq_lens_q, hidden, longest):
            # The layers are queued before the host waits for a collator's offsets, so the device never runs dry.
            width, fetched = hidden.shape[1], fetch(cu_seq_lens_q)
            harmless = cu_seq_lens_q.clamp(0, width).cummax(0).values.int()
            claimed = SequenceInfo(harmless, (), min(longest, width), None, True)
            positions = self._rotary_positions(cast(Tensor, position_ids), width, None)
            output = self._run(ForwardBatch(hidden, positions, sequences=claimed), kwargs)
            offsets = fetched() if fetched else cu_seq_lens_q
            found = find_sequences(torch.empty(1, width, 0, device="cpu"), None, cu_seqlens=offsets)
            if (width if found is None else found.longest) <= longest:
                return self.output_class(last_hidden_state=output)

        batch = self._make_batch(hidden, attention_mask, position_ids, cache, use_cache, seq_idx, cu_seq_lens_q, kwargs)
        output = self._run(batch, kwargs)
        if not torch.compiler.is_compiling():
            report_forward(batch.cache, hidden, batch.positions, output)
        grows = isinstance(batch.cache, DynamicCache) and batch.ready_mask is None
        if input_ids is not None and grows and not call_observer(device=hidden.device):
            note_tokens(batch.cache, input_ids, int(batch.past), batch.padding)
        return self.output_class(last_hidden_state=output, **{CACHE_KEYWORD: batch.cache})  # type: ignore[arg-type]

    def _may_read_offsets_later(self, offsets: object, hidden: Tensor, longest: object) -> TypeGuard[Tensor]:
        """Whether the layers need nothing of a packed batch but its offsets on the device and its longest length."""
        if not isinstance(offsets, Tensor) or offsets.device != hidden.device or offsets.ndim != 1 or len(offsets) < 3:
            return False
        if torch.compiler.is_compiling() or collected_outputs() or len(hidden) > 1:
            return False
        if type(longest) is not int or longest < 1 or self.config.attention_dropout:
            return False
        return has_flash(hidden.device, kernels.decoder.matmul_dtype(hidden), self.config.head_dim)

    @property
    def _recomputes(self) -> bool:
        return self.gradient_checkpointing and self.training and torch.is_grad_enabled()

    def _make_batch(
        self,
        hidden: Tensor,
        mask: Mask,
        position_ids: Tensor | None,
        cache: Cache | None,
        use_cache: bool,
        seq_idx: Tensor | None,
        cu_seqlens: Tensor | None,
        options: dict[str, Any],
    ) -> ForwardBatch:
        config, (rows, width, _) = self.config, hidden.shape
        if cache is not None:
            open_cache(cache, config)
        past, host_mask = 0 if cache is None else cache.get_seq_length(), mask
        if isinstance(mask, Tensor) and mask.ndim == 2:
            if isinstance(cache, StaticCache):
                mask = mask[:, : int(past) + width]  # it may span the whole allocation
            host_mask = mask.cpu()  # one wait for the device serves both padding and packing

        real, ready_mask, padded = read_mask(host_mask, rows, width, past)
        marks = marking_positions(position_ids, width)
        if seq_idx is None and cu_seqlens is None and width > 1 and isinstance(host_mask, Tensor) and past == 0:
            seq_idx = sequences_in_mask(host_mask, rows, width)
        sequences = None
        if real is not None or marks is not None or seq_idx is not None or cu_seqlens is not None:
            sequences = find_sequences(hidden, real, marks, seq_idx, cu_seqlens)
        if sequences is not None and sequences.packed:
            check_packed_call(cache, options.get("output_attentions", config.output_attentions))
        elif use_cache and cache is None and not self._recomputes:
            cache = DynamicCache(config=config)
            open_cache(cache, config)

        padding = mask if padded and isinstance(mask, Tensor) else None
        if position_ids is None:
            position_ids = default_positions(hidden, past, sequences, padding)
        positions = self._rotary_positions(position_ids, width, mask)
        return ForwardBatch(hidden, positions, cache, past, sequences, padding, ready_mask)

    def _run(self, batch: ForwardBatch, options: dict[str, Any]) -> Tensor:
        """The last hidden states, by the path that `choose_path` names."""
        choice, (hidden, positions, cache, past, sequences, padding, _) = choose_path(self, batch), batch
        if (
            cache is not None
            and not torch.compiler.is_compiling()
            and hidden.shape[1] == 1
            and not self._trains
            and past
        ):
            warn_of_slow_decode(choice, hidden.device)
        if choice.runner is not None and cache is not None:
            if choice.path is Path.DECODE_GRAPH:
                return choice.runner.decode(self, hidden, positions, padding, cache)
            last_only = cache is _prompt_cache.get() and len(hidden) == 1 and sequences is None
            return choice.runner.prefill(self, hidden, positions, sequences, cache, last_only)
        if choice.path is Path.CHUNKED_PREFILL:
            return self._run_chunked_prefill(batch)
        metadata, mask = self._plan_attention(batch)
        if cache is None or not self._recomputes:
            return self.run_layers(hidden, positions, mask, metadata, **options)
        with contextlib.closing(RecomputeCache(cache)) as recomputing:
            return self.run_layers(hidden, positions, mask, metadata._replace(cache=recomputing), **options)

    def _run_shared(
        self, batch: ForwardBatch, parallel: ContextParallel, input_ids: Tensor | None, options: dict[str, object]
    ) -> Tensor:
        """The last hidden states of the whole batch, of which this rank computes a part."""
        if batch.ready_mask is not None or options.get("output_attentions", self.config.output_attentions):
            raise ValueError(
                "Under context parallelism no T x T attention mask or weights exist. Pass a 2-D attention_mask, "
                "position_ids or cu_seq_lens_q, and leave output_attentions off."
            )
        shard = parallel.shard(input_ids, batch.hidden, batch.sequences)
        metadata = BatchMetadata(None, batch.sequences, varlen=True, shard=shard)
        return self.run_layers(batch.hidden, batch.positions, None, metadata, **options)

    @property
    def _trains(self) -> bool:
        return self.training and torch.is_grad_enabled()

    def run_layers(
        self, hidden: Tensor, positions: Tensor, mask: Tensor | None, metadata: BatchMetadata, **kwargs: Any
    ) -> Tensor:
        """The decoder layers and the final norm, at `positions` [B, T] or [3, B, T]. Never waits for the device.

        Padding is removed before the layers, unless a hook, or a gradient of their outputs, may count on [B, T, ...].
        """
        if positions.ndim == 2 and self.rotary_axes:
            positions = positions.expand(self.rotary_axes, -1, -1)
        layers = decoder_layers(self)
        sequences, batch, (rows, width, _) = metadata.sequences, hidden, hidden.shape
        if positions.shape[-2] not in (1, rows):
            raise ValueError(f"position_ids has {positions.shape[-2]} rows, but the input has {rows}.")
        cos, sin = rotation(*self.rotary_emb(hidden, positions))
        compile_layers(self, hidden, cos, self._trains)
        real = None if sequences is None or not sequences.longest else sequences.real
        if torch.is_grad_enabled() and "hidden_states" in collected_outputs():
            real = None
        if (shard := metadata.shard) is not None:
            hidden, cos, sin = (shard.take(x.expand(rows, *x.shape[1:])) for x in (hidden, cos, sin))
            metadata = metadata._replace(compacted=(rows, width))
        elif sequences is not None and real is not None and not sees_shapes(self):
            hidden, cos, sin = (sequences.gather(x.expand(rows, *x.shape[1:]))[None] for x in (hidden, cos, sin))
            metadata = metadata._replace(compacted=(rows, width))
        graphed = None
        if self._trains and not torch.compiler.is_compiling():
            graphed = run_graphed(self, hidden, cos, sin, mask, metadata)
        hidden = hidden if graphed is None else graphed
        last_only, metadata = metadata.last_only, metadata._replace(last_only=False)
        for count, layer in enumerate(layers if graphed is None else (), 1):
            if count == len(layers) and width > 1 and mask is None:
                metadata = metadata._replace(last_only=last_only or self._needs_last_only(layer, metadata))
            call = layer_call(layer)
            hidden = call(hidden, position_embeddings=(cos, sin), attention_mask=mask, metadata=metadata, **kwargs)
        if last_only and hidden.shape[1] > 1:  # a stock layer returns every token
            hidden = metadata.last_tokens(hidden)
        if shard is not None:
            return _gather_outputs(self.norm(hidden), shard, sequences, batch)
        if sequences is not None and metadata.compacted is not None:
            hidden = sequences.restore(hidden, batch)
            _restore_collected(sequences, batch)
        return self.norm(hidden)

    def _needs_last_only(self, layer: nn.Module, metadata: BatchMetadata) -> bool:
        """Whether nobody would see what the last layer and the final norm make of the earlier tokens."""
        if torch.compiler.is_compiling() or metadata.cache is None or metadata.cache is not _prompt_cache.get():
            return False
        if metadata.sequences is not None or collected_outputs() or attention_implementation(self.config) != "sdpa":
            return False
        return not Snapshot([layer, self.norm]).fallback()

    def _run_chunked_prefill(self, batch: ForwardBatch) -> Tensor:
        """Bounds the activations of long, unpadded prompts."""
        hidden, cache, size = batch.hidden, cast(Cache, batch.cache), chunk_tokens(len(batch.hidden))
        last_only = not torch.compiler.is_compiling() and cache is _prompt_cache.get()
        output = hidden.new_empty((len(hidden), 1, hidden.shape[2]) if last_only else hidden.shape)
        for start in range(0, hidden.shape[1], size):
            part = slice(start, start + size)
            chunk = ForwardBatch(hidden[:, part], batch.positions[..., part], cache, cache.get_seq_length())
            metadata, mask = self._plan_attention(chunk)
            states = self.run_layers(chunk.hidden, chunk.positions, mask, metadata)
            if last_only:
                output.copy_(states[:, -1:])
            else:
                output[:, part] = states
        return output

    def train(self, mode: bool = True) -> "Backbone":
        if mode is not self.training:
            return super().train(mode)
        set_training(self.children(), mode)
        return self

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        if torch.compiler.is_compiling():
            return super().named_modules(memo, prefix, remove_duplicate)
        return named_descendants(self, set() if memo is None else memo, prefix, remove_duplicate)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        release_memory(self)  # a model that leaves its GPU takes its graphs along
        return super()._apply(*args, **kwargs)

    def _plan_attention(self, batch: ForwardBatch) -> tuple[BatchMetadata, Tensor | None]:
        """The layers' metadata, and a mask for the attention layers if they cannot do without one."""
        hidden, _, cache, past, sequences, padding, ready_mask = batch
        layers = cast("LayerCache | None", cache)
        if sequences is not None and sequences.packed:
            if isinstance(ready_mask, Tensor) and ready_mask.ndim == 4:
                return BatchMetadata(layers, sequences), sequences.confine(ready_mask, *hidden.shape[:2])
            return BatchMetadata(layers, sequences, varlen=True), None
        if ready_mask is not None:
            return BatchMetadata(layers, sequences), ready_mask
        preallocated = isinstance(cache, StaticCache) or getattr(cache, "is_compileable", False)
        if attention_implementation(self.config) == "sdpa" and not preallocated:
            if past == 0:
                return BatchMetadata(layers, sequences, varlen=True), None
            if padding is None:
                return BatchMetadata(layers, sequences, continues=True), None
        mask = create_causal_mask(self.config, hidden, padding, **{CACHE_KEYWORD: cache})  # type: ignore[arg-type]
        return BatchMetadata(layers, sequences), cast("Tensor | None", mask)

    def _rotary_positions(self, positions: Tensor, width: int, attention_mask: Mask) -> Tensor:
        if positions.ndim == 3 and positions.shape[-1] == getattr(attention_mask, "shape", (width,))[-1]:
            positions = positions[..., -width:]  # the multimodal model numbers the cached tokens too
        if positions.ndim not in (2, 3) or positions.shape[-1] != width:
            raise ValueError(
                f"position_ids has shape {tuple(positions.shape)}, but the input has {width} tokens a row."
            )
        return positions[1:] if positions.ndim == 3 and positions.shape[0] == 4 else positions


class MoeBackbone(Backbone):
    """Its output has a place for the router's logits."""

    output_class = MoeModelOutputWithPast  # type: ignore[assignment]


def warn_of_slow_decode(choice: Choice, device: torch.device) -> None:
    if choice.fallback is not None and device.type == "cuda":
        how = "runs layer by layer, without a CUDA graph" if choice.runner is None else "cannot use the fused kernels"
        choice.fallback.warn_once(f"Decoding {how}")


def _gather_outputs(hidden: Tensor, shard: TokenShard, sequences: SequenceInfo | None, batch: Tensor) -> Tensor:
    """`hidden` in the shape of `batch`, from all ranks. The outputs that Transformers has noted are gathered too."""

    def whole(own: Tensor) -> Tensor:
        return shard.gather(own) if sequences is None else sequences.restore(shard.gather(own), batch)

    collected = collected_outputs()
    if states := collected.get("hidden_states"):
        states[:] = [None if state is None else whole(state) for state in states]
    if logits := collected.get("router_logits"):
        logits[:] = [whole(layer[None]).flatten(0, 1) for layer in logits if layer is not None]
    return whole(hidden)


def _restore_collected(sequences: SequenceInfo, batch: Tensor) -> None:
    """Puts the padding back into the hidden states and router logits that Transformers has noted for the output."""
    collected = collected_outputs()
    if states := collected.get("hidden_states"):
        states[:] = [None if state is None else sequences.restore(state, batch) for state in states]
    if logits := collected.get("router_logits"):
        logits[:] = [sequences.scatter(layer, *batch.shape[:2]).flatten(0, 1) for layer in logits if layer is not None]
