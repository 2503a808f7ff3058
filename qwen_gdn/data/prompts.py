"""From rows to the prompts that `generate` answers. A record needs no answer, and the model never sees one."""

import base64
import datetime
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, cast

from qwen_gdn.data.fields import NAMES, Fields, as_string, is_media
from qwen_gdn.data.messages import Message, read_messages, read_tools
from qwen_gdn.data.reading import GENERATION, MAX_SIZE, Document, Reading, Row
from qwen_gdn.data.records import (
    holds_messages,
    naming_place,
    read_fields,
    read_question,
    read_system,
    refuse_single_message,
)
from qwen_gdn.data.sources import Source

_COMPLETE_FORMS = ({"text"}, {"messages"}, {"prompt"})
_TEXT_ONLY = "but a file of prompts can hold only text"


class Prompt(NamedTuple):
    place: str
    record: dict[str, object]  # every field as the data has it, in JSON's types
    content: str | list[Message]  # a text to continue, or a chat to answer
    tools: list[dict[str, object]] | None = None
    had_answer: bool = False  # the chat ended with the assistant's turn, which `content` lacks


def read_prompts(source: Source, reading: Reading) -> Iterator[Prompt]:
    """A prompt for every record. The fields that the model does not see are listed in `reading.ignored`."""
    is_empty = True
    for row in source.rows(reading):
        if isinstance(row.value, Document):
            row = row._replace(value={"file": Path(row.place).name, "text": _whole(row.value, row.place)})
        with naming_place(row):
            prompt = _read_prompt(row, reading)
        is_empty = False
        yield prompt
    if is_empty:
        raise ValueError(f"{source.name} has nothing to answer. It needs records with {GENERATION.forms}.")


def _whole(document: Document, place: str) -> str:
    blocks, size = [], 0
    for block in document.blocks:
        if (size := size + len(block)) > MAX_SIZE:
            raise ValueError(f"{place} is one text, and larger than the limit of {MAX_SIZE // 10**6} MB. Split it.")
        blocks.append(block)
    return "".join(blocks)


def _read_prompt(row: Row, reading: Reading) -> Prompt:
    fields, record = read_fields(row, reading, _COMPLETE_FORMS), cast(dict[str, object], _as_json(row.value))
    if fields.find(*NAMES["messages"], *NAMES["prompt"]):
        messages = _read_chat(row, fields, reading)
        had_answer = messages[-1]["role"] == "assistant"
        tools = read_tools(fields.take(name), name) if (name := fields.find(*NAMES["tools"])) else None
        prompt = Prompt(row.place, record, _without_answer(messages), tools or None, had_answer)
    else:
        prompt = Prompt(row.place, record, _read_text(fields))
    for name, value in fields.left.items():
        if value != "[]" and is_media(name, value):
            raise ValueError(
                f"{name[:60]} is an image or other media, {_TEXT_ONLY}. Remove that record, or answer its text alone "
                f"with --columns ignore={name[:60]}."
            )
    fields.discard(*fields.left)
    return prompt


def _read_chat(row: Row, fields: Fields, reading: Reading) -> list[Message]:
    if name := fields.find(*NAMES["messages"]):
        messages = read_messages(fields.take(name), name, reading)
    else:
        name = fields.find(*NAMES["prompt"]) or ""
        question, answer = fields.take(name), fields.left.get(fields.find(*NAMES["completion"]) or "")
        is_list = holds_messages(question) and (row.from_table or holds_messages(answer))  # as in training
        messages = read_question(question, name, is_list, fields, reading)
    if not messages:
        raise ValueError(f"{name} is empty. Fill it in, or remove that record.")
    for number, message in enumerate(messages, 1):
        if not isinstance(message["content"], str):
            raise ValueError(f"message {number} has an image, {_TEXT_ONLY}. Remove the image or that record.")
    return read_system(fields, messages[0]) + messages


def _without_answer(messages: list[Message]) -> list[Message]:
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages or messages[-1]["role"] == "system":
        raise ValueError("the chat does not end with a user's turn to answer. Add one, or remove that record.")
    if messages[-1]["role"] == "user" and not str(messages[-1]["content"]).strip():
        raise ValueError("the user's last message is empty. Fill it in, or remove that record.")
    return messages


def _read_text(fields: Fields) -> str:
    refuse_single_message(fields)
    if (text := fields.take("text")) is not None:
        return as_string(text, "text")
    if empty := [name for name in (*NAMES["messages"], *NAMES["prompt"], "text") if name in fields.spelling]:
        raise ValueError(f"{empty[0]} is empty. Fill it in, or remove that record.")
    raise ValueError(
        f"found {fields.listed()}, but a record needs {GENERATION.forms}. Name its field with --columns "
        f"{GENERATION.columns}."
    )


def _as_json(value: object) -> object:
    """A copy of a value. Parquet and Arrow have types that JSON lacks, and pandas writes NaN for nothing."""
    if isinstance(value, dict):
        return {str(_as_json(key)): _as_json(inner) for key, inner in value.items()}
    if isinstance(value, (list, tuple)):
        return [_as_json(inner) for inner in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    return value if value is None or isinstance(value, (str, int)) else str(value)
