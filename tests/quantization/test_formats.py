"""Each quantized format gives the stock model's results for its dequantized weights, and is saved as it was."""

import copy
import json
import pickle

import pytest
import torch
import transformers

import qwen_gdn
from qwen_gdn import QwenGDNForCausalLM
from qwen_gdn.layers.quantized import Quantized
from tests.modeling.tiny import (
    DEVICE,
    assert_close,
    auto_class,
    greedy,
    image_prompt,
    our_class,
    stored_tensors,
    tokens,
    write_tensors,
)
from tests.quantization.checkpoints import (
    FORMATS,
    assert_same_bytes,
    awq,
    edit_config,
    fp8,
    nvfp4,
    write_quantized,
)

OTHER_KINDS = [
    pytest.param(format, kind, marks=() if (format, kind) in (("fp8", "text"), ("gptq", "next")) else pytest.mark.full)
    for format in FORMATS
    for kind in ("text", "multimodal", "moe_text", "next")
]


def load_pair(quantized, plain, kind="text", **options):
    stock = auto_class(kind).from_pretrained(plain, **options).to(DEVICE)
    return our_class(kind).from_pretrained(quantized, **options).to(DEVICE), stock


@pytest.mark.parametrize(("format", "kind"), [(format, "moe_multimodal") for format in FORMATS] + OTHER_KINDS)
def test_a_format_equals_its_dequantized_weights_and_saves_the_same_tensors(format, kind, tmp_path):
    quantized, plain = write_quantized(tmp_path, format, kind)
    ids, stock = tokens(2, 9), auto_class(kind).from_pretrained(plain).to(DEVICE)
    for number, front in enumerate(dict.fromkeys([our_class(kind), QwenGDNForCausalLM])):
        model, report = front.from_pretrained(quantized, device_map=DEVICE, output_loading_info=True)
        assert not any(report.values())
        expanded = [name for name, x in model.named_parameters() if "_proj" in name and x.is_floating_point()]
        assert all(name.endswith(("_a.weight", "_b.weight", "_ba.weight")) for name in expanded)
        with torch.no_grad():
            assert_close(model(ids).logits, stock(ids).logits)
        model.save_pretrained(tmp_path / str(number))
        assert_same_bytes(stored_tensors(tmp_path / str(number)), stored_tensors(quantized))
        saved = json.loads((tmp_path / str(number) / "config.json").read_text())
        assert saved["quantization_config"] == FORMATS[format][0]


def test_generation_and_a_quantized_heads_loss_equal_stocks(tmp_path):
    model, stock = load_pair(*write_quantized(tmp_path, "modelopt", "moe_text"))
    ids = tokens(1, 7)
    assert greedy(model, ids).equal(greedy(stock, ids))
    (answer,) = model.generate_batch(ids.tolist(), max_new_tokens=8, do_sample=False, progress_bar=False).values()
    assert answer.generated_tokens == greedy(stock, ids)[0, 7:].tolist()
    model.train().model.embed_tokens.requires_grad_(False)
    output, wanted = model(ids, labels=ids), stock(ids, labels=ids)
    assert_close(output.loss, wanted.loss)
    assert_close(output.logits, wanted.logits)


def test_only_some_modules_may_be_quantized(tmp_path):
    only = r"0\.mlp\.experts.*down_proj|in_proj_z|k_proj"
    model, stock = load_pair(*write_quantized(tmp_path, "gptq", "moe_text", only=only))
    assert sum(isinstance(module, Quantized) for module in model.modules()) == 4
    assert "Quantized weights: 4 in int4." in qwen_gdn.describe(model)
    ids = tokens(2, 5)
    assert_close(model(ids).logits, stock(ids).logits)


def test_a_quantized_vision_tower_runs_with_its_bias_or_is_kept(tmp_path):
    quantized, plain = write_quantized(tmp_path, "awq", "multimodal")
    coded, values, name = stored_tensors(quantized), stored_tensors(plain), "model.visual.blocks.0.mlp.linear_fc1."
    parts, values[f"{name}weight"] = awq(coded.pop(f"{name}weight"))
    coded[f"{name}bias"] = values[f"{name}bias"] = torch.randn(32)
    write_tensors(quantized, coded | {name + part: tensor.contiguous() for part, tensor in parts.items()})
    write_tensors(plain, values)
    (model, stock), prompt = load_pair(quantized, plain, "multimodal"), image_prompt()
    assert_close(model(**prompt).logits, stock(**prompt).logits)
    for number, each in enumerate((model, QwenGDNForCausalLM.from_pretrained(quantized))):
        each.save_pretrained(tmp_path / str(number))
        assert_same_bytes(stored_tensors(tmp_path / str(number)), stored_tensors(quantized))


def test_fp8_experts_may_be_stored_as_stacks_with_scales_that_are_powers_of_two(tmp_path):
    quantized, plain = write_quantized(tmp_path, "fp8-128", "moe_multimodal", only="self_attn")
    values = stored_tensors(plain)
    coded = {name: tensor for name, tensor in stored_tensors(quantized).items() if ".experts." not in name}
    for name in [name for name in values if ".experts." in name]:
        parts, matrices = zip(*(fp8(matrix, dtype=torch.float8_e8m0fnu) for matrix in values[name]), strict=True)
        coded[name], values[name] = torch.stack([part["weight"] for part in parts]), torch.stack(matrices)
        coded[f"{name}_scale_inv"] = torch.stack([part["weight_scale_inv"] for part in parts])
    write_tensors(quantized, coded)
    write_tensors(plain, values)
    (model, stock), ids = load_pair(quantized, plain, "moe_multimodal"), tokens(1, 6)
    assert_close(model(ids).logits, stock(ids).logits)
    model.save_pretrained(tmp_path / "saved")
    assert_same_bytes(stored_tensors(tmp_path / "saved"), coded)


@pytest.mark.parametrize("format", ["fp8", "modelopt"])
def test_casts_and_copies_leave_the_codes_and_scales_alone(format, tmp_path):
    quantized, _ = write_quantized(tmp_path, format, "moe_multimodal", torch.bfloat16)
    model = QwenGDNForCausalLM.from_pretrained(quantized, dtype=torch.float16)
    assert model.dtype == model.model.norm.weight.dtype == model.model.layers[1].self_attn.q_proj.weight.dtype
    assert model.dtype == torch.float16
    model = pickle.loads(pickle.dumps(copy.deepcopy(model).to(torch.bfloat16)))
    assert model.model.layers[1].self_attn.q_proj.weight.dtype == torch.bfloat16
    model.save_pretrained(tmp_path / "saved", max_shard_size="50KB")
    saved, wanted = stored_tensors(tmp_path / "saved"), stored_tensors(quantized)
    names = [name for name in wanted if "scale" in name or wanted[name].itemsize == 1]
    assert_same_bytes({name: saved[name] for name in names}, {name: wanted[name] for name in names})


@pytest.mark.parametrize("format", ["gptq", "awq"])
def test_offloaded_layers_run_and_save(format, tmp_path):
    quantized, plain = write_quantized(tmp_path, format, "moe_text")
    others = ("model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head")
    places = dict.fromkeys(others, DEVICE) | {"model.layers.2": "disk"}
    model = QwenGDNForCausalLM.from_pretrained(quantized, device_map=places, offload_folder=tmp_path / "offload")
    assert model.model.layers[2].mlp.experts.down_proj_codes.is_meta
    ids = tokens(1, 5)
    with torch.no_grad():
        assert_close(model(ids).logits, auto_class("text").from_pretrained(plain).to(DEVICE)(ids).logits)
    model.save_pretrained(tmp_path / "saved")
    assert_same_bytes(stored_tensors(tmp_path / "saved"), stored_tensors(quantized))


def test_the_other_classes_and_a_converted_folder_load(tmp_path):
    quantized, plain = write_quantized(tmp_path, "modelopt", "multimodal")
    converted, ids = qwen_gdn.convert(quantized, tmp_path / "converted"), tokens(1, 6)
    wanted = transformers.AutoModel.from_pretrained(plain).to(DEVICE)(ids).last_hidden_state
    body = transformers.AutoModel.from_pretrained(converted, trust_remote_code=True).to(DEVICE)
    assert_close(body(ids).last_hidden_state, wanted)
    body.save_pretrained(tmp_path / "body")
    assert_same_bytes(stored_tensors(tmp_path / "body"), stored_tensors(quantized))
    classifier = qwen_gdn.QwenGDNForSequenceClassification.from_pretrained(quantized).to(DEVICE)
    assert_close(classifier.model(ids).last_hidden_state, wanted)
    classifier.save_pretrained(tmp_path / "classifier")
    assert stored_tensors(tmp_path / "classifier").keys() == {"score.weight", *stored_tensors(quantized)}


def test_dequantize_gives_a_model_that_stock_loads(tmp_path):
    quantized, plain = write_quantized(tmp_path, "modelopt", "moe_multimodal")
    model = our_class("multimodal").from_pretrained(quantized).dequantize()
    assert not any(isinstance(module, Quantized) for module in model.modules())
    model.save_pretrained(tmp_path / "saved")
    assert "quantization_config" not in json.loads((tmp_path / "saved/config.json").read_text())
    assert not any("scale" in name for name in stored_tensors(tmp_path / "saved"))
    got, wanted = (auto_class("multimodal").from_pretrained(x).state_dict() for x in (tmp_path / "saved", plain))
    assert_same_bytes(got, wanted)


@pytest.mark.parametrize("format", ["fp8", "gptq", "awq", "int4", "modelopt"])
@pytest.mark.parametrize("front", [QwenGDNForCausalLM, qwen_gdn.QwenGDNModel])
def test_dequantize_reaches_what_is_only_kept_for_a_save(format, front, tmp_path):
    quantized, plain = write_quantized(tmp_path, format)
    coded, name = stored_tensors(quantized), "model.layers.0.mlp.up_proj."
    coded |= {key.replace("model.", "mtp."): x.clone() for key, x in coded.items() if key.startswith(name)}
    write_tensors(quantized, coded)
    model = front.from_pretrained(quantized)
    model.save_pretrained(tmp_path / "before")
    model.dequantize().save_pretrained(tmp_path / "saved")
    wanted = stored_tensors(plain)
    wanted["mtp.layers.0.mlp.up_proj.weight"] = wanted[f"{name}weight"]
    assert_same_bytes(stored_tensors(tmp_path / "saved"), wanted)
    assert {x.dtype for x in front.from_pretrained(quantized).to(torch.bfloat16).dequantize().parameters()} == {
        torch.bfloat16
    }


def test_settings_may_be_spelt_otherwise_and_the_dtype_may_be_only_in_the_text_config(tmp_path):
    quantized, plain = write_quantized(tmp_path / "a", "gptq-v2")
    edit_config(quantized, quantization_config={"quant_method": "gptq", "bits": "4", "format": "GPTQ_V2"})
    (model, stock), ids = load_pair(quantized, plain), tokens(1, 5)
    assert_close(model(ids).logits, stock(ids).logits)
    quantized, _ = write_quantized(tmp_path / "b", "modelopt", "multimodal", torch.bfloat16)
    edit_config(quantized, dtype=None)
    assert our_class("multimodal").from_pretrained(quantized).dtype == torch.bfloat16


Q, EXPERT = "model.layers.1.self_attn.q_proj.", "model.layers.0.mlp.experts.2.up_proj."


def without(*names):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if not name.startswith(names)}


def changed(name, change):
    return lambda tensors: tensors | {name: change(tensors.get(name)).contiguous()}


def quantized_too(name):
    return lambda tensors: tensors | {f"{name}.{part}": x for part, x in fp8(tensors[f"{name}.weight"])[0].items()}


def no_weight(tensors):
    return {name: tensor for name, tensor in tensors.items() if name != f"{Q}weight"}


def with_nan(e4m3):
    e4m3.view(torch.uint8)[3, 1] = 255
    return e4m3


def plain_expert(tensors):
    return without(EXPERT)(tensors) | {f"{EXPERT}weight": torch.randn(32, 64)}


FAULTS = [
    ("fp8", without(f"{Q}weight_scale"), "q_proj of .* lacks its weight_scale_inv"),
    ("fp8", without(f"{EXPERT}weight_scale"), r"2\.up_proj of .* lacks its weight_scale_inv"),
    ("fp8", no_weight, "q_proj of .* has weight_scale_inv but no weight"),
    ("fp8", changed(f"{Q}weight", lambda x: x.float()), "q_proj of .* its weight is in F32"),
    ("fp8", changed(f"{Q}weight", lambda x: x.to(torch.float8_e5m2)), "q_proj of .* is stored in F8_E5M2"),
    ("fp8", changed(f"{Q}weight", lambda x: x[1:]), r"q_proj of .* has weight of shape \(511, 64\)"),
    ("fp8", changed(f"{Q}weight_scale_inv", lambda x: x.T), r"q_proj of .* \(1, 11\), .* calls for \(11, 1\)"),
    ("fp8", changed(f"{Q}weight_scale_inv", lambda x: x / 0), "q_proj of .* holds NaN or infinity"),
    ("fp8-128", changed(f"{Q}weight", with_nan), "q_proj of .* holds NaN"),
    ("nvfp4", changed(f"{Q}weight_scale", with_nan), "q_proj of .* holds NaN or"),
    ("fp8", without(EXPERT), r"2\.up_proj of .* is missing"),
    ("fp8", plain_expert, r"2\.up_proj of .* is not quantized like the other experts"),
    ("fp8", quantized_too("model.embed_tokens"), "embed_tokens of .* is quantized, but is neither"),
    ("fp8", quantized_too("model.layers.0.mlp.gate"), r"mlp\.gate of .* is quantized, but is neither"),
    ("gptq", changed(f"{Q}g_idx", lambda x: x.flip(0)), "q_proj of .* activation order"),
    ("gptq", changed(f"{Q}qweight", lambda x: x.repeat(2, 1)), "q_proj of .* has 8 bits"),
    ("gptq", changed(f"{Q}bias", lambda _: torch.ones(512)), "q_proj.bias, but the model has no such bias"),
    ("gptq", without(f"{Q}qweight"), "q_proj of .* lacks its qweight"),
    ("awq", without(f"{Q}qzeros"), "q_proj of .* lacks its qzeros"),
    ("int4", changed(f"{Q}weight_g_idx", lambda _: torch.arange(64)), "q_proj of .* activation order"),
    ("int4", changed(f"{Q}weight_scale", lambda x: x.repeat(1, 3)), "q_proj of .* does not divide its 64 inputs"),
    ("int4-asymmetric", without(f"{Q}weight_zero_point"), "q_proj of .* lacks its weight_zero_point"),
    ("modelopt", without(f"{EXPERT}weight_scale_2"), r"2\.up_proj of .* lacks its weight_scale_2"),
    ("modelopt", changed(f"{Q}pre_quant_scale", lambda _: torch.ones(64)), "q_proj of .* has pre_quant_scale"),
    ("nvfp4", changed(f"{Q}weight_scale", lambda x: x.view(torch.uint8)), "q_proj of .* is not NVFP4"),
]


@pytest.mark.parametrize(("format", "damage", "message"), FAULTS, ids=[fault[2] for fault in FAULTS])
def test_a_faulty_tensor_is_refused_by_name(format, damage, message, tmp_path):
    quantized, _ = write_quantized(tmp_path, format, "moe_text")
    write_tensors(quantized, damage(stored_tensors(quantized)))
    with pytest.raises(ValueError, match=message):
        QwenGDNForCausalLM.from_pretrained(quantized)


@pytest.mark.parametrize(
    ("format", "changes", "message"),
    [
        ("gptq", {"bits": 8}, "by gptq with 8 bits"),
        ("gptq", {"checkpoint_format": "marlin"}, "in the layout 'marlin'"),
        ("gptq", {"quant_method": "fp8"}, "has the tensors of GPTQ or AWQ"),
        ("awq", {"version": "GEMV"}, "in the layout 'gemv'"),
        ("int4", {"transform_config": {"config_groups": {}}}, "after a rotation"),
        ("int4", {"config_groups": {"a": {"weights": {"type": "int", "num_bits": 8}}}}, "integers of 8 bits"),
        ("int4", {"config_groups": {"a": {"weights": {"type": "int", "actorder": "group"}}}}, "activation order"),
    ],
)
def test_a_variant_that_we_do_not_run_is_refused_by_loading_and_converting(format, changes, message, tmp_path):
    quantized, _ = write_quantized(tmp_path, format)
    edit_config(quantized, quantization_config=FORMATS[format][0] | changes)
    with pytest.raises(ValueError, match=message):
        QwenGDNForCausalLM.from_pretrained(quantized)
    with pytest.raises(ValueError, match=message):
        qwen_gdn.convert(quantized, tmp_path / "converted")
    assert not (tmp_path / "converted").exists()


def test_a_quantized_head_cannot_be_tied(tmp_path):
    quantized, _ = write_quantized(tmp_path, "modelopt")
    with pytest.raises(ValueError, match="quantized lm_head, but its config ties"):
        QwenGDNForCausalLM.from_pretrained(quantized, tie_word_embeddings=True)


@pytest.mark.parametrize(("only", "lost"), [(r"experts\.\d", ()), ("", "_scale_inv")], ids=["experts", "no scales"])
def test_fp8_codes_that_the_config_does_not_declare_are_refused(only, lost, tmp_path):
    quantized, _ = write_quantized(tmp_path, "fp8", "moe_text", only=only)
    write_tensors(quantized, {name: x for name, x in stored_tensors(quantized).items() if not name.endswith(lost)})
    edit_config(quantized, quantization_config=None)
    with pytest.raises(ValueError, match=r"weight of .* is quantized to F8_E4M3, but config\.json has no"):
        QwenGDNForCausalLM.from_pretrained(quantized)


def test_activation_order_is_refused_by_converting_unless_the_groups_stay_consecutive(tmp_path):
    quantized, _ = write_quantized(tmp_path / "gptq", "gptq", "moe_text")
    qwen_gdn.convert(quantized, tmp_path / "consecutive")
    write_tensors(quantized, changed(f"{EXPERT}g_idx", lambda x: x.flip(0))(stored_tensors(quantized)))
    with pytest.raises(ValueError, match=r"2\.up_proj of .* activation order"):
        qwen_gdn.convert(quantized, tmp_path / "reordered")

    quantized, _ = write_quantized(tmp_path / "int4", "int4")
    groups = {"a": {"weights": {"type": "int", "actorder": "weight"}}}
    edit_config(quantized, quantization_config=FORMATS["int4"][0] | {"config_groups": groups})
    qwen_gdn.convert(quantized, tmp_path / "static")


@pytest.mark.parametrize("divides", [False, True], ids=["modelopt", "compressed-tensors"])
def test_a_resized_head_is_saved_without_the_scales_that_it_had(divides, tmp_path):
    quantized, _ = write_quantized(tmp_path, "nvfp4")
    tensors, ids = stored_tensors(quantized), tokens(1, 5).cpu()
    head, _ = nvfp4(tensors.pop("lm_head.weight"), divides)
    write_tensors(quantized, tensors | {f"lm_head.{part}": x for part, x in head.items()})
    model = QwenGDNForCausalLM.from_pretrained(quantized)
    model.resize_token_embeddings(136, mean_resizing=False)
    model.save_pretrained(tmp_path / "saved")
    assert stored_tensors(tmp_path / "saved").keys() == tensors.keys() | {"lm_head.weight"}
    assert_close(QwenGDNForCausalLM.from_pretrained(tmp_path / "saved")(ids).logits, model(ids).logits)
