"""What the readers share: a row, the limits on it, and the state of one pass over the data."""

import dataclasses
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

MAX_SIZE = 32_000_000  # of a record: characters in JSON and tables, bytes in Parquet and Arrow
MAX_DEPTH = 64  # of lists and objects inside each other
TOO_LARGE = f"the record is larger than the limit of {MAX_SIZE // 10**6} MB. Split it, or give a long text as .txt."
TOO_DEEP = f"lists or objects are nested more than {MAX_DEPTH} deep. Flatten or remove that record."


class Document(NamedTuple):
    """A text file, which is read in blocks because it can be of any size."""

    blocks: Iterator[str]


class Row(NamedTuple):
    place: str  # the file and the line, for messages
    value: object
    folder: Path  # where the paths of images start
    from_table: bool = False  # so that every value is a string, and a list is written as JSON


class Purpose(NamedTuple):
    """What the data is read for, in the words that messages use."""

    forms: str  # that a record can have
    columns: str  # an example of --columns
    use: str  # of a record's content


TRAINING = Purpose("text, or messages, or prompt and completion", "prompt=NAME,completion=NAME", "trained on")
GENERATION = Purpose("prompt, or messages, or text", "prompt=NAME", "shown to the model")


@dataclasses.dataclass
class Reading:
    """One pass over the data: the user's names for the columns, and what the pass has to report."""

    columns: dict[str, str] = dataclasses.field(default_factory=dict)  # from our name to the data's
    ignore: frozenset[str] = frozenset()
    progress: Callable[[int], object] = lambda size: None  # is told how many more bytes were read
    seen: set[str] = dataclasses.field(default_factory=set)  # those of `columns` that some record had
    ignored: set[str] = dataclasses.field(default_factory=set)
    notes: list[str] = dataclasses.field(default_factory=list)
    purpose: Purpose = TRAINING


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if value is not fields[key] and value != fields[key]:
                raise ValueError(f"the key {shown(key)} is there twice. Keep one, or give each its own record.")
    return fields


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_object)


def decode_json(text: str, start: int = 0) -> tuple[object, int]:
    """The JSON value at `start`, and where it ends. It is within the limits, and repeats no key."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    if end - start > MAX_SIZE:
        raise ValueError(TOO_LARGE)
    if text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH:
        check_depth(value)
    return value, end


def check_depth(value: object) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        nested = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, (dict, list)))
        if not (level := [inner for items in nested for inner in items if isinstance(inner, (dict, list))]):
            return
    raise ValueError(TOO_DEEP)


def without_nulls(value: object) -> object:
    """Arrow gives each object the fields of all the others in its column, as nulls, and its exports keep them."""
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [without_nulls(inner) for inner in value] if isinstance(value, list) else value


def shown(value: object) -> str:
    """The start of a value, for a message."""
    text = json.dumps(value, default=str, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."
