"""Loading through every class, and saving without loss."""

import copy
import json
import pickle
import shutil

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel

import qwen_gdn
from qwen_gdn import QwenGDNForCausalLM, QwenGDNForConditionalGeneration, QwenGDNModel
from tests.finetuning.helpers import make_tokenizer
from tests.modeling import tiny
from tests.modeling.hub import TOKEN, stand_in_hub
from tests.modeling.tiny import DEVICE, assert_close, assert_same_tensors, greedy, stored_tensors, tokens

CLASSES = {
    AutoModel: QwenGDNModel,
    AutoModelForCausalLM: QwenGDNForCausalLM,
    AutoModelForImageTextToText: QwenGDNForConditionalGeneration,
}
CASES = [
    pytest.param(auto, kind, tied, id=f"{auto.__name__}-{kind}-{'tied' if tied else 'untied'}")
    for auto in CLASSES
    for kind in tiny.KINDS
    for tied in ((False,) if kind.startswith(("moe", "next")) else (True, False))
    if "multimodal" in kind or auto is not AutoModelForImageTextToText
]


def is_ours(model):
    return "2 of 2 Gated DeltaNet layers run on qwen_gdn" in qwen_gdn.describe(model)


def without(source, destination, *names):
    shutil.copytree(source, destination)
    tiny.write_tensors(destination, {name: t for name, t in stored_tensors(source).items() if name not in names})
    return destination


@pytest.mark.parametrize(("auto", "kind", "tied"), CASES)
def test_auto_classes_load_ours_with_the_flag_and_stock_without(auto, kind, tied, checkpoints, tmp_path):
    folder = qwen_gdn.convert(checkpoints(kind, tied), tmp_path / "converted")
    ours = auto.from_pretrained(folder, trust_remote_code=True).to(DEVICE)
    stock = auto.from_pretrained(folder).to(DEVICE)
    fresh = auto.from_config(AutoConfig.from_pretrained(folder), trust_remote_code=True)
    for model in (ours, fresh):
        assert isinstance(model, CLASSES[auto]) and isinstance(model, PreTrainedModel) and is_ours(model)
        assert type(model).__module__.startswith("qwen_gdn.modeling")
        assert model.state_dict().keys() == stock.state_dict().keys()
    assert type(stock).__module__.startswith("transformers.") and not is_ours(stock)
    ids = tokens(2, 9)
    assert_close(ours(ids)[0], stock(ids)[0])
    assert torch.equal(greedy(ours, ids, 3), greedy(tiny.make_stock(kind, tied), ids, 3))


@pytest.mark.parametrize(("auto", "kind", "tied"), CASES)
def test_a_save_keeps_every_tensor_bit_for_bit(auto, kind, tied, checkpoints, tmp_path):
    source = checkpoints(kind, tied, torch.bfloat16)
    model = CLASSES[auto].from_pretrained(source)
    assert model.dtype == torch.bfloat16
    model.save_pretrained(tmp_path)
    assert_same_tensors(stored_tensors(tmp_path), stored_tensors(source))
    saved, original = (json.loads((folder / "config.json").read_text()) for folder in (tmp_path, source))
    assert (saved["model_type"], saved["architectures"]) == (original["model_type"], original["architectures"])
    assert [path.name for path in tmp_path.glob("*.py")] == ["modeling_qwen_gdn.py"]
    _, report = tiny.auto_class(kind).from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert_same_tensors(auto.from_pretrained(tmp_path, trust_remote_code=True).state_dict(), model.state_dict())


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_a_model_from_a_config_saves_and_reloads(kind, tmp_path):
    model = tiny.make_ours(kind).cpu()
    model.save_pretrained(tmp_path / "new" / "folder")
    again = tiny.auto_class(kind).from_pretrained(tmp_path / "new" / "folder", trust_remote_code=True)
    assert is_ours(again)
    assert_same_tensors(again.state_dict(), model.state_dict())


def test_saves_stay_whole_when_the_source_is_overwritten_and_deleted(checkpoints, tmp_path):
    source = shutil.copytree(checkpoints(), tmp_path / "source")
    want = stored_tensors(source)
    model = QwenGDNForCausalLM.from_pretrained(source)
    for size in ("100KB", "1GB", "200KB"):
        model.model.norm.weight.data += 1
        want["model.language_model.norm.weight"] += 1
        model.save_pretrained(source, max_shard_size=size)
        assert_same_tensors(stored_tensors(source), want)
        assert_same_tensors(QwenGDNForCausalLM.from_pretrained(source).state_dict(), model.state_dict())
    assert (source / "chat_template.jinja").is_file()
    shutil.rmtree(source)
    copy.deepcopy(model).save_pretrained(tmp_path / "copy")
    assert_same_tensors(stored_tensors(tmp_path / "copy"), want)


def test_a_failed_save_leaves_the_folder_as_it_was(checkpoints, tmp_path, monkeypatch):
    source = shutil.copytree(checkpoints(), tmp_path / "source")
    before = {path.name: path.read_bytes() for path in source.iterdir()}

    def full_disk(*args, **kwargs):
        raise OSError("No space left on device")

    monkeypatch.setattr("qwen_gdn.checkpoint.save.save_file", full_disk)
    model = QwenGDNForCausalLM.from_pretrained(source)
    for destination in (source, tmp_path / "new"):
        with pytest.raises(OSError, match="No space"):
            model.save_pretrained(destination)
    assert {path.name: path.read_bytes() for path in source.iterdir()} == before
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("load", ["text class", "patch"])
@pytest.mark.parametrize("prefix", ["model.language_model.visual.", "vision_tower.", "model.vision_model.layers."])
def test_tensors_that_the_model_has_no_place_for_are_kept(prefix, load, checkpoints, tmp_path):
    source = shutil.copytree(checkpoints("moe_multimodal", tied=False), tmp_path / "source")
    want = {name.replace("model.visual.", prefix): tensor for name, tensor in stored_tensors(source).items()}
    strays = ("layers.0.adapter.weight", "layers.1.self_attn.q_proj.bias", "layers.3.mlp.experts.down_proj")
    want |= {f"model.language_model.{name}": torch.randn(3) for name in strays} | {"v_head.weight": torch.randn(3)}
    tiny.write_tensors(source, want)
    if load == "patch":
        model = qwen_gdn.patch(AutoModelForCausalLM.from_pretrained(source))
    else:
        model = QwenGDNForCausalLM.from_pretrained(source)
    assert "model.language_model.norm.weight" not in model._carried.tensors
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(stored_tensors(tmp_path / "saved"), want)


def test_layers_that_the_caller_cuts_off_are_not_saved(checkpoints, tmp_path):
    source, kinds = checkpoints("text"), ["linear_attention", "full_attention"]
    QwenGDNForCausalLM.from_pretrained(source, num_hidden_layers=2, layer_types=kinds).save_pretrained(tmp_path)
    want = {name: tensor for name, tensor in stored_tensors(source).items() if "layers.2." not in name}
    assert_same_tensors(stored_tensors(tmp_path), want)


def test_tensors_that_a_key_mapping_renames_are_not_held_twice(checkpoints, tmp_path):
    source = shutil.copytree(checkpoints("text"), tmp_path / "source")
    tiny.write_tensors(source, {name.replace("model.", "body."): t for name, t in stored_tensors(source).items()})
    model = QwenGDNForCausalLM.from_pretrained(source, key_mapping={r"^body\.": "model."})
    assert model._carried.tensors.keys() == {"mtp.fc.weight", "mtp.norm.weight"}


def test_a_scale_that_no_layer_applied_is_refused(checkpoints, tmp_path):
    source, name = shutil.copytree(checkpoints("text"), tmp_path / "source"), "model.layers.0.mlp.gate_proj"
    tiny.write_tensors(source, stored_tensors(source) | {f"{name}.weight_scale_inv": torch.ones(1, 1)})
    with pytest.raises(ValueError, match=f"{name}.weight_scale_inv, which .* did not apply"):
        QwenGDNForCausalLM.from_pretrained(source)


@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_bitsandbytes_on_a_moe_model_warns_of_the_routed_experts(bits, checkpoints, recwarn):
    pytest.importorskip("bitsandbytes")
    for kind, warns in (("text", False), ("moe_text", True)):
        settings = transformers.BitsAndBytesConfig(**{bits: True})
        QwenGDNForCausalLM.from_pretrained(checkpoints(kind, False), quantization_config=settings, device_map=DEVICE)
        assert any("does not quantize the routed experts" in str(each.message) for each in recwarn) == warns


def test_a_tied_head_that_the_source_stores_is_saved_too(checkpoints, tmp_path):
    source = shutil.copytree(checkpoints(), tmp_path / "source")
    want = stored_tensors(source)
    want["lm_head.weight"] = want["model.language_model.embed_tokens.weight"].clone()
    tiny.write_tensors(source, want)
    QwenGDNForCausalLM.from_pretrained(source).save_pretrained(tmp_path / "saved")
    assert_same_tensors(stored_tensors(tmp_path / "saved"), want)


@pytest.mark.parametrize("ours_class", CLASSES.values())
def test_a_resized_vocabulary_is_saved(ours_class, checkpoints, tmp_path):
    model = ours_class.from_pretrained(checkpoints(tied=False))
    model.resize_token_embeddings(136, mean_resizing=False)
    model.save_pretrained(tmp_path)
    assert AutoModelForImageTextToText.from_pretrained(tmp_path).lm_head.weight.shape == (136, 64)


def test_a_variant_is_saved_beside_the_plain_weights(checkpoints, tmp_path):
    model = QwenGDNForCausalLM.from_pretrained(checkpoints())
    model.save_pretrained(tmp_path)
    model.model.norm.weight.data += 1
    model.save_pretrained(tmp_path, variant="tuned")
    assert_same_tensors(QwenGDNForCausalLM.from_pretrained(tmp_path, variant="tuned").state_dict(), model.state_dict())
    assert_close(QwenGDNForCausalLM.from_pretrained(tmp_path).model.norm.weight + 1, model.model.norm.weight)


@pytest.mark.parametrize("ours_class", CLASSES.values())
@pytest.mark.parametrize("name", ["layers.2.linear_attn.A_log", "embed_tokens.weight"])
def test_a_missing_tensor_is_refused_by_name(ours_class, name, checkpoints, tmp_path):
    folder = without(checkpoints(), tmp_path / "broken", f"model.language_model.{name}")
    with pytest.raises(ValueError, match=f"lacks .*{name}"):
        ours_class.from_pretrained(folder)


def test_a_missing_head_stops_only_what_needs_it(checkpoints, tmp_path):
    folder = without(checkpoints(tied=False), tmp_path / "headless", "lm_head.weight")
    with pytest.raises(ValueError, match=r"lacks lm_head\.weight"):
        QwenGDNForCausalLM.from_pretrained(folder)
    body = QwenGDNModel.from_pretrained(folder).to(DEVICE)
    with pytest.raises(ValueError, match=r"without lm_head\.weight"):
        body.generate(tokens(1, 3))
    body.save_pretrained(tmp_path / "saved")
    assert_same_tensors(stored_tensors(tmp_path / "saved"), stored_tensors(folder))


def test_a_missing_vision_tower_stops_only_what_needs_it(checkpoints, tmp_path):
    folder = without(checkpoints(), tmp_path / "blind", "model.visual.pos_embed.weight")
    with pytest.raises(ValueError, match=r"lacks model\.visual\.pos_embed\.weight.*QwenGDNForCausalLM"):
        QwenGDNForConditionalGeneration.from_pretrained(folder)
    assert is_ours(QwenGDNForCausalLM.from_pretrained(folder))


@pytest.mark.parametrize(
    ("ours_class", "kind"), [(QwenGDNModel, "text"), (QwenGDNModel, "multimodal"), (QwenGDNForCausalLM, "text")]
)
def test_what_stock_auto_model_saved_loads(ours_class, kind, checkpoints, tmp_path):
    AutoModel.from_pretrained(checkpoints(kind)).save_pretrained(tmp_path)
    want = ours_class.from_pretrained(checkpoints(kind)).state_dict()
    ours_class.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert_same_tensors(ours_class.from_pretrained(tmp_path).state_dict(), want)


def test_wrong_models_are_named(checkpoints, tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="model_type 'llama'"):
        QwenGDNForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="model_type 'llama'"):
        QwenGDNModel.from_config(transformers.LlamaConfig())
    with pytest.raises(ValueError, match=r"'qwen3_5_text' config\. QwenGDNForCausalLM"):
        QwenGDNForConditionalGeneration.from_pretrained(checkpoints("text"))
    with pytest.raises(ValueError, match="hidden_act='silu'"):
        QwenGDNForCausalLM.from_config(tiny.make_config(hidden_act="gelu"))
    with pytest.raises(TypeError, match="from_config"):
        QwenGDNForCausalLM(tiny.make_config())


@pytest.mark.parametrize("ours_class", CLASSES.values())
def test_loading_options_arrive(ours_class, checkpoints):
    options = {"dtype": torch.bfloat16, "attn_implementation": "eager", "use_cache": False, "output_loading_info": True}
    model, report = ours_class.from_pretrained(checkpoints(), **options)
    text = model.config.get_text_config()
    assert (model.dtype, text._attn_implementation, text.use_cache) == (torch.bfloat16, "eager", False)
    assert not report["missing_keys"]
    changed = ours_class.from_pretrained(checkpoints(), text_config={"rms_norm_eps": 0.5})
    assert changed.config.get_text_config().rms_norm_eps == 0.5


@pytest.mark.parametrize("ours_class", CLASSES.values())
@pytest.mark.parametrize("saving", [False, True])
def test_push_to_hub_uploads_the_whole_checkpoint(ours_class, saving, checkpoints, tmp_path, monkeypatch):
    model = ours_class.from_pretrained(checkpoints())
    with stand_in_hub(tmp_path / "hub", monkeypatch):
        if saving:
            model.save_pretrained(tmp_path / "saved", push_to_hub=True, repo_id="tests/tiny", token=TOKEN)
        else:
            model.push_to_hub("tests/tiny", token=TOKEN)
    pushed = tmp_path / "hub" / "tests" / "tiny"
    assert_same_tensors(stored_tensors(pushed), stored_tensors(checkpoints()))
    assert is_ours(AutoModelForCausalLM.from_pretrained(pushed, trust_remote_code=True))


@pytest.mark.parametrize("kind", ["multimodal", "moe_text"])
def test_a_pipeline_writes_what_stock_writes(kind, checkpoints, tmp_path):
    folder = qwen_gdn.convert(checkpoints(kind, tied=False), tmp_path / "converted")
    make_tokenizer().save_pretrained(folder)
    ours, stock = (
        transformers.pipeline("text-generation", str(folder), trust_remote_code=flag) for flag in (True, False)
    )
    assert is_ours(ours.model) and not is_ours(stock.model)
    given = transformers.pipeline("text-generation", ours.model, tokenizer=ours.tokenizer)
    options = {"max_new_tokens": 5, "do_sample": False, "return_full_text": False, "batch_size": 2}
    for prompts in (["Hi", "A longer one"], [{"role": "user", "content": "Hi"}]):
        want = stock(prompts, **options)
        assert ours(prompts, **options) == given(prompts, **options) == want
    assert want[0]["generated_text"]


@pytest.mark.parametrize("ours_class", CLASSES.values())
def test_models_survive_copying_and_pickling(ours_class, checkpoints):
    model, ids = ours_class.from_pretrained(checkpoints(tied=False)).to(DEVICE), tokens(1, 5)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert is_ours(twin)
        assert torch.equal(greedy(twin, ids, 3), greedy(model, ids, 3))


@pytest.mark.parametrize("ours_class", [QwenGDNModel, QwenGDNForCausalLM])
def test_offloaded_layers_run(ours_class, checkpoints, tmp_path):
    source, ids = checkpoints("text", tied=False), tokens(1, 6)
    places = dict.fromkeys(
        ["lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb"], 0 if DEVICE == "cuda" else "cpu"
    )
    model = ours_class.from_pretrained(source, device_map=places | {"model.layers": "disk"}, offload_folder=tmp_path)
    assert is_ours(model)
    assert torch.equal(greedy(model, ids, 3), greedy(tiny.make_stock(), ids, 3))


@pytest.mark.parametrize("name", ["Qwen3.5-0.8B", "Qwen3.5-35B-A3B"])
def test_released_tensor_lists_fit(name):
    config = AutoConfig.for_model(**json.loads((tiny.DATA / f"configs/{name}.json").read_text()))
    with torch.device("meta"):
        model = QwenGDNForConditionalGeneration.from_config(config)
    rows = [line.split("\t") for line in (tiny.DATA / f"tensors/{name}.tsv").read_text().splitlines()[1:]]
    want = {name: shape for name, _, shape in rows if not name.startswith("mtp.")}
    assert {name: ",".join(map(str, p.shape)) for name, p in model.named_parameters()} == want
