"""The greedy sampler's argmax gives torch's."""

import math

import pytest
import torch

from tests.kernels.cases import normal

decode = pytest.importorskip("qwen_gdn.kernels.decode")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("vocabulary", [7, 4096, 5001])
def test_ties_infinities_and_nan_are_as_in_torch(dtype, vocabulary):
    scores = normal(0)(8, vocabulary, dtype=dtype)
    scores[1] = -scores[1].abs() - 1
    scores[2, [3, -1]] = 9
    scores[3] = -math.inf
    scores[4, 1], scores[4, [-2, -1]] = math.inf, -math.nan
    scores[5], scores[5, 2], scores[5, -1] = -1, -0.0, 0.0
    scores[6, -1] = 9
    assert decode.argmax(scores).tolist() == scores.cpu().argmax(1, keepdim=True).tolist()
