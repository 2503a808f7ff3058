"""The reference backend: plain PyTorch, for any device, float dtype and head size.

Its arithmetic is fp64 for fp64 inputs and fp32 otherwise. It reads `cu_seqlens` on the host.
"""

from qwen_gdn.kernels.reference.chunked import chunk_rule
from qwen_gdn.kernels.reference.decoder import add_norm, gated, norm_rotate, weighted_swiglu
from qwen_gdn.kernels.reference.layer import mixer
from qwen_gdn.kernels.reference.loss import softmax_loss
from qwen_gdn.kernels.reference.quantized import dequantize
from qwen_gdn.kernels.reference.recurrent import decode_pool, decode_tree, recurrent_rule
from qwen_gdn.kernels.reference.rowwise import chunk_cumsum, group_reduce, norm
from qwen_gdn.kernels.spec import OpSignature

__all__ = [
    "add_norm",
    "chunk_cumsum",
    "chunk_rule",
    "decline",
    "decode_pool",
    "decode_tree",
    "dequantize",
    "gated",
    "group_reduce",
    "mixer",
    "norm",
    "norm_rotate",
    "recurrent_rule",
    "softmax_loss",
    "weighted_swiglu",
]


def decline(signature: OpSignature) -> str | None:
    """The reference runs every call."""
    return None
