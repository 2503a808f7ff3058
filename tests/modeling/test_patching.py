"""`patch` and `describe`."""

import copy
import shutil

import pytest
import torch
import transformers
from accelerate import cpu_offload

import qwen_gdn
from tests.modeling import tiny
from tests.modeling.tiny import DEVICE, assert_close, make_stock, tokens


def assert_packs_exactly(patched, stock):
    """The stock model cannot, so this also shows that our forwards run."""
    ids = tokens(1, 10)
    got = patched(input_ids=ids, position_ids=torch.arange(10, device=DEVICE)[None] % 5)[0]
    assert_close(got, torch.cat([stock(input_ids=half)[0] for half in ids.split(5, dim=1)], dim=1))


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_patch_works_in_place_once_and_on_one_model(kind):
    model, stock = make_stock(kind), make_stock(kind)
    parameters = list(model.parameters())
    assert qwen_gdn.patch(model) is model
    classes = [type(module) for module in model.modules()]
    assert classes == [type(module) for module in tiny.make_ours(kind).modules()]
    assert [type(module) for module in qwen_gdn.patch(model).modules()] == classes
    assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))
    assert "0 of 2 Gated DeltaNet layers run on qwen_gdn. Call qwen_gdn.patch" in qwen_gdn.describe(stock)
    assert_packs_exactly(model, stock)
    ids = tokens(2, 6)
    assert torch.equal(tiny.greedy(model, ids, 4), tiny.greedy(stock, ids, 4))
    assert len(model(ids, output_hidden_states=True).hidden_states) == 4


@pytest.mark.parametrize("kind", ["text", "multimodal"])
def test_patch_takes_a_model_without_a_head(kind):
    assert_packs_exactly(qwen_gdn.patch(make_stock(kind).model), make_stock(kind).model)


def test_patch_takes_a_peft_wrapper():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["in_proj_qkv", "q_proj"], init_lora_weights=False)
    stock = peft.get_peft_model(make_stock(), config).eval()
    assert_packs_exactly(qwen_gdn.patch(copy.deepcopy(stock)), stock)


def test_patch_reaches_behind_the_hooks_of_accelerate():
    model = cpu_offload(make_stock().cpu(), execution_device=torch.device(DEVICE))
    assert_packs_exactly(qwen_gdn.patch(model), make_stock())
    assert "2 of 2" in qwen_gdn.describe(model) and f"On {DEVICE}" in qwen_gdn.describe(model)


def test_a_patched_model_saves_what_stock_loading_dropped(checkpoints, tmp_path):
    source = shutil.copytree(checkpoints(), tmp_path / "source")
    first, second = (transformers.AutoModelForCausalLM.from_pretrained(source) for _ in range(2))
    qwen_gdn.patch(first).save_pretrained(tmp_path / "saved")
    tiny.assert_same_tensors(tiny.stored_tensors(tmp_path / "saved"), tiny.stored_tensors(source))
    shutil.rmtree(source)
    with pytest.warns(UserWarning, match="no longer on this machine"):
        qwen_gdn.patch(second)


def test_sources_whose_spare_tensors_cannot_be_kept_warn(checkpoints, tmp_path):
    source = shutil.copytree(checkpoints(), tmp_path / "inner")
    with pytest.warns(UserWarning, match="no safetensors at its top"):
        qwen_gdn.patch(transformers.AutoModelForCausalLM.from_pretrained(tmp_path, subfolder="inner"))
    shutil.copy(source / "config.json", tmp_path)
    torch.save(tiny.stored_tensors(source), tmp_path / "pytorch_model.bin")
    with pytest.warns(UserWarning, match="not in safetensors format"):
        qwen_gdn.QwenGDNForCausalLM.from_pretrained(tmp_path)


def test_a_refused_patch_changes_nothing():
    with pytest.raises(ValueError, match="Linear has no Gated DeltaNet layer"):
        qwen_gdn.patch(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match="not a str"):
        qwen_gdn.patch("Qwen/Qwen3.5-0.8B")
    model = make_stock()
    last = model.model.layers[2].linear_attn
    last.__class__ = type("ShardedGatedDeltaNet", (type(last),), {})
    with pytest.raises(ValueError, match="Cannot patch a ShardedGatedDeltaNet"):
        qwen_gdn.patch(model)
    assert not any(type(module).__module__.startswith("qwen_gdn") for module in model.modules())


def test_describe_names_versions_back_ends_and_reasons(monkeypatch):
    monkeypatch.setenv("QWEN_GDN_BACKEND", "reference")
    report = " ".join(qwen_gdn.describe().split())
    assert f"transformers {transformers.__version__}" in report and f"On {DEVICE}" in report
    assert "chunk_gated_delta_rule reference" in report
    monkeypatch.delenv("QWEN_GDN_BACKEND")
    report = " ".join(qwen_gdn.describe(tiny.make_ours(linear_key_head_dim=24).double()).split())
    assert "float64, heads of 24 x 64: gated_delta_mixer reference" in report and "triton declined: " in report


def test_describe_notices_a_replaced_forward():
    model = tiny.make_ours()
    model.model.layers[0].linear_attn.forward = lambda hidden_states, **kwargs: hidden_states
    assert "1 of 2 Gated DeltaNet layers run on qwen_gdn. Another library" in qwen_gdn.describe(model)
