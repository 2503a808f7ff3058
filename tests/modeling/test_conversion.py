"""`convert`, and the stub that it writes."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.dynamic_module_utils import get_imports

import qwen_gdn
from tests.modeling import tiny
from tests.modeling.tiny import assert_same_tensors, stored_tensors


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def source(checkpoints, tmp_path):
    return shutil.copytree(checkpoints(), tmp_path / "source")


@pytest.fixture
def sharded(checkpoints, tmp_path):
    model = qwen_gdn.QwenGDNForCausalLM.from_pretrained(checkpoints())
    model.save_pretrained(tmp_path / "sharded", max_shard_size="200KB")
    return tmp_path / "sharded"


def assert_refused(source, error, message):
    before = set(source.parent.iterdir())
    with pytest.raises(error, match=message):
        qwen_gdn.convert(source, source.parent / "converted")
    assert set(source.parent.iterdir()) == before


@pytest.mark.parametrize("exists", [False, True])
def test_only_the_stub_and_auto_map_are_added(source, tmp_path, exists):
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates" / "tools.jinja").write_text("{{ tools }}")
    if exists:
        (tmp_path / "converted").mkdir()
    got, want = contents(qwen_gdn.convert(str(source), str(tmp_path / "converted"))), contents(source)
    config = json.loads(got.pop("config.json"))
    assert config.pop("auto_map") == {
        "AutoModel": "modeling_qwen_gdn.QwenGDNModel",
        "AutoModelForCausalLM": "modeling_qwen_gdn.QwenGDNForCausalLM",
        "AutoModelForImageTextToText": "modeling_qwen_gdn.QwenGDNForConditionalGeneration",
    }
    assert config == json.loads(want.pop("config.json"))
    assert got.pop("modeling_qwen_gdn.py")
    assert got == want


def test_later_writes_never_reach_the_source(source, tmp_path):
    before = contents(source)
    converted = qwen_gdn.convert(source, tmp_path / "converted")
    model = AutoModelForCausalLM.from_pretrained(converted, trust_remote_code=True)
    for path in converted.iterdir():
        assert not path.samefile(source / path.name) if (source / path.name).exists() else path.suffix == ".py"
    model.model.norm.weight.data += 1
    model.save_pretrained(converted)
    (converted / "chat_template.jinja").write_text("changed")
    assert contents(source) == before


def test_a_hub_name_is_found_in_the_hub_cache(sharded, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub" / "models--tests--tiny", "1" * 40
    for part in ("blobs", "refs", f"snapshots/{commit}"):
        (repository / part).mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    for number, path in enumerate(sharded.iterdir()):
        shutil.copyfile(path, repository / "blobs" / str(number))
        (repository / "snapshots" / commit / path.name).symlink_to(f"../../blobs/{number}")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))

    converted = qwen_gdn.convert("tests/tiny", tmp_path / "converted")
    assert not any(path.is_symlink() for path in converted.iterdir())
    assert contents(converted) == contents(sharded)
    qwen_gdn.QwenGDNForCausalLM.from_pretrained("tests/tiny").save_pretrained(tmp_path / "loaded")
    qwen_gdn.patch(AutoModelForCausalLM.from_pretrained("tests/tiny")).save_pretrained(tmp_path / "patched")
    for name in ("loaded", "patched"):
        assert_same_tensors(stored_tensors(tmp_path / name), stored_tensors(sharded))
    with pytest.raises(FileNotFoundError, match="tests/absent is not a folder, and the Hub"):
        qwen_gdn.convert("tests/absent", tmp_path / "other")


def test_bad_destinations_are_refused(source, tmp_path):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    for destination in (tmp_path / "taken", tmp_path / "taken" / "notes.txt", source):
        with pytest.raises(FileExistsError, match="not an empty folder"):
            qwen_gdn.convert(source, destination)
    with pytest.raises(ValueError, match="inside the source"):
        qwen_gdn.convert(source, source / "fast")
    assert contents(tmp_path) == before


def test_an_interrupted_conversion_leaves_nothing(source, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr("qwen_gdn.modeling.folder.write_entry_points", interrupt)
    assert_refused(source, KeyboardInterrupt, None)


def test_a_bad_config_is_named(source):
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"model_type": "llama"}))
    assert_refused(source, ValueError, "model_type 'llama'")
    config["text_config"]["intermediate_size"] = 80
    (source / "config.json").write_text(json.dumps(config))
    assert_refused(source, ValueError, r"mlp\.gate_proj\.weight .* has shape \(96, 64\)")
    (source / "config.json").write_text("{")
    assert_refused(source, ValueError, "config.json is not valid JSON")
    (source / "config.json").unlink()
    assert_refused(source, FileNotFoundError, "has no config.json")
    assert_refused(source / "nowhere", FileNotFoundError, "nowhere is not a folder")


def test_a_truncated_or_absent_shard_is_named(sharded):
    shard = sorted(sharded.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-10])
    assert_refused(sharded, ValueError, f"{shard.name} is truncated")
    with pytest.raises(ValueError, match=f"{shard.name} is truncated"):
        qwen_gdn.QwenGDNForCausalLM.from_pretrained(sharded)
    shard.unlink()
    assert_refused(sharded, FileNotFoundError, f"lists {shard.name}")
    (sharded / "model.safetensors.index.json").unlink()
    assert_refused(sharded, FileNotFoundError, "safetensors format")


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("multimodal", "model.language_model.layers.0.linear_attn.dt_bias"),
        ("text", "lm_head.weight"),
        ("next", "model.layers.1.mlp.experts.3.up_proj.weight"),
    ],
)
def test_a_missing_tensor_is_named(kind, name, checkpoints, tmp_path):
    source = shutil.copytree(checkpoints(kind, tied=False), tmp_path / "source")
    tensors = stored_tensors(source)
    del tensors[name]
    tiny.write_tensors(source, tensors)
    assert_refused(source, ValueError, f"lacks {name}\\. ")
    with pytest.raises(ValueError, match=f"lacks {name}\\. "):
        qwen_gdn.QwenGDNForCausalLM.from_pretrained(source)


def test_quantised_tensors_may_have_other_names(source, tmp_path):
    tensors, config = stored_tensors(source), json.loads((source / "config.json").read_text())
    name = "model.language_model.layers.0.mlp.up_proj"
    tensors[f"{name}.qweight"] = tensors.pop(f"{name}.weight")[:8].to(torch.int32)
    tiny.write_tensors(source, tensors)
    (source / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "gptq", "bits": 4}})
    )
    assert_same_tensors(stored_tensors(qwen_gdn.convert(source, tmp_path / "converted")), tensors)


def test_without_the_package_the_stub_says_to_install_it_from_a_clone(source, tmp_path):
    stub = qwen_gdn.convert(source, tmp_path / "converted") / "modeling_qwen_gdn.py"
    assert get_imports(stub) == []  # Transformers would suggest `pip install` for each
    result = subprocess.run([sys.executable, "-I", "-S", stub], capture_output=True, text=True, check=False)
    assert "ImportError" in result.stderr and "from a clone" in result.stderr
    assert "pip install" not in result.stderr
