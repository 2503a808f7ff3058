"""From the rows of a file to checked texts and chats. It needs no tokenizer, so a mistake shows at once."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from qwen_gdn.data.readers import column_name, read_rows

_ROLES = ("system", "user", "assistant", "tool")
_LAYOUTS = "text, or messages, or prompt and completion"


class Text(NamedTuple):
    """Every token is trained on."""

    place: str
    text: str


class Chat(NamedTuple):
    """The assistant's turns are trained on, from message `first_trained` on."""

    place: str
    messages: list[dict[str, Any]]
    tools: list | None = None
    first_trained: int = 0


class Pair(NamedTuple):
    """The completion is trained on."""

    place: str
    prompt: str
    completion: str


Record = Text | Chat | Pair


def read_records(path: Path) -> list[Record]:
    """Every record in the file. Blank rows are passed over; any other that cannot be used is an error."""
    records = []
    for place, row in read_rows(path):
        try:
            json.dumps(record := _record(place, row), ensure_ascii=False, default=str).encode()
        except UnicodeEncodeError:
            raise ValueError(f"{place}: half of a surrogate pair, as in a cut emoji. Remove it.") from None
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
        if record is not None:
            records.append(record)
    if not records:
        raise ValueError(f"{path} has nothing to train on. It needs records with {_LAYOUTS}.")
    return records


def is_trained(message: dict[str, Any]) -> bool:
    """OpenAI's format exempts a turn with a `weight` of 0."""
    return message["role"] == "assistant" and message.get("weight", 1) == 1


def _record(place: str, row: Any) -> Record | None:
    given = _fields(row, f"Each record must be an object with {_LAYOUTS}.")
    fields = {name: value for name, value in given.items() if not _is_blank(value)}
    if "messages" in fields:  # exports often have the first question or the rendered chat beside it
        return _chat(place, [], _messages(fields["messages"], "messages"), fields)
    if "completion" in fields:
        if "prompt" not in given:
            raise ValueError(f"a completion without a prompt; found {', '.join(given)}. Name its column prompt.")
        if "prompt" not in fields:
            raise ValueError("prompt is empty. Fill it in, or give that completion as text.")
        prompt, completion = fields["prompt"], fields["completion"]
        if isinstance(prompt, list) or isinstance(completion, list):
            return _chat(place, _turns(prompt, "prompt", "user"), _turns(completion, "completion", "assistant"), fields)
        return Pair(place, _string(prompt, "prompt"), _string(completion, "completion"))
    if "text" in fields:
        return Text(place, _string(fields["text"], "text"))
    if not fields:
        return None
    if empty := [name for name in ("messages", "completion", "text") if name in given]:
        raise ValueError(f"{empty[0]} is empty. Fill it in, or remove that record.")
    raise ValueError(f"found {', '.join(given)}, but a record needs {_LAYOUTS}. Rename the columns.")


def _fields(value: Any, remedy: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"found {_shown(value)}. {remedy}")
    fields: dict[str, Any] = {}
    for key, inner in value.items():
        name = column_name(key)
        if not _is_blank(fields.get(name)) and not _is_blank(inner):
            raise ValueError(f"{name} is there twice, in different spellings. Keep one.")
        if _is_blank(fields.get(name)):
            fields[name] = inner
    return fields


def _is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value is None or value == []


def _shown(value: Any) -> str:
    text = json.dumps(value, default=str)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _string(value: Any, name: str) -> str:
    if type(value) is int:  # an answer or a label that an export took for a number
        return str(value)
    if not isinstance(value, str):
        several = "Give each its own record; pandas needs orient='records'."
        remedy = several if isinstance(value, (dict, list)) else "Put it in quotes."
        raise ValueError(f"{name} is {_shown(value)}, but must be a string. {remedy}")
    return value


def _parsed(value: Any, name: str, kind: type) -> Any:
    """A list or an object, which a cell of a table holds as JSON."""
    if isinstance(value, str):
        try:
            value = json.loads(value, strict=False)
        except ValueError as error:
            raise ValueError(f"{name} is not valid JSON ({error}). Write it with json.dumps.") from None
    if not isinstance(value, kind):
        raise ValueError(f"{name} is {_shown(value)}, but must be {'a list' if kind is list else 'an object'}.")
    return value


def _chat(place: str, prompt: list[dict], rest: list[dict], fields: dict[str, Any]) -> Chat:
    if not any(map(is_trained, rest)):
        raise ValueError("the chat has no assistant's turn to train on. Add one, or remove that record.")
    tools = _parsed(fields["tools"], "tools", list) if "tools" in fields else None
    return Chat(place, prompt + rest, tools or None, len(prompt))


def _turns(value: Any, name: str, role: str) -> list[dict[str, Any]]:
    return _messages(value, name) if isinstance(value, list) else [{"role": role, "content": _string(value, name)}]


def _messages(value: Any, name: str) -> list[dict[str, Any]]:
    return [_message(message, f"message {number}") for number, message in enumerate(_parsed(value, name, list), 1)]


def _message(value: Any, name: str) -> dict[str, Any]:
    fields = _fields(value, f"Make {name} an object with role and content.")
    message = {key: inner for key, inner in fields.items() if inner is not None}
    if "role" not in message or not ("content" in message or message.get("tool_calls")):
        raise ValueError(f"{name} has {', '.join(message) or 'nothing'}, but needs role and content.")
    message["role"] = column_name(message["role"])
    if message["role"] not in _ROLES:
        raise ValueError(f"{name} has the role {message['role']!r}. Use one of {', '.join(_ROLES)}.")
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f"{name} has the weight {_shown(message['weight'])}. Give it 1 to train on it, or 0 not to.")
    content = message.get("content", "")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError(f"{name} has a part that is not text. Remove it: this command trains on text alone.")
        content = "".join(part["text"] for part in content)
    message["content"] = _string(content, f"the content of {name}")
    if message.get("tool_calls"):
        message["tool_calls"] = _parsed(message["tool_calls"], f"tool_calls in {name}", list)
        for call in message["tool_calls"]:
            function = call.get("function", call) if isinstance(call, dict) else None
            if not isinstance(function, dict) or "name" not in function:
                raise ValueError(f"{name} has the tool call {_shown(call)}, but each needs name and arguments.")
            function["arguments"] = _parsed(function.get("arguments") or {}, f"arguments in {name}", dict)
    return message
