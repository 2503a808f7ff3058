"""`qwen-gdn finetune --train-mtp`, against a plain loop over stock modules that runs each sample alone."""

import functools
import shutil
import signal

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForCausalLM

from qwen_gdn import QwenGDNForCausalLM
from qwen_gdn.finetuning.mtp import ModelWithHead
from qwen_gdn.modeling.mtp import load_head
from tests.finetuning.helpers import assert_same_change, make_tokenizer, pairs, read_log, write_image, write_jsonl
from tests.finetuning.test_finetune import before_step
from tests.modeling import tiny
from tests.modeling.mtp_heads import add_head, head_tensors, load_with_head, write_with_head
from tests.modeling.tiny import assert_same_tensors, stored_tensors
from tests.quantization.checkpoints import FORMATS, write_quantized

pytestmark = pytest.mark.usefixtures("in_fp32")

SMALL = ["--batch-tokens", 96, "--max-length", 64, "--learning-rate", 3e-3, "--steps", 3, "--held-out", 0.2]


def write_source(folder, kind="text"):
    make_tokenizer().save_pretrained(write_with_head(folder, kind))
    return folder


def head_and_body(folder):
    tensors = stored_tensors(folder)
    head = {name: tensors.pop(name) for name in list(tensors) if name.startswith("mtp.")}
    return head, tensors


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "data.jsonl", pairs(10))


@pytest.fixture
def smooth_steps(monkeypatch):
    """With AdamW's default epsilon, rounding decides the whole step of a weight whose gradient is near zero."""
    monkeypatch.setattr(torch.optim, "AdamW", functools.partial(torch.optim.AdamW, eps=1e-4))


class StockHead(nn.Module):
    """The head's formula on Transformers' modules, with the values of `head_tensors`."""

    def __init__(self, kind):
        super().__init__()
        donor = tiny.make_stock(kind, num_hidden_layers=1, layer_types=["full_attention"]).get_decoder().cpu()
        self.layers, self.fc = donor.layers, nn.Linear(128, 64, bias=False)
        self.norm, self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = (type(donor.norm)(64) for _ in range(3))
        self.load_state_dict({name[4:]: tensor for name, tensor in head_tensors(kind, stacked=True).items()})

    def summed_loss(self, model, ids, hidden, positions, inputs=None):
        """Over the three drafts of one sample `ids` [T], all of whose tokens are trained."""
        decoder, states, total = model.get_decoder(), hidden.detach(), 0
        inputs = decoder.embed_tokens(ids[None]) if inputs is None else inputs
        for draft in range(min(3, len(ids) - 2)):
            embeddings, count = inputs[:, draft + 1 : -1].detach(), len(ids) - draft - 2
            parts = self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(states[:, :count])
            x, mask = self.fc(torch.cat(parts, -1)), torch.full((1, 1, count, count), -torch.inf).triu(1)
            tables = decoder.rotary_emb(x, positions[..., draft : draft + count])
            states = self.norm(self.layers[0](x, position_embeddings=tables, attention_mask=mask))
            logits = states[0] @ model.lm_head.weight.detach().T
            total += 0.6**draft * F.cross_entropy(logits, ids[draft + 2 :], reduction="sum")
        return total


def stock_losses(model, head, texts):
    """The mean loss of the model, and that of the head."""
    samples = [torch.tensor(make_tokenizer()(f"{text}<|im_end|>").input_ids) for text in texts]
    own = drafted = 0
    for ids in samples:
        hidden = model.model(ids[None], use_cache=False).last_hidden_state
        own += F.cross_entropy(model.lm_head(hidden)[0, :-1], ids[1:], reduction="sum")
        drafted += head.summed_loss(model, ids, hidden, torch.arange(len(ids)).expand(3, 1, -1))
    weight = sum(0.6**draft * len(ids[draft + 2 :]) for ids in samples for draft in range(3))
    return own / sum(len(ids) - 1 for ids in samples), drafted / weight


def test_it_trains_as_a_plain_loop_over_single_samples_does(cli, tmp_path, smooth_steps):
    """A step has two packed rows, and two samples are too short for some drafts."""
    texts, unseen = ["to be or not", "a", "that is the question", "tis", "nobler in the"], ["mind to", "suffer"]
    source, out = write_source(tmp_path / "source"), tmp_path / "out"
    data = write_jsonl(tmp_path / "data.jsonl", [{"text": text} for text in texts])
    held = write_jsonl(tmp_path / "held.jsonl", [{"text": text} for text in unseen])
    sizes = "--epochs", 3, "--max-length", 32, "--learning-rate", 1e-3
    assert "(MTP head " in cli("finetune", source, data, out, "--held-out", held, "--train-mtp", *sizes).err

    stock, head, losses = AutoModelForCausalLM.from_pretrained(source).train(), StockHead("text"), []
    optimizer = torch.optim.AdamW([*stock.parameters(), *head.parameters()], weight_decay=0)
    for rate in (1e-3, 0.55e-3, 0.1e-3):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        losses.append(stock_losses(stock, head, texts))
        sum(losses[-1]).backward()
        for module in (stock, head):
            nn.utils.clip_grad_norm_(module.parameters(), 1)
        optimizer.step()
    log, (own, drafted) = read_log(out), stock_losses(stock, head, unseen)
    assert log["loss"] == pytest.approx([pair[0].item() for pair in losses], rel=tiny.TOLERANCE)
    assert log["mtp_loss"] == pytest.approx([pair[1].item() for pair in losses], rel=tiny.TOLERANCE)
    want = {"step": 3, "loss": own.item(), "mtp_loss": drafted.item()}
    assert log["held_out_loss"][-1] == pytest.approx(want, rel=tiny.TOLERANCE)
    assert_same_change(head_and_body(out)[0], head.state_dict(prefix="mtp."), head_tensors())


def test_the_head_takes_the_features_and_the_positions_of_an_image(tmp_path):
    model, prompt = load_with_head(tmp_path, "multimodal").cpu(), tiny.image_prompt()
    prompt = {name: tensor.cpu() for name, tensor in prompt.items()}
    ids, stock = prompt["input_ids"], tiny.make_stock("multimodal").cpu()
    offsets = torch.tensor([0, ids.shape[1]], dtype=torch.int32)
    _, got = ModelWithHead(model, load_head(model))(**prompt, labels=ids, cu_seq_lens_q=offsets, head_labels=1)
    positions, _ = stock.model.get_rope_index(ids, prompt["mm_token_type_ids"], prompt["image_grid_thw"])
    output, head = stock.model(**prompt, output_hidden_states=True), StockHead("multimodal")
    loss = functools.partial(head.summed_loss, stock, ids[0], output.last_hidden_state, inputs=output.hidden_states[0])
    tiny.assert_close(got, loss(positions))
    assert tiny.error(got, loss(torch.arange(14).expand(3, 1, -1))) > tiny.TOLERANCE


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("moe_multimodal", ["--lora", 4]),
        pytest.param("moe_text", ["--gradient-checkpointing"], marks=pytest.mark.full),
        pytest.param("next", ["--lora", 4], marks=pytest.mark.full),
        pytest.param("text", ["--lora", 4, "--quantize", "int4"], marks=pytest.mark.full),
    ],
)
def test_the_model_trains_as_without_the_flag_and_the_head_is_saved(kind, flags, cli, data, tmp_path):
    source, out, plain = write_source(tmp_path / "source", kind), tmp_path / "out", tmp_path / "plain"
    cli("finetune", source, data, out, *SMALL, *flags, "--train-mtp")
    cli("finetune", source, data, plain, *SMALL, *flags)
    (head, body), (untrained, want) = head_and_body(out), head_and_body(plain)
    assert_same_tensors(body, want)
    assert_same_tensors(untrained, head_tensors(kind))
    assert head.keys() == untrained.keys()
    adapted = {name for name in head if name.endswith(("_proj.weight", "fc.weight")) and ".experts." not in name}
    changed = {name for name in head if not head[name].equal(untrained[name])}
    assert changed == (adapted if "--lora" in flags else head.keys())

    # A run from OUT starts with the held-out losses that this one ended with.
    if "--quantize" not in flags:
        cli("finetune", out, data, tmp_path / "again", *SMALL, "--steps", 1, "--train-mtp")
        first, last = read_log(out)["held_out_loss"]
        assert last["mtp_loss"] < first["mtp_loss"]
        again = read_log(tmp_path / "again")["held_out_loss"][0]
        assert again == pytest.approx(last | {"step": 0}, rel=tiny.TOLERANCE)


@pytest.mark.full
def test_packs_with_images_train_the_head_as_single_samples_do(cli, thinking_model, tmp_path, smooth_steps):
    source = add_head(shutil.copytree(thinking_model, tmp_path / "source"), head_tensors("multimodal"))
    write_image(tmp_path / "a.png", 16, 16)
    data = write_jsonl(tmp_path / "data.jsonl", [*pairs(2), {"prompt": "a", "completion": "yes", "image": "a.png"}])
    for name, flags in {"packed": [], "single": ["--no-packing"]}.items():
        cli("finetune", source, data, tmp_path / name, "--steps", 2, "--learning-rate", 1e-3, "--train-mtp", *flags)
    assert_same_change(*(head_and_body(tmp_path / name)[0] for name in ("packed", "single", "source")))


def test_a_stopped_run_resumes_with_its_head(cli, data, tmp_path, monkeypatch):
    command = "finetune", write_source(tmp_path / "source"), data
    cli(*command, tmp_path / "whole", *SMALL, "--train-mtp")
    before_step(monkeypatch, 2, lambda trainer: signal.raise_signal(signal.SIGTERM))
    cli(*command, tmp_path / "out", *SMALL, "--train-mtp", status=130)
    assert "--train-mtp was True" in cli(*command, tmp_path / "out", *SMALL, "--resume", status=1).err
    cli(*command, tmp_path / "out", *SMALL, "--train-mtp", "--resume")
    assert_same_tensors(stored_tensors(tmp_path / "out"), stored_tensors(tmp_path / "whole"))
    assert read_log(tmp_path / "out")["mtp_loss"] == read_log(tmp_path / "whole")["mtp_loss"]


def test_gradient_checkpointing_recomputes_the_head(cli, data, tmp_path, monkeypatch):
    calls = []

    def watch(trainer):
        head = trainer._model.mtp
        for module in (head.fc, head.layers[0].self_attn):
            module.register_forward_pre_hook(lambda module, args: calls.append(type(module) is nn.Linear))

    before_step(monkeypatch, 1, watch)
    flags = "--steps", 1, "--held-out", 0, "--train-mtp", "--gradient-checkpointing"
    cli("finetune", write_source(tmp_path / "source"), data, tmp_path / "out", *flags)
    assert (calls.count(True), calls.count(False)) == (3, 6)


def test_a_step_with_no_label_for_the_head_leaves_it_unchanged(cli, tmp_path):
    data, out = write_jsonl(tmp_path / "data.jsonl", [{"text": "a"}]), tmp_path / "out"
    cli("finetune", write_source(tmp_path / "source"), data, out, "--train-mtp")
    assert read_log(out)["mtp_loss"] == [0]
    assert_same_tensors(head_and_body(out)[0], head_tensors())


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_a_head_that_cannot_be_trained_is_refused_before_the_weights_load(flags, cli, data, tmp_path, monkeypatch):
    monkeypatch.setattr(QwenGDNForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail("loaded the weights"))
    quantized, partial = write_quantized(tmp_path, "fp8")
    coded = {f"mtp.fc.{part}": x for part, x in FORMATS["fp8"][1](torch.randn(64, 128))[0].items()}
    sources = {
        "has only part of an MTP head": partial,
        "has no MTP head": add_head(shutil.copytree(partial, tmp_path / "headless"), {}),
        "is quantized, so it cannot be trained": add_head(quantized, head_tensors() | coded),
    }
    for message, source in sources.items():
        make_tokenizer().save_pretrained(source)
        printed = cli("finetune", source, data, tmp_path / "out", "--lora", 4, "--train-mtp", *flags, status=1).err
        assert f"{source} {message}" in printed
        assert not (tmp_path / "out").exists()


def test_the_estimate_of_memory_counts_the_head(cli, data, tmp_path, monkeypatch):
    monkeypatch.setattr("qwen_gdn.finetuning.forecast._size", str)
    source = write_source(tmp_path / "source")
    reports = (cli("finetune", source, data, tmp_path / "out", "--dry-run", *x).err for x in ([], ["--train-mtp"]))
    without, with_head = (int(report.partition(" for the weights")[0].split()[-1]) for report in reports)
    assert with_head - without == sum(tensor.nbytes for name, tensor in head_tensors().items() if ".layers." in name)
