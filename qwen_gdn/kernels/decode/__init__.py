"""Triton kernels for one decode step of a whole decoder layer. Not public, and importing this package imports Triton.

They write into buffers that the caller owns and allocate nothing, so a CUDA graph of them holds no memory of its own.
"""

from qwen_gdn.kernels.decode.attention import Rotary, attend, attention_scratch
from qwen_gdn.kernels.decode.gdn import advance
from qwen_gdn.kernels.decode.linear import Convolution, project, project_gated, project_onto
from qwen_gdn.kernels.decode.moe import Routing, contract, expand, route
from qwen_gdn.kernels.decode.moe_grouped import Groups, combine, contract_grouped, expand_grouped, group
from qwen_gdn.kernels.decode.norm import Norm, normalize
from qwen_gdn.kernels.decode.regroup import regroup

__all__ = [
    "Convolution",
    "Groups",
    "Norm",
    "Rotary",
    "Routing",
    "advance",
    "attend",
    "attention_scratch",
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
]
