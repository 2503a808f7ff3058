"""Trainer, TRL, bitsandbytes and offloading, each held to the stock model on padded batches."""

import copy
import random

import pytest
import torch
from accelerate.state import AcceleratorState
from transformers import (
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    DataCollatorForSeq2Seq,
    DataCollatorWithFlattening,
    Trainer,
    TrainingArguments,
)

import qwen_gdn
from qwen_gdn import QwenGDNForCausalLM, QwenGDNForConditionalGeneration
from tests.finetuning.helpers import STEP, assert_same_change, make_tokenizer, pairs, token_samples
from tests.modeling import tiny
from tests.modeling.tiny import DEVICE, assert_close, assert_close_gradients, assert_same_tensors, stored_tensors

SETTINGS = STEP | {"use_cpu": DEVICE == "cpu"}


def trained_weights(model):
    return {name: weight.detach().cpu().clone() for name, weight in model.named_parameters() if weight.requires_grad}


def one_gpu(arguments):
    arguments._n_gpu = min(arguments.n_gpu, 1)  # DataParallel would split the one packed row
    return arguments


def make_trainer(model, folder, collator=None, **changes):
    collator = collator or DataCollatorForSeq2Seq(make_tokenizer())
    arguments = one_gpu(TrainingArguments(folder, **SETTINGS | changes))
    return Trainer(model, arguments, collator, token_samples(), token_samples())


def train(model, folder, collator=None, **changes):
    make_trainer(model, folder, collator, **changes).train()
    return trained_weights(model)


@pytest.fixture
def stock_step(checkpoints, tmp_path):
    """The weights after and before a step of the stock model, in fp32."""
    stock = AutoModelForCausalLM.from_pretrained(checkpoints())
    start = trained_weights(stock)
    return train(stock, tmp_path), start


@pytest.mark.parametrize(
    ("collator", "changes"),
    [
        (None, {}),
        (DataCollatorWithFlattening(), {"gradient_checkpointing": True}),
        (
            DataCollatorWithFlattening(return_position_ids=False, return_flash_attn_kwargs=True),
            {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 3},
        ),
        (DataCollatorWithFlattening(return_seq_idx=True), {"per_device_train_batch_size": 8}),
    ],
    ids=["padded", "packed-checkpointed", "offsets-accumulated", "seq_idx"],
)
def test_trainer_takes_the_stock_models_step(collator, changes, stock_step, checkpoints, tmp_path):
    ours = QwenGDNForCausalLM.from_pretrained(checkpoints())
    assert_same_change(train(ours, tmp_path, collator, **changes), *stock_step)


@pytest.mark.full
@pytest.mark.parametrize("return_logits", [None, False])
def test_trainer_compiles(return_logits, stock_step, checkpoints, tmp_path):
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    ours = QwenGDNForCausalLM.from_pretrained(checkpoints())
    ours.set_return_logits(return_logits)
    options = {"torch_compile": True, "tf32": False if DEVICE == "cuda" else None}
    trainer = make_trainer(ours, tmp_path, DataCollatorWithFlattening(), **options)
    torch.backends.cuda.matmul.allow_tf32 = False  # Accelerate turns it on for a compiled model
    trainer.train()
    assert counters["stats"]["unique_graphs"]
    assert_same_change(trained_weights(ours), *stock_step)
    trainer.save_model(tmp_path / "saved")
    assert stored_tensors(tmp_path / "saved").keys() == stored_tensors(checkpoints()).keys()


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_autocast_over_fp32_weights_takes_the_fp32_step(precision, dtype, tmp_path):
    stock = tiny.make_stock()
    for layer in stock.model.layers[::2]:
        # A sample's first output is normalized from k.q, so with random keys, rounding alone moves gradients by 25%.
        for weight in (layer.linear_attn.in_proj_qkv.weight.data, layer.linear_attn.conv1d.weight.data):
            weight[tiny.HEAD_SIZE : 2 * tiny.HEAD_SIZE] += weight[: tiny.HEAD_SIZE]
    model, start, seen = qwen_gdn.patch(copy.deepcopy(stock)), trained_weights(stock), set()
    stock_step = train(stock, tmp_path), start
    AcceleratorState._reset_state(reset_partial_state=True)
    model.model.layers[0].linear_attn.register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    trainer = make_trainer(model, tmp_path, DataCollatorWithFlattening(), **{precision: True})
    if precision == "fp16":  # Accelerate leaves fp16 off on a CPU; a first scale of 2^16 may skip the only step
        trainer.accelerator.native_amp = True
        trainer.accelerator.scaler = torch.amp.GradScaler(DEVICE, init_scale=2**10)
    trainer.train()
    assert seen == {dtype}
    assert_same_change(trained_weights(model), *stock_step, limit=8 * torch.finfo(dtype).eps)


def test_evaluation_and_custom_losses_get_logits(checkpoints, tmp_path):
    results = []
    for front in (QwenGDNForCausalLM, AutoModelForCausalLM):
        model = front.from_pretrained(checkpoints())
        start, trainer = trained_weights(model), make_trainer(model, tmp_path, label_smoothing_factor=0.1)
        trainer.train()
        predicted = trainer.predict(token_samples())
        logits = torch.from_numpy(predicted.predictions[predicted.label_ids != -100])
        results.append((trained_weights(model), logits, predicted.metrics["test_loss"]))
    ours, stock = results
    assert_same_change(ours[0], stock[0], start)
    assert_close(ours[1], stock[1])
    assert ours[2] == pytest.approx(stock[2], rel=tiny.TOLERANCE)


def with_lora(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=qwen_gdn.lora_targets(model), init_lora_weights=False
    )
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("adapt", [lambda model: model, with_lora], ids=["full", "lora"])
def test_a_resumed_run_with_adam_in_bf16_has_the_same_bits(adapt, checkpoints, tmp_path):
    source = checkpoints(dtype=torch.bfloat16)
    options = {"optim": "adamw_torch", "learning_rate": 1e-2, "max_steps": 3, "per_device_train_batch_size": 2}
    unbroken, resumed = (adapt(QwenGDNForCausalLM.from_pretrained(source)) for _ in range(2))
    want = train(unbroken, tmp_path, DataCollatorWithFlattening(), save_strategy="steps", save_steps=2, **options)
    make_trainer(resumed, tmp_path, DataCollatorWithFlattening(), **options).train(str(tmp_path / "checkpoint-2"))
    assert_same_tensors(trained_weights(resumed), want)


@pytest.fixture
def trl():
    return pytest.importorskip("trl")


def dataset(records):
    return pytest.importorskip("datasets").Dataset.from_list(records)


def make_sft(trl, model, folder, peft_config=None, **changes):
    arguments = one_gpu(trl.SFTConfig(folder, **SETTINGS | {"bf16": False, "max_length": None} | changes))
    options = {"train_dataset": dataset(pairs(8)), "processing_class": make_tokenizer(), "peft_config": peft_config}
    return trl.SFTTrainer(model, arguments, **options)


@pytest.mark.parametrize(
    ("front", "changes"),
    [
        (QwenGDNForCausalLM, {"padding_free": True}),
        (QwenGDNForCausalLM, {"packing": True, "max_length": 64}),
        (QwenGDNForConditionalGeneration, {"padding_free": True}),
        (None, {"padding_free": True}),
    ],
    ids=["padding-free", "packing", "multimodal", "by-name-and-patched"],
)
def test_sft_trainer_packs_exactly(front, changes, trl, models, tmp_path):
    source = models("text") if front is None else models()
    stock = tiny.auto_class("multimodal" if front is QwenGDNForConditionalGeneration else "text").from_pretrained(
        source
    )
    start = trained_weights(stock)
    want = make_sft(trl, stock, tmp_path).train().training_loss
    trainer = make_sft(trl, str(source) if front is None else front.from_pretrained(source), tmp_path, **changes)
    if front is None:
        qwen_gdn.patch(trainer.model)
    assert trainer.train().training_loss == pytest.approx(want, rel=tiny.TOLERANCE)
    assert len(next(iter(trainer.get_train_dataloader()))["input_ids"]) == 1
    assert_same_change(trained_weights(trainer.model), trained_weights(stock), start)
    trainer.save_model(tmp_path / "saved")
    assert stored_tensors(tmp_path / "saved").keys() == stored_tensors(source).keys()


@pytest.mark.parametrize("lora", [False, True])
def test_dpo_trainer_takes_the_stock_models_steps(lora, trl, models, tmp_path):
    rng = random.Random(0)
    records = [
        {"prompt": pair["prompt"], "chosen": pair["completion"], "rejected": "no" * rng.randint(1, 5)}
        for pair in pairs(4)
    ]
    results = []
    for front in (QwenGDNForCausalLM, AutoModelForCausalLM):
        model = front.from_pretrained(models("text")).to(DEVICE)
        model, reference = (with_lora(model), None) if lora else (model, copy.deepcopy(model))
        start = trained_weights(model)
        arguments = one_gpu(
            trl.DPOConfig(tmp_path, **SETTINGS | {"bf16": False, "max_steps": 2, "learning_rate": 0.02})
        )
        trainer = trl.DPOTrainer(
            model, reference, arguments, train_dataset=dataset(records), processing_class=make_tokenizer()
        )
        results.append((trainer.train().training_loss, trained_weights(model)))
    (loss, got), (stock_loss, want) = results
    assert loss == pytest.approx(stock_loss, rel=tiny.TOLERANCE)
    assert_same_change(got, want, start)


@pytest.mark.parametrize("kind", ["multimodal", "next"])
def test_qlora_trains_as_on_the_stock_model_and_saves(kind, checkpoints, tmp_path):
    bitsandbytes, peft = pytest.importorskip("bitsandbytes"), pytest.importorskip("peft")
    source, results = checkpoints(kind), []
    for front, collator in ((AutoModelForCausalLM, None), (QwenGDNForCausalLM, DataCollatorWithFlattening())):
        quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = front.from_pretrained(source, quantization_config=quantization, device_map=DEVICE)
        assert isinstance(model.model.layers[0].linear_attn.out_proj, bitsandbytes.nn.Linear4bit)
        model = with_lora(peft.prepare_model_for_kbit_training(model))
        start = trained_weights(model)
        results.append(train(model, tmp_path, collator))
    assert_same_change(results[1], results[0], start)

    model.save_pretrained(tmp_path / "adapter")
    merged = peft.PeftModel.from_pretrained(QwenGDNForCausalLM.from_pretrained(source), tmp_path / "adapter")
    merged.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert stored_tensors(tmp_path / "merged").keys() == stored_tensors(source).keys()


def test_a_4_bit_model_in_bf16_generates_saves_and_reloads(checkpoints, tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    # Its AVX512-BF16 kernel cannot take matrices as small as these, so every CPU uses its general kernel.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16")
    source, ids = checkpoints(dtype=torch.bfloat16), tiny.tokens(1, 9)
    model = QwenGDNForCausalLM.from_pretrained(source, quantization_config=quantization, device_map=DEVICE)
    model.save_pretrained(tmp_path)
    assert stored_tensors(tmp_path).keys() > stored_tensors(source).keys()
    again = QwenGDNForCausalLM.from_pretrained(tmp_path, device_map=DEVICE)
    assert torch.equal(tiny.greedy(again, ids, 4), tiny.greedy(model, ids, 4))
    assert torch.equal(again(ids).logits, model(ids).logits)


@pytest.mark.parametrize("tied", [True, False])
def test_an_automatic_device_map_offloads_and_loses_nothing(tied, checkpoints, tmp_path):
    source, ids = checkpoints(tied=tied), tiny.tokens(1, 12)
    room = {0 if DEVICE == "cuda" else "cpu": "600KB"}
    split = QwenGDNForCausalLM.from_pretrained(
        source, device_map="auto", max_memory=room, offload_folder=tmp_path / "disk"
    )
    assert "disk" in split.hf_device_map.values() and len(set(split.hf_device_map.values())) == 2
    whole = QwenGDNForCausalLM.from_pretrained(source).to(DEVICE)
    assert torch.equal(tiny.greedy(split, ids), tiny.greedy(whole, ids))

    batch = {"input_ids": ids, "labels": ids, "position_ids": torch.arange(12, device=DEVICE)[None] % 7}
    got, want = (tiny.gradients(model, model.train()(**batch).loss) for model in (split, whole))
    assert_close_gradients(got, {name: want[name] for name in got})  # of the layers that are not offloaded
    split.save_pretrained(tmp_path / "saved")
    assert_same_tensors(stored_tensors(tmp_path / "saved"), stored_tensors(source))


@pytest.mark.parametrize("how", ["cast", "patched"])
def test_gates_that_were_rounded_are_saved_as_they_were_stored(how, checkpoints, tmp_path):
    source, name = checkpoints(dtype=torch.bfloat16), "model.language_model.layers.0.linear_attn.A_log"
    if how == "cast":
        model = QwenGDNForCausalLM.from_pretrained(source).to(torch.bfloat16)
    else:
        model = qwen_gdn.patch(AutoModelForCausalLM.from_pretrained(source))
    want = stored_tensors(source)
    want[name][0] = model.model.layers[0].linear_attn.A_log.data[0] = 0.5
    model.save_pretrained(tmp_path)
    assert_same_tensors(stored_tensors(tmp_path), want)


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_fsdp_is_told_to_wrap_only_classes_that_the_model_has(kind):
    model = tiny.our_class(kind).from_config(tiny.make_config(kind))
    blocks = {
        type(module).__name__ for name, module in model.named_modules() if name.endswith(("layers.0", "blocks.0"))
    }
    assert model._no_split_modules == blocks
