"""What the stock `generate` needs from a model with a head in order to be exact and to avoid stalls."""

from typing import Any

from torch import Tensor
from transformers.masking_utils import create_masks_for_generate

from qwen_gdn.modeling.backbone import CACHE_KEYWORD
from qwen_gdn.modeling.cache import StateLayer
from qwen_gdn.modeling.swap import Mixin


class Generating(Mixin):
    """Overrides of `GenerationMixin`."""

    _is_stateful = False  # our cache can give back rejected draft tokens

    def _prefill(self, input_ids: Tensor, generation_config: Any, model_kwargs: dict, *args: Any, **kwargs: Any) -> Any:
        outputs = super()._prefill(input_ids, generation_config, model_kwargs, *args, **kwargs)
        mask = model_kwargs.get("attention_mask")
        # Every step would read a mask of ones on the host, only to find no padding. A static cache's masks are made
        # outside the compiled step, and only from a mask.
        compiled = getattr(model_kwargs.get(CACHE_KEYWORD), "is_compileable", False)
        if isinstance(mask, Tensor) and mask.ndim == 2 and not compiled and mask.all():
            model_kwargs["attention_mask"] = None
        return outputs

    def _assisted_decoding(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super()._assisted_decoding(*args, **kwargs)
        finally:  # a cache that went on recording would keep a state for every later step
            for layer in getattr(kwargs.get(CACHE_KEYWORD), "layers", ()):
                if isinstance(layer, StateLayer):
                    layer.stop_recording()

    @staticmethod
    def create_masks_for_generate(**kwargs: Any) -> Any:
        """Upstream takes a single token for a real one, but a prompt that is fed in pieces may have padding there."""
        masks, padding = create_masks_for_generate(**kwargs), kwargs["attention_mask"]
        if padding is not None and kwargs["inputs_embeds"].shape[1] == 1 and not padding[:, -1].all():
            masks["linear_attention"] = padding[:, -1:]
        return masks
