"""Detokenizing and parsing give the same result however the tokens are grouped."""

import json
import random

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from qwen_gdn.serving.bodies import Tool
from qwen_gdn.serving.detokenizer import Detokenizer, Vocabulary
from qwen_gdn.serving.parsing import AnswerParser
from tests.serving.helpers import make_tokenizer

CORE, VOCABULARY = make_tokenizer().backend_tokenizer, Vocabulary(make_tokenizer())
SCHEMAS = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "flag": {"type": "boolean"},
    "place": {"$ref": "#/$defs/Place"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
}
TOOLS = [Tool.model_validate({"type": "function", "function": {"name": "f", "parameters": {"properties": SCHEMAS}}})]


def pieces(items, size):
    return [(items[start : start + size], start + size >= len(items)) for start in range(0, len(items), size)]


def detokenize(tokens, size, stops=()):
    detokenizer, text = Detokenizer(VOCABULARY, stops), ""
    for piece, is_last in pieces(tokens, size):
        text += "" if detokenizer.stopped else detokenizer.add(piece, is_last)
    return text


@pytest.mark.parametrize("size", [1, 2, 5, 1000])
def test_the_pieces_add_up_to_the_decoded_text(size):
    rng = random.Random(size)
    sound = CORE.encode("Ça va 🙂 你好\ufffd<|im_start|> ok 🙂").ids
    for tokens in [sound, sound[:-1], *(rng.choices(range(288), k=40) for _ in range(200))]:
        assert detokenize(tokens, size) == CORE.decode(tokens)


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    ("text", "stops", "want"),
    [
        ("one STOP two", ["STOP"], "one "),
        ("aaab", ["aab"], "a"),
        ("ST STO S", ["STOP"], "ST STO S"),
        ("好 你们 你好!", ["never", "你好"], "好 你们 "),
        ("a<|im_start|>bc", ["ab"], ""),
    ],
)
def test_no_part_of_a_stop_string_is_given_out(text, stops, want, size):
    assert detokenize(CORE.encode(text).ids, size, stops) == want


def test_the_bytes_of_tokens_add_up_to_their_text():
    text = "é🙂 \n<think><|im_end|>"
    assert b"".join(VOCABULARY[token] for token in CORE.encode(text).ids) == text.encode()


SENTENCEPIECE = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]


@pytest.mark.parametrize(
    ("decoder", "words"),
    [
        (None, ["one", "two", "你好", "."]),
        (decoders.Fuse(), ["a", "b", "é"]),
        (decoders.Metaspace(), ["▁one", "s", "▁", "▁é"]),
        (decoders.WordPiece(), ["one", "##s", "."]),
        (decoders.Sequence(SENTENCEPIECE), ["▁one", "s", "▁", "<0xC3> <0xA9>"]),
    ],
)
def test_a_tokenizer_that_is_not_byte_level_gives_its_own_text(decoder, words):
    core = Tokenizer(models.WordLevel({name: number for number, name in enumerate(" ".join(words).split())}, "s"))
    if decoder is not None:
        core.decoder = decoder
    core.add_special_tokens(["<end>"])
    core.add_tokens(["<think>"])
    vocabulary, rng = Vocabulary(PreTrainedTokenizerFast(tokenizer_object=core)), random.Random(0)
    known = [*words, "<end>", "<think>"]
    for size in [1, 3, 100] * 30:
        tokens = [core.token_to_id(name) for name in " ".join(rng.choices(known, k=8)).split()]
        detokenizer = Detokenizer(vocabulary, ())
        assert "".join(detokenizer.add(*piece) for piece in pieces(tokens, size)) == core.decode(tokens)


def xml(**arguments):
    inside = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in arguments.items())
    return f"<tool_call>\n<function=f>\n{inside}</function>\n</tool_call>"


def parse(text, size, in_reasoning=False, tools=TOOLS, parallel=True):
    parser = AnswerParser(in_reasoning, tools, parallel)
    content, reasoning, calls = zip(*(parser.add(*piece) for piece in pieces(text, size)), strict=True)
    calls = [(call.name, json.loads(call.arguments)) for some in calls for call in some]
    return "".join(content), "".join(reasoning), calls


CODE = "    if a < b:\n        print('</parameter>')\n"
BROKEN = [
    "A\n\n<tool_call>\n{not json}\n</tool_call> B",
    xml(count=1)[:-5],
    "<tool_call><function=f>x</function></tool_call>",
]


@pytest.mark.parametrize("size", [1, 4, 1000])
@pytest.mark.parametrize(
    ("text", "options", "want"),
    [
        ("Hm.\n\nSo.\n</think>\n\nYes.\n", {"in_reasoning": True}, ("Yes.\n", "Hm.\n\nSo.", [])),
        ("<think>\nHm.\n</think>\n\n  Yes.", {}, ("  Yes.", "Hm.", [])),
        ("\n</think>\n\nYes.", {"in_reasoning": True}, ("Yes.", "", [])),
        ("Hm </thi", {"in_reasoning": True}, ("", "Hm </thi", [])),
        ("Write <think> and </think>.", {}, ("Write <think> and </think>.", "", [])),
        (f"{xml()}\n</think>\n\nNo.", {"in_reasoning": True}, ("No.", xml(), [])),
        (f"Wait.\n\n{xml(count=3)}\n{xml()}\n", {}, ("Wait.", "", [("f", {"count": 3}), ("f", {})])),
        (f"{xml(count=3)}\n{xml()}", {"parallel": False}, ("", "", [("f", {"count": 3})])),
        (xml(text=12, flag=True, note=None), {}, ("", "", [("f", {"text": "12", "flag": True, "note": None})])),
        (xml(text=CODE, place='{"x": [1]}'), {}, ("", "", [("f", {"text": CODE, "place": {"x": [1]}})])),
        ('<tool_call>\n{"name": "g", "arguments": {"é": 1}}\n</tool_call>', {}, ("", "", [("g", {"é": 1})])),
        (xml(count=1), {"tools": []}, (xml(count=1), "", [])),
        *((text, {}, (text, "", [])) for text in BROKEN),
    ],
)
def test_an_answer_is_split_into_its_fields(text, options, want, size):
    assert parse(text, size, **options) == want
