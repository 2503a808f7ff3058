"""TRL's GRPO, with its default settings, samples its completions on the graphs."""

import pytest
import torch
from accelerate.state import AcceleratorState
from peft import LoraConfig

import qwen_gdn
from tests.generation.test_graphs import loops, runner_of, steps  # noqa: F401
from tests.generation.test_ordinary_calls import letters
from tests.modeling.tiny import DEVICE, greedy, make_ours, tokens

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
# ruff: noqa: F811


@pytest.mark.parametrize("lora", [False, True], ids=["full", "LoRA"])
def test_each_token_of_a_rollout_is_a_graphed_step(tmp_path, steps, loops, lora):
    model, tokenizer = make_ours(), letters()
    tokenizer.add_special_tokens({"pad_token": "a", "eos_token": "b"})
    settings = trl.GRPOConfig(
        tmp_path, max_steps=2, max_completion_length=6, save_strategy="no", report_to=[], use_cpu=DEVICE == "cpu"
    )
    assert settings.bf16
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=qwen_gdn.lora_targets(model)) if lora else None
    runners = []

    def reward(completions, **unused):
        runners.append(runner_of(model))
        return [float(sum(map(ord, text)) % 7) for text in completions]

    data = datasets.Dataset.from_dict({"prompt": ["cdef", "fed"]})
    try:
        with torch.enable_grad():
            trl.GRPOTrainer(model, reward, settings, data, processing_class=tokenizer, peft_config=config).train()
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert (loops.call_count, steps.call_count) == (2, 2 * 5)
    assert runners[0] is runners[1]  # the optimizer step needed no new graph
    assert DEVICE == "cpu" or runners[0].support.fused is None
    greedy(model, tokens(1, 4), 3, eos_token_id=None)  # and the trained model stays on the graphs
    assert (loops.call_count, steps.call_count) == (3, 2 * 5 + 2)
