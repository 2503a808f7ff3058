"""The persistent decode kernel, for up to eight rows of a small bf16 model on Hopper. It is CUDA C, and not public.

Each matrix of such a model takes less time to read than a kernel takes to start and end, so one launch runs all the
layers between two attention calls. Its loader keeps streaming weights while the phases wait for each other.
"""

from qwen_gdn.kernels.persistent.build import Sizes, why_not
from qwen_gdn.kernels.persistent.program import MOST_ROWS, Exchange, Program

__all__ = ["MOST_ROWS", "Exchange", "Program", "Sizes", "why_not"]
