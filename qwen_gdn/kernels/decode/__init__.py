"""Triton kernels for the decode step, and the engine's prefill attention, sampler and checksums. It imports Triton.

They are not public. Those of the step write into the caller's buffers, so their CUDA graph holds no memory of its own.
"""

from qwen_gdn.kernels.decode.argmax import argmax
from qwen_gdn.kernels.decode.attention import Rotary, attend, attention_scratch
from qwen_gdn.kernels.decode.checksum import checksums, spans_of
from qwen_gdn.kernels.decode.commit import commit
from qwen_gdn.kernels.decode.gdn import advance
from qwen_gdn.kernels.decode.linear import Convolution, project, project_gated, project_onto
from qwen_gdn.kernels.decode.lookup import look_up
from qwen_gdn.kernels.decode.moe import Routing, contract, expand, route
from qwen_gdn.kernels.decode.moe_grouped import Groups, combine, contract_grouped, expand_grouped, group
from qwen_gdn.kernels.decode.mtp import Embeddings, join, project_chosen
from qwen_gdn.kernels.decode.norm import Norm, normalize
from qwen_gdn.kernels.decode.prefill_attention import attend_chunks
from qwen_gdn.kernels.decode.regroup import regroup
from qwen_gdn.kernels.decode.rounds import RoundInputs, accept, begin_round
from qwen_gdn.kernels.decode.sampling import sample, sample_after_drafts, sample_draft
from qwen_gdn.kernels.decode.split_k import SplitScratch, split_scratch
from qwen_gdn.kernels.decode.verify_attention import append, attend_tokens
from qwen_gdn.kernels.decode.verify_conv import convolve_tokens
from qwen_gdn.kernels.decode.verify_gdn import verify
from qwen_gdn.kernels.triton.runtime import compiling_ahead, is_tracing

__all__ = [
    "Convolution",
    "Embeddings",
    "Groups",
    "Norm",
    "Rotary",
    "RoundInputs",
    "Routing",
    "SplitScratch",
    "accept",
    "advance",
    "append",
    "argmax",
    "attend",
    "attend_chunks",
    "attend_tokens",
    "attention_scratch",
    "begin_round",
    "checksums",
    "combine",
    "commit",
    "compiling_ahead",
    "contract",
    "contract_grouped",
    "convolve_tokens",
    "expand",
    "expand_grouped",
    "group",
    "is_tracing",
    "join",
    "look_up",
    "normalize",
    "project",
    "project_chosen",
    "project_gated",
    "project_onto",
    "regroup",
    "route",
    "sample",
    "sample_after_drafts",
    "sample_draft",
    "spans_of",
    "split_scratch",
    "verify",
]
