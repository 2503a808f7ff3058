"""Samples that are drawn with drafts have the distribution of plain sampling, and a biased sampler would fail."""

import collections
import functools
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

from qwen_gdn.generation.sampler import draw
from qwen_gdn.generation.speculative import lockstep_loop
from qwen_gdn.kernels.descriptors import MOST_TOKENS, SamplingTables
from tests.engine.helpers import answers, small
from tests.modeling.mtp_heads import load_with_head
from tests.modeling.tiny import DEVICE, make_ours, tokens
from tests.speculative.helpers import LOOKUP, MTP, Oracle, fixed_drafts, full, layer_by_layer

SETTINGS = {"temperature": 1.5, "top_k": 3, "top_p": 0.95, "repetition_penalty": 1.6}


def is_plausible(counts, chances):
    """Pearson's test: whether chi-squared is within five of its standard deviations of its mean."""
    total, freedom = sum(counts.values()), len(chances) - 1
    squares = sum((counts[key] - total * chance) ** 2 / (total * chance) for key, chance in chances.items())
    return counts.keys() <= chances.keys() and squares < freedom + 5 * (2 * freedom) ** 0.5


def exact_chances(model, prompt, count):
    """Of each continuation, through Transformers' own processors."""
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(SETTINGS["repetition_penalty"]),
            transformers.TemperatureLogitsWarper(SETTINGS["temperature"]),
            transformers.TopKLogitsWarper(SETTINGS["top_k"]),
            transformers.TopPLogitsWarper(SETTINGS["top_p"]),
        ]
    )
    chances = {(): 1.0}
    for _ in range(count):
        ids = torch.tensor([[*prompt, *new] for new in chances], device=DEVICE)
        with layer_by_layer():
            rows = processors(ids, model(ids, use_cache=False).logits[:, -1]).softmax(1).tolist()
        pairs = zip(chances.items(), rows, strict=True)
        chances = {(*new, token): p * q for (new, p), row in pairs for token, q in enumerate(row) if q}
    return chances


@pytest.mark.gpu
@pytest.mark.parametrize("drafter", [LOOKUP, MTP], ids=["lookup", "mtp"])
def test_whole_calls_sample_as_plain_decoding_does(tmp_path, fused, drafter):
    # With so few tokens, drafts are often right and the penalty often applies.
    model, prompt, rows = load_with_head(tmp_path, vocab_size=5), tokens(1, 1) % 5, 4
    chances, accepted = exact_chances(model, prompt[0].tolist(), 3), []

    def counts(**changes):
        found = collections.Counter()
        options = {"do_sample": True, "num_return_sequences": rows, "max_new_tokens": 3} | SETTINGS | changes
        with fixed_drafts(2):
            for _ in range(250):
                found.update(map(tuple, model.generate(prompt, **options, **drafter)[:, 1:].tolist()))
                accepted.append(model.last_acceptance.accepted)
        return found

    assert is_plausible(counts(), chances)
    assert sum(accepted) > 50
    assert not is_plausible(counts(repetition_penalty=1.0), chances)


@pytest.mark.parametrize("path", [full("fused"), "forward"], indirect=True)
def test_tokens_that_the_host_draws_are_those_of_plain_sampling_with_that_seed(tmp_path, path):
    model, prompt = load_with_head(tmp_path), tokens(2, 4)
    options = {"do_sample": True, "max_new_tokens": 9, "no_repeat_ngram_size": 1, "typical_p": 0.9} | SETTINGS
    with layer_by_layer(), torch.random.fork_rng():
        want = model.generate(prompt, **options)
    with Oracle(want, [[6], [9]]).drafting(), fixed_drafts(3):
        assert torch.equal(model.generate(prompt, **options, **MTP), want)
    assert model.last_acceptance.accepted == 2 * (1 + 2 + 2)


def test_tokens_that_the_device_draws_are_those_of_the_engines_sampler_without_drafts(fused):
    model, prompt, options = make_ours(), tokens(1, 4), {"do_sample": True, "min_p": 0.2} | SETTINGS | {"top_k": 20}
    with torch.random.fork_rng():
        start = model.generate(prompt, max_new_tokens=1, **options)[0].tolist()
        seed = int(torch.randint(2**62, (1,), device=DEVICE))
    with layer_by_layer(), mock.patch("numpy.random.SeedSequence") as seeds:
        seeds().generate_state.return_value = np.array([seed], np.uint64)
        (rest,) = answers(model.generate_batch([start], None, small(), max_new_tokens=7, seed=0, **options))
    with Oracle([start + rest], [[7]]).drafting(), fixed_drafts(3):
        assert model.generate(prompt, max_new_tokens=8, **options, **LOOKUP)[0].tolist() == start + rest
    assert model.last_acceptance.accepted == 2 + 3


def test_the_fused_sampler_counts_the_drafts_and_shares_its_noise_with_the_drafter():
    decode = pytest.importorskip("qwen_gdn.kernels.decode")
    rows, logits = 400 if DEVICE == "cuda" else 24, torch.tensor([6.0, 5.5, 3.0], device=DEVICE)
    tables, slots = SamplingTables.zeros(rows, 3, torch.device(DEVICE)), torch.arange(rows, device=DEVICE).int()
    tables.reals[:] = torch.tensor([1.0, 1.0, 0.0, 2.0, 0.0, 0.0])
    tables.integers[:, 1], tables.integers[:, 3], tables.history[:] = torch.arange(rows), 1, 0
    ids, report = torch.zeros((rows, MOST_TOKENS), dtype=torch.int64, device=DEVICE), logits.new_zeros((2 * rows, 2))
    positions = torch.full((rows,), 5, device=DEVICE)
    decode.sample_after_drafts(logits.expand(2 * rows, -1), slots, positions, tables, ids, report)
    after_a_draft = collections.Counter(report[1::2, 0].long().tolist())  # of token 0, which halves its logit
    assert is_plausible(after_a_draft, dict(enumerate(torch.tensor([3.0, 5.5, 3.0]).softmax(0).tolist())))
    assert not is_plausible(after_a_draft, dict(enumerate(logits.softmax(0).tolist())))
    assert not tables.history.any()
    decode.sample_draft(logits.expand(rows, -1), slots, positions, tables, ids, 1)
    assert torch.equal(ids[:, 2], report[1::2, 0].long())


def test_an_assistants_drafts_are_kept_or_replaced_so_that_the_models_distribution_results():
    wanted, drawn_from = (torch.tensor(x).expand(4000, -1) for x in ([0.1, 0.2, 0.3, 0.4], [0.5, 0.3, 0.2, 0.0]))
    drafts, chances = draw(drawn_from), dict(enumerate(wanted[0].tolist()))
    sample = functools.partial(lockstep_loop._accept_or_draw, drafts, drawn_from, wanted)
    assert is_plausible(collections.Counter((kept := sample())[:, 0].tolist()), chances)
    assert (kept == drafts).float().mean() == pytest.approx(0.5, abs=0.04)
    with mock.patch.object(lockstep_loop, "draw", lambda excess: draw(wanted)):  # a common mistake
        assert not is_plausible(collections.Counter(sample()[:, 0].tolist()), chances)
