"""The checksums by which the engine notices a changed weight."""

import pytest
import torch

pytest.importorskip("triton")
from qwen_gdn.kernels import decode
from tests.kernels.cases import DEVICE


def test_a_change_of_one_bit_shows_in_the_checksum_of_its_span_alone():
    memory = torch.randint(256, (2**20 + 40_000,), dtype=torch.uint8, device=DEVICE)
    tensors = [memory[: 2**20 + 20_003], memory[:0], memory[2**20 + 20_005 : -1]]  # the last is not aligned
    spans = decode.spans_of(tensors)
    before = decode.checksums(spans)
    for place, span in [(7, 0), (2**20 + 20_002, 1), (2**20 + 20_004, None), (-2, 2), (-1, None)]:
        memory[place] ^= 128
        assert (decode.checksums(spans) != before).nonzero().flatten().tolist() == [span] * (span is not None)
        memory[place] ^= 128
