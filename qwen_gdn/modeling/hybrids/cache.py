"""Our state layers in the cache of a model that may keep more in them than the mixer's two states."""

from collections.abc import Callable
from typing import cast

from torch import Tensor
from transformers import Cache, PreTrainedConfig

from qwen_gdn.cache.state import StateLayer, open_cache


class SharedStateLayer(StateLayer):
    """Also holds the windows of Qwen4's per-layer embedding, which stock code reads and writes."""

    def _windows(self) -> dict[int, Tensor]:
        filled = [slot for slot, has_state in self.has_previous_state.items() if slot and has_state]
        return {slot: window for slot in filled if (window := self.conv_states[slot]) is not None}

    def crop(self, tokens_to_remove: int) -> None:
        super().crop(tokens_to_remove)
        if self.record_past:  # a window has then grown by every token since the last crop
            for slot, window in self._windows().items():
                size = cast(int, self.conv_kernel_size[slot])
                kept = window[..., : window.shape[-1] + int(tokens_to_remove)]
                self.conv_states[slot] = kept[..., -size:]

    def reset(self) -> None:
        super().reset()
        if not self.in_place:  # the next batch may have another size
            for slot in self.conv_states:
                self.conv_states[slot], self.is_conv_states_initialized[slot] = None, False

    def _change_rows(self, change: Callable[[Tensor], Tensor]) -> None:
        super()._change_rows(change)
        for slot, window in self._windows().items():
            self.conv_states[slot] = window.copy_(change(window)) if self.in_place else change(window)


def open_shared_cache(cache: Cache, config: PreTrainedConfig) -> None:
    """As `open_cache`, for any of these models."""
    if not any(type(layer) is SharedStateLayer for layer in getattr(cache, "layers", ())):
        open_cache(cache, config)
        share(cache)


def share(cache: Cache) -> None:
    """Make the state layers of `cache` that have further state slots handle those too."""
    for layer in cache.layers:
        if type(layer) is StateLayer and layer.number_of_states > 1:
            layer.__class__ = SharedStateLayer
