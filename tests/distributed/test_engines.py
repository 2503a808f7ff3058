"""Tensor parallelism, expert parallelism and DeepSpeed on two processes over gloo, against one process."""

import importlib.util
import sys
import types

import pytest
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tests.distributed.launch import launch, needs_gloo
from tests.modeling import tiny


@needs_gloo
@pytest.mark.full
def test_tensor_and_expert_parallelism(tmp_path):
    for kind in ("text", "moe_text"):
        tiny.make_stock(kind, linear_num_key_heads=2).save_pretrained(tmp_path / kind)
    launch(2, "engines", tmp_path, "tensor_parallel", "expert_parallel")


@needs_gloo
@pytest.mark.full
@pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="needs DeepSpeed")
def test_zero3_keeps_the_fused_loss_and_ulysses_is_refused(tmp_path):
    launch(2, "engines", tmp_path, "zero3", "ulysses")


def test_an_attention_function_from_the_module_of_ulysses_is_refused(monkeypatch):
    """The test above has the real module, where DeepSpeed is installed."""
    module = types.ModuleType("deepspeed.runtime.sequence_parallel.ulysses_sp")
    exec("def attend(*args, **kwargs): ...", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    model, ids = tiny.make_ours(), tiny.tokens(1, 5)
    assert model(ids).logits.isfinite().all()
    ALL_ATTENTION_FUNCTIONS["sdpa"] = module.attend
    try:
        with pytest.raises(ValueError, match=r"Ulysses .* qwen_gdn\.enable_context_parallel"):
            model(ids)
    finally:
        del ALL_ATTENTION_FUNCTIONS["sdpa"]
