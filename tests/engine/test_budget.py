"""How the free memory of common GPUs is divided for the released models."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, ContinuousBatchingConfig

from qwen_gdn.engine import budget
from qwen_gdn.generation.stages import Stage


@pytest.mark.parametrize(
    ("name", "free_gib", "rows"), [("0.8B", 13, 200), ("9B", 5, 25), ("9B", 61, 350), ("35B-A3B", 10, 70)]
)
def test_a_generous_limit_on_the_answers_still_runs_many_requests_at_once(name, free_gib, rows, monkeypatch):
    path = Path(__file__).parents[1] / "data" / "configs" / f"Qwen3.5-{name}.json"
    config = AutoConfig.for_model(**json.loads(path.read_text(encoding="utf-8"))).get_text_config()
    stages = [Stage(torch.device("cuda"), range(config.num_hidden_layers), True)]
    monkeypatch.setattr(budget, "free_memory", lambda device: free_gib * 2**30)
    lengths = [budget.Lengths(200, 200 + 32_768)] * 1000
    capacity = budget.plan_capacity(config, stages, torch.bfloat16, True, ContinuousBatchingConfig(), lengths)
    assert capacity.rows >= rows and capacity.max_length >= 200 + 32_768
    stores = budget.Stores.empty(
        config,
        stages[0].layers,
        capacity.slots + 1,
        1,
        (capacity.pages + 1) * 256,
        torch.empty(0, dtype=torch.bfloat16, device="meta"),
    )
    assert sum(store.nbytes for store in stores) < 0.9 * free_gib * 2**30
