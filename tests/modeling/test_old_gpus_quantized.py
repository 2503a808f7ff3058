"""A quantized model on the SM70 backend decodes on the graph of modules, and expands no weight to do so."""

from unittest import mock

import pytest
import torch

from harness import quantized
from qwen_gdn.generation import support
from qwen_gdn.generation.paths import Path, choose_decode
from qwen_gdn.kernels.sm70 import runtime
from tests.modeling import tiny
from tests.modeling.test_old_gpus import HEADS, preferred, tokens  # noqa: F401


@pytest.mark.parametrize("format", [pytest.param("fp8", marks=pytest.mark.full), "int4", "nvfp4"])
def test_generation_equals_stock_with_the_dequantized_weights(preferred, monkeypatch, format):  # noqa: F811
    monkeypatch.setattr(support, "DEVICES", ("cuda", "cpu"))
    config, prompt = tiny.make_ours(**HEADS).config.to_dict(), tokens(1, 3)
    ours = quantized.random_quantized_model(config, format, torch.float32)
    stock = quantized.dequantized_stock(ours, config, torch.float32)
    assert choose_decode(ours.model, None, None).path is Path.DECODE_GRAPH
    options = {"attention_mask": torch.ones_like(prompt), "output_logits": True, "return_dict_in_generate": True}
    with mock.patch.object(runtime, "run", wraps=runtime.run) as run:
        got = tiny.greedy(ours, prompt, 3, eos_token_id=None, **options)
    kernels = [call.args[0] for call in run.call_args_list]
    after_prefill = kernels[kernels.index("gemv") :]
    assert "dequantize" not in after_prefill
    assert after_prefill.count("gemv") >= 2 * len(list(quantized.quantized_weights(ours)))
    want = tiny.greedy(stock, prompt, 3, eos_token_id=None, **options)
    torch.testing.assert_close(torch.stack(got.logits), torch.stack(want.logits))
