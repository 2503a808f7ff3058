"""The engine's sampler, as kernels and in PyTorch, against Transformers' processors."""

import math

import pytest
import torch
import transformers

from qwen_gdn.engine.request import Request, Sampling
from qwen_gdn.engine.sampler import SlotSampler
from tests.modeling.tiny import DEVICE

VOCABULARY = 248_320 if DEVICE == "cuda" else 5000
SETTINGS = [
    Sampling(),
    Sampling(1.0),
    Sampling(0.7, top_k=20),
    Sampling(1.3, top_k=300),
    Sampling(0.9, top_p=0.8),
    Sampling(2.0, top_p=0.99),
    Sampling(0.6, top_k=20, top_p=0.95),
    Sampling(1.0, min_p=0.05),
    Sampling(1.0, top_k=50, top_p=0.9, min_p=0.2, repetition_penalty=1.5),
    Sampling(0.0, top_k=5, presence_penalty=1.5, frequency_penalty=0.25),
    Sampling(1.0, top_k=10**9, top_p=0.0),
]


@pytest.fixture(params=[False, True], ids=["PyTorch", "Triton"])
def fused(request):
    if request.param:
        pytest.importorskip("triton")
    return request.param


def choose(logits, requests, fused, positions=None):
    sampler = SlotSampler(len(requests) + 1, logits.shape[1], torch.device(DEVICE), fused)
    for slot, request in enumerate(reversed(requests), 1):
        request.slot = slot
        sampler.start(request)
    slots = torch.tensor([request.slot for request in requests], dtype=torch.int32)
    positions = torch.tensor(positions or [len(request.tokens) - 1 for request in requests])
    tokens, logprobs = sampler.choose(logits, slots, positions, requests).cpu().T
    assert sampler.tables.tokens.cpu()[slots].tolist() == tokens.clamp_min(0).tolist()
    return tokens.long(), logprobs


def processed(logits, request):
    """Log-probabilities by Transformers' processors, in fp64."""
    settings, scores = request.sampling, logits[None].double().cpu()
    if settings.repetition_penalty != 1:
        scores = transformers.RepetitionPenaltyLogitsProcessor(settings.repetition_penalty)(
            torch.tensor([request.tokens]), scores
        )
    counts = torch.bincount(torch.tensor(request.tokens[len(request.prompt) :]).long(), minlength=len(logits))
    scores = scores - settings.presence_penalty * (counts > 0) - settings.frequency_penalty * counts
    if settings.temperature:
        scores = transformers.TopKLogitsWarper(settings.top_k or len(logits))(None, scores / settings.temperature)
        scores = transformers.TopPLogitsWarper(settings.top_p)(None, scores)
        scores = transformers.MinPLogitsWarper(settings.min_p)(None, scores)
    return scores[0].log_softmax(0)


@pytest.mark.parametrize("spread", [0.7, 4.0], ids=["flat", "peaked"])
def test_it_keeps_the_tokens_that_transformers_keeps(fused, spread):
    logits = spread * torch.randn(len(SETTINGS), VOCABULARY).to(DEVICE)
    logits[:, :40] += 2 * spread  # frequent tokens have low ids, and so share a segment
    requests = [
        Request("", row.topk(3).indices.tolist(), 100, sampling=x, seed=7)
        for row, x in zip(logits, SETTINGS, strict=True)
    ]
    for request, row in zip(requests, logits, strict=True):
        request.tokens += row.topk(5).indices[[0, 3, 3, 4]].tolist()
    tokens, logprobs = choose(logits, requests, fused)
    assert torch.equal(tokens, choose(logits, requests, False)[0])
    for row, request, token, logprob in zip(logits, requests, tokens, logprobs, strict=True):
        want = processed(row, request)
        assert abs(want[token] - logprob) < 1e-4, request.sampling
        assert request.sampling.temperature or token == want.argmax()


def test_ties_are_kept_and_greedy_search_takes_the_first(fused):
    logits = torch.zeros(2, VOCABULARY, dtype=torch.bfloat16, device=DEVICE)
    logits[:, [4999, 130, 131, 3000]] = 5
    tokens, logprobs = choose(logits, [Request("", [0], 9, sampling=x) for x in (Sampling(), Sampling(1.0, 2))], fused)
    assert tokens[0] == 130 and logprobs[1] == pytest.approx(math.log(1 / 4))


def test_rows_without_a_distribution_are_reported(fused):
    logits = torch.randn(8, 300).to(DEVICE)
    logits[0::4, 200], logits[1::4, 7], logits[2::4], logits[3::4, 1:] = math.nan, math.inf, -math.inf, -math.inf
    settings = [Sampling()] * 4 + [Sampling(1.0, 5, 0.5)] * 4
    assert choose(logits, [Request("", [0], 9, sampling=x) for x in settings], fused)[0].tolist() == [-1, -1, -1, 0] * 2


@pytest.mark.parametrize("varies", ["seed", "position"])
def test_the_draws_have_the_right_distribution(varies):
    """In PyTorch, whose tokens the kernels must equal. On a GPU the kernels draw these too."""
    rows, logits = 4000, torch.full((400,), -30.0)
    logits[[0, 1, 2, 130, 131, 399]] = torch.tensor([0.0, 1.0, -1.0, 1.5, 0.5, 0.2])
    seeds, positions = (range(rows), [5] * rows) if varies == "seed" else ([5] * rows, list(range(rows)))
    requests = [Request("", [0], 9, sampling=Sampling(0.8, top_k=5), seed=seed) for seed in seeds]
    tokens, _ = choose(logits.expand(rows, -1).to(DEVICE), requests, DEVICE == "cuda", positions)
    expected, counts = rows * processed(logits, requests[0]).exp(), torch.bincount(tokens, minlength=400)
    assert not counts[expected == 0].any()
    assert ((counts - expected).square() / expected)[expected > 0].sum() < 18.5  # 99.9% of chi-square, 4 degrees
