"""Quantized models on the fused step, against stock Transformers with the dequantized weights."""

from unittest import mock

import peft
import pytest
import torch
import transformers

import qwen_gdn
from qwen_gdn.generation import decode
from qwen_gdn.generation.decode import FusedStep
from qwen_gdn.generation.paths import Path, choose_prefill
from tests.engine.helpers import alone, answers, prompts, small
from tests.generation.test_graphs import left_padded, runner_of, steps, stock_rows  # noqa: F401
from tests.generation.test_moe_decode import check_a_step
from tests.modeling.tiny import DEVICE, assert_close, auto_class, greedy, our_class, tokens, write_checkpoint
from tests.quantization import checkpoints

pytest.importorskip("triton")


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.fixture
def fused():
    """Counts the runs of the fused step."""
    with mock.patch.object(FusedStep, "run", autospec=True, side_effect=FusedStep.run) as run:
        yield run


def load_pair(folder, format, kind, **options):
    quantized, plain = checkpoints.write_quantized(folder, format, kind, **options)
    ours, stock = our_class(kind).from_pretrained(quantized), auto_class(kind).from_pretrained(plain)
    return ours.to(DEVICE).eval(), stock.to(DEVICE).eval()


@pytest.mark.parametrize(
    ("format", "kind", "only"),
    [
        ("modelopt", "moe_text", ""),
        full("gptq", "moe_text", r"\.experts\."),
        full("fp8", "next", ""),
        full("awq", "text", "gate_proj|k_proj|in_proj_z"),
        *(full(format, "moe_text", "") for format in checkpoints.FORMATS if format != "modelopt"),
    ],
)
def test_the_logits_of_a_step(tmp_path, monkeypatch, fused, format, kind, only):
    check_a_step(*load_pair(tmp_path, format, kind, only=only), monkeypatch)
    assert fused.called


@pytest.mark.full
@pytest.mark.parametrize(
    ("format", "kind", "rows"), [("gptq", "text", 1), ("fp8-128", "text", 2), ("modelopt", "moe_text", 2)]
)
def test_generate_gives_the_dequantized_models_tokens(tmp_path, monkeypatch, fused, format, kind, rows):
    (ours, stock), batch = load_pair(tmp_path, format, kind), left_padded(rows, 4)
    monkeypatch.setenv("QWEN_GDN_BACKEND", "triton")
    got = greedy(ours, batch["input_ids"], 2, attention_mask=batch["attention_mask"])
    assert torch.equal(got[:, 4:], stock_rows(stock, batch, 2))
    assert fused.called


@pytest.mark.full
@pytest.mark.parametrize(
    ("format", "kind"), [("fp8", "text"), ("int4-asymmetric", "moe_text"), ("modelopt", "moe_text")]
)
def test_generate_batch_gives_the_dequantized_models_tokens(tmp_path, monkeypatch, fused, format, kind):
    (ours, stock), inputs = load_pair(tmp_path, format, kind), prompts(3, 2)
    monkeypatch.setattr(decode, "GROUPED_ROWS", 2)
    monkeypatch.setenv("QWEN_GDN_BACKEND", "triton")
    config = small(max_requests_per_batch=2)
    results = ours.generate_batch(inputs, continuous_batching_config=config, max_new_tokens=2)
    assert answers(results) == [alone(stock, prompt, 2) for prompt in inputs]
    assert fused.called


@pytest.mark.full
@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_a_model_that_is_quantized_on_load(tmp_path, monkeypatch, fused, format):
    folder, config = write_checkpoint(tmp_path, "moe_text", False), qwen_gdn.QuantizationConfig(format)
    ours = our_class("moe_text").from_pretrained(folder, quantization_config=config).to(DEVICE)
    ids = tokens(1, 4)
    want = ids
    for _ in range(3):
        want = torch.cat([want, ours(want, use_cache=False).logits[:, -1:].argmax(2)], 1)
    monkeypatch.setenv("QWEN_GDN_BACKEND", "triton")
    assert torch.equal(greedy(ours, ids, 3), want)
    assert fused.called


@pytest.mark.full
@pytest.mark.parametrize(("format", "kind"), [("int4", "text"), ("modelopt", "moe_text")])
def test_adapters_on_quantized_layers(tmp_path, monkeypatch, fused, format, kind):
    ours, stock = load_pair(tmp_path, format, kind)
    targets = qwen_gdn.lora_targets(ours)
    for model in (ours, stock):
        torch.manual_seed(0)
        peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)).eval()
    check_a_step(ours, stock, monkeypatch)
    assert fused.called


def test_blocks_that_the_kernels_cannot_take_give_the_reason(tmp_path, monkeypatch, fused):
    settings = {"quant_method": "fp8", "weight_block_size": [32, 24]}
    monkeypatch.setitem(checkpoints.FORMATS, "odd", (settings, checkpoints.P(checkpoints.fp8, block=(32, 24))))
    ours, stock = load_pair(tmp_path, "odd", "text", only=r"layers\.0\.mlp\.down_proj")
    monkeypatch.setenv("QWEN_GDN_BACKEND", "triton")
    with pytest.warns(UserWarning, match="blocks of 24 columns"):
        check_a_step(ours, stock, monkeypatch)
    assert "blocks of 24 columns, which is not a multiple of 16" in qwen_gdn.describe(ours)
    assert not fused.called


@pytest.mark.gpu
@pytest.mark.parametrize(("nested", "adapted"), [(False, False), (True, True)])
def test_an_nf4_model_decodes_on_the_graph_of_modules(tmp_path, steps, nested, adapted):  # noqa: F811
    pytest.importorskip("bitsandbytes")
    folder, ids, outputs = write_checkpoint(tmp_path, "text", False), tokens(1, 9), []
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested
    )
    for loader in (auto_class("text"), our_class("text")):
        model = loader.from_pretrained(folder, quantization_config=config, device_map=DEVICE)
        if adapted:
            torch.manual_seed(0)
            lora = peft.LoraConfig(r=4, target_modules=["q_proj", "in_proj_z", "up_proj"], init_lora_weights=False)
            peft.get_peft_model(model, lora).eval()
        outputs.append(greedy(model, ids, 6, eos_token_id=None, output_logits=True, return_dict_in_generate=True))
    want, got = (torch.stack(output.logits) for output in outputs)
    assert_close(got, want)
    assert steps.call_count == 5
    assert runner_of(model).buckets[0].stages[0].graph.graph is not None
    assert "bitsandbytes holds the weights" in qwen_gdn.describe(model)
    sequences = outputs[0].sequences
    for _ in range(2):  # these capture and replay the prefill's graph
        assert torch.equal(greedy(model, ids, 6, eos_token_id=None), sequences)
    results = model.generate_batch(ids.tolist(), None, small(), max_new_tokens=6, eos_token_id=[])
    assert answers(results) == sequences[:, 9:].tolist()

    before = runner_of(model)
    state = next(x.quant_state for x in model.parameters() if hasattr(x, "quant_state"))
    state.absmax = state.absmax.clone()
    assert runner_of(model) is not before


@pytest.mark.full
def test_a_quantized_moe_prefills_on_a_graph_and_expands_no_expert(tmp_path, monkeypatch):
    (ours, stock), ids = load_pair(tmp_path, "int4", "moe_text", only=r"\.experts\."), tokens(1, 5)
    monkeypatch.setenv("QWEN_GDN_BACKEND", "triton")
    assert "dequantized" in choose_prefill(ours.model).fallback.cause  # so few experts would each get too many rows
    monkeypatch.setattr("qwen_gdn.generation.prefill.MAX_TOKENS", 128)
    assert choose_prefill(ours.model).path is Path.PREFILL_GRAPH
    with mock.patch("qwen_gdn.layers.moe.expand", side_effect=AssertionError):
        for _ in range(3):  # a graph is captured for a length that comes again
            assert_close(ours(ids, use_cache=True).logits, stock(ids).logits)
