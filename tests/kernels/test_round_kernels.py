"""The kernels of a round of speculative decoding, against the one-token kernels and plain PyTorch."""

import random

import pytest
import torch

pytest.importorskip("triton")
from qwen_gdn.cache.pool import Stores
from qwen_gdn.generation.speculative.forward_verifier import look_up
from qwen_gdn.generation.speculative.step import new_records
from qwen_gdn.kernels import decode
from qwen_gdn.kernels.descriptors import MOST_TOKENS, RowMetadata, TokenMetadata, Weight
from tests.kernels.cases import DEVICE, full
from tests.kernels.test_bounds import guarded  # noqa: F401

pytestmark = pytest.mark.usefixtures("guarded")


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def integers(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def assert_close(got, want, limit=1e-5):
    assert (got.double() - want.double()).norm() <= limit * want.double().norm()


@pytest.mark.parametrize(
    ("width", "key_dim", "value_dim", "dtype"),
    [
        (3, 24, 40, torch.float32),
        full(16, 64, 64, torch.float32),
        full(4, 128, 128, torch.bfloat16),
        full(9, 20, 6, torch.float32),
    ],
    ids=str,
)
def test_verifying_and_committing_equals_stepping_through_the_kept_tokens(width, key_dim, value_dim, dtype):
    torch.manual_seed(0)
    channels, counts, kept, slots = 2 * key_dim + 2 * value_dim, [width, 0, width - 1], [width, 0, 1], integers(2, 0, 1)
    size = channels + 2 * value_dim + 4
    grouped, sources = randn(3, width, size), torch.randperm(size).int().to(DEVICE)
    taps, gates = randn(channels, 4, dtype=dtype), (randn(2) - 1, randn(2), randn(value_dim), 1e-6)
    stores = Stores(randn(1, 3, channels, 4, dtype=dtype), randn(1, 3, 2, key_dim, value_dim), None)

    def step_through(counts):
        conv, states, outputs = stores.conv[0].clone(), stores.states[0].clone(), randn(width, 3, 2 * value_dim) * 0
        for depth, out in enumerate(outputs):
            rows, projected = RowMetadata(integers(*counts) > depth, slots, *[None] * 4), randn(3, size)
            convolution = decode.Convolution(taps, conv, slots, rows.active)
            decode.regroup(grouped[:, depth].contiguous(), sources, convolution, projected)
            decode.advance(projected, states, *gates, rows, Weight(out), out, out)
        return conv, states, outputs.transpose(0, 1).flatten(0, 1)

    (conv, states, _), want = step_through(kept), step_through(counts)[2]
    tokens, records = TokenMetadata(width, integers(*counts), None, None), new_records(stores, 3 * width)
    projected, got = randn(3 * width, size), torch.zeros_like(want)
    convolution = decode.Convolution(taps, stores.conv[0], slots, None)
    decode.convolve_tokens(grouped.flatten(0, 1), sources, convolution, tokens, records.inputs[0], projected)
    decode.verify(projected, stores.states[0], *gates, slots, tokens, records.updates[0], got)
    decode.commit(stores.conv, stores.states, records, slots, integers(*kept), width)
    assert_close(got, want)
    assert_close(stores.states[0], states)
    assert torch.equal(stores.conv[0], conv)


def test_prompt_lookup_takes_the_latest_of_the_longest_matches():
    generator = random.Random(0)
    for length, ngram in [(1, 3), (2, 3), (9, 1), (40, 3), (2100, 5)]:
        texts = [[generator.randrange(4) for _ in range(length)] for _ in range(2)]
        want = []
        for text in texts:
            sizes = range(min(ngram, length - 1), -1, -1)
            found = (
                x for n in sizes for x in range(length - 1, max(n, 1) - 1, -1) if text[x - n : x] == text[length - n :]
            )
            want.append((text[next(found, 0) :] * MOST_TOKENS)[: MOST_TOKENS - 1])
        on_device, ids = integers(*texts), torch.zeros((2, MOST_TOKENS), dtype=torch.int64, device=DEVICE)
        decode.look_up(
            on_device.flip(0), integers(1, 0), integers(1, 1), integers(*[length - 1] * 2).long(), ids, ngram
        )
        assert ids[:, 1:].tolist() == want == look_up(on_device.long(), MOST_TOKENS - 1, ngram).tolist()
