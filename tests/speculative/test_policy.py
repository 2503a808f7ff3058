"""The number of drafts follows the acceptance and the batch size, at the costs of the released shapes."""

import functools
import random

import pytest
import torch
import transformers

import qwen_gdn
from bench_generate import NINE_B
from harness import models
from qwen_gdn.cache.pool import Stores
from qwen_gdn.generation.speculative import vocabulary
from qwen_gdn.generation.speculative.cost import RoundCost
from qwen_gdn.generation.speculative.policy import ROUND_TOKENS, DraftPolicy
from qwen_gdn.generation.step_weights import read_head, read_layer
from qwen_gdn.modeling.mtp import empty_head

SIZE = 248_320


@functools.cache
def cost_of(shape):
    path = models.RELEASED_CONFIG.with_name("Qwen3.5-35B-A3B-8-layers.json") if shape == "MoE" else None
    text = models.read_config(path or models.RELEASED_CONFIG)["text_config"] | (NINE_B if shape == "9B" else {})
    if shape == "MoE":
        text |= {"num_hidden_layers": 40, "layer_types": text["layer_types"][:4] * 10}
    with torch.device("meta"):
        model = qwen_gdn.QwenGDNForCausalLM.from_config(transformers.AutoConfig.for_model(**text), dtype=torch.bfloat16)
    layers = [read_layer(layer, model.dtype) for layer in model.model.layers]
    stores = Stores.empty(model.config, range(len(layers)), 1, 1, 256, model.model.norm.weight)
    head = read_head(empty_head(model.config).to(model.dtype), model.dtype)
    return RoundCost(layers, model.lm_head, stores, SIZE, (head, new_vocabulary()), 8 if shape == "0.8B" else 0)


def new_vocabulary():
    return vocabulary.DraftVocabulary(SIZE, torch.device("cpu"), may_slice=True)


def simulate(shape, rows, chances):
    """The speed over that of plain decoding, and each round's drafts. `chances` has an entry for each round."""
    cost, generator, counts, tokens = cost_of(shape), random.Random(0), [], 0
    policy = DraftPolicy(7, cost, probes=True)
    for chance in chances:
        counts.append(count := policy.choose(rows))
        right = [next((n for n in range(count) if generator.random() >= chance), count) for _ in range(rows)]
        policy.observe(rows, sum(right), sum(n < count for n in right))
        tokens += 1 + sum(right) / rows
    return tokens * cost(rows, 0) / sum(cost(rows, count) for count in counts), counts


@pytest.mark.parametrize(
    ("shape", "rows", "step_ms", "round_ms"),
    [("0.8B", 1, 0.52, 0.94), ("9B", 1, 4.23, 5.84), ("9B", 32, 5.98, 9.50), ("MoE", 1, 2.22, 4.49)],
)
def test_the_estimate_of_the_break_even_acceptance_is_that_of_the_benchmarks(shape, rows, step_ms, round_ms):
    cost = cost_of(shape)
    assert cost(rows, 3) / cost(rows, 0) == pytest.approx(round_ms / step_ms, rel=0.1)


@pytest.mark.parametrize("shape", ["0.8B", "9B", "MoE"])
@pytest.mark.parametrize("rows", [1, 8, 32])
def test_drafting_never_costs_much_and_gains_where_it_can(shape, rows):
    speeds = [simulate(shape, rows, [chance] * 256)[0] for chance in (0, 0.2, 0.4, 0.8)]
    assert min(speeds) > 0.93
    assert speeds[-1] > (1.3 if rows == 1 and shape != "MoE" else 1)


def test_fewer_drafts_follow_a_lower_acceptance_and_a_larger_batch():
    def usual(rows, chance):
        return sorted(simulate("9B", rows, [chance] * 60)[1])[30]

    assert usual(1, 0.9) > usual(1, 0.4) > usual(1, 0) == 0
    assert usual(1, 0.8) > usual(64, 0.8) > usual(ROUND_TOKENS, 0.8) == 0
    assert not any(simulate("9B", ROUND_TOKENS, [1] * 60)[1])


def test_drafting_resumes_when_the_drafts_become_right():
    counts = simulate("0.8B", 1, [0] * 500 + [0.9] * 150)[1]
    assert sum(map(bool, counts[300:500])) <= 10
    assert all(counts[-30:]) and counts[-1] >= 2


def test_the_draft_vocabulary_follows_the_text_and_gives_way_to_the_whole():
    known, rare = new_vocabulary(), range(100_000, 100_000 + vocabulary.RECENT + 1)
    known.note_prompt([5, *rare, SIZE - 1])
    known.update_device()
    ids = set(known.ids.tolist())
    assert {5, SIZE - 1, *rare[1:]} <= ids and rare[0] not in ids
    known.note_generated(rare[1:100])
    assert not known.is_whole
    known.note_generated(range(200_000, 200_030))
    assert known.is_whole
    known.update_device()
    assert set(known.ids.tolist()) == ids  # no draft reads them now, so no round waits for a copy
    known.note_generated(range(100))
    assert not known.is_whole
    known.update_device()
    assert 200_029 in known.ids
