"""The tokens that end a chat turn are found from the tokenizer and its template."""

import pytest
from transformers import GenerationConfig

from qwen_gdn.checkpoint.end_of_turn import end_of_turn_ids, stop_at_end_of_turn
from tests.finetuning.helpers import CHATML, make_tokenizer

END_OF_TEXT, IM_END = 0, 2


def base_tokenizer(template=CHATML):
    """Like that of a base model: its EOS is the end of a document."""
    tokenizer = make_tokenizer()
    tokenizer.eos_token, tokenizer.chat_template = "<|endoftext|>", template
    return tokenizer


@pytest.mark.parametrize(
    ("template", "want"),
    [
        (CHATML, [IM_END, END_OF_TEXT]),
        ({"default": CHATML, "tools": "{{ tools }}"}, [IM_END, END_OF_TEXT]),
        (CHATML.replace("<|im_end|>", "</answer>\n<|im_end|>"), [IM_END, END_OF_TEXT]),
        (CHATML + "<|endoftext|>", [IM_END, END_OF_TEXT]),
        ("{% for message in messages %}{{ message.role }}: {{ message.content }}.\n{% endfor %}", [END_OF_TEXT]),
        (None, [END_OF_TEXT]),
    ],
    ids=["chatml", "named", "added-token-first", "end-of-text-last", "plain-text", "none"],
)
def test_the_template_says_what_ends_a_turn(template, want):
    tokenizer = base_tokenizer(template)
    tokenizer.add_tokens(["</answer>"])
    assert end_of_turn_ids(tokenizer) == want


@pytest.mark.parametrize(("known", "want"), [(None, [2, 0]), (0, [0, 2]), ([7, 2], [7, 2, 0])])
def test_a_generation_config_keeps_its_own_eos_ids(known, want):
    config = GenerationConfig(eos_token_id=known)
    for _ in range(2):
        assert stop_at_end_of_turn(config, base_tokenizer()) == config.eos_token_id == want


def test_a_template_that_fails_is_named():
    with pytest.warns(UserWarning, match="cannot render a question and its answer .*no system message"):
        assert end_of_turn_ids(base_tokenizer("{{ raise_exception('no system message') }}")) == [END_OF_TEXT]
