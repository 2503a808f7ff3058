"""The sequence and token classifiers."""

import json
import pickle

import pytest
import torch
import transformers
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

import qwen_gdn
from qwen_gdn import QwenGDNForSequenceClassification, QwenGDNForTokenClassification
from tests.finetuning.conftest import fresh_accelerate, models  # noqa: F401
from tests.finetuning.helpers import STEP
from tests.modeling import tiny
from tests.modeling.tiny import DEVICE, assert_close, tokens

TASKS = {
    "sequence": (AutoModelForSequenceClassification, QwenGDNForSequenceClassification),
    "token": (AutoModelForTokenClassification, QwenGDNForTokenClassification),
}
LENGTHS = (5, 2, 4)


@pytest.mark.parametrize("kind", tiny.KINDS)
@pytest.mark.parametrize("task", TASKS)
def test_the_auto_class_reaches_ours_and_a_save_reloads_whole(task, kind, checkpoints, tmp_path):
    (auto, ours), source, ids = TASKS[task], checkpoints(kind, tied=kind == "text"), tokens(1, 6)
    folder = qwen_gdn.convert(source, tmp_path / "converted")
    model = auto.from_pretrained(folder, trust_remote_code=True, num_labels=3).to(DEVICE)
    assert isinstance(model, ours) and model.score.out_features == 3

    hidden = transformers.AutoModel.from_pretrained(source).to(DEVICE)(ids).last_hidden_state
    want = model.score(hidden[:, -1] if task == "sequence" else hidden)
    labels = torch.ones(want.shape[:-1], dtype=torch.long, device=DEVICE)
    output = model(ids, labels=labels)
    assert_close(output.logits, want)
    assert_close(output.loss, torch.nn.functional.cross_entropy(want.view(-1, 3), labels.flatten()))

    model.save_pretrained(saved := tmp_path / "saved")
    head = {name: tensor.cpu() for name, tensor in model.score.state_dict(prefix="score.").items()}
    tiny.assert_same_tensors(tiny.stored_tensors(saved), tiny.stored_tensors(source) | head)
    again = auto.from_pretrained(saved, trust_remote_code=True).to(DEVICE)
    assert torch.equal(again(ids).logits, output.logits)
    assert isinstance(transformers.AutoModel.from_pretrained(saved, trust_remote_code=True), qwen_gdn.QwenGDNModel)
    resumed = again.load_state_dict(tiny.stored_tensors(saved), strict=False)
    assert not resumed.missing_keys and not resumed.unexpected_keys


@pytest.mark.parametrize("kind", ["text", "multimodal", "next"])
@pytest.mark.parametrize("task", TASKS)
def test_a_patched_stock_classifier_matches_stock_and_saves_whole(task, kind, checkpoints, tmp_path):
    (auto, ours), source = TASKS[task], checkpoints(kind, tied=False)
    if (task, kind) == ("token", "text"):
        source = checkpoints("multimodal", tied=True)  # stock has no token classifier for a text config
    stock = auto.from_pretrained(source).to(DEVICE)
    inputs = tiny.image_prompt() if hasattr(stock.config, "vision_config") else {"input_ids": tokens(1, 6)}
    want = stock(**inputs).logits
    model = qwen_gdn.patch(stock)
    assert isinstance(model, ours)
    assert_close(pickle.loads(pickle.dumps(model))(**inputs).logits, want)
    model.save_pretrained(tmp_path)
    assert tiny.stored_tensors(tmp_path).keys() > tiny.stored_tensors(source).keys()
    assert_close(auto.from_pretrained(tmp_path).to(DEVICE)(**inputs).logits, want)
    assert isinstance(auto.from_pretrained(tmp_path, trust_remote_code=True), ours)


def batches(samples):
    """The same sequences in each way that a batch can hold them."""
    lengths, row = torch.tensor(LENGTHS, device=DEVICE), torch.cat(samples, dim=1)
    for side in ("left", "right"):
        ids = torch.nn.utils.rnn.pad_sequence([sample[0] for sample in samples], True, padding_side=side)
        yield {"input_ids": ids.masked_fill(ids == 0, 7), "attention_mask": (ids != 0).long()}
    numbers = torch.repeat_interleave(lengths)[None]
    yield {"input_ids": row, "position_ids": torch.cat([torch.arange(n, device=DEVICE) for n in LENGTHS])[None]}
    yield {"input_ids": row, "seq_idx": numbers}
    yield {"input_ids": row, "cu_seq_lens_q": torch.tensor([0, 5, 7, 11, 11], device=DEVICE)}
    yield {
        "input_ids": torch.nn.functional.pad(row, (0, 2)),
        "attention_mask": torch.nn.functional.pad(numbers + 1, (0, 2)),
    }


@pytest.mark.parametrize("kind", ["multimodal", "moe_text"])
@pytest.mark.parametrize("task", TASKS)
def test_padded_and_packed_sequences_score_as_they_do_alone(task, kind, checkpoints):
    model = TASKS[task][1].from_pretrained(checkpoints(kind)).to(DEVICE)
    samples = [tokens(1, length) for length in LENGTHS]
    want = torch.cat([model(sample).logits.view(-1, 2) for sample in samples])
    for batch in batches(samples):
        got = model(**batch).logits
        if task == "token":
            got = got[batch.get("attention_mask", batch["input_ids"]).bool()]
        assert_close(got, want, list(batch))


def test_the_pad_token_is_passed_over_as_in_stock(checkpoints):
    stock = AutoModelForSequenceClassification.from_pretrained(checkpoints("text"), pad_token_id=0).to(DEVICE)
    ids = tokens(3, 6)
    ids[0, 4:], ids[1, 2], ids[2] = 0, 0, 0
    want = stock(ids).logits
    model = qwen_gdn.patch(stock)
    assert_close(model(ids).logits, want)
    assert_close(model(ids.view(1, 18), seq_idx=torch.arange(18, device=DEVICE)[None] // 6).logits, want)


def test_batches_that_cannot_be_scored_are_refused(checkpoints):
    model, ids = QwenGDNForSequenceClassification.from_pretrained(checkpoints("text")).to(DEVICE), tokens(2, 4)
    with pytest.raises(ValueError, match="nothing marks their padding"):
        model(ids)
    with pytest.raises(ValueError, match="Row 1 is all padding"):
        model(ids, attention_mask=torch.tensor([[1] * 4, [0] * 4], device=DEVICE))
    with pytest.raises(ValueError, match=r"packs 4 sequences.*one label for each sequence"):
        model(ids, position_ids=torch.tensor([[0, 1, 0, 1]], device=DEVICE), labels=ids % 2)
    with pytest.raises(ValueError, match="no vision tower"):
        model(**tiny.image_prompt())


def test_a_stock_classifier_s_save_with_a_dangling_auto_map_can_be_converted(checkpoints, tmp_path):
    """Stock copies `auto_map` and leaves out the stub, and none of our code runs to prevent that."""
    folder, ids = qwen_gdn.convert(checkpoints(tied=False), tmp_path / "converted"), tokens(1, 6)
    stock = AutoModelForSequenceClassification.from_pretrained(folder).to(DEVICE)
    stock.save_pretrained(saved := tmp_path / "saved")
    assert "auto_map" in json.loads((saved / "config.json").read_text()) and not list(saved.glob("*.py"))
    repaired = qwen_gdn.convert(saved, tmp_path / "repaired")
    model = AutoModelForSequenceClassification.from_pretrained(repaired, trust_remote_code=True).to(DEVICE)
    assert isinstance(model, QwenGDNForSequenceClassification)
    assert_close(model(ids).logits, stock(ids).logits)


def test_trl_trains_a_reward_model_as_it_does_the_stock_one(models, tmp_path):  # noqa: F811
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    folder = qwen_gdn.convert(models(), tmp_path / "converted")
    rows = [{"chosen_ids": tokens(4 + n).tolist(), "rejected_ids": tokens(7 - n).tolist()} for n in range(4)]

    def train(ours):
        settings = STEP | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "bf16": False}
        arguments = trl.RewardConfig(tmp_path / "out", **settings, use_cpu=DEVICE == "cpu", trust_remote_code=ours)
        arguments._n_gpu = min(arguments.n_gpu, 1)
        trainer = trl.RewardTrainer(str(folder), arguments, train_dataset=datasets.Dataset.from_list(rows))
        assert isinstance(trainer.model, QwenGDNForSequenceClassification) == ours
        with torch.no_grad():
            trainer.model.score.weight.copy_(torch.linspace(-0.1, 0.1, 64))
        before = {name: parameter.detach().clone() for name, parameter in trainer.model.named_parameters()}
        trainer.train()
        return torch.cat([(after - before[name]).flatten() for name, after in trainer.model.named_parameters()])

    want = train(ours=False)
    assert want.norm() > 0
    assert_close(train(ours=True), want)
