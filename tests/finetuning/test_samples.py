"""Which tokens are trained on, what becomes of long samples, and how steps are packed."""

import itertools
import random
from pathlib import Path

import numpy as np
import pytest

from qwen_gdn.data.records import Chat, Pair, Text
from qwen_gdn.finetuning.batches import count_tokens, hold_out, pack, plan_steps
from qwen_gdn.finetuning.samples import Overlong, Sample, make_samples
from tests.finetuning.helpers import make_tokenizer

END = "<|im_end|>"


def chat(*said, **fields):
    roles = itertools.cycle(("user", "assistant"))
    return Chat("here", [{"role": role, "content": text} for role, text in zip(roles, said, strict=False)], **fields)


def trained_text(record, tokenizer):
    """Each stretch of trained tokens, decoded."""
    (sample,) = make_samples([record], tokenizer, 4096, Overlong())
    runs = itertools.groupby(zip(sample.ids.tolist(), sample.trained, strict=True), key=lambda token: token[1])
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
    (sample,) = make_samples([record], real_tokenizer, 4096, Overlong())
    assert sample.ids.tolist() == real_tokenizer.apply_chat_template(record.messages, return_dict=True)["input_ids"]

    text = "".join(f"Line {number} of  a long text,\n\n  indented.\n" for number in range(4000))  # several blocks
    (sample,) = make_samples([Text("here", text)], real_tokenizer, 10**6, Overlong())
    assert sample.ids.tolist() == real_tokenizer(text + END).input_ids
    assert sample.trained[1:].all()


@pytest.mark.parametrize(
    ("template", "plain", "reasoned"),
    [  # what the generation prompt supplies is not trained on
        ("qwen3_5_think", "\n</think>\n\nB", "Hm.\n</think>\n\nB"),
        ("qwen3_6", "\n</think>\n\nB", "Hm.\n</think>\n\nB"),
        ("qwen3_5_nothink", "B", "<think>\nHm.\n</think>\n\nB"),
        ("qwen3_coder_next", "B", "<think>\nHm.\n</think>\n\nB"),
    ],
)
def test_qwen_templates_which_rewrite_earlier_turns(template, plain, reasoned):
    tokenizer = with_qwen_template(template)
    assert trained_text(chat("a", "A", "b", "B"), tokenizer) == [f"A{END}", plain + END]
    assert trained_text(chat("a", "A", "b", "<think>\nHm.\n</think>\n\nB"), tokenizer) == [f"A{END}", reasoned + END]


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
        assert trained_text(Pair("here", "ask", "tell"), tokenizer) == [f"tell{END}"]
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
        (chat("a" * 5000, "A"), ..., "Raise --max-length"),
    ],
)
def test_a_chat_that_cannot_be_marked_is_refused(record, template, message):
    tokenizer = make_tokenizer()
    if template is not ...:
        tokenizer.chat_template = template
    with pytest.raises(ValueError, match=message):
        trained_text(record, tokenizer)


def test_long_samples_are_split_cut_or_dropped_and_counted():
    tokenizer, overlong = make_tokenizer(chat=False), Overlong()
    records = [
        Text("text", "abcdefghijklmnopqrst"),
        Pair("fits", "abc", "defg"),
        Pair("cut", "abc", "defghijk"),
        Pair("late", "abcdefgh", "i"),
    ]
    samples = make_samples(records, tokenizer, 8, overlong)
    assert overlong == Overlong(["text"], ["cut"], ["late"])
    assert max(len(sample.ids) for sample in samples) == 8
    trained = [tokenizer.decode(sample.ids[sample.trained].tolist()) for sample in samples]
    assert trained == ["bcdefgh", "ijklmno", f"pqrst{END}", f"defg{END}", "defgh"]


def numbered(count, rng):
    lengths = [rng.choice([2, rng.randint(2, 64), 64]) for _ in range(count)]
    return [Sample(np.full(length, number), np.ones(length, bool)) for number, length in enumerate(lengths)]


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
        for step in steps:
            assert len(step) == 1 or count_tokens(step) <= tokens
            rows = pack(step, 64, processes)
            assert sorted(numbers(rows)) == sorted(numbers([step]))
            assert len(rows) % processes == 0 and max(map(count_tokens, rows)) <= 64
            assert max(map(len, pack(step, 64, processes, packing=False))) == 1


def test_short_samples_share_rows_evenly():
    samples = [Sample(np.zeros(length), np.ones(length, bool)) for length in range(2, 26)]
    lengths = [count_tokens(row) for row in pack(samples, 100, 2)]
    assert len(lengths) == 4 and max(lengths) - min(lengths) <= 2
