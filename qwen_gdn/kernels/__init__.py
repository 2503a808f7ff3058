"""The Gated DeltaNet ops. Each runs on every device; importing them loads no kernel compiler."""

from qwen_gdn.kernels.ops import decoder as decoder  # for qwen_gdn.layers; not public
from qwen_gdn.kernels.ops import experts as experts  # likewise
from qwen_gdn.kernels.ops import quantized as quantized  # likewise
from qwen_gdn.kernels.ops.cumsum import chunk_local_cumsum
from qwen_gdn.kernels.ops.decode_pool import gdn_decode_pool
from qwen_gdn.kernels.ops.decode_tree import gdn_decode_tree
from qwen_gdn.kernels.ops.group_reduce import group_reduce_vector
from qwen_gdn.kernels.ops.loss import fused_linear_cross_entropy
from qwen_gdn.kernels.ops.mixer import gated_delta_mixer
from qwen_gdn.kernels.ops.norm import norm, norm_add
from qwen_gdn.kernels.ops.rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_local_cumsum",
    "fused_linear_cross_entropy",
    "fused_recurrent_gated_delta_rule",
    "gated_delta_mixer",
    "gdn_decode_pool",
    "gdn_decode_tree",
    "group_reduce_vector",
    "norm",
    "norm_add",
]
