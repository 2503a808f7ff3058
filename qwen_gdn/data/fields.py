"""The names that fields go by, and the one check that no field with a meaning is left unused."""

import functools
import json
import math
import re
from collections.abc import Iterator

from qwen_gdn.data.reading import Reading, decode_json, shown

# Our name for each field of a record, and the names that data sets give it. The first one that is filled is used.
NAMES = {
    "text": ("text",),
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "input"),
    "completion": ("completion", "response", "output", "solution", "answer"),
    "context": ("input", "context"),
    "system": ("system", "system_prompt", "system_message"),
    "reasoning": ("reasoning_content", "reasoning", "thinking"),
    "tools": ("tools", "functions"),
    "images": ("images", "image"),
}
CONTENT_NAMES = frozenset((*NAMES["text"], *NAMES["messages"], *NAMES["prompt"], *NAMES["completion"]))


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The last word of a field's name, in the singular, says what it is: `prompt_id` is an id and `gold_answer` an answer.
_METADATA = _words(
    "id uuid uid idx index key hash source src origin dataset subset split url uri link file filename path name title "
    "author creator owner annotator reviewer publisher license licence copyright date time timestamp at created "
    "updated year version model generator language lang locale category categorie topic subject domain genre "
    "type kind tag keyword difficulty level quality score rating count length size meta metadata info statistic "
    "usage note comment remark status signature description task country location"
)
_MEDIA = _words("image img photo picture video audio speech attachment")
_MEANINGFUL = _MEDIA | _words(
    "text content value message conversation prompt instruction question query problem input completion response "
    "output solution answer reply target context passage document history system reasoning thinking thought "
    "rationale cot explanation hint option choice tool function call argument parameter chosen rejected refusal "
    "weight loss mask train trainable prefix suffix kwarg pixel sys persona background schema"
)
_OPTIONS = _words("a b c d e")  # of a multiple-choice question
_HARMLESS = _words("tool_choice parallel_tool_calls cache_control enable_thinking label_text")
# The names of a message's switch for training. `masked` says the opposite of the others.
TRAINING_SWITCHES = ("weight", "loss", "train", "trainable", "training", "loss_mask", "masked")
_SWITCH_WORDS = _words("weight loss train trainable training mask masked learn label skip ignore")
# The fields that a message can do without. Ignoring a column called `content` or `weight` leaves the messages' own.
_OPTIONAL = frozenset((*NAMES["reasoning"], "tool_calls", "function_call", *TRAINING_SWITCHES)) - {"weight"}
_MEDIA_FILE = re.compile(r"\.(png|jpe?g|gif|webp|bmp|tiff?|mp[34]|wav|flac|ogg|m4a|mov|avi|mkv|webm)$", re.IGNORECASE)
_LABEL_WORDS = 3  # the most in a name or a label, such as "New York"
_UNSPACED_WORDS = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{5}")  # Thai, Lao, Japanese and Chinese


@functools.lru_cache(maxsize=4096)
def field_name(key: object) -> str:
    """`System Prompt` and `systemPrompt` are both `system_prompt`."""
    name = str(key).replace("\ufeff", "").strip()
    if name.lower() not in CONTENT_NAMES:
        name = re.sub(r"(?<=[a-z])(?=[A-Z])|[\s-]+", "_", name)
    return name.lower()


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, (list, dict)):
        return not value
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN for nothing


class Fields:
    """The fields of a record, a message or a part. Those that are used are taken, and `check` judges the rest."""

    def __init__(self, value: dict[str, object], reading: Reading, is_record: bool = False) -> None:
        self._reading = reading
        self.spelling: dict[str, str] = {}  # of every field, blank or not
        self.left: dict[str, object] = {}
        for key, inner in value.items():
            name = field_name(key)
            self.spelling[name] = key
            if is_blank(inner):
                continue
            if name in reading.ignore and (is_record or name in _OPTIONAL):
                reading.ignored.add(name)
            elif name in self.left:
                raise ValueError(f"{name} is there twice, in different spellings. Keep one.")
            else:
                self.left[name] = inner

    def find(self, *names: str) -> str | None:
        """The first of `names` that is filled and not yet taken."""
        for name in names:
            if name in self.left:
                return name
        return None

    def take(self, *names: str) -> object:
        return None if (name := self.find(*names)) is None else self.left.pop(name)

    def discard(self, *names: str) -> None:
        """Leaves out these fields, and has them listed in the report."""
        for name in names:
            if self.left.pop(name, None) is not None and len(self._reading.ignored) < 100:
                self._reading.ignored.add(name)

    def listed(self) -> str:
        return ", ".join(str(key)[:60] for key in list(self.spelling.values())[:20]) or "nothing"

    def check(self, owner: str, remedy: str = "Move it into the content", allow_prose: bool = False) -> None:
        """Refuses a field that was not taken, unless it is known to be harmless."""
        for name, value in self.left.items():
            if name not in self._reading.ignore and not _is_harmless(name, value, allow_prose):
                raise ValueError(
                    f"{owner} has the field {str(self.spelling[name])[:60]} ({shown(value)}), which would not be "
                    f"{self._reading.purpose.use}. {remedy}, or leave it out with --columns ignore={name[:60]}."
                )
        self.discard(*self.left)


def _name_words(name: str) -> list[str]:
    """In the singular, and without an ending that only numbers a field or gives its type, as in `option_a`."""
    words = re.findall("[a-z]+", re.sub(r"_([a-e]|str|string|list|json)$", "", name))
    return [word if word in ("loss", "status", "sys", "is", "has") else word.removesuffix("s") for word in words]


def may_switch_training(name: str, value: object) -> bool:
    """Whether a message's field could be another tool's way to leave that turn out of the loss."""
    return not _SWITCH_WORDS.isdisjoint(_name_words(name)) and as_switch(value) is not None


def is_media(name: str, value: object) -> bool:
    words = _name_words(name)
    if words[-1:] == ["id"] or isinstance(value, (int, float)):
        return False
    names_file = {"file", "filename", "path"}.intersection(words) and _MEDIA_FILE.search(str(value))
    return bool(names_file or _MEDIA.intersection(words))


def _is_harmless(name: str, value: object, allow_prose: bool) -> bool:
    """Metadata is known by its name. Under an unknown name, numbers and short labels are metadata too."""
    words = _name_words(name) or [""]
    if name in _HARMLESS or value == "[]":
        return True
    if name == "chat_template_kwargs":  # each answer's own reasoning sets the switch for thinking
        return all(key == "enable_thinking" or is_blank(inner) for key, inner in as_object(value, name).items())
    if is_media(name, value):
        return False
    if words[-1] in _METADATA or words[0] in ("meta", "metadata", "num", "n", "is", "has"):
        return True
    if words[-1] in _MEANINGFUL or (name in _OPTIONS and isinstance(value, str) and not allow_prose):
        return False
    return not any(_is_media_file(leaf) or (_is_prose(leaf) and not allow_prose) for leaf in _leaves(value))


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, (dict, list)):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _leaves(inner)
    else:
        yield value


def _is_media_file(value: object) -> bool:
    return isinstance(value, bytes) or (isinstance(value, str) and bool(_MEDIA_FILE.search(value)))


def _is_prose(value: object) -> bool:
    if not isinstance(value, str):
        return False
    if len(value) > 200 or _UNSPACED_WORDS.search(value):
        return True
    words = sum(any(map(str.isalpha, word)) for word in value.split())
    return words > (1 if value.rstrip().endswith((".", "?", "!")) else _LABEL_WORDS)


def as_string(value: object, name: str) -> str:
    if type(value) is int:  # an answer that an export took for a number
        return str(value)
    if not isinstance(value, str):
        several = "Give each its own record; pandas needs orient='records'."
        remedy = several if isinstance(value, (dict, list)) else "Put it in quotes."
        raise ValueError(f"{name} is {shown(value)}, but must be a string. {remedy}")
    value.encode()  # fails on half of a surrogate pair
    return value


def as_list(value: object, name: str) -> list[object]:
    if not isinstance(value := _parsed(value, name), list):
        raise ValueError(f"{name} is {shown(value)}, but must be a list. Put it in square brackets.")
    return value


def as_object(value: object, name: str) -> dict[str, object]:
    if not isinstance(value := _parsed(value, name), dict):
        raise ValueError(f"{name} is {shown(value)}, but must be an object. Write it with json.dumps.")
    return value


def _parsed(value: object, name: str) -> object:
    """A cell of a table holds a list or an object as JSON."""
    if not isinstance(value, str):
        return value
    try:
        parsed, end = decode_json(text := value.strip())
        if end < len(text):
            raise json.JSONDecodeError("Extra data", text, end)
    except json.JSONDecodeError as error:
        raise ValueError(f"{name} is not valid JSON ({error}). Write it with json.dumps.") from None
    return parsed


def as_switch(value: object) -> bool | None:
    """True or false, also as a table spells them. None for any other value."""
    words = {"true": True, "1": True, "1.0": True, "yes": True, "false": False, "0": False, "0.0": False, "no": False}
    return words.get(str(value).strip().lower()) if isinstance(value, (str, int, float)) else None
