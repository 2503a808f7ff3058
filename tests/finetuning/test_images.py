"""Chats with images: the stock model's loss, with the vision tower frozen unless it is asked for."""

import base64
import shutil

import pytest
import torch
from transformers import AutoModelForImageTextToText

from qwen_gdn.data.reading import Reading
from qwen_gdn.data.records import read_records
from qwen_gdn.data.sources import open_source
from tests.finetuning.helpers import make_thinking_tokenizer, read_log, write_image, write_jsonl
from tests.modeling import tiny
from tests.quantization.checkpoints import FORMATS, awq, edit_config

Image = pytest.importorskip("PIL.Image")

# Each is a question, its images and its answer.
CHATS = [
    ("<image>What?", ["a.png"], "A kettle."),
    ("Hi", [], "Hello"),
    ("<image> or <image>?", ["b.png", "a.png"], "No"),
]
ONE_STEP = ["--steps", 1, "--held-out", 0, "--learning-rate", 1e-2]


@pytest.fixture
def data(tmp_path):
    write_image(tmp_path / "a.png", 16, 24)
    write_image(tmp_path / "b.png", 70, 30)  # it is scaled down
    records = [{"prompt": prompt, "images": images, "completion": answer} for prompt, images, answer in CHATS]
    return write_jsonl(tmp_path / "data.jsonl", records)


def stock_loss(source, folder):
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    model, processor = AutoModelForImageTextToText.from_pretrained(source), AutoImageProcessor.from_pretrained(source)
    tokenizer, total, count = make_thinking_tokenizer(), 0, 0
    for question, names, answer in CHATS:
        images = [Image.open(folder / name).convert("RGB") for name in names]
        inputs = dict(processor(images=images, return_tensors="pt")) if images else {}
        for grid in inputs.get("image_grid_thw", []):
            pads = "<|image_pad|>" * int(grid.prod() // 4)
            question = question.replace("<image>", f"<|vision_start|>{pads}<|vision_end|>", 1)
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, enable_thinking=False)["input_ids"]
        target = tokenizer(f"{answer}<|im_end|>").input_ids
        ids, labels = torch.tensor([prompt + target]), torch.tensor([[-100] * len(prompt) + target])
        loss = model(ids, labels=labels, mm_token_type_ids=(ids == tiny.IMAGE).int(), **inputs).loss
        total, count = total + loss.item() * len(target), count + len(target)
    return total / count


@pytest.mark.parametrize("flags", [[], ["--train-vision"], ["--lora", 4], ["--lora", 4, "--train-vision"]])
def test_the_loss_is_stocks_and_the_tower_trains_only_if_asked(flags, cli, thinking_model, data, tmp_path, in_fp32):
    out = tmp_path / "out"
    cli("finetune", thinking_model, data, out, *ONE_STEP, *flags)
    assert read_log(out)["loss"] == pytest.approx([stock_loss(thinking_model, tmp_path)], rel=1e-5)
    before, after = tiny.stored_tensors(thinking_model), tiny.stored_tensors(out)
    assert after.keys() == before.keys()
    changed = {name.split(".")[1] for name in before if not torch.equal(after[name], before[name])}
    assert changed == ({"language_model", "visual"} if "--train-vision" in flags else {"language_model"})


@pytest.mark.full
def test_a_quantized_tower_takes_an_adapter(cli, thinking_model, data, tmp_path, in_fp32):
    source, name = shutil.copytree(thinking_model, tmp_path / "source"), "model.visual.blocks.0.mlp.linear_fc1."
    tensors = tiny.stored_tensors(source)
    parts, _ = awq(tensors.pop(f"{name}weight"))
    tiny.write_tensors(source, tensors | {name + part: tensor.contiguous() for part, tensor in parts.items()})
    edit_config(source, quantization_config=FORMATS["awq"][0])
    cli("finetune", source, data, tmp_path / "out", *ONE_STEP, "--lora", 4, "--train-vision")
    assert tiny.stored_tensors(tmp_path / "out/adapter")[f"base_model.model.{name}lora_B.weight"].any()


def test_every_way_to_give_an_image(data, tmp_path):
    path, answer = tmp_path / "a.png", {"role": "assistant", "content": "Red"}
    url, text = f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}", {"type": "text", "text": "Hm?"}

    def asking(content, **fields):
        return {"messages": [{"role": "user", "content": content}, answer], **fields}

    records = [
        asking([{"type": "image", "image": "a.png"}, text]),
        asking([{"type": "image_url", "image_url": {"url": url, "detail": "low"}}, text]),
        asking([{"type": "image"}, text], images=[{"bytes": None, "path": str(path)}]),
        asking("<image>Hm?", images=["a.png"]),
        asking("Hm?", image="a.png"),
    ]
    chats = list(read_records(open_source(write_jsonl(data, records)), Reading()))
    assert [chat.images for chat in chats] == [(path,), (path.read_bytes(),), (path,), (path,), (path,)]
    for chat in chats:
        assert [part for part in chat.messages[0]["content"] if part.get("text") != ""] == [{"type": "image"}, text]


def test_a_long_chat_is_never_cut_inside_an_image(cli, thinking_model, data, tmp_path):
    turns = [("user", "<image>"), ("assistant", "A"), ("tool", "<image>"), ("assistant", "B")]
    messages = [{"role": role, "content": content} for role, content in turns]
    write_jsonl(data, [{"messages": messages, "images": ["a.png", "b.png"]}])
    command = ["finetune", thinking_model, data, tmp_path / "out", *ONE_STEP, "--max-length", 59]
    assert cli(*command, "--dry-run").out.endswith("</think>\n\n[[A<|im_end|>]]\n")
    assert "cut at the end: 1" in cli(*command).err


def test_images_that_cannot_be_used_are_refused(cli, models, thinking_model, data, tmp_path):
    def refusal(model, *flags):
        return cli("finetune", model, data, tmp_path / "out", "--dry-run", *flags, status=1).err

    assert "line 1 has images, but" in refusal(models("text")) and "no vision tower" in refusal(models("text"))
    assert "preprocessor_config.json" in refusal(models())
    (tmp_path / "b.png").write_bytes((tmp_path / "b.png").read_bytes()[:200])
    assert f"line 3: the image {tmp_path / 'b.png'} cannot be used" in refusal(thinking_model)
    write_jsonl(data, [{"prompt": "a", "completion": "b", "image": "a.png"}, {"text": "a <|image_pad|>"}])
    assert "line 2: 0 images, but 1 image tokens" in refusal(thinking_model)
    write_jsonl(data, [{"text": "a"}])
    assert "--train-vision needs images" in refusal(thinking_model, "--train-vision")
