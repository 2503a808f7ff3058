"""TRL's GRPO and RLOO sample through `generate_batch`, from the weights that they train."""

from unittest import mock

import pytest
import torch
from accelerate.state import AcceleratorState
from peft import LoraConfig

import qwen_gdn
from qwen_gdn.engine.engine import Engine
from tests.generation.test_ordinary_calls import letters
from tests.modeling.tiny import DEVICE

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")


@pytest.mark.parametrize(("method", "lora"), [("GRPO", False), ("GRPO", True), ("RLOO", False)])
def test_rollouts_come_from_the_engine(checkpoints, tmp_path, method, lora):
    model = qwen_gdn.QwenGDNForCausalLM.from_pretrained(checkpoints("text", tied=False))  # RLOO loads it again
    tokenizer, rollouts = letters(), []
    tokenizer.add_special_tokens({"pad_token": "a", "eos_token": "b"})
    settings = getattr(trl, f"{method}Config")(
        tmp_path, max_steps=2, max_completion_length=6, learning_rate=1e-2, save_strategy="no", report_to=[],
        use_cpu=DEVICE == "cpu", use_transformers_continuous_batching=True,
    )  # fmt: skip
    adapter = LoraConfig(task_type="CAUSAL_LM", target_modules=qwen_gdn.lora_targets(model)) if lora else None

    def reward(completions, **unused):
        rollouts.append(completions)
        assert close.call_count == len(rollouts) and model.training
        return [float(sum(map(ord, text)) % 7) for text in completions]

    data = datasets.Dataset.from_dict({"prompt": ["cdef", "fed", "c", "dd"]})
    try:
        with mock.patch.object(Engine, "close", autospec=True, side_effect=Engine.close) as close:
            trainer = getattr(trl, f"{method}Trainer")(
                model, reward, settings, data, processing_class=tokenizer, peft_config=adapter
            )
            before = {name: x.detach().bfloat16().clone() for name, x in model.named_parameters() if x.requires_grad}
            trainer.train()
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert [len(set(group)) for group in rollouts] == [8, 8]
    assert any(not torch.equal(model.get_parameter(name).bfloat16(), x) for name, x in before.items())
