"""A tokenizer that fits the tiny models, and data for it."""

import json
import os
import random
import string
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.modeling import tiny

ROOT = Path(__file__).resolve().parents[2]
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# It thinks by default, and shows reasoning only after the last question, as Qwen3.5's does.
THINKING = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
    "{{ '\\n</think>\\n\\n' if enable_thinking is false else '' }}{% endif %}"
)

# One plain step of a trainer, over all of `token_samples`.
STEP = {
    "max_steps": 1,
    "per_device_train_batch_size": 8,
    "optim": "sgd",
    "learning_rate": 0.1,
    "max_grad_norm": 0,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}


def make_tokenizer(chat=True):
    """A token for each printable ASCII character. It is byte-level, as AutoTokenizer assumes for these model types."""
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    symbols = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *as_bytes.pre_tokenize_str(string.printable)[0][0]]
    core = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer, core.decoder = as_bytes, decoders.ByteLevel()
    core.add_special_tokens(symbols[:3])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=CHATML if chat else None
    )


def make_thinking_tokenizer():
    """Like a base model's, it ends with the end of a document. It merges two newlines, and has the image tokens."""
    plain = make_tokenizer().get_vocab()
    symbols = [*sorted(plain, key=plain.get), "ĊĊ"]
    symbols += [f"unused{number}" for number in range(len(symbols), tiny.IMAGE)]
    symbols += ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    core = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, [("Ċ", "Ċ")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(symbols[:3] + symbols[-4:])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|endoftext|>", chat_template=THINKING)


def write_image(path, width, height):
    image = pytest.importorskip("PIL.Image")
    image.frombytes("RGB", (width, height), random.Random(width).randbytes(3 * width * height)).save(path)
    return path


def pairs(count):
    """Prompts of uneven length, with completions that can be learnt."""
    rng = random.Random(0)
    prompts = ["".join(rng.choices("abcdef", k=rng.randint(2, 14))) for _ in range(count)]
    return [{"prompt": prompt, "completion": "yes" * (1 + len(prompt) % 3)} for prompt in prompts]


def token_samples():
    rng = random.Random(0)
    rows = [rng.choices(range(3, 100), k=length) for length in (4, 19, 7, 12, 3, 9, 15, 6)]
    return [{"input_ids": row, "labels": row} for row in rows]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_log(out):
    return json.loads((out / "training.json").read_text())


def user_environment():
    """For a process of its own, which finds this checkout and not the network."""
    settings = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    settings["PYTHONPATH"] = os.pathsep.join(filter(None, [settings.get("PYTHONPATH"), str(ROOT)]))
    return settings | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}


def flat(tensors):
    return torch.cat([tensors[name].detach().flatten().double().cpu() for name in sorted(tensors)])


def assert_same_change(got, want, start, limit=tiny.TOLERANCE):
    """Compares how two trainings moved the tensors `start`: the weights themselves would agree after none."""
    assert got.keys() == want.keys() == start.keys()
    assert (flat(want) - flat(start)).norm() > 0
    assert tiny.error(flat(got) - flat(start), flat(want) - flat(start)) < limit
