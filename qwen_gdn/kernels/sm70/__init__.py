"""The CUDA C backend, for V100 (SM70) and T4 (SM75). It also runs on every later NVIDIA GPU.

Besides the functions of `spec`, it exports the direct entry points that V100 serving code calls. Importing it compiles
nothing: NVRTC builds each file in `cuda/` on first use.
"""

from qwen_gdn.kernels.sm70.direct import (
    chunk_gated_delta_rule_fwd_sm70,
    chunk_gated_delta_rule_fwd_sm70_vlk_varlen,
    gdn_decode_mixed_qkv_ddtree_state_sm70,
    gdn_decode_mixed_qkv_global_state_sm70,
    resolve_column_groups_per_block_sm70,
)
from qwen_gdn.kernels.sm70.mixer import mixer_backward, mixer_forward, mixer_infer, mixer_step
from qwen_gdn.kernels.sm70.quantized import dequantize, quantized_linear
from qwen_gdn.kernels.sm70.recurrent import decode_pool, decode_tree, recurrent_rule
from qwen_gdn.kernels.sm70.rule import rule_backward, rule_forward, rule_infer
from qwen_gdn.kernels.sm70.runtime import tracing
from qwen_gdn.kernels.sm70.support import OPS, decline, is_volta_or_turing, wrong_torch

__all__ = [
    "OPS",
    "chunk_gated_delta_rule_fwd_sm70",
    "chunk_gated_delta_rule_fwd_sm70_vlk_varlen",
    "decline",
    "decode_pool",
    "decode_tree",
    "dequantize",
    "gdn_decode_mixed_qkv_ddtree_state_sm70",
    "gdn_decode_mixed_qkv_global_state_sm70",
    "is_volta_or_turing",
    "mixer_backward",
    "mixer_forward",
    "mixer_infer",
    "mixer_step",
    "quantized_linear",
    "recurrent_rule",
    "resolve_column_groups_per_block_sm70",
    "rule_backward",
    "rule_forward",
    "rule_infer",
    "tracing",
    "wrong_torch",
]
