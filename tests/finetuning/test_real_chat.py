"""`qwen-gdn generate` and `finetune` with a released tokenizer and chat template, on a tiny model."""

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationMixin

from tests.finetuning.helpers import read_log, write_jsonl
from tests.modeling import tiny

pytestmark = pytest.mark.full

ANSWERS = {"Hello": "Oui, ça va 🙂", "Who are you?": "A tiny model.\n\nBye."}
CHATS = [
    [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}] for asked, answer in ANSWERS.items()
]


@pytest.fixture
def source(real_tokenizer, tmp_path):
    tiny.make_stock(vocab_size=len(real_tokenizer)).save_pretrained(tmp_path / "source")
    real_tokenizer.save_pretrained(tmp_path / "source")
    return tmp_path / "source"


def test_generate_gives_the_model_the_templates_tokens(cli, source, real_tokenizer, monkeypatch):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Ça va? 🙂"}]
    ids = real_tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    want = tiny.greedy(AutoModelForCausalLM.from_pretrained(source), ids, 6)[0, ids.shape[1] :]
    generate, seen = GenerationMixin.generate, []

    def noted(self, inputs, **options):
        seen.append(inputs.tolist())
        return generate(self, inputs, **options)

    monkeypatch.setattr(GenerationMixin, "generate", noted)
    printed = cli("generate", source, "Ça va? 🙂", "--system", "Be brief.", "--max-new-tokens", 6, "--temperature", 0)
    assert seen == [ids.tolist()]
    assert printed.out == real_tokenizer.decode(want, skip_special_tokens=True) + "\n"


def test_finetune_teaches_the_answers_and_generate_ends_with_the_turn(cli, source, real_tokenizer, tmp_path):
    data, out = write_jsonl(tmp_path / "chats.jsonl", [{"messages": chat} for chat in CHATS]), tmp_path / "tuned"
    cli("finetune", source, data, out, "--epochs", 40, "--learning-rate", 1e-2, "--held-out", 0)

    stock, losses = AutoModelForCausalLM.from_pretrained(source), []
    for chat in CHATS:
        prompt = real_tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
        answer = real_tokenizer(chat[1]["content"] + real_tokenizer.eos_token).input_ids
        logits = stock(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="none"))
    limit = 1e-2 if torch.cuda.is_available() else 1e-4  # a GPU trains in 16 bits
    assert read_log(out)["loss"][0] == pytest.approx(torch.cat(losses).mean().item(), rel=limit)

    for asked, answer in ANSWERS.items():
        printed = cli("generate", out, asked, "--temperature", 0, "--max-new-tokens", 30)
        assert printed.out == answer + "\n" and "stopped by" not in printed.err
