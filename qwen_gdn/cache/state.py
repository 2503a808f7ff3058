"""The cache: any Transformers cache, with `StateLayer` in the places of its Gated DeltaNet layers.

The stock layer copies states in place, which breaks backward through a cache, and cannot repeat or select rows.
`StateLayer` keeps the stock attributes, so a stock model can continue from our cache and we from its.
"""

from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedConfig, StaticCache
from transformers.cache_utils import LinearAttentionLayer

from qwen_gdn.cache.protocol import MaybeStates, Replay

# Later versions of Transformers read the cache's length from a counter in these layers.
_COUNTS_TOKENS = hasattr(LinearAttentionLayer, "increase_count")


class Call(NamedTuple):
    """One recorded forward. A state cannot be rewound, so it is rebuilt from the one before."""

    tokens: int
    before: MaybeStates
    replay: Replay


class StateLayer(LinearAttentionLayer):
    """The convolution and recurrent states of one layer."""

    is_croppable = True
    in_place = False  # a static cache promises fixed addresses to CUDA graphs
    journal: tuple[Call, ...] = ()
    token_ids: Tensor | None = None  # [N, T]: the first tokens of the cache, where `history.py` knows them

    def read(self) -> MaybeStates:
        """The states that the next token starts from."""
        states = (self.conv_states[0], self.recurrent_states[0]) if self.has_previous_state[0] else (None, None)
        return cast("MaybeStates", states)

    def record(self, tokens: int, replay: Replay) -> None:
        """Make the coming `write` one that `crop` can undo."""
        before = self.read()
        if self.in_place and before[0] is not None:
            before = before[0].clone(), before[1].clone()
        self.journal += (Call(tokens, before, replay),)

    def write(self, states: MaybeStates, tokens: int) -> None:
        """Store the states after `tokens` more columns of the batch, padding included."""
        conv, state = states
        self.has_previous_state[0] = state is not None
        if conv is not None and state is not None and self.in_place:
            if not self.is_recurrent_states_initialized[0]:
                self.lazy_initialization(conv_states=conv, recurrent_states=state)
            self.conv_states[0].copy_(conv)  # type: ignore[union-attr]
            self.recurrent_states[0].copy_(state)  # type: ignore[union-attr]
        elif conv is not None and state is not None:
            self.conv_states[0], self.recurrent_states[0] = conv, state
            if not self.is_recurrent_states_initialized[0]:
                self.is_conv_states_initialized[0] = self.is_recurrent_states_initialized[0] = True
                self.dtype, self.device, self.conv_kernel_size[0] = conv.dtype, conv.device, conv.shape[-1]  # type: ignore[assignment]
        if _COUNTS_TOKENS and tokens:
            self.cumulative_length_linear.add_(tokens)

    def get_seq_length(self) -> int | Tensor:  # type: ignore[override]
        return self.cumulative_length_linear if self.in_place else int(self.cumulative_length_linear)

    def crop(self, tokens_to_remove: int) -> None:
        """Forget the last `-tokens_to_remove` tokens, and keep the rest for good."""
        count = left = -int(tokens_to_remove)
        recorded = sum(call.tokens for call in self.journal)
        if not 0 <= count <= recorded:
            raise RuntimeError(
                f"Cannot crop({tokens_to_remove}): a recurrent state can only give back recorded tokens, and there "
                f"are {recorded}. Call cache.activate_past_recording() before the forward, then cache.crop(-n)."
            )
        for call in reversed(self.journal if count else ()):
            if left <= call.tokens:
                self.write(call.before if left == call.tokens else call.replay(call.before, call.tokens - left), -count)
                break
            left -= call.tokens
        self.journal = ()
        if count and self.token_ids is not None:  # it may already end before the tokens that were dropped
            self.token_ids = self.token_ids[:, : max(self.token_ids.shape[1] - count, 0)]

    def stop_recording(self) -> None:
        self.record_past, self.journal = False, ()

    def reset(self) -> None:
        self.journal, self.token_ids = (), None
        if not self.in_place:  # the next batch may have another size, and the caller may still hold these tensors
            self.conv_states[0] = self.recurrent_states[0] = None
            self.is_conv_states_initialized[0] = self.is_recurrent_states_initialized[0] = False
        super().reset()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._change_rows(lambda states: states.index_select(0, beam_idx.to(states.device)))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change_rows(lambda states: states.repeat_interleave(repeats, dim=0))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._change_rows(lambda states: states[indices, ...])

    def _change_rows(self, change: Callable[[Tensor], Tensor]) -> None:
        conv, state = self.read()
        self.journal = ()
        if conv is not None and state is not None:
            self.write((change(conv), change(state)), 0)
        if self.token_ids is not None:
            self.token_ids = change(self.token_ids.to(self.device))


def check_rows(states: MaybeStates, rows: int) -> None:
    """Refuse the states of a batch of another size."""
    if states[1] is not None and len(states[1]) != rows:
        raise ValueError(
            f"The cache holds {len(states[1])} rows, but the input has {rows}. Pass a new cache, or fit this "
            f"one with batch_repeat_interleave or batch_select_indices."
        )


def open_cache(cache: Cache, config: PreTrainedConfig) -> None:
    """Make `cache` ready for the model of `config`, in place. Whatever it holds is kept."""
    layers, first = getattr(cache, "layers", ()), config.layer_types.index("linear_attention")
    if len(layers) > first and type(layers[first]) is StateLayer:
        return
    if isinstance(cache, DynamicCache) and not layers:
        layers = cache.layers = DynamicCache(config=config).layers
        cache.layer_class_to_replicate = None
    wanted = [kind == "linear_attention" for kind in config.layer_types[: config.num_hidden_layers]]
    if [type(layer) is LinearAttentionLayer for layer in layers[: len(wanted)]] != wanted:
        raise ValueError(
            f"The cache, a {type(cache).__name__}, does not have this model's layers. Pass one that this model "
            f"returned, or a new DynamicCache(config=model.config)."
        )
    adopt(cache)


@torch.compiler.disable
def adopt(cache: Cache) -> None:
    """Turn the stock state layers of `cache` into ours."""
    for layer in cache.layers:
        if type(layer) is LinearAttentionLayer:
            layer.__class__ = StateLayer
            layer.in_place = isinstance(cache, StaticCache)  # type: ignore[attr-defined]
            if _COUNTS_TOKENS and not isinstance(cache, StaticCache):  # on the host, reading it stalls nothing
                layer.cumulative_length_linear = layer.cumulative_length_linear.cpu()
