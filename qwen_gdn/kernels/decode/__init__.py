"""Triton kernels for one token of a whole decoder layer. Not public, and importing this package imports Triton.

They write into buffers that the caller owns and allocate nothing, so that a CUDA graph of them holds no memory. Rows
whose `live` flag is off leave their states alone.
"""

from qwen_gdn.kernels.decode.attention import Rotary, attend, attention_scratch
from qwen_gdn.kernels.decode.gdn import advance
from qwen_gdn.kernels.decode.linear import Convolution, Norm, project, project_gated, project_onto
from qwen_gdn.kernels.decode.moe import Routing, contract, expand, route
from qwen_gdn.kernels.decode.norm import normalize
from qwen_gdn.kernels.decode.regroup import regroup

__all__ = [
    "Convolution",
    "Norm",
    "Rotary",
    "Routing",
    "advance",
    "attend",
    "attention_scratch",
    "contract",
    "expand",
    "normalize",
    "project",
    "project_gated",
    "project_onto",
    "regroup",
    "route",
]
