"""`patch` and `describe`."""

import contextlib
import copy
import shutil
from unittest import mock

import pytest
import torch
import transformers
from accelerate import cpu_offload

import qwen_gdn
from qwen_gdn.generation import bucket, loop, support
from tests.finetuning.conftest import fresh_accelerate, models  # noqa: F401
from tests.finetuning.helpers import STEP, pairs
from tests.modeling import tiny
from tests.modeling.tiny import DEVICE, assert_close, make_stock, tokens

_SPELLING = "activation" if hasattr(transformers.TrainingArguments, "activation_checkpointing") else "gradient"
NO_CHECKPOINTING = {f"{_SPELLING}_checkpointing": False}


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


def paths_taken(model):
    """The calls that a training step and four greedy tokens make, their results, and the report."""
    spied_on = {
        "mixer": (qwen_gdn.kernels, "gated_delta_mixer"),
        "norm": (qwen_gdn.kernels, "norm"),
        "fused loss": (qwen_gdn.kernels, "fused_linear_cross_entropy"),
        "graphed step": (bucket.DecodeBucket, "step"),
        "graphed loop": (loop.Loop, "run"),
    }
    ids = torch.arange(1, 7, device=DEVICE)[None]
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(support, "DEVICES", ("cuda", "cpu")))
        spies = {
            name: stack.enter_context(mock.patch.object(*place, autospec=True, side_effect=getattr(*place)))
            for name, place in spied_on.items()
        }
        model.to(DEVICE).train()(ids, labels=ids)
        drawn = tiny.greedy(model.eval(), ids, 4, use_cache=True, eos_token_id=None).tolist()
        return {name: spy.call_count for name, spy in spies.items()} | {
            "tokens": drawn,
            "report": qwen_gdn.describe(model),
        }


@pytest.mark.parametrize("kind", ["text", "multimodal", "moe_text"])
def test_a_patched_model_takes_the_paths_of_a_loaded_one(kind, checkpoints):
    want = paths_taken(tiny.our_class(kind).from_pretrained(checkpoints(kind)))
    assert paths_taken(qwen_gdn.patch(tiny.auto_class(kind).from_pretrained(checkpoints(kind)))) == want
    assert want["mixer"] and want["fused loss"] == 1
    assert "moe" in kind or want["graphed loop"] == 1


def test_it_removes_the_default_kernels_from_the_hub_and_nobody_elses(checkpoints):
    stock = tiny.auto_class("text").from_pretrained(checkpoints("text"))
    if not hasattr(stock, "reset_kernels"):
        pytest.skip("this Transformers loads kernels from the Hub only when asked")
    kernels = pytest.importorskip("kernels")

    class Silu(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.silu(x)

    class Repository:
        def load(self):
            return Silu

    with kernels.use_kernel_mapping({"SiLU": {"cpu": Repository()}}, inherit_mapping=False):
        kernels.kernelize(stock, mode=kernels.Mode.INFERENCE, device="cpu")
    activation, norm = stock.model.layers[0].mlp.act_fn, stock.model.norm
    assert stock.use_kernels and activation.forward.__func__ is Silu.forward
    norm.forward = theirs = lambda x: x
    qwen_gdn.patch(stock).train().eval()
    assert "forward" not in vars(activation) and norm.forward is theirs and not stock.use_kernels


def test_a_model_that_trl_loaded_takes_the_paths_of_a_loaded_one(models, tmp_path):  # noqa: F811
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

    def held_by_trl(model):
        arguments = trl.SFTConfig(tmp_path, **STEP, use_cpu=DEVICE == "cpu", bf16=False, **NO_CHECKPOINTING)
        arguments._n_gpu = min(arguments.n_gpu, 1)
        return trl.SFTTrainer(model, arguments, train_dataset=datasets.Dataset.from_list(pairs(2))).model

    source, load = str(models("text")), qwen_gdn.QwenGDNForCausalLM.from_pretrained
    patched = qwen_gdn.patch(held_by_trl(source))
    got, want = paths_taken(patched), paths_taken(held_by_trl(load(source)))
    # TRL trains with its own loss. For other calls with labels, its wrapper holds on to the forward that it found.
    assert got == want | {"fused loss": 0} and (got["graphed step"], got["graphed loop"]) == (3, 1)
    del patched.forward
    got = paths_taken(patched)
    assert got == paths_taken(load(source)) and got["fused loss"] == got["graphed loop"] == 1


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


def test_describe_names_versions_backends_and_reasons(monkeypatch):
    monkeypatch.setenv("QWEN_GDN_BACKEND", "reference")
    report = " ".join(qwen_gdn.describe().split())
    assert f"transformers {transformers.__version__}" in report and f"On {DEVICE}" in report
    assert "chunk_gated_delta_rule reference" in report
    monkeypatch.delenv("QWEN_GDN_BACKEND")
    report = " ".join(qwen_gdn.describe(tiny.make_ours(linear_key_head_dim=24).double()).split())
    assert f"float64, heads of 24 x {tiny.HEAD_SIZE}: gated_delta_mixer reference" in report
    assert "triton declined: " in report


def test_describe_notices_a_replaced_forward():
    model = tiny.make_ours()
    model.model.layers[0].linear_attn.forward = lambda hidden_states, **kwargs: hidden_states
    assert "1 of 2 Gated DeltaNet layers run on qwen_gdn. Another library" in qwen_gdn.describe(model)
