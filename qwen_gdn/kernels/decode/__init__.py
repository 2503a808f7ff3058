"""Triton kernels for the decode step, and the engine's prefill attention, sampler and checksums. It imports Triton.

They are not public. Those of the step write into the caller's buffers, so their CUDA graph holds no memory of its own.
"""

from qwen_gdn.kernels.decode.attention import Rotary, attend, attention_scratch
from qwen_gdn.kernels.decode.checksum import checksums, spans_of
from qwen_gdn.kernels.decode.gdn import advance
from qwen_gdn.kernels.decode.linear import Convolution, project, project_gated, project_onto
from qwen_gdn.kernels.decode.moe import Routing, contract, expand, route
from qwen_gdn.kernels.decode.moe_grouped import Groups, combine, contract_grouped, expand_grouped, group
from qwen_gdn.kernels.decode.norm import Norm, normalize
from qwen_gdn.kernels.decode.prefill_attention import attend_chunks
from qwen_gdn.kernels.decode.regroup import regroup
from qwen_gdn.kernels.decode.sampling import sample
from qwen_gdn.kernels.decode.split_k import SplitScratch, split_scratch

__all__ = [
    "Convolution",
    "Groups",
    "Norm",
    "Rotary",
    "Routing",
    "SplitScratch",
    "advance",
    "attend",
    "attend_chunks",
    "attention_scratch",
    "checksums",
    "combine",
    "contract",
    "contract_grouped",
    "expand",
    "expand_grouped",
    "group",
    "normalize",
    "project",
    "project_gated",
    "project_onto",
    "regroup",
    "route",
    "sample",
    "spans_of",
    "split_scratch",
]
