"""The MTP head: its logits against Transformers', how a model keeps it, and the checkpoints that are refused."""

import copy
import pickle
import re
import weakref

import peft
import pytest
import torch
import transformers
from transformers import modeling_layers

import qwen_gdn
from qwen_gdn.batch.metadata import BatchMetadata
from qwen_gdn.layers.mtp import rotary_tables
from qwen_gdn.layers.quantized import Quantized
from qwen_gdn.modeling.mtp import backbone_of, load_head, read_head, store_head
from tests.modeling import tiny
from tests.modeling.mtp_heads import add_head, head_tensors, load_with_head, write_with_head
from tests.quantization.checkpoints import FORMATS, PROJECTION, write_quantized


@torch.no_grad()
def head_logits(model, ids):
    """Row t holds the head's prediction of token t + 2."""
    backbone = backbone_of(model)
    hidden = backbone(ids[:, :-1], use_cache=False).last_hidden_state
    tables = rotary_tables(backbone, hidden, torch.arange(hidden.shape[1], device=ids.device)[None])
    return model.lm_head(load_head(model)(backbone.embed_tokens(ids[:, 1:]), hidden, tables))


@torch.no_grad()
def stock_logits(folder, kind, ids):
    """The same from `MtpModel`, which loads the released names itself and numbers the positions from 1."""
    stock = tiny.auto_class(kind).from_pretrained(folder).to(tiny.DEVICE)
    config = stock.config.get_text_config()
    config.num_mtp_layers, config.mtp_layer_types = 1, ["full_attention"]
    head = modeling_layers.MtpModel.from_pretrained(stock).to(tiny.DEVICE)
    hidden = stock.get_decoder()(ids[:, :-1], use_cache=False).last_hidden_state
    positions = torch.arange(1, ids.shape[1], device=ids.device).expand(len(ids), -1)
    ends = range(1, ids.shape[1])
    return torch.cat([head(ids[:, 1 : n + 1], hidden[:, :n], None, positions[:, :n], None)[1] for n in ends], dim=1)


@pytest.mark.skipif(transformers.__version__.startswith("5.17."), reason="its MtpModel cannot load these checkpoints")
@pytest.mark.parametrize("kind", ["text", "moe_text", "next"])
def test_logits_equal_those_of_transformers(kind, tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}  # it copies the last
    model, ids = load_with_head(tmp_path, kind, **layers), tiny.tokens(2, 9)
    want = stock_logits(tmp_path, kind, ids)
    tiny.assert_close(head_logits(model, ids), want)

    head = load_head(model)
    head.layer_input = lambda embeddings, hidden: head.fc(
        torch.cat((head.pre_fc_norm_hidden(hidden), head.pre_fc_norm_embedding(embeddings)), dim=-1)
    )
    assert tiny.error(head_logits(model, ids), want) > 0.5


@torch.no_grad()
def test_a_cache_continues_the_head_even_under_eager_attention(tmp_path):
    model = qwen_gdn.QwenGDNForCausalLM.from_pretrained(write_with_head(tmp_path), attn_implementation="eager")
    head, (embeddings, hidden) = load_head(model.to(tiny.DEVICE)), torch.randn(2, 2, 7, 64, device=tiny.DEVICE)
    tables = rotary_tables(model.model, hidden, torch.arange(7, device=tiny.DEVICE)[None])
    metadata, parts = BatchMetadata(transformers.DynamicCache(config=head.config), None, continues=True), []
    for part in (slice(0, 4), slice(4, 6), slice(6, 7)):
        parts.append(head(embeddings[:, part], hidden[:, part], tuple(x[:, part] for x in tables), metadata))
    tiny.assert_close(torch.cat(parts, dim=1), head(embeddings, hidden, tables))


def test_every_way_to_load_a_model_gives_the_same_head(tmp_path):
    folder = write_with_head(tmp_path, "moe_multimodal")
    want = load_head(qwen_gdn.QwenGDNForCausalLM.from_pretrained(folder)).state_dict()
    adapted = qwen_gdn.QwenGDNForCausalLM.from_pretrained(folder)
    models = [
        qwen_gdn.QwenGDNForConditionalGeneration.from_pretrained(folder),
        qwen_gdn.QwenGDNModel.from_pretrained(folder),
        qwen_gdn.patch(tiny.auto_class("multimodal").from_pretrained(folder)),
        peft.get_peft_model(adapted, peft.LoraConfig(r=2, target_modules=qwen_gdn.lora_targets(adapted))),
    ]
    stacked = {f"model.{name}": x for name, x in head_tensors("moe_multimodal", stacked=True).items()}
    models.append(qwen_gdn.QwenGDNForCausalLM.from_pretrained(add_head(folder, stacked)))
    for model in models:
        tiny.assert_same_tensors(load_head(model).state_dict(), want)
    assert load_head(models[3]) is load_head(adapted)


def test_the_head_is_kept_but_is_no_part_of_the_model(tmp_path):
    model = load_with_head(tmp_path / "source")
    names, size = list(model.state_dict()), len(pickle.dumps(model))
    with torch.inference_mode():
        head = load_head(model)
    assert load_head(model) is head
    assert not any(parameter.is_inference() or parameter.requires_grad for parameter in head.parameters())
    assert list(model.state_dict()) == names
    assert head not in list(model.modules())
    assert len(pickle.dumps(model)) < size + 200
    tiny.assert_same_tensors(load_head(copy.deepcopy(model)).state_dict(), head.state_dict())
    head.fc.weight.zero_()
    model.save_pretrained(tmp_path / "saved")
    tiny.assert_same_tensors(tiny.stored_tensors(tmp_path / "saved"), tiny.stored_tensors(tmp_path / "source"))


def test_the_head_follows_the_model_and_is_freed_with_its_graphs(tmp_path):
    model = load_with_head(tmp_path)
    first = weakref.ref(load_head(model))
    assert {parameter.dtype for parameter in load_head(model.bfloat16()).parameters()} == {torch.bfloat16}
    assert first() is None
    second = weakref.ref(load_head(model.float().cpu()))
    assert second().fc.weight.equal(head_tensors()["mtp.fc.weight"])  # not rounded on the way
    qwen_gdn.release_memory(model)
    assert second() is None
    with pytest.raises(ValueError, match="offloaded"):
        load_head(model.to("meta"))


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("front", [qwen_gdn.QwenGDNForCausalLM, qwen_gdn.QwenGDNModel])
def test_a_stored_head_keeps_the_names_and_dtypes_of_the_source(front, stacked, tmp_path):
    source = {name: tensor.bfloat16() for name, tensor in head_tensors("moe_text", stacked).items()}
    model = front.from_pretrained(add_head(write_with_head(tmp_path / "source", "moe_text"), source))
    before, head = load_head(model), read_head(model, torch.device("cpu"), torch.float32)
    for parameter in head.parameters():
        parameter.mul_(2)
    store_head(model, head)
    assert load_head(model).fc.weight.equal(2 * before.fc.weight)
    model.save_pretrained(tmp_path / "saved")
    saved = {name: x for name, x in tiny.stored_tensors(tmp_path / "saved").items() if name.startswith("mtp.")}
    tiny.assert_same_tensors(saved, {name: 2 * tensor for name, tensor in source.items()})


@pytest.mark.parametrize("format", ["fp8", "gptq", "nvfp4"])
def test_a_quantized_head_stays_packed(format, tmp_path):
    """As in the released FP8 checkpoints, fc and the routers are not quantized."""
    quantized, plain = write_quantized(tmp_path, format, "moe_text")
    coded, values = {}, head_tensors("moe_text")
    for name, tensor in list(values.items()):
        parts, values[name] = FORMATS[format][1](tensor) if PROJECTION.search(name) else ({"weight": tensor}, tensor)
        coded |= {name.removesuffix("weight") + part: value.contiguous() for part, value in parts.items()}
    folders, ids = (add_head(quantized, coded), add_head(plain, values)), tiny.tokens(1, 6)
    got, want = (qwen_gdn.QwenGDNForCausalLM.from_pretrained(folder).to(tiny.DEVICE) for folder in folders)
    layer = load_head(got).layers[0]
    assert isinstance(layer.mlp.experts, Quantized)
    assert isinstance(layer.self_attn.q_proj, Quantized)
    tiny.assert_close(head_logits(got, ids), head_logits(want, ids))
    with pytest.raises(ValueError, match="quantized MTP head"):
        store_head(got, load_head(got))
    assert not isinstance(load_head(got.dequantize()).layers[0].mlp.experts, Quantized)


def test_a_model_that_is_quantized_as_it_loads_keeps_its_head_as_stored(tmp_path):
    rounding = qwen_gdn.QuantizationConfig("fp8")
    model = qwen_gdn.QwenGDNForCausalLM.from_pretrained(write_with_head(tmp_path), quantization_config=rounding)
    tiny.assert_same_tensors(load_head(model).state_dict(prefix="mtp."), head_tensors())


_EXPERT = "mtp.layers.0.mlp.experts.3.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict.clear, "has no MTP head"),
        (lambda tensors: tensors.pop("mtp.norm.weight"), "has only part of an MTP head: it lacks mtp.norm.weight."),
        (lambda tensors: tensors.pop(_EXPERT), f"lacks {_EXPERT}."),
        (lambda tensors: tensors.update({_EXPERT: torch.ones(1, 64)}), "is F32 (1, 64), but the config calls for"),
        (lambda tensors: tensors.update({"mtp.layers.1.mlp.gate.weight": torch.ones(1)}), "has mtp.layers.1.mlp.gate"),
    ],
)
def test_a_checkpoint_without_a_whole_head_is_refused(change, message, tmp_path):
    change(tensors := head_tensors("moe_text"))
    model = qwen_gdn.QwenGDNForCausalLM.from_pretrained(add_head(write_with_head(tmp_path, "moe_text"), tensors))
    with pytest.raises(ValueError, match=re.escape(message)) as refusal:
        load_head(model)
    assert str(tmp_path) in str(refusal.value)


def test_a_model_from_a_config_and_a_stock_model_are_refused():
    ours, stock = tiny.make_pair()
    with pytest.raises(ValueError, match="This model has no MTP head"):
        load_head(ours)
    with pytest.raises(ValueError, match=r"qwen_gdn\.patch"):
        load_head(stock)
