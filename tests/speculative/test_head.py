"""The drafts are those of the MTP head over the whole sequence. A wrong one costs only speed, so no token tells."""

import contextlib
from unittest import mock

import peft
import pytest
import torch

from qwen_gdn.generation.speculative import head_cache, vocabulary
from qwen_gdn.generation.speculative.rounds import Rounds
from qwen_gdn.layers.mtp import rotary_tables
from qwen_gdn.modeling.mtp import load_head
from tests.engine.helpers import prompts, small
from tests.modeling.mtp_heads import load_with_head
from tests.modeling.tiny import DEVICE, VOCABULARY, assert_close, greedy, tokens
from tests.speculative.helpers import MTP, Oracle, fixed_drafts, layer_by_layer, left_padded, plain


def chain(model, sequence, count, allowed=None):
    """The head's `count` drafts after `sequence`, and its last output, without any cache."""
    head, backbone, ids = load_head(model), model.model, torch.as_tensor(sequence, device=DEVICE)[None]
    with layer_by_layer():
        hidden = backbone(ids[:, :-1], use_cache=False).last_hidden_state
    for _ in range(count):
        tables = rotary_tables(backbone, hidden, torch.arange(hidden.shape[1], device=DEVICE)[None])
        output = head(backbone.embed_tokens(ids[:, 1:]), hidden, tables)[:, -1:]
        logits = model.lm_head(output) if allowed is None else model.lm_head(output).where(allowed, -torch.inf)
        ids, hidden = torch.cat([ids, logits.argmax(2)], 1), torch.cat([hidden, output], 1)
    return ids[0, len(sequence) :].tolist(), output[0, 0]


@contextlib.contextmanager
def noting_rounds():
    """Lists the row, the cached tokens, the drafts and the head's last output of each row of each round with drafts."""
    noted, run = [], Rounds.run

    def noting(rounds, width):
        report, inputs = run(rounds, width), rounds.inputs
        for row in range(len(report)):
            if inputs.counts[row] == width > 1:
                drafts, output = inputs.ids[row, 1:width].tolist(), rounds._drafter._output[row].clone()
                noted.append((row, int(inputs.lengths[0, row]), drafts, output))
        return report

    with mock.patch.object(Rounds, "run", noting):
        yield noted


@pytest.mark.full
@pytest.mark.parametrize("kind", ["text", "moe_text", "next"])
def test_the_fused_head_follows_accepted_and_rejected_tokens_and_plain_steps(tmp_path, fused, kind):
    model, batch = load_with_head(tmp_path, kind), left_padded(tokens(2, 6))
    want = plain(model, count=9, **batch)
    with Oracle(want, [[], [8]]).drafting(), fixed_drafts(1, 0), noting_rounds() as noted:
        assert torch.equal(greedy(model, count=9, **batch, **MTP), want)
    assert len(noted) >= 6
    for row, length, _, output in noted:
        assert_close(output, chain(model, want[row, row : length + 1], 1)[1])


@pytest.mark.full
def test_the_fused_head_chains_its_drafts_over_a_slice_of_the_vocabulary(tmp_path, fused, monkeypatch):
    for name, size in {"FREQUENT": 24, "SPECIAL": 8, "RECENT": 16}.items():
        monkeypatch.setattr(vocabulary, name, size)
    model, prompt = load_with_head(tmp_path), tokens(1, 9)
    with fixed_drafts(3), noting_rounds() as noted:
        sequence = greedy(model, prompt, 5, **MTP)[0]
    allowed = torch.zeros(VOCABULARY, dtype=torch.bool, device=DEVICE)
    allowed[:24] = allowed[-8:] = allowed[sequence[:10]] = True
    (_, length, drafts, output), (want, want_output) = noted[0], chain(model, sequence[:10], 3, allowed)
    assert (length, drafts) == (9, want)
    assert want != chain(model, sequence[:10], 3)[0]
    assert_close(output, want_output)


@pytest.mark.full
def test_the_fused_head_takes_adapters_on_the_embedding_and_on_lm_head(tmp_path, fused, monkeypatch):
    for name, size in {"FREQUENT": 24, "SPECIAL": 8, "RECENT": 16}.items():
        monkeypatch.setattr(vocabulary, name, size)
    model = load_with_head(tmp_path)
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["embed_tokens", "lm_head"], init_lora_weights=False))
    with fixed_drafts(2), noting_rounds() as noted:
        sequence = greedy(model.eval(), tokens(1, 5), 4, **MTP)[0]
    (_, _, drafts, output), (want, want_output) = noted[0], chain(model, sequence[:6], 2)
    assert drafts == want
    assert_close(output, want_output)


@pytest.mark.full
def test_the_engines_head_continues_from_chunks_and_from_the_prefix_cache(tmp_path, fused):
    model, (stem, tail) = load_with_head(tmp_path), prompts(40, 3)
    inputs = [stem + [1, 2], stem + tail]  # noqa: RUF005
    with fixed_drafts(2), noting_rounds() as noted:
        options = {"continuous_batching_config": small(max_batch_tokens=25, max_requests_per_batch=1)}
        results = list(model.generate_batch(inputs, max_new_tokens=4, **options, **MTP).values())
    assert [result.cached_tokens for result in results] == [0, 40]
    assert [length for _, length, _, _ in noted] == [42, 43]
    for result, (_, length, drafts, output) in zip(results, noted, strict=True):
        want, want_output = chain(model, (result.prompt_ids + result.generated_tokens)[: length + 1], 2)
        assert drafts == want
        assert_close(output, want_output)


@pytest.mark.parametrize("kind", ["text", "moe_text"])
def test_the_heads_modules_draft_likewise(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(head_cache, "_CHUNK_TOKENS", 8)
    model, batch, noted = load_with_head(tmp_path, kind), left_padded(tokens(2, 6)), []
    want, draft = plain(model, count=12, **batch), head_cache.HeadCache.draft

    def noting(cache, *arguments):
        noted.append((cache.kv.shape[3], draft(cache, *arguments)))
        return noted[-1][1]

    with (
        Oracle(want, [[], [9]]).drafting(),
        fixed_drafts(3, 0),
        mock.patch.object(head_cache.HeadCache, "draft", noting),
    ):
        assert torch.equal(plain(model, count=12, **batch, **MTP), want)
    assert [length for length, _ in noted] == [6, 10, 15]
    for length, drafts in noted:
        for row in range(2):
            assert drafts[row].tolist() == chain(model, want[row, row : length + 1], drafts.shape[1])[0]
