"""Triton kernels for one token of a whole decoder layer. Not public, and importing this package imports Triton.

They write into buffers that the caller owns and allocate nothing, so that a CUDA graph of them holds no memory. Rows
whose `live` flag is off leave their states alone.
"""

from qwen_gdn.kernels.step.attention import Rotary, attend, attention_scratch
from qwen_gdn.kernels.step.experts import Routing, contract, expand, route
from qwen_gdn.kernels.step.normalise import normalise
from qwen_gdn.kernels.step.project import Convolution, Norm, project, project_gated, project_onto
from qwen_gdn.kernels.step.regroup import regroup
from qwen_gdn.kernels.step.state import advance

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
    "normalise",
    "project",
    "project_gated",
    "project_onto",
    "regroup",
    "route",
]
