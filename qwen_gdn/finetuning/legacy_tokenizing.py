"""The tokens of version 0.1.0, with which its unfinished runs go on. No new run uses them.

That version tokenized a prompt together with its answer, and trained on most of an empty <think> block.
"""

import re
from collections.abc import Iterable, Iterator

from transformers import PreTrainedTokenizerBase

from qwen_gdn.data.messages import is_trained
from qwen_gdn.data.records import Record, Text
from qwen_gdn.finetuning.chat_template import ChatTemplate
from qwen_gdn.finetuning.tokenizing import Tokenized, Tokens, join_pair

_BLOCK = re.compile(r".{65536,}?\n(?=\w)|.+", re.DOTALL)


def tokenize(records: Iterable[Record], tokenizer: PreTrainedTokenizerBase) -> Iterator[Tokenized]:
    end, template = str(tokenizer.eos_token), None
    for record in records:
        if isinstance(record, Text):
            text = "".join(record.blocks)
            text += "" if text.rstrip().endswith(end) else end
            spans = [(0, len(text) + 1)]
        elif tokenizer.chat_template:
            template = template or ChatTemplate(tokenizer)
            text, turns = template.find_turns(record, record.messages)
            prompt = template.default_prompt
            spans = [
                (turn.start() + len(prompt if turn[0].startswith(prompt) else template.opening), turn.end())
                for number, turn in turns.items()
                if number >= record.first_trained and is_trained(record.messages[number])
            ]
        else:
            text, spans, _ = join_pair(record, end)
        yield Tokenized(record, (), _mark(text, spans, tokenizer))


def _mark(text: str, spans: list[tuple[int, int]], tokenizer: PreTrainedTokenizerBase) -> Iterator[Tokens]:
    for block in _BLOCK.finditer(text):
        encoded = tokenizer(block[0], add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        inside = [(low - block.start(), high - block.start()) for low, high in spans]
        trained = (any(end > low and start < high for low, high in inside) for start, end in encoded["offset_mapping"])
        yield Tokens(encoded["input_ids"], bytes(trained))
