"""`device_map="auto"` puts a model on one GPU when it fits. Transformers would split even the smallest over all."""

import os

import torch
from transformers import PreTrainedModel
from transformers.integrations import accelerate
from transformers.quantizers import HfQuantizer

# What a GPU must have left beside the weights: a share for activations and workspaces, as Accelerate leaves on a
# machine with one GPU, and the KV cache of this many tokens.
_ACTIVATION_SHARE = 0.1
_CACHED_TOKENS = 32_768


def gpu_that_fits(model: PreTrainedModel, dtype: torch.dtype, quantizer: HfQuantizer | None) -> int | None:
    """A GPU with room for `model`, which may still be on the meta device. This process's own GPU is tried first."""
    needed = accelerate.compute_module_sizes(model, quantizer)[0][""] + _kv_cache_bytes(model, dtype)
    free = accelerate.get_max_memory()
    roomy = [gpu for gpu in free if isinstance(gpu, int) and needed <= (1 - _ACTIVATION_SHARE) * free[gpu]]
    own = int(os.environ.get("LOCAL_RANK", 0))
    return own if own in roomy else min(roomy, default=None)


def _kv_cache_bytes(model: PreTrainedModel, dtype: torch.dtype) -> int:
    config = model.config.get_text_config()
    per_token = config.layer_types.count("full_attention") * 2 * config.num_key_value_heads * config.head_dim
    return per_token * dtype.itemsize * min(_CACHED_TOKENS, config.max_position_embeddings)
