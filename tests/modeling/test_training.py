"""`Trainer`, gradient checkpointing and LoRA."""

import pytest
import torch
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening, Trainer, TrainingArguments

import qwen_gdn
from qwen_gdn import QwenGDNForCausalLM, QwenGDNForConditionalGeneration
from tests.modeling import tiny
from tests.modeling.tiny import DEVICE, assert_close, assert_close_gradients, error, gradients, tokens


def make_trainer(model, folder, **changes):
    generator = torch.Generator().manual_seed(0)
    data = [
        {"input_ids": torch.randint(1, 100, (n,), generator=generator).tolist()} for n in (4, 19, 7, 12, 3, 9, 15, 6)
    ]
    settings = {"max_steps": 2, "per_device_train_batch_size": 4, "save_strategy": "no", "max_grad_norm": 0}
    settings |= {
        "optim": "sgd",
        "learning_rate": 0.1,
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": DEVICE == "cpu",
    }
    arguments = TrainingArguments(folder, **settings | changes)
    arguments._n_gpu = min(arguments.n_gpu, 1)  # DataParallel would split the one packed row
    return Trainer(model, arguments, DataCollatorWithFlattening(), data)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_and_changes_no_gradient(reentrant):
    ours, ids, calls = tiny.make_ours().train(), tokens(2, 9), []
    batch = {"input_ids": ids, "labels": ids, "position_ids": torch.arange(9, device=DEVICE)[None] % 5}
    want = gradients(ours, ours(**batch).loss)
    tiny.enable_checkpointing(ours, {"use_reentrant": reentrant})
    ours.model.layers[0].linear_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_close_gradients(gradients(ours, ours(**batch).loss), want)
    assert len(calls) == 2


@pytest.mark.parametrize("cls", [QwenGDNForCausalLM, QwenGDNForConditionalGeneration])
def test_accumulation_weighs_tokens_as_one_batch_does(cls, checkpoints, tmp_path):
    steps = []
    for size in (4, 2):
        model = cls.from_pretrained(checkpoints()).to(DEVICE)
        before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 4 // size, "max_steps": 1}
        make_trainer(model, tmp_path, **options).train()
        steps.append(torch.nn.utils.parameters_to_vector(model.parameters()) - before)
    assert steps[0].norm() > 0
    assert_close(*steps)


@pytest.mark.parametrize(
    ("cls", "kind"),
    [
        (QwenGDNForCausalLM, "multimodal"),
        (QwenGDNForCausalLM, "text"),
        (QwenGDNForCausalLM, "next"),
        (QwenGDNForCausalLM, "moe_multimodal"),
        (QwenGDNForConditionalGeneration, "multimodal"),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(cls, kind, checkpoints, tmp_path):
    source = checkpoints(kind, tied=kind == "multimodal")
    unbroken, resumed = cls.from_pretrained(source), cls.from_pretrained(source)
    make_trainer(unbroken, tmp_path / "first", save_strategy="steps", save_steps=1).train()
    saved = tmp_path / "first" / "checkpoint-1"
    assert tiny.stored_tensors(saved).keys() == tiny.stored_tensors(source).keys()
    make_trainer(resumed, tmp_path / "second").train(resume_from_checkpoint=str(saved))
    for (name, got), want in zip(resumed.named_parameters(), unbroken.parameters(), strict=True):
        assert_close(got, want, name)


@pytest.mark.parametrize("cls", [qwen_gdn.QwenGDNModel, QwenGDNForCausalLM, QwenGDNForConditionalGeneration])
def test_a_saved_state_dict_loads_strictly(cls, checkpoints):
    model = cls.from_config(tiny.make_config("multimodal", tied=False))
    model.load_state_dict(tiny.stored_tensors(checkpoints(tied=False)))
    tiny.assert_same_tensors(model.state_dict(), cls.from_pretrained(checkpoints(tied=False)).state_dict())


def add_lora(model, targets=None):
    peft = pytest.importorskip("peft")
    targets = targets or qwen_gdn.lora_targets(model)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False))


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_lora_targets_are_the_projections_of_the_language_model(kind):
    if kind == "next":
        pytest.importorskip("peft", minversion="0.22")
    ours, stock = tiny.make_pair(kind)
    want = {
        name
        for name, module in ours.named_modules()
        if isinstance(module, torch.nn.Linear) and "_proj" in name and "visual" not in name
    }
    targets, adapted = qwen_gdn.lora_targets(stock), add_lora(ours)
    assert {name.removesuffix(".lora_A") for name, _ in ours.named_modules() if name.endswith(".lora_A")} == want
    assert qwen_gdn.lora_targets(adapted) == targets
    ids = tokens(1, 9)
    got = gradients(adapted, adapted(input_ids=ids, labels=ids).loss)
    assert len(got) == 2 * len(want) and all(grad.norm() > 0 for grad in got.values())


def test_lora_targets_warns_of_a_peft_that_mistakes_them(monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.setattr("qwen_gdn.modeling.lora.version", lambda name: "0.21.3")
    with pytest.warns(UserWarning, match="PEFT before 0.22"):
        qwen_gdn.lora_targets(tiny.make_ours("next"))


def test_an_adapter_on_the_convolution_is_refused():
    model = tiny.make_ours()
    layer = model.model.layers[0].linear_attn
    layer.conv1d.base_layer = torch.nn.Conv1d(1, 1, 4)  # how PEFT wraps a module
    with pytest.raises(ValueError, match="adapter on conv1d"):
        model(tokens(1, 3))


def test_lora_targets_refuses_other_models():
    with pytest.raises(ValueError, match=r"holds no Qwen3\.5"):
        qwen_gdn.lora_targets(torch.nn.Linear(2, 2))


@pytest.mark.parametrize("targets", [None, ["in_proj_qkv"]])
def test_an_adapter_takes_effect_moves_to_stock_and_merges(targets, checkpoints, tmp_path):
    peft = pytest.importorskip("peft")
    source, ids = checkpoints(), tokens(1, 9)
    ours = QwenGDNForCausalLM.from_pretrained(source).to(DEVICE)
    base = ours(ids).logits
    adapted = add_lora(ours, targets).eval()
    got = adapted(input_ids=ids).logits
    assert error(got, base) > 0.01
    adapted.save_pretrained(tmp_path / "adapter")
    stock = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(source), tmp_path / "adapter")
    assert_close(got, stock.to(DEVICE)(input_ids=ids).logits)
    assert torch.equal(tiny.greedy(adapted, ids, 4), tiny.greedy(stock, ids, 4))
    assert_close(QwenGDNForCausalLM.from_pretrained(tmp_path / "adapter").to(DEVICE)(ids).logits, got)

    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert tiny.stored_tensors(tmp_path / "merged").keys() == tiny.stored_tensors(source).keys()
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "merged").to(DEVICE)(ids).logits, got)
