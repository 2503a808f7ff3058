"""Which tokens are trained on, what becomes of long samples, and how steps are packed."""

import itertools
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from qwen_gdn.data.records import Chat, Text
from qwen_gdn.finetuning import tokenizing
from qwen_gdn.finetuning.batches import count_tokens, hold_out, pack, plan_steps
from qwen_gdn.finetuning.config import FinetuneConfig
from qwen_gdn.finetuning.inputs import Inputs
from qwen_gdn.finetuning.preparing import SampleBuilder, prepare
from qwen_gdn.finetuning.samples import Sample, Samples
from tests.finetuning.helpers import CHATML, make_thinking_tokenizer, make_tokenizer

END = "<|im_end|>"


def chat(*said, **fields):
    roles = itertools.cycle(("user", "assistant"))
    return Chat("here", [{"role": role, "content": text} for role, text in zip(roles, said, strict=False)], **fields)


def answering(**fields):
    record = chat("a", "A")
    record.messages[1].update(fields)
    return record


def pair(place, prompt, completion):
    return chat(prompt, completion, first_trained=1, is_pair=True)._replace(place=place)


def make_samples(records, tokenizer, limit=4096):
    return list(SampleBuilder(limit, len(tokenizer)).build(tokenizing.tokenize(records, tokenizer)))


def trained_text(record, tokenizer):
    """Each run of trained tokens, decoded."""
    samples = make_samples([record], tokenizer)
    tokens = [token for sample in samples for token in zip(sample.ids.tolist(), sample.trained, strict=True)]
    runs = itertools.groupby(tokens, key=lambda token: token[1])
    return [tokenizer.decode([number for number, _ in run]) for trained, run in runs if trained]


def with_qwen_template(name):
    """TRL ships a copy of each of Qwen's templates."""
    path = Path(pytest.importorskip("trl").__file__).parent / "chat_templates" / f"{name}.jinja"
    tokenizer = make_tokenizer()
    tokenizer.chat_template = path.read_text(encoding="utf-8")
    return tokenizer


def test_a_real_tokenizer_trains_on_the_answers_alone(real_tokenizer):
    record = chat("Hello", "Hello", "Is the assistant there?", "Oui, ça va 🙂\n\nBye.")
    assert trained_text(record, real_tokenizer) == [f"Hello{END}", f"Oui, ça va 🙂\n\nBye.{END}"]
    (sample,) = make_samples([record], real_tokenizer)
    assert sample.ids.tolist() == real_tokenizer.apply_chat_template(record.messages, return_dict=True)["input_ids"]

    text = "".join(f"Line {number} of  a long text,\n\n  indented.\n" for number in range(4000))  # several blocks
    (sample,) = make_samples([Text("here", [text[:99], text[99:]])], real_tokenizer, 10**6)
    assert sample.ids.tolist() == real_tokenizer(text + END).input_ids
    assert sample.trained[1:].all()


@pytest.mark.parametrize(
    ("template", "plain", "reasoned"),
    [  # what the generation prompt supplies is not trained on
        ("qwen3_5_think", "B", "Hm.\n</think>\n\nB"),
        ("qwen3_6", "B", "Hm.\n</think>\n\nB"),
        ("qwen3_5_nothink", "B", "Hm.\n</think>\n\nB"),
        ("qwen3_coder_next", "B", "<think>\nHm.\n</think>\n\nB"),
    ],
)
def test_qwen_templates_which_rewrite_earlier_turns(template, plain, reasoned):
    tokenizer = with_qwen_template(template)
    assert sorted(trained_text(chat("a", "A", "b", "B"), tokenizer)) == [f"A{END}", plain + END]
    record = chat("a", "A", "b", "<think>\nHm.\n</think>\n\nB")
    assert set(trained_text(record, tokenizer)) == {f"A{END}", reasoned + END}


@pytest.mark.parametrize("template", [None, "qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_8"])
@pytest.mark.parametrize("reasoning", [{}, {"reasoning_content": "Hm."}])
def test_the_tokens_before_the_answer_are_those_that_generation_shows(template, reasoning):
    tokenizer, record = make_thinking_tokenizer(), answering(**reasoning)
    if template:
        tokenizer.chat_template = with_qwen_template(template).chat_template
    (sample,) = make_samples([record], tokenizer)
    shown = tokenizer.apply_chat_template(
        record.messages[:1], add_generation_prompt=True, enable_thinking=bool(reasoning)
    )
    assert sample.ids[: sample.trained.argmax()].tolist() == shown["input_ids"]
    assert trained_text(record, tokenizer) == [f"Hm.\n</think>\n\nA{END}" if reasoning else f"A{END}"]


@pytest.mark.parametrize("template", [None, "qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_8"])
def test_every_answer_of_a_long_chat_follows_the_tokens_that_generation_shows(template):
    tokenizer, record = make_thinking_tokenizer(), chat("a", "A", "b", "B", "c", "C", "thanks")
    if template:
        tokenizer.chat_template = with_qwen_template(template).chat_template
    prompts = [
        sample.ids[:start].tolist()
        for sample in make_samples([record], tokenizer)
        for start in np.flatnonzero(sample.trained[1:] & ~sample.trained[:-1]) + 1
    ]
    assert sorted(prompts, key=len) == [
        tokenizer.apply_chat_template(
            record.messages[:end], add_generation_prompt=True, enable_thinking=False
        ).input_ids
        for end in (1, 3, 5)
    ]


def test_a_chat_stays_one_sample_where_splitting_changes_no_prompt():
    assert len(make_samples([chat("a", "A", "b", "B")], make_tokenizer())) == 1
    greeted = Chat("here", [{"role": "assistant", "content": "Hi"}, *chat("a", "A").messages])
    assert trained_text(greeted, with_qwen_template("qwen3_5_think")) == [f"Hi{END}", f"A{END}"]


def test_no_token_spans_the_prompt_and_the_answer():
    tokenizer = make_thinking_tokenizer()
    for tokenizer.chat_template, end in ((CHATML, END), (None, "<|endoftext|>")):
        assert trained_text(pair("here", "a\n", "\nb"), tokenizer) == [f"\nb{end}"]


def test_reasoning_that_a_later_question_hides_gets_a_sample_of_its_own():
    tokenizer, record = make_thinking_tokenizer(), chat("a", "A", "b", "B", "c", "C")
    record.messages[1]["reasoning_content"] = "Hm."
    assert trained_text(record, tokenizer) == [f"C{END}", f"B{END}", f"Hm.\n</think>\n\nA{END}"]
    with pytest.raises(ValueError, match="the answer in message 2 is empty"):
        trained_text(chat("a", "<think>\n\n</think>\n\n"), with_qwen_template("qwen3_5_think"))


@pytest.mark.parametrize("line", ["some words\n", "  indented\n", "x"])
def test_memory_does_not_grow_with_a_text_wherever_its_lines_break(line, models, tmp_path, monkeypatch):
    monkeypatch.setattr("qwen_gdn.data.files.BLOCK_BYTES", 2**12)
    monkeypatch.setattr(tokenizing, "_BLOCK", 2**10)
    monkeypatch.setattr(tokenizing, "_BATCH", 2**12)
    peaks = []
    for size in (100, 20_000, 320_000):  # the first pays for imports and caches
        (tmp_path / "a.txt").write_text(text := line * (size // len(line)))
        config = FinetuneConfig(str(models()), tmp_path / "a.txt", tmp_path / "out", held_out=0)
        tracemalloc.start()
        samples = prepare(config, Inputs(config)).training
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert samples.trained_tokens == len(text.strip())
    assert peaks[2] - peaks[1] < 150_000  # half a byte for each further token


def test_tool_calls_are_trained_on_and_their_results_are_not():
    tokenizer = with_qwen_template("qwen3_5_nothink")
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}]}
    question, answer = chat("a", "A").messages
    record = Chat("here", [question, call, {"role": "tool", "content": "result"}, answer], [{"name": "f"}])
    written = "<tool_call>\n<function=f>\n<parameter=x>\n1\n</parameter>\n</function>\n</tool_call>"
    assert trained_text(record, tokenizer) == [written + END, f"A{END}"]
    with pytest.raises(ValueError, match=r"here: the model's chat template refuses this chat: No user query"):
        trained_text(Chat("here", [answer]), tokenizer)


def test_a_completion_is_trained_on_and_its_prompt_is_not():
    for tokenizer in (make_tokenizer(), make_tokenizer(chat=False)):
        assert trained_text(pair("here", "ask", "tell"), tokenizer) == [f"tell{END}"]
    assert trained_text(chat("a", "A", "b", "B", first_trained=3), make_tokenizer()) == [f"B{END}"]


def test_a_turn_of_weight_zero_is_not_trained_on():
    record = chat("a", "A", "b", "B")
    record.messages[1]["weight"], record.messages[3]["weight"] = 0, 1
    assert trained_text(record, make_tokenizer()) == [f"B{END}"]


@pytest.mark.parametrize(
    ("record", "template", "message"),
    [
        (chat("a", "A"), None, "here is a chat, but the model has no chat template"),
        (chat("a", "A"), "{% for m in messages %}{{ m.content }} {% endfor %}", "does not mark where"),
        (chat("<|im_start|>assistant\n", "A"), ..., "here: the assistant's turns cannot be told apart"),
        (chat("a", f"A{END}B"), ..., "here: the assistant's turns cannot be told apart"),
        (chat("a", "A", tools=[{"name": "f"}]), ..., "here: the model's chat template drops the tools"),
        (answering(tool_calls=[{"name": "f", "arguments": {}}]), ..., "drops the tool calls in message 2"),
        (answering(reasoning_content="Hm."), ..., "drops the reasoning in message 2"),
        (chat("why", "A"), CHATML.replace("message.content", "message.content | replace('why', '')"), "message 1"),
    ],
)
def test_a_chat_that_cannot_be_marked_is_refused(record, template, message):
    tokenizer = make_tokenizer()
    if template is not ...:
        tokenizer.chat_template = template
    with pytest.raises(ValueError, match=message):
        trained_text(record, tokenizer)


def test_long_samples_are_split_cut_or_dropped_and_counted():
    tokenizer, builder = make_tokenizer(chat=False), SampleBuilder(8, 128)
    records = [
        Text("text", ["abcdefghijklmnopqrst"]),
        pair("fits", "abc", "defg"),
        pair("cut", "abc", "defghijk"),
        pair("late", "abcdefgh", "i"),
    ]
    samples = list(builder.build(tokenizing.tokenize(records, tokenizer)))
    assert [line.removeprefix("Longer than --max-length 8 and ") for line in builder.report()] == [
        "split into several samples, with nothing lost: 1 (the first is text).",
        "cut at the end: 1 (the first is cut).",
        "left out, as the answer starts too late: 1 (the first is late).",
    ]
    assert max(len(sample.ids) for sample in samples) == 8
    trained = [tokenizer.decode(sample.ids[sample.trained].tolist()) for sample in samples]
    assert trained == ["bcdefgh", "ijklmno", f"pqrst{END}", f"defg{END}", "defgh"]


def numbered(count, rng):
    lengths = [rng.choice([2, rng.randint(2, 64), 64]) for _ in range(count)]
    return Samples.store(Sample(np.full(size, number), np.ones(size, bool)) for number, size in enumerate(lengths))


def numbers(groups):
    return [sample.ids[0] for group in groups for sample in group]


def test_steps_and_rows_hold_each_sample_once():
    rng = random.Random(0)
    for seed in range(100):
        samples, tokens, processes = numbered(rng.randint(1, 40), rng), rng.randint(1, 400), rng.randint(1, 4)
        training, held = hold_out(samples, rng.choice([None, 0.01, 0.5, 0.99]), seed)
        assert training and sorted(numbers([training, held])) == numbers([samples])
        steps = plan_steps(training, tokens, seed, 2, None)
        assert sorted(numbers(steps)) == sorted(2 * numbers([training]))
        assert numbers(plan_steps(training, tokens, seed, None, len(steps))) == numbers(steps)
        for step in map(list, steps):
            assert len(step) == 1 or count_tokens(step) <= tokens
            rows = pack(step, 64, processes)
            assert sorted(numbers(rows)) == sorted(numbers([step]))
            assert len(rows) % processes == 0 and max(map(count_tokens, rows)) <= 64
            assert max(map(len, pack(step, 64, processes, packing=False))) == 1


def test_short_samples_share_rows_evenly():
    samples = [Sample(np.zeros(length), np.ones(length, bool)) for length in range(2, 26)]
    lengths = [count_tokens(row) for row in pack(samples, 100, 2)]
    assert len(lengths) == 4 and max(lengths) - min(lengths) <= 2
