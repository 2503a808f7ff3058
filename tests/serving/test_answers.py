"""What OpenAI's client gets from the server."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import openai
import PIL.Image
import pytest
import torch
from transformers import AutoModelForImageTextToText

from tests.modeling import tiny
from tests.serving.helpers import HELLO, NAME, NO_THINKING, joined, qwen_template, running, whole

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client, of plain completions

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"properties": PROPERTIES}}}]
CALLS = {
    "qwen3_5_think": "Hm.\n</think>\n\nWait.\n\n<tool_call>\n<function=weather>\n<parameter=city>\n東京\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
    "qwen3_thinking_2507": 'Hm.\n</think>\n\nWait.\n<tool_call>\n{"name": "weather", "arguments": {"city": "東京", '
    '"days": 2}}\n</tool_call>',
}


@pytest.fixture(scope="module")
def stock(folder):
    return AutoModelForImageTextToText.from_pretrained(folder).to(tiny.DEVICE)


def greedy(server, stock, ids, count, **inputs):
    """The stock model's text, and the log-probability of each token."""
    ends = server.tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])
    ids = torch.tensor([ids], device=tiny.DEVICE)
    output = tiny.greedy(
        stock, ids, count, eos_token_id=ends, return_dict_in_generate=True, output_logits=True, **inputs
    )
    text = server.tokenizer.decode(output.sequences[0, ids.shape[1] :], skip_special_tokens=True)
    return text, [logits.log_softmax(-1).max().item() for logits in output.logits]


def chat_ids(server, messages, **options):
    return server.tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]


def streamed_text(server, body):
    """OpenAI's type for a plain completion's chunk forbids the null finish reason that its API sends."""
    with openai.OpenAI(base_url=server.client.base_url, api_key="none") as client:
        return [chunk.choices[0] for chunk in client.completions.create(model=NAME, stream=True, **body)]


def test_the_model_is_listed(server):
    assert [(model.id, model.max_model_len) for model in server.client.models.list()] == [(NAME, 32768)]
    assert server.client.models.retrieve(NAME).id == NAME
    assert server.ask("/health", method="GET") == (200, {"status": "ok"})


def test_a_chat_has_the_stock_models_tokens_and_logprobs(server, stock):
    ids = chat_ids(server, HELLO, enable_thinking=False)
    text, logprobs = greedy(server, stock, ids, 12)
    options = {"temperature": 0, "max_completion_tokens": 12, "logprobs": True, "extra_body": NO_THINKING}
    answer = server.chat(**options)
    chunks = list(server.chat(stream=True, stream_options={"include_usage": True}, **options))
    assert whole(answer) == joined(chunks) == (text, "", [], "length")
    streamed = [entry for chunk in chunks[:-1] for entry in chunk.choices[0].logprobs.content]
    for entries in (answer.choices[0].logprobs.content, streamed):
        assert [entry.logprob for entry in entries] == pytest.approx(logprobs, abs=1e-3)
    for usage in (answer.usage, chunks[-1].usage):
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (len(ids), 12, len(ids) + 12)
    assert chunks[-1].choices == [] and not any(chunk.usage for chunk in chunks[:-1])


def test_a_completion_takes_texts_or_tokens(server, stock):
    texts = ["Hello", "Ça va?"]
    ids = server.tokenizer(texts).input_ids
    want = [greedy(server, stock, row, 6) for row in ids]
    for prompt in (texts, ids):
        answer = server.complete(prompt, max_tokens=6, temperature=0, n=2, logprobs=0)
        assert [(x.index, x.text) for x in answer.choices] == list(enumerate([want[0][0]] * 2 + [want[1][0]] * 2))
        assert answer.choices[3].logprobs.token_logprobs == pytest.approx(want[1][1], abs=1e-3)
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(ids[0] + ids[1]), 24)
    choices = streamed_text(server, {"prompt": ids[0], "max_tokens": 6, "temperature": 0})
    assert ("".join(choice.text for choice in choices), choices[-1].finish_reason) == (want[0][0], "length")


def test_a_seed_repeats_each_of_n_samples(server):
    options = {"n": 3, "max_tokens": 8, "extra_body": NO_THINKING | {"ignore_eos": True}}
    first, other = (server.chat(seed=seed, **options) for seed in (1, 2))
    chunks = list(server.chat(seed=1, stream=True, **options))
    assert [whole(first, i) for i in range(3)] == [joined(chunks, i) for i in range(3)]
    assert len({whole(answer, i)[:2] for answer in (first, other) for i in range(3)}) == 6
    assert whole(server.chat(seed=1, **options | {"n": 1})) == whole(first)


def test_every_sampling_parameter_reaches_the_engine(server, monkeypatch):
    seen, add = [], server.manager.engine.add
    monkeypatch.setattr(server.manager.engine, "add", lambda request: (seen.append(request), add(request)))
    given = {"temperature": 0.5, "top_k": 7, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.1}
    given |= {"presence_penalty": 1.5, "frequency_penalty": -0.5}
    server.complete("Hi", max_tokens=3, extra_body=given | {"min_tokens": 2})
    server.complete("Hi", max_tokens=1)
    assert given.items() <= seen[0].sampling._asdict().items() and seen[0].min_length == 4
    assert seen[1].sampling[:3] == (1, 0, 1)  # OpenAI's defaults


def test_an_answer_runs_to_the_end_of_the_turn(server, script):
    said = "Ça va 🙂,\u2028and more than twenty tokens."
    tokens = script(f"Hm.\n</think>\n\n{said}")
    answer = server.chat(logprobs=True)
    assert whole(answer) == joined(server.chat(stream=True)) == (said, "Hm.", [], "stop")
    assert answer.usage.completion_tokens == len(tokens)
    assert said.encode() in bytes(byte for entry in answer.choices[0].logprobs.content for byte in entry.bytes)


def test_a_stop_string_ends_the_answer_and_is_left_out(server, script):
    script("a 你们 你好 b")
    options = {"stop": ["never", "你好"], "reasoning_effort": "none"}
    answer = server.chat(**options)
    assert whole(answer) == joined(server.chat(stream=True, **options)) == ("a 你们 ", "", [], "stop")
    assert answer.usage.completion_tokens == len("a 你们 你好".encode())
    assert "".join(choice.text for choice in streamed_text(server, {"prompt": "Hi", "stop": "们 "})) == "a 你"


@pytest.mark.parametrize("template", CALLS)
def test_a_tool_call_goes_out_and_comes_back(template, server, script, monkeypatch):
    monkeypatch.setattr(server.tokenizer, "chat_template", qwen_template(template))
    script(CALLS[template])
    answer = server.chat(tools=TOOLS)
    want = ("Wait.", "Hm.", [("weather", {"city": "東京", "days": 2})], "tool_calls")
    assert whole(answer) == joined(server.chat(tools=TOOLS, stream=True)) == want

    seen, add = [], server.manager.engine.add
    monkeypatch.setattr(server.manager.engine, "add", lambda request: (seen.append(request), add(request)))
    message = answer.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": [{"type": "text", "text": "Rain"}]}
    for sent in (message, message.model_dump()):
        server.chat([*HELLO, sent, result], tools=TOOLS, max_tokens=1)
        start = server.tokenizer.decode(chat_ids(server, HELLO, tools=TOOLS))
        assert server.tokenizer.decode(seen[-1].prompt).startswith(f"{start}{CALLS[template]}<|im_end|>")
    server.chat(tools=TOOLS, tool_choice="none", max_tokens=1)
    assert seen[-1].prompt == chat_ids(server, HELLO)


def test_a_chats_next_turn_reports_cached_tokens(server):
    chat = [{"role": "user", "content": "A long question. " * 40}]
    assert server.chat(chat, max_tokens=1, n=2).usage.prompt_tokens_details.cached_tokens == 0
    for text in ("One", "Two"):
        turns = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": text}]
        usage = server.chat(chat + turns, max_tokens=1).usage
    assert 600 < usage.prompt_tokens_details.cached_tokens < usage.prompt_tokens


def with_image(url, text="What?"):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return [{"role": "user", "content": parts}]


def inline(image, kind="PNG", end=None):
    image.save(file := io.BytesIO(), kind)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()[:end]).decode()}"


def test_a_chat_with_an_image_has_the_stock_models_tokens(server, stock, folder):
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    for size in ((16, 24), (32, 8)):
        image = PIL.Image.effect_mandelbrot(size, (-2, -1, 1, 1), 50).convert("RGB")
        inputs = AutoImageProcessor.from_pretrained(folder)(images=[image], return_tensors="pt").to(tiny.DEVICE)
        chat = with_image(inline(image))
        ids = chat_ids(server, chat, enable_thinking=False)
        ids[ids.index(tiny.IMAGE) : ids.index(tiny.IMAGE) + 1] = [tiny.IMAGE] * int(inputs.image_grid_thw.prod() // 4)
        kinds = (torch.tensor([ids], device=tiny.DEVICE) == tiny.IMAGE).int()
        text, logprobs = greedy(server, stock, ids, 8, mm_token_type_ids=kinds, **inputs)
        options = {"temperature": 0, "max_tokens": 8, "extra_body": NO_THINKING}
        answer = server.chat(chat, logprobs=True, **options)
        assert whole(answer) == joined(server.chat(chat, stream=True, **options)) == (text, "", [], "length")
        assert [entry.logprob for entry in answer.choices[0].logprobs.content] == pytest.approx(logprobs, abs=1e-3)
        assert answer.usage.prompt_tokens == len(ids)
    first, again = (server.chat(chat, n=2, seed=3, max_tokens=6, presence_penalty=1.5) for _ in range(2))
    assert whole(first) == whole(again) != whole(first, 1) == whole(again, 1)


def test_only_sound_inline_images_are_taken(server, tmp_path):
    image = PIL.Image.effect_noise((32, 32), 50)
    image.save(path := tmp_path / "a.png")
    for chat, message in (
        (with_image(str(path)), "opens no URL or path"),
        (with_image(path.as_uri()), "opens no URL or path"),
        (with_image(f"http://127.0.0.1:{server.port}/health"), "opens no URL or path"),
        (with_image("data:image/png;base64,a"), "not valid base64"),
        (with_image(inline(image, "TIFF")), "none of PNG"),
        (with_image(inline(image, end=200)), r"truncated.*Send another"),
        (with_image(inline(image), "<|image_pad|>"), "2 image tokens"),
    ):
        with pytest.raises(openai.BadRequestError, match=message):
            server.chat(chat, max_tokens=1)


def test_chats_with_images_have_a_queue_of_their_own(folder):
    chat = with_image(inline(PIL.Image.new("RGB", (16, 16))))
    with running(folder, max_queue=1) as server:
        options = {"stream": True, "extra_body": {"ignore_eos": True}}
        with server.chat(chat, **options), server.chat(chat, **options):
            with pytest.raises(openai.InternalServerError, match=r"503.*with images is full"):
                server.chat(chat)
            assert server.complete(max_tokens=1).usage.completion_tokens == 1


def test_a_dropped_chat_with_an_image_gives_way_to_the_next(server):
    chat = with_image(inline(PIL.Image.new("RGB", (16, 16))))
    with server.chat(chat, stream=True, extra_body={"ignore_eos": True}) as endless:
        next(endless)
        assert server.complete(max_tokens=2, temperature=0).usage.completion_tokens == 2
    assert server.chat(chat, max_tokens=2, temperature=0).usage.completion_tokens == 2


@pytest.mark.full
def test_an_image_and_text_share_the_models_decode_graphs(folder, monkeypatch):
    monkeypatch.setattr("qwen_gdn.generation.support.DEVICES", ("cuda", "cpu"))
    if tiny.DEVICE == "cpu":  # the graph of modules, as the interpreter of Triton takes only one thread
        monkeypatch.setattr("qwen_gdn.generation.support._WITH_TRITON", set())
    chats = [HELLO, with_image(inline(PIL.Image.new("RGB", (16, 16))))] * 2
    with running(folder, context_length=512) as server, ThreadPoolExecutor(4) as threads:

        def ask(chat):
            return whole(server.chat(chat, seed=1, max_tokens=30))

        assert list(threads.map(ask, chats)) == list(map(ask, chats))
