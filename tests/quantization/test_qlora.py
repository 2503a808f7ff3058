"""Adapters on quantized weights, held to PEFT on the stock model with the dequantized ones."""

import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import qwen_gdn
from qwen_gdn import QuantizationConfig, QwenGDNForCausalLM
from tests.finetuning.helpers import pairs, read_log, user_environment, write_jsonl
from tests.modeling.tiny import (
    DEVICE,
    assert_close,
    assert_close_gradients,
    enable_checkpointing,
    error,
    gradients,
    make_stock,
    stored_tensors,
    tokens,
)
from tests.quantization.checkpoints import assert_same_bytes, write_quantized

SMALL = ["--batch-tokens", 96, "--max-length", 64, "--learning-rate", 3e-3, "--steps", 4]


def adapted(model, **options):
    torch.manual_seed(3)
    config = LoraConfig(r=4, target_modules=qwen_gdn.lora_targets(model), init_lora_weights=False, **options)
    return get_peft_model(model, config).to(DEVICE).train()


def adapted_pair(folder, format, kind, **options):
    quantized, plain = write_quantized(folder, format, kind)
    models = QwenGDNForCausalLM.from_pretrained(quantized), AutoModelForCausalLM.from_pretrained(plain)
    return [adapted(model, **options) for model in models]


@pytest.mark.parametrize(
    ("format", "kind", "checkpointing", "options"),
    [
        ("fp8", "moe_text", False, {}),
        ("awq", "next", True, {}),
        ("modelopt", "text", True, {}),
        ("gptq", "text", False, {"use_dora": True}),
    ],
)
def test_the_gradients_equal_stocks(format, kind, checkpointing, options, tmp_path):
    model, stock = adapted_pair(tmp_path, format, kind, **options)
    if checkpointing:
        enable_checkpointing(model)
    assert options or "Projections are fused." in str(qwen_gdn.describe(model))
    # Some draws give a row a first token whose query and key are almost orthogonal. The head's output then cancels,
    # and rounding alone moves the stock model's own gradients by more than the tolerance. This draw has none.
    torch.manual_seed(0)
    ids = tokens(2, 11)
    assert_close_gradients(*(gradients(each, each(ids, labels=ids).loss) for each in (model, stock)))


def test_with_few_tokens_only_the_chosen_experts_are_dequantized(tmp_path, monkeypatch):
    make_stock("moe_text", num_experts=16).save_pretrained(tmp_path)
    model, other = (
        QwenGDNForCausalLM.from_pretrained(tmp_path, quantization_config=QuantizationConfig("int4")) for _ in "ab"
    )
    model, other, ids, stacks = adapted(model), adapted(other.dequantize()), tokens(1, 3), []
    dequantize = qwen_gdn.kernels.quantized.dequantize

    def noting(codes, *arguments):
        stacks.extend(codes.shape[:-2])
        return dequantize(codes, *arguments)

    monkeypatch.setattr(qwen_gdn.kernels.quantized, "dequantize", noting)
    assert_close_gradients(*(gradients(each, each(ids, labels=ids).loss) for each in (model, other)))
    assert set(stacks) == {6}


def test_no_dequantized_weight_is_kept_for_the_backward_pass(tmp_path):
    (model, _), saved, ids = adapted_pair(tmp_path, "int4", "moe_text"), [], tokens(1, 7)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        model(ids, labels=ids)
    parameters = {parameter.data_ptr() for parameter in model.parameters()}
    shapes = {tuple(x.shape[-2:]) for x in saved if x.is_floating_point() and x.data_ptr() not in parameters}
    assert saved
    assert shapes.isdisjoint([(256, 64), (512, 64), (64, 64), (64, 32), (32, 64), (64, 256)])


def test_under_autocast_it_is_as_close_as_stock(tmp_path):
    (model, stock), ids = adapted_pair(tmp_path, "gptq", "moe_text"), tokens(2, 16)
    exact = stock(ids).logits
    with torch.autocast(DEVICE, torch.bfloat16):
        output, wanted = model(ids, labels=ids), stock(ids).logits
    assert error(output.logits, exact) < 2 * error(wanted, exact)
    assert all(grad.isfinite().all() and grad.any() for grad in gradients(model, output.loss).values())


@pytest.mark.parametrize("kind", ["moe_text", "next"])
def test_an_adapter_on_quantized_routed_experts_is_refused(kind, tmp_path):
    quantized, plain = write_quantized(tmp_path, "fp8", kind)
    config = LoraConfig(r=2, target_modules=["q_proj"], target_parameters=["mlp.experts.down_proj"])
    get_peft_model(QwenGDNForCausalLM.from_pretrained(plain), config).save_pretrained(tmp_path / "adapter")
    for adapt in (
        lambda model: get_peft_model(model, config),
        lambda model: PeftModel.from_pretrained(model, tmp_path / "adapter"),
        lambda model: model.load_adapter(str(tmp_path / "adapter")),
    ):
        with pytest.raises(ValueError, match="Quantized routed experts cannot take an adapter"):
            adapt(QwenGDNForCausalLM.from_pretrained(quantized))


def test_a_quantized_head_follows_pefts_widening_and_refuses_a_write(tmp_path):
    quantized, _ = write_quantized(tmp_path, "modelopt", dtype=torch.bfloat16)
    model, ids = adapted(prepare_model_for_kbit_training(QwenGDNForCausalLM.from_pretrained(quantized))), tokens(1, 8)
    assert_close(model(ids, labels=ids).loss, model(ids, labels=ids, return_logits=True).loss)
    with pytest.raises(ValueError, match="cannot be changed"):
        model.lm_head.weight[:8] = 0


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="needs torchrun and gloo")
def test_two_processes_train_as_one_does(cli, models, tmp_path, in_fp32):
    data = write_jsonl(tmp_path / "data.jsonl", pairs(12))
    source = qwen_gdn.convert(models("moe_text", dtype=torch.bfloat16), tmp_path / "int4", quantize="int4")
    cli("finetune", source, data, tmp_path / "one", "--lora", 4, *SMALL)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command += [
        "--nproc-per-node",
        2,
        "-m",
        "qwen_gdn",
        "finetune",
        source,
        data,
        tmp_path / "two",
        "--lora",
        4,
        *SMALL,
    ]
    environment = user_environment() | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    assert read_log(tmp_path / "two")["loss"] == pytest.approx(read_log(tmp_path / "one")["loss"], rel=1e-4)


@pytest.mark.parametrize("safe", [False, True])
def test_merging_is_refused_until_the_model_is_dequantized(safe, tmp_path):
    (model, stock), ids = adapted_pair(tmp_path, "int4", "moe_text"), tokens(1, 6)
    with pytest.raises(ValueError, match="no adapter can be merged"):
        model.merge_and_unload(safe_merge=safe)
    assert_close(model(ids).logits, stock(ids).logits)
    model.dequantize()
    assert_close(model.merge_and_unload(safe_merge=safe)(ids).logits, stock(ids).logits)


def test_a_trainer_trains_and_resumes_an_adapter_and_refuses_the_whole_model(tmp_path):
    quantized, plain = write_quantized(tmp_path, "fp8", "moe_text")
    rows = [{"input_ids": row, "labels": row} for row in tokens(4, 8).tolist()]

    def trained(model, name, resume=None):
        options = {"max_steps": 2, "save_steps": 1, "per_device_train_batch_size": 2, "learning_rate": 1e-2}
        arguments = TrainingArguments(tmp_path / name, report_to=[], use_cpu=DEVICE == "cpu", **options)
        Trainer(model, arguments, train_dataset=rows).train(resume)
        return model(torch.tensor([rows[0]["input_ids"]], device=DEVICE)).logits

    wanted = trained(adapted(AutoModelForCausalLM.from_pretrained(plain)), "stock")
    assert_close(trained(adapted(QwenGDNForCausalLM.from_pretrained(quantized)), "ours"), wanted)
    resumed = adapted(QwenGDNForCausalLM.from_pretrained(quantized))
    assert_close(trained(resumed, "resumed", str(tmp_path / "ours/checkpoint-1")), wanted)

    model, ids = QwenGDNForCausalLM.from_pretrained(quantized).to(DEVICE), tokens(1, 4)
    with pytest.raises(ValueError, match="attach trainable adapters"):
        trained(model, "whole")
    with pytest.raises(ValueError, match="Quantized weights cannot be trained"):
        model.train()(ids)
    classifier = qwen_gdn.QwenGDNForSequenceClassification.from_pretrained(quantized).to(DEVICE).train()
    with pytest.raises(ValueError, match="Quantized weights cannot be trained"):
        classifier(ids)
    classifier.model.requires_grad_(False)
    assert gradients(classifier, classifier(ids).logits.sum()).keys() == {"score.weight"}


@pytest.mark.parametrize(("kind", "format"), [("moe_multimodal", "int4"), ("text", "fp8")])
def test_finetune_writes_the_quantized_model_with_its_adapter(kind, format, cli, models, tmp_path, in_fp32):
    source, data, out = models(kind), write_jsonl(tmp_path / "data.jsonl", pairs(12)), tmp_path / "out"
    printed = cli("finetune", source, data, out, "--lora", 4, "--quantize", format, *SMALL)
    assert "quantized model with its unmerged adapter" in printed.out
    cli("convert", source, tmp_path / "converted", "--quantize", format)
    saved = {name: tensor for name, tensor in stored_tensors(out).items() if "lora_" not in name}
    assert_same_bytes(saved, stored_tensors(tmp_path / "converted"))

    cli("finetune", tmp_path / "converted", data, tmp_path / "again", "--lora", 4, *SMALL)
    assert read_log(tmp_path / "again")["loss"] == pytest.approx(read_log(out)["loss"], rel=1e-4)
    ids, settings = tokens(1, 9).cpu(), QuantizationConfig(format)
    tuned = AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)(ids).logits
    assert_close(QwenGDNForCausalLM.from_pretrained(out / "adapter", quantization_config=settings)(ids).logits, tuned)
    assert error(QwenGDNForCausalLM.from_pretrained(tmp_path / "converted")(ids).logits, tuned) > 1e-2
    QwenGDNForCausalLM.from_pretrained(out).save_pretrained(tmp_path / "resaved")
    assert_close(QwenGDNForCausalLM.from_pretrained(tmp_path / "resaved")(ids).logits, tuned)
    flags = ["hello", "--max-new-tokens", 6, "--temperature", 0]
    assert cli("generate", out, *flags).out == cli("generate", out / "adapter", *flags, "--quantize", format).out
    assert "unmerged adapter" in cli("finetune", out, data, tmp_path / "no", "--lora", 4, status=1).err


def test_finetune_refuses_to_train_quantized_weights_or_to_resume_on_others(cli, models, tmp_path):
    source, data, out = models("text"), write_jsonl(tmp_path / "data.jsonl", pairs(12)), tmp_path / "out"
    converted = qwen_gdn.convert(source, tmp_path / "converted", quantize="fp8")
    assert "Add --lora" in cli("finetune", source, data, out, "--quantize", "fp8", status=1).err
    assert "Add --lora" in cli("finetune", converted, data, out, status=1).err
    assert "already quantized" in cli("finetune", converted, data, out, "--lora", 2, "--quantize", "fp8", status=1).err
    assert not out.exists()
    cli("finetune", source, data, out, "--lora", 2, "--quantize", "fp8", *SMALL)
    assert "--quantize was fp8" in cli("finetune", source, data, out, "--lora", 2, *SMALL, "--resume", status=1).err


def test_unfreezing_quantized_weights_is_refused_with_the_remedy(tmp_path):
    model = QwenGDNForCausalLM.from_pretrained(write_quantized(tmp_path, "modelopt")[0]).requires_grad_(False)
    with pytest.raises(ValueError, match="Give those layers a LoRA adapter"):
        model.requires_grad_()
    assert not any(parameter.requires_grad for parameter in model.parameters())
    with pytest.raises(ValueError, match="Give those layers a LoRA adapter"):
        model.lm_head.requires_grad_()


def test_a_merge_that_is_refused_halfway_says_so_and_can_be_finished(tmp_path):
    model, ids = (
        adapted(QwenGDNForCausalLM.from_pretrained(write_quantized(tmp_path, "gptq", only="mlp")[0])),
        tokens(1, 6),
    )
    wanted = model(ids).logits
    with pytest.raises(ValueError, match="already merged any unquantized layers"):
        model.merge_and_unload()
    assert_close(model(ids).logits, wanted)
    model.dequantize()
    assert_close(model.merge_and_unload()(ids).logits, wanted)
