"""`convert`, and the stub that it writes."""

import errno
import json
import shutil
import subprocess
import sys
import tracemalloc

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
from transformers.dynamic_module_utils import get_imports

import qwen_gdn
from qwen_gdn.checkpoint.files import STUB, STUB_FILE
from tests.modeling import tiny
from tests.modeling.hub import put_in_hub_cache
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
        "AutoModelForMultimodalLM": "modeling_qwen_gdn.QwenGDNForConditionalGeneration",
        "AutoModelForSequenceClassification": "modeling_qwen_gdn.QwenGDNForSequenceClassification",
        "AutoModelForTokenClassification": "modeling_qwen_gdn.QwenGDNForTokenClassification",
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


@pytest.mark.filterwarnings("error:Links in")
def test_a_hub_name_is_found_in_the_hub_cache(sharded, tmp_path, monkeypatch):
    put_in_hub_cache(sharded, tmp_path / "hub", "tests/tiny")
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


def test_progress_counts_the_bytes_behind_links_and_memory_stays_small(source, tmp_path, capsys):
    tiny.write_tensors(source, stored_tensors(source) | {"mtp.large": torch.zeros(48 * 10**6, dtype=torch.uint8)})
    snapshot = put_in_hub_cache(source, tmp_path / "hub", "tests/tiny")
    qwen_gdn.convert(source, tmp_path / "first")  # whatever is imported on first use
    capsys.readouterr()
    tracemalloc.start()
    try:
        qwen_gdn.convert(snapshot, tmp_path / "converted")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    printed, size = capsys.readouterr(), f"{(source / 'model.safetensors').stat().st_size / 1e6:.1f}M"
    assert f"{size}/{size}" in printed.err and not printed.out
    assert peak < 16 * 10**6


def test_standalone_changes_only_the_stub_and_can_be_undone(source, tmp_path):
    plain = contents(qwen_gdn.convert(source, tmp_path / "plain"))
    standalone = contents(qwen_gdn.convert(source, tmp_path / "standalone", standalone=True))
    assert standalone.keys() == plain.keys()
    assert [name for name in plain if standalone[name] != plain[name]] == [STUB_FILE]
    assert contents(qwen_gdn.convert(tmp_path / "standalone", tmp_path / "undone")) == plain


def test_where_the_package_is_installed_it_runs_a_standalone_folder(source, tmp_path):
    folder, search_path = qwen_gdn.convert(source, tmp_path / "standalone", standalone=True), set(sys.path)
    stub = (folder / STUB_FILE).read_text()
    assert set(get_imports(folder / STUB_FILE)) <= sys.stdlib_module_names
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    assert isinstance(model, qwen_gdn.QwenGDNForCausalLM)
    assert not [entry for entry in set(sys.path) - search_path if "qwen_gdn-standalone" in entry]
    for destination, want in ((tmp_path / "new", STUB), (folder, stub)):
        model.save_pretrained(destination)
        assert (destination / STUB_FILE).read_text() == want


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

    monkeypatch.setattr("qwen_gdn.checkpoint.files.write_entry_points", interrupt)
    assert_refused(source, KeyboardInterrupt, None)


def test_a_full_disk_is_named_and_leaves_nothing(source, monkeypatch):
    def full_disk(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("qwen_gdn.conversion.copy_companions", full_disk)
    assert_refused(source, OSError, "Cannot write .*converted: No space left on device. Make room")


@pytest.mark.parametrize("name", ["tokenizer.json", "config.json", "model.safetensors", "docs/usage.md"])
def test_a_broken_link_is_named(name, source, tmp_path):
    (source / "docs").mkdir()
    (source / name).unlink(missing_ok=True)
    (source / name).symlink_to(tmp_path / "gone")
    assert_refused(source, FileNotFoundError, f"{name} is a broken link, to .*gone")


def test_links_that_lead_outside_the_source_are_named(source, tmp_path):
    (private := tmp_path / "private").mkdir()
    (private / "diary.txt").write_text("mine")
    (source / "docs").mkdir()
    (source / "docs" / "notes.txt").symlink_to(private / "diary.txt")
    (source / "elsewhere").symlink_to(private)
    (source / "template.txt").symlink_to("chat_template.jinja")
    with pytest.warns(UserWarning) as caught:
        converted = qwen_gdn.convert(source, tmp_path / "converted")
    left_out, links = (str(warning.message) for warning in caught)
    assert ": elsewhere/. " in left_out and not (converted / "elsewhere").exists()
    assert f"copied: docs/notes.txt -> {private / 'diary.txt'}. " in links
    assert (converted / "template.txt").read_text() == "{{ messages }}"


def test_every_other_file_is_kept_or_named(source, tmp_path):
    kept = ["assets/deep/logo.svg", ".gitattributes", "1_Pooling/config.json"]
    named = ["checkpoint-5/model.safetensors", "optimizer.pt", "pytorch_model.bin", "torn.safetensors"]
    for name in [*kept, *named, ".git/HEAD", ".cache/huggingface/download"]:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(name)
    save_file({"mtp.layers.0.weight": torch.ones(3)}, source / "mtp.safetensors")
    shutil.copyfile(source / "model.safetensors", source / "model.backup.safetensors")
    listed = "checkpoint-5/, model.backup.safetensors, optimizer.pt, pytorch_model.bin, torn.safetensors"
    with pytest.warns(UserWarning, match=f"Not copied from .*source: {listed}. "):
        got = contents(qwen_gdn.convert(source, tmp_path / "converted"))
    want = contents(source)
    assert all(got[name] == want[name] for name in [*kept, "mtp.safetensors"])
    assert not [name for name in got if name in named or name.startswith((".git/", ".cache"))]


def test_the_sources_own_auto_map_is_kept_or_named(source, tmp_path):
    kept = {"AutoProcessor": "mine.Processor", "AutoTokenizer": [None, "owner/name--other.Tokenizer"]}
    config = json.loads((source / "config.json").read_text())
    config["auto_map"] = kept | {"AutoModelForCausalLM": "mine.Model", "AutoConfig": "mine.Config"}
    (source / "config.json").write_text(json.dumps(config))
    (source / "mine.py").write_text("")
    with pytest.warns(UserWarning, match=r"for AutoModelForCausalLM \(mine.Model\), AutoConfig \(mine.Config\)\."):
        converted = qwen_gdn.convert(source, tmp_path / "converted")
    model = qwen_gdn.QwenGDNForCausalLM.from_pretrained(converted)
    model.save_pretrained(converted)
    assert kept.items() < json.loads((converted / "config.json").read_text())["auto_map"].items()
    with pytest.warns(UserWarning, match=r"for AutoProcessor \(mine.Processor\)\."):  # a save copies no code
        model.save_pretrained(tmp_path / "saved")


@pytest.mark.parametrize("fields", [{}, {"metadata": None}])
def test_an_index_without_metadata_is_completed(fields, sharded, tmp_path):
    path = sharded / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    path.write_text(json.dumps({"weight_map": index["weight_map"], **fields}), encoding="utf-8-sig")
    with pytest.raises(ValueError, match=r"index\.json has no metadata"):
        qwen_gdn.QwenGDNForCausalLM.from_pretrained(sharded)
    converted = qwen_gdn.convert(sharded, tmp_path / "completed")
    assert json.loads((converted / path.name).read_text()) == index
    AutoModelForCausalLM.from_pretrained(converted)
    path.write_text(json.dumps({"weight_map": ["model.safetensors"]}))
    assert_refused(sharded, ValueError, r"index\.json has no weight_map")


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


def test_quantized_tensors_may_have_other_names(source, tmp_path):
    tensors, config = stored_tensors(source), json.loads((source / "config.json").read_text())
    name = "model.language_model.layers.0.mlp.up_proj"
    tensors[f"{name}.qweight"] = tensors.pop(f"{name}.weight")[:8].to(torch.int32)
    tiny.write_tensors(source, tensors)
    (source / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "gptq"}}))
    assert_refused(source, ValueError, "up_proj of .* lacks its scales")
    # The tensors of a format that another library loads are left for that library to check.
    (source / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "auto-round"}}))
    assert_same_tensors(stored_tensors(qwen_gdn.convert(source, tmp_path / "converted")), tensors)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quantization_config": {"quant_method": "exl3", "bits": 4}}, "the format 'exl3'"),
        ({"quantization_config": {"bits": 4}, "quantization": {"bits": 4}}, "MLX's format"),
        ({"quantization_config": {"quant_algo": "FP8"}}, "a format with no quant_method .*quant_algo"),
    ],
)
def test_a_quantized_format_that_cannot_run_is_named(settings, named, nested, source):
    config = json.loads((source / "config.json").read_text())
    (config["text_config"] if nested else config).update(settings)
    (source / "config.json").write_text(json.dumps(config))
    assert_refused(source, ValueError, f"quantized in {named}.*16-bit original")
    with pytest.raises(ValueError, match=f"quantized in {named}"):
        qwen_gdn.QwenGDNForCausalLM.from_pretrained(source)


def test_quantized_weights_that_the_config_does_not_declare_are_named(source):
    tensors, name = stored_tensors(source), "model.language_model.layers.0.mlp.up_proj.weight"
    tiny.write_tensors(source, tensors | {name: tensors[name].to(torch.float8_e4m3fn)})
    assert_refused(source, ValueError, f"{name} .* is quantized to F8_E4M3")


def test_gguf_is_named(source, tmp_path):
    (source / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    with pytest.warns(UserWarning, match="Not copied .*Q4_K_M.gguf"):
        qwen_gdn.convert(source, tmp_path / "both")
    for name in ("model.safetensors", "config.json"):
        (source / name).unlink()
        assert_refused(source, ValueError, "Q4_K_M.gguf is in GGUF format")
    assert_refused(source / "model-Q4_K_M.gguf", ValueError, "Q4_K_M.gguf is in GGUF format")


def test_without_the_package_the_stub_says_to_install_it_from_a_clone(source, tmp_path):
    stub = qwen_gdn.convert(source, tmp_path / "converted") / "modeling_qwen_gdn.py"
    assert get_imports(stub) == []  # Transformers would suggest `pip install` for each
    result = subprocess.run([sys.executable, "-I", "-S", stub], capture_output=True, text=True, check=False)
    assert "ImportError" in result.stderr and "from a clone" in result.stderr
    assert "pip install" not in result.stderr
