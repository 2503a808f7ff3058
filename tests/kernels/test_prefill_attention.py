"""The attention of packed chunks over a paged KV cache, against one softmax for each sequence."""

import pytest
import torch

pytest.importorskip("triton")
from qwen_gdn.kernels import decode
from qwen_gdn.kernels.decode import tiles
from qwen_gdn.kernels.descriptors import PAGE_TOKENS
from qwen_gdn.kernels.launch import gpu_info

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CHUNKS = [(0, 3), (500, 140), (0, 0), (256, 1), (255, 2)]  # the tokens before each chunk, and in it


@pytest.mark.parametrize(
    ("dtype", "size", "limit"),
    [
        (torch.bfloat16, 256, 6e-3),
        pytest.param(torch.float16, 48, 2e-3, marks=pytest.mark.full),
        pytest.param(torch.float32, 64, 1e-4, marks=pytest.mark.full),
    ],
)
@pytest.mark.parametrize("processors", [1, pytest.param(132, marks=pytest.mark.full)], ids=["large", "small tiles"])
def test_chunks_attend_to_their_own_pages(monkeypatch, processors, dtype, size, limit):
    monkeypatch.setattr(tiles, "gpu_info", lambda device: gpu_info(device)._replace(processors=processors))
    torch.manual_seed(0)
    pages = torch.randperm(3 * len(CHUNKS)).view(-1, 3)
    keys, values = torch.full((2, 1, 2, pages.numel() * PAGE_TOKENS, size), torch.nan, dtype=dtype)
    past, counts = torch.tensor(CHUNKS).T
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), counts.cumsum(0)])
    queries, wanted = torch.randn(1, counts.sum() + 5, 4, size).to(dtype), []
    for row, (before, count) in enumerate(CHUNKS):
        tokens = torch.arange(before + count)
        places = pages[row, tokens // PAGE_TOKENS] * PAGE_TOKENS + tokens % PAGE_TOKENS
        k, v = keys[0, :, places], values[0, :, places] = torch.randn(2, 2, len(tokens), size).to(dtype)
        q = queries[0, offsets[row] : offsets[row + 1]].transpose(0, 1).double()
        scores = (0.1 * q @ k.double().repeat_interleave(2, 0).mT).masked_fill(
            tokens > tokens[before:, None], -torch.inf
        )
        wanted.append((scores.softmax(-1) @ v.double().repeat_interleave(2, 0)).transpose(0, 1))
    tables = (tensor.to(DEVICE, torch.int32).contiguous() for tensor in (offsets, past, pages))
    got = decode.attend_chunks(queries.to(DEVICE), keys.to(DEVICE), values.to(DEVICE), *tables, 0.1)[0].cpu()
    assert not got[-5:].any()
    for part, want in zip(got[:-5].split(counts.tolist()), wanted, strict=True):
        assert (part - want).norm() <= limit * want.norm()
