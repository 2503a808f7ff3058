"""From rows to texts and chats. Every form of record ends as one of those two, and passes the same check."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from qwen_gdn.data.fields import (
    CONTENT_NAMES,
    NAMES,
    Fields,
    as_list,
    as_string,
    as_switch,
    field_name,
    is_media,
)
from qwen_gdn.data.messages import (
    ROLE_NAMES,
    Image,
    Message,
    add_reasoning,
    gather_images,
    is_trained,
    read_messages,
    read_tools,
    texts_of,
)
from qwen_gdn.data.reading import TRAINING, Document, Reading, Row, shown
from qwen_gdn.data.sources import Source
from qwen_gdn.terminal import printable

_LIST_OF_MESSAGES = re.compile(r"""\s*\[\s*\{(?=.*["'](role|from)["']\s*:)(?=.*["'](content|value)["']\s*:)""", re.S)
_UNDER_MESSAGES = 'Put each chat\'s list of messages under "messages", in an object of its own.'
_SETTINGS = ("on", "off", "enabled", "disabled", "none", "low", "medium", "high")
_COMPLETE_FORMS = ({"text"}, {"messages"}, {"prompt", "completion"})


class Text(NamedTuple):
    """Every token is trained on. The blocks of a text file can be read only once, and before the next record."""

    place: str
    blocks: Iterable[str]


class Chat(NamedTuple):
    """The assistant's turns are trained on, from message `first_trained` on."""

    place: str
    messages: list[Message]
    tools: list[dict[str, object]] | None = None
    first_trained: int = 0
    images: tuple[Image, ...] = ()
    is_pair: bool = False  # just two strings, which a model without a chat template takes joined


Record = Text | Chat


def read_records(source: Source, reading: Reading) -> Iterator[Record]:
    """Every record of the data. Blank rows are passed over; any other that cannot be used is an error."""
    is_empty = True
    for row in source.rows(reading):
        with naming_place(row):
            record = _read_record(row, reading)
        if record is not None:
            is_empty = False
            yield record
    if is_empty:
        raise ValueError(f"{source.name} has nothing to train on. It needs records with {TRAINING.forms}.")


@contextlib.contextmanager
def naming_place(row: Row) -> Iterator[None]:
    """Starts the message of an error in a row with its file and line."""
    try:
        yield
    except UnicodeEncodeError:
        raise ValueError(f"{row.place}: half of a surrogate pair, as in a cut emoji. Remove it.") from None
    except ValueError as error:
        raise ValueError(printable(f"{row.place}: {error}")) from None


def read_fields(row: Row, reading: Reading, complete_forms: Iterable[set[str]]) -> Fields:
    """A record's fields under our names. Each of `complete_forms` is a set of fields that makes a whole record."""
    if isinstance(row.value, list):
        raise ValueError(f"the record is a list. {_UNDER_MESSAGES}")
    if not isinstance(row.value, dict):
        raise ValueError(f"found {shown(row.value)}. Each record must be an object with {reading.purpose.forms}.")
    fields = Fields(row.value, reading, is_record=True)
    if reading.columns:
        _rename(fields, reading, complete_forms)
    return fields


def _read_record(row: Row, reading: Reading) -> Record | None:
    if isinstance(row.value, Document):
        return Text(row.place, row.value.blocks)
    fields = read_fields(row, reading, _COMPLETE_FORMS)
    if not fields.left:
        return None
    if fields.find("chosen", "rejected"):
        _check_preferences(fields)
    has_pair = fields.find(*NAMES["prompt"]) and fields.find(*NAMES["completion"])
    record = (
        _read_chat(row, fields, reading) if has_pair or fields.find(*NAMES["messages"]) else _read_text(row, fields)
    )
    if fields.left:
        _discard_repeats(fields, record)
        fields.discard(*(name for name in ("weight", "train") if as_switch(fields.left.get(name))))
        # A text stands alone, whereas an answer may depend on any prose beside its question.
        remedy = "Name its use, as in --columns prompt=NAME,context=NAME,completion=NAME"
        fields.check("the record", remedy, allow_prose=isinstance(record, Text))
    return record


def _rename(fields: Fields, reading: Reading, complete_forms: Iterable[set[str]]) -> None:
    """Gives the columns that the user named our names. If they make a whole record, they alone are its content."""
    named = {ours: theirs for ours, theirs in reading.columns.items() if theirs in fields.spelling}
    reading.seen.update(named)
    values = {NAMES[ours][0]: fields.left.get(theirs) for ours, theirs in named.items()}
    for theirs in named.values():
        fields.take(theirs)
    fields.discard(*(name for ours in named for name in NAMES[ours] if name != "input" or ours == "context"))
    if any(form <= named.keys() for form in complete_forms):
        kept = () if "text" in named else ("context", "system", "reasoning", "tools")
        used = {"label", "weight", *(name for ours in kept for name in NAMES[ours])}
        fields.discard(*(name for name, value in fields.left.items() if name not in used and not is_media(name, value)))
    for name, value in values.items():
        fields.spelling.setdefault(name, name)
        if value is not None:
            fields.left[name] = value


def _check_preferences(fields: Fields) -> None:
    """Some data sets have the chosen answer again as `messages` or `completion`, for this kind of training."""
    answer = fields.find(*NAMES["messages"], *NAMES["completion"])
    if answer is None or fields.left[answer] != fields.left.get("chosen"):
        raise ValueError(
            "chosen and rejected are preference data, which TRL's DPOTrainer trains on. Use that, or train on the "
            "chosen answers alone with --columns prompt=prompt,completion=chosen."
        )
    fields.discard("chosen", "rejected")


def refuse_single_message(fields: Fields) -> None:
    role = fields.left.get(fields.find("role", "from") or "")
    if isinstance(role, str) and field_name(role) in ROLE_NAMES:
        raise ValueError(f"found a single message, or a list of them, in place of a record. {_UNDER_MESSAGES}")


def _read_text(row: Row, fields: Fields) -> Text:
    refuse_single_message(fields)
    if (text := fields.take("text")) is not None:
        if str(fields.left.get("target")).isdecimal():  # a class, and not an answer
            fields.discard("target")
        return Text(row.place, (as_string(text, "text"),))
    wanted = (
        NAMES["prompt"] if fields.find(*NAMES["completion"]) else (*NAMES["messages"], *NAMES["completion"], "text")
    )
    if empty := [name for name in wanted if name in fields.spelling and name != "input"]:
        raise ValueError(f"{empty[0]} is empty. Fill it in, or remove that record.")
    raise ValueError(
        f"found {fields.listed()}, but a record needs {TRAINING.forms}. Name them with --columns {TRAINING.columns}, "
        f"or --columns text=NAME."
    )


def _read_chat(row: Row, fields: Fields, reading: Reading) -> Chat:
    is_pair = False
    if name := fields.find(*NAMES["messages"]):
        prompt, rest = [], read_messages(fields.take(name), name, reading)
        if rest and rest[-1]["role"] != "assistant" and (name := fields.find(*NAMES["completion"])):
            value = fields.take(name)
            prompt, rest = rest, _read_turns(value, name, "assistant", holds_messages(value), reading)
    else:
        asking, answering = fields.find(*NAMES["prompt"]) or "", fields.find(*NAMES["completion"]) or ""
        question, answer = fields.take(asking), fields.take(answering)
        # Outside a table, a string can be a chat that the model is asked about. It is text unless both are chats.
        lists = [holds_messages(question), holds_messages(answer)]
        asks_in_list, answers_in_list = lists if row.from_table or all(lists) else (False, False)
        prompt = read_question(question, asking, asks_in_list, fields, reading)
        rest = _read_turns(answer, answering, "assistant", answers_in_list, reading)
        is_pair = not (asks_in_list or answers_in_list or isinstance(question, list) or isinstance(answer, list))
    _check_answers(rest, len(prompt), fields)

    fields.discard(*(name for name in NAMES["reasoning"] if _is_setting(fields.left.get(name))))
    if rest[-1]["role"] == "assistant" and (name := fields.find(*NAMES["reasoning"])):
        add_reasoning(rest[-1], as_string(fields.take(name), name), "the answer")
    prompt = read_system(fields, (prompt or rest)[0]) + prompt
    tools = read_tools(fields.take(name), name) if (name := fields.find(*NAMES["tools"])) else None
    messages = prompt + rest
    images = gather_images(messages, fields.take(*NAMES["images"]), row.folder)
    is_pair = is_pair and len(messages) == 2 and not (tools or images or "reasoning_content" in rest[0])
    return Chat(row.place, messages, tools or None, len(prompt), images, is_pair)


def read_question(question: object, name: str, is_list: bool, fields: Fields, reading: Reading) -> list[Message]:
    """The messages of a prompt. The record's context follows a prompt that is a string."""
    if isinstance(question, (str, int)) and not is_list:
        while other := fields.find(*NAMES["context"]):
            question, context = as_string(question, name), as_string(fields.take(other), other)
            if context != question:
                question = f"{question}\n\n{context}"
    return _read_turns(question, name, "user", is_list, reading)


def read_system(fields: Fields, first: Message) -> list[Message]:
    """The system message to put before `first`, if there is one. If `first` is an empty one, it is filled instead."""
    if not (name := fields.find(*NAMES["system"])):
        return []
    system = as_string(fields.take(name), name)
    if first["role"] != "system":
        return [{"role": "system", "content": system}]
    if not (own := "".join(texts_of(first)).strip()):
        first["content"] = system
    elif own != system.strip():
        raise ValueError(f"{name} differs from the chat's own system message. Keep one of the two.")
    return []


def _is_setting(value: object) -> bool:
    """A column called `reasoning` may only say how the answer was generated."""
    return as_switch(value) is not None or (isinstance(value, str) and value.strip().lower() in _SETTINGS)


def holds_messages(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and bool(_LIST_OF_MESSAGES.match(value)))


def _read_turns(value: object, name: str, role: str, is_list: bool, reading: Reading) -> list[Message]:
    if is_list or isinstance(value, list):
        return read_messages(as_list(value, name), name, reading)
    return [{"role": role, "content": as_string(value, name)}]


def _check_answers(messages: list[Message], before: int, fields: Fields) -> None:
    if not any(map(is_trained, messages)):
        raise ValueError("the chat has no assistant's turn to train on. Add one, or remove that record.")
    for number, message in enumerate(messages, before + 1):
        if is_trained(message) and "tool_calls" not in message and not "".join(texts_of(message)).strip():
            raise ValueError(f"the answer in message {number} is empty. Fill it in, or remove that turn.")
    if (name := fields.find("label", "kto_tag")) and as_switch(fields.left[name]) is False:
        raise ValueError(
            f"{name} is false, which marks an answer to avoid. Train on such data with TRL's KTOTrainer, or remove "
            f"those records. If it means something else, add --columns ignore={name}."
        )


def _discard_repeats(fields: Fields, record: Record) -> None:
    """Exports often have the first question, the final answer or the rendered chat beside the record itself."""
    if isinstance(record, Text):
        said = list(record.blocks)
    else:
        said = [text for message in record.messages for text in texts_of(message)]
        said += [message["reasoning_content"] for message in record.messages if "reasoning_content" in message]
    for name, value in list(fields.left.items()):
        if not isinstance(value, (str, int)) or is_media(name, value):
            continue
        text = str(value).strip()
        if name in NAMES["completion"]:
            repeats = isinstance(record, Chat) and _repeats_answer(name, text, record.messages[-1])
        else:
            repeats = _repeats_content(name, text, said)
        if repeats:
            fields.discard(name)


def _repeats_content(name: str, text: str, said: list[str]) -> bool:
    if name in NAMES["prompt"] and _letters(text) in map(_letters, said):  # tidied up in one of the two places
        return True
    if name == "text" and all(part.strip() in text for whole in said for part in whole.split("\n\n")[:100]):
        return True
    return (name in CONTENT_NAMES or " " in text) and any(text in whole for whole in said)


def _repeats_answer(name: str, text: str, last: Message) -> bool:
    """An `answer` or a `solution` may be only the result that the last turn arrives at."""
    whole = "".join(texts_of(last))
    if name in ("answer", "solution"):
        return text in whole
    return text in (whole.strip(), whole.rpartition("</think>")[2].strip())


def _letters(text: str) -> str:
    return re.sub(r"\W", "", text).casefold() or text
