"""The lines of docs/integrations.md that put a TRL trainer's second model, or a reward model, on our kernels."""

import copy
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import qwen_gdn
from qwen_gdn import QwenGDNForCausalLM, QwenGDNForSequenceClassification, kernels
from tests.finetuning.helpers import assert_same_change, make_tokenizer, pairs
from tests.finetuning.test_libraries import SETTINGS, dataset, one_gpu, trained_weights, with_lora
from tests.modeling import tiny
from tests.modeling.tiny import DEVICE

trl = pytest.importorskip("trl")

PREFERENCES = [{"prompt": pair["prompt"], "chosen": pair["completion"], "rejected": "no"} for pair in pairs(2)]
GDN_LAYERS = 2  # of a tiny model


def make(method, folder, records, *models, settings=None, **options):
    arguments = one_gpu(getattr(trl, f"{method}Config")(folder, **SETTINGS | {"bf16": False} | (settings or {})))
    options |= {"args": arguments, "train_dataset": dataset(records), "processing_class": make_tokenizer()}
    return getattr(trl, f"{method}Trainer")(*models, **options)


def train(trainer):
    """The loss, and the convolution weight of each call of our mixer that kept no gradients."""
    mixer, weights = kernels.gated_delta_mixer, []

    def noted(*args, **kwargs):
        if not torch.is_grad_enabled():
            weights.append(kwargs["conv_weight"].data_ptr())
        return mixer(*args, **kwargs)

    with mock.patch.object(kernels, "gated_delta_mixer", noted):
        return trainer.train().training_loss, set(weights)


def convolutions(model):
    found = {weight.data_ptr() for name, weight in model.named_parameters() if name.endswith("conv1d.weight")}
    assert len(found) == GDN_LAYERS
    return found


@pytest.mark.parametrize("method", ["DPO", pytest.param("KTO", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    "way", ["copied", *(pytest.param(way, marks=pytest.mark.full) for way in ("patched", "adapter"))]
)
def test_the_reference_model_runs_on_our_kernels(way, method, models, tmp_path):
    model, options = QwenGDNForCausalLM.from_pretrained(models()).to(DEVICE), {}
    if way == "copied":
        options["ref_model"] = copy.deepcopy(model)
    trainer = make(method, tmp_path, PREFERENCES, with_lora(model) if way == "adapter" else model, **options)
    if way == "patched":
        qwen_gdn.patch(trainer.ref_model)
    loss, called = train(trainer)
    assert called >= convolutions(model if way == "adapter" else trainer.ref_model)
    # Before the first update the policy equals its reference, so each loss is that of a log-ratio of 0.
    assert loss == pytest.approx({"DPO": 0.693147, "KTO": 0.5}[method], rel=tiny.TOLERANCE)


def test_the_reference_model_that_trl_loads_is_the_stock_one(models, tmp_path):
    """When this fails, the manual no longer needs to ask for `ref_model`."""
    trainer = make("DPO", tmp_path, PREFERENCES, QwenGDNForCausalLM.from_pretrained(models()))
    assert type(trainer.ref_model).__module__.startswith("transformers.")


@pytest.mark.full
def test_a_patched_reference_gives_the_stock_models_steps(models, tmp_path):
    results = []
    for front in (QwenGDNForCausalLM, AutoModelForCausalLM):
        model, settings = front.from_pretrained(models()), {"max_steps": 2, "learning_rate": 0.02}
        start, trainer = trained_weights(model), make("DPO", tmp_path, PREFERENCES, model, settings=settings)
        if front is QwenGDNForCausalLM:
            qwen_gdn.patch(trainer.ref_model)
        trainer.train()
        results.append(trained_weights(model))
    assert_same_change(*results, start)


@pytest.mark.full
@pytest.mark.parametrize("method", ["GRPO", "RLOO"])
def test_the_reference_and_the_reward_model_of_rollouts_run_on_our_kernels(method, models, tmp_path):
    model = QwenGDNForCausalLM.from_pretrained(models())
    scorer = QwenGDNForSequenceClassification.from_pretrained(models(), num_labels=1)
    settings = {"beta": 0.1, "num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 3}
    trainer = make(method, tmp_path, [{"prompt": "ab"}, {"prompt": "cde"}], model, scorer, settings=settings)
    qwen_gdn.patch(trainer.ref_model)
    assert train(trainer)[1] >= convolutions(trainer.ref_model) | convolutions(scorer)
    assert trainer.state.log_history[-1]["kl"] == pytest.approx(0, abs=1e-4)


@pytest.mark.full
def test_the_reward_trainer_trains_a_loaded_classifier_as_it_does_the_stock_one(models, tmp_path):
    results = []
    for front in (QwenGDNForSequenceClassification, AutoModelForSequenceClassification):
        model = front.from_pretrained(models(), num_labels=1)
        model.score.weight.data.copy_(torch.linspace(-0.1, 0.1, 64))
        start, trainer = trained_weights(model), make("Reward", tmp_path, PREFERENCES, model)
        with mock.patch.object(kernels, "gated_delta_mixer", wraps=kernels.gated_delta_mixer) as mixer:
            trainer.train()
        assert mixer.called == (front is QwenGDNForSequenceClassification)
        assert not hasattr(trainer, "ref_model")
        results.append(trained_weights(model))
    assert_same_change(*results, start)
