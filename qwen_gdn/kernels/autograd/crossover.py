"""Chooses between TileLang and Triton by length, for calls that ask for neither.

A short sequence with few heads fills the GPU only if it is split, and TileLang's splits have a fixed cost. The limits
below are where the two backends measure alike on an H200. Under torch.compile the choice never depends on a length.
"""

import torch

from qwen_gdn import env
from qwen_gdn.kernels.autograd.warm_up import MOST_TRITON_HEADS, is_first, run_first_token
from qwen_gdn.kernels.spec import MixerArgs, RuleArgs

_MOST_TOKENS = {False: 2048, True: 1024}  # in inference, and in training
_SHORTEST_MEAN = 128  # tokens per sequence; shorter sequences need no split


def faster_backend(args: RuleArgs | MixerArgs, sequences: int, training: bool) -> str:
    """Returns the backend for a call that would take TileLang by default.

    The first call also runs its first token on the other backend. That compiles the kernels of any length, so no
    later call has to.
    """
    if torch.compiler.is_compiling():
        return "tilelang"
    batch_size, length, heads = (args.g if isinstance(args, RuleArgs) else args.a).shape
    if heads > MOST_TRITON_HEADS or env.read(env.BACKEND):
        return "tilelang"
    tokens = batch_size * length
    short = _SHORTEST_MEAN * sequences <= tokens <= _MOST_TOKENS[training]
    chosen, other = ("triton", "tilelang") if short else ("tilelang", "triton")
    if is_first("crossover", args, training):
        run_first_token(other, args, training)
    return chosen
