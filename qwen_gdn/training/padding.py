"""Pads a step's tokens to one of a few round shapes, so that a few graphs serve every length.

The padding follows the real tokens, which never attend to it, and its gradients are zeros. Sequences with boundaries
make up one row, in which the padding is the last sequence.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_gdn.batch.metadata import BatchMetadata, SequenceInfo

_FINEST_STEP, _COARSEST_STEP = 128, 512  # between the numbers of tokens that have a graph
_FEWEST_SEQUENCES = 8


class LayerInputs(NamedTuple):
    hidden: Tensor  # [B, T, H]
    cos: Tensor  # [B, T, 1, R]
    sin: Tensor
    cu_seqlens: Tensor | None  # None if each row is one sequence

    def metadata(self) -> BatchMetadata:
        if self.cu_seqlens is None:
            return BatchMetadata(None, None, varlen=True)
        width = self.hidden.shape[1]
        sequences = SequenceInfo(self.cu_seqlens, (), width, None, True)
        return BatchMetadata(None, sequences, varlen=True, compacted=(1, width))


class Shape(NamedTuple):
    rows: int
    width: int
    sequences: int  # that `cu_seqlens` has room for, or 0 without one

    @property
    def tokens(self) -> int:
        return self.rows * self.width


def round_shape(inputs: LayerInputs) -> Shape:
    """About four sizes for each doubling of the tokens."""
    rows, width, _ = inputs.hidden.shape
    step = min(max(1 << (rows * width - 1).bit_length() >> 3, _FINEST_STEP), _COARSEST_STEP)
    if inputs.cu_seqlens is not None:
        sequences = max(1 << (len(inputs.cu_seqlens) - 1).bit_length(), _FEWEST_SEQUENCES)
        return Shape(1, -(-rows * width // step) * step, sequences)
    step = max(step >> (rows - 1).bit_length(), 1)
    return Shape(rows, -(-width // step) * step, 0)


def pad(inputs: LayerInputs, shape: Shape) -> LayerInputs:
    def filled(tokens: Tensor) -> Tensor:
        tokens = tokens.expand(len(inputs.hidden), *tokens.shape[1:]).reshape(shape.rows, -1, *tokens.shape[2:])
        missing = shape.width - tokens.shape[1]
        return F.pad(tokens, (0, 0) * (tokens.ndim - 2) + (0, missing)) if missing else tokens

    offsets = None
    if inputs.cu_seqlens is not None:
        offsets = inputs.hidden.new_full((shape.sequences + 1,), shape.width, dtype=torch.int32)
        offsets[: len(inputs.cu_seqlens)] = inputs.cu_seqlens
    return LayerInputs(filled(inputs.hidden), filled(inputs.cos), filled(inputs.sin), offsets)


def unpad(output: Tensor, like: Tensor) -> Tensor:
    """The real tokens of `output`, in the shape of `like`."""
    if output.shape == like.shape:
        return output
    return output[:, : like.shape[0] * like.shape[1] // len(output)].reshape(like.shape)
