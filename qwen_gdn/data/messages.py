"""From the many ways to write a message to the one that Transformers' chat templates read."""

import base64
import binascii
import json
import os
from pathlib import Path
from typing import TypedDict

from qwen_gdn.data.fields import (
    NAMES,
    TRAINING_SWITCHES,
    Fields,
    as_list,
    as_object,
    as_string,
    as_switch,
    field_name,
    is_blank,
    may_switch_training,
)
from qwen_gdn.data.reading import Reading, shown, without_nulls

Image = Path | bytes

_ROLES = ("system", "user", "assistant", "tool")
ROLE_NAMES = {role: role for role in _ROLES} | {
    "developer": "system",
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "function_call": "assistant",  # in ShareGPT, with the call as its content
    "model": "assistant",
    "function": "tool",
    "observation": "tool",
}
_IMAGE_TAG = "<image>"


class Part(TypedDict, total=False):
    type: str  # "text" or "image"
    text: str
    source: object  # of an image, until `gather_images` takes it


class _Said(TypedDict):
    role: str
    content: str | list[Part]  # a list only if it has images


class Message(_Said, total=False):
    reasoning_content: str
    tool_calls: list[dict[str, object]]
    tool_call_id: str
    name: str
    weight: int  # OpenAI's format: a turn of weight 0 is not trained on


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) == 1


def texts_of(message: Message) -> list[str]:
    content = message["content"]
    return [content] if isinstance(content, str) else [part["text"] for part in content if "text" in part]


def read_messages(value: object, name: str, reading: Reading) -> list[Message]:
    return [_read_message(item, f"message {number}", reading) for number, item in enumerate(as_list(value, name), 1)]


def _read_message(value: object, owner: str, reading: Reading) -> Message:
    if not isinstance(value, dict):
        raise ValueError(f"found {shown(value)}. Make {owner} an object with role and content.")
    fields = Fields(value, reading)
    role = fields.take("role", "from")
    key = fields.spelling.get("content") or fields.spelling.get("value")
    if role is None or not (key or fields.find("tool_calls", "function_call")):
        raise ValueError(f"{owner} has {fields.listed()}, but needs role and content. Rename its fields.")
    if not isinstance(role, str) or field_name(role) not in ROLE_NAMES:
        raise ValueError(f"{owner} has the role {role!r:.60}. Use one of {', '.join(_ROLES)}.")
    message: Message = {"role": ROLE_NAMES[field_name(role)], "content": ""}
    content = fields.take("content", "value")
    if field_name(role) == "function_call":
        calls = as_list(content, owner) if str(content).lstrip().startswith("[") else [as_object(content, owner)]
        message["tool_calls"] = [_read_call({"type": "function", "function": call}, owner, reading) for call in calls]
    elif isinstance(content, list):
        _read_parts(content, message, owner, reading)
    elif content is not None:
        message["content"] = as_string(content, f"the content of {owner}")
    elif isinstance(blank := value.get(key), str):
        message["content"] = blank
    elif blank != [] and message["role"] != "assistant":  # whose turn may hold tool calls alone
        raise ValueError(f"the content of {owner} is {shown(blank)}. Fill it in, or remove that message.")
    if fields.left:
        _read_switches(fields, message, owner, reading)
        _read_other_fields(fields, message, owner, reading)
        fields.check(owner)
    return message


def _read_switches(fields: Fields, message: Message, owner: str, reading: Reading) -> None:
    is_answer = message["role"] == "assistant"
    while name := fields.find(*TRAINING_SWITCHES):
        switch = as_switch(value := fields.take(name))
        if switch is None:
            raise ValueError(f"{owner} has the {name} {shown(value)}. Give it 0 or 1.")
        trains = not switch if name == "masked" else switch
        if trains and not is_answer and name not in ("weight", "masked"):  # exports give those two to every turn
            raise ValueError(f"{owner} has {name} switched on, but only the assistant is trained on. Remove {name}.")
        if is_answer and not trains:
            message["weight"] = 0
    for name, value in fields.left.items():
        if is_answer and name not in reading.ignore and may_switch_training(name, value):
            raise ValueError(
                f"{owner} has the field {name[:60]}, which may say whether to train on it. Say that with a weight of "
                f"0 or 1, or leave it out with --columns ignore={name[:60]}."
            )


def _read_other_fields(fields: Fields, message: Message, owner: str, reading: Reading) -> None:
    if (speaker := fields.take("name")) is not None:
        message["name"] = as_string(speaker, f"the name in {owner}")
    if (call_id := fields.take("tool_call_id")) is not None:
        message["tool_call_id"] = as_string(call_id, f"tool_call_id in {owner}")
    if message["role"] != "assistant":
        return
    while name := fields.find(*NAMES["reasoning"]):
        add_reasoning(message, as_string(fields.take(name), f"{name} in {owner}"), owner)
    if (calls := fields.take("tool_calls")) is not None:
        calls = as_list(calls, f"tool_calls in {owner}")
    elif (call := fields.take("function_call")) is not None:
        calls = [{"type": "function", "function": as_object(call, f"function_call in {owner}")}]
    if isinstance(calls, list) and calls:
        message.setdefault("tool_calls", []).extend(_read_call(without_nulls(call), owner, reading) for call in calls)


def add_reasoning(message: Message, reasoning: str, owner: str) -> None:
    if message.setdefault("reasoning_content", reasoning) != reasoning:
        raise ValueError(f"{owner} has two different texts of reasoning. Keep one, as reasoning_content.")


def _read_call(call: object, owner: str, reading: Reading) -> dict[str, object]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(call, dict) or not isinstance(function, dict) or "name" not in function:
        raise ValueError(f"{owner} has the tool call {shown(call)}. Give each call a name and arguments.")
    for level in (call, function):
        used = ("name", "arguments", "type", "id") if level is function else ("function", "type", "id")
        Fields({key: level[key] for key in level if key not in used}, reading).check(
            f"a tool call in {owner}", "Move it into arguments"
        )
    function["arguments"] = as_object(function.get("arguments") or {}, f"arguments in {owner}")
    json.dumps(call, ensure_ascii=False, default=str).encode()  # fails on half of a surrogate pair
    return call


def read_tools(value: object, name: str) -> list[dict[str, object]]:
    tools = [as_object(without_nulls(as_object(tool, f"an entry of {name}")), name) for tool in as_list(value, name)]
    json.dumps(tools, ensure_ascii=False, default=str).encode()  # fails on half of a surrogate pair
    for tool in tools:
        function = tool.get("function", tool)
        if tool.get("type", "function") == "function" and not (isinstance(function, dict) and function.get("name")):
            raise ValueError(f"{name} has the entry {shown(tool)}. Give each function a name.")
    if name == "functions":  # OpenAI's older format
        return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return tools


def _read_parts(values: list[object], message: Message, owner: str, reading: Reading) -> None:
    parts: list[Part] = []
    reasoning = []
    for value in values:
        if not isinstance(value, dict):
            raise ValueError(f"{owner} has the part {shown(value)}. Make each part an object with type and text.")
        fields = Fields(value, reading)
        kind = fields.take("type") or fields.find("image", "image_url") or "text"
        if kind in ("text", "input_text", "output_text"):
            text = fields.take("text")
            if text is None:  # white space between two parts counts
                text = "" if value.get("text") is None else value["text"]
            parts.append({"type": "text", "text": as_string(text, f"a text in {owner}")})
        elif kind in ("reasoning", "thinking", "reasoning_text") and message["role"] == "assistant":
            reasoning.append(as_string(fields.take("text", *NAMES["reasoning"]) or "", f"the reasoning in {owner}"))
        elif kind in ("image", "image_url", "input_image") and message["role"] in ("user", "tool"):
            parts.append({"type": "image", "source": fields.take("image", "image_url", "url", "path")})
            fields.discard("index")
        else:
            raise ValueError(
                f"{owner} has a part of type {shown(kind)}, which cannot be {reading.purpose.use} in a turn of the "
                f"{message['role']}. Remove it: a chat may have text, the user's images and the assistant's reasoning."
            )
        fields.check(f"a part of {owner}", "Give it a part of its own")
    if any(reasoning):
        add_reasoning(message, "".join(reasoning), owner)
    has_images = any(part["type"] == "image" for part in parts)
    message["content"] = parts if has_images else "".join(part["text"] for part in parts)


def gather_images(messages: list[Message], listed: object, folder: Path) -> tuple[Image, ...]:
    """The chat's images in order. Those `listed` beside it fill empty image parts or `<image>` tags."""
    if isinstance(listed, str) and listed.lstrip().startswith("["):
        listed = as_list(listed, "images")
    waiting = [] if listed is None else list(listed) if isinstance(listed, list) else [listed]
    if waiting and not _image_parts(messages):
        _make_image_parts(messages, len(waiting))
    parts = _image_parts(messages)
    if (places := sum(part["source"] is None for part in parts)) != len(waiting):
        raise ValueError(
            f"the record lists {len(waiting)} images, but its messages have places for {places}. Give each image one "
            f"{_IMAGE_TAG} tag or one image part."
        )
    return tuple(_read_image(part.pop("source") or waiting.pop(0), folder) for part in parts)


def _image_parts(messages: list[Message]) -> list[Part]:
    lists = [message["content"] for message in messages if not isinstance(message["content"], str)]
    return [part for parts in lists for part in parts if isinstance(part, dict) and part["type"] == "image"]


def _make_image_parts(messages: list[Message], count: int) -> None:
    """Puts an image part in place of each tag. Without tags, the images open the user's first message."""
    asking = [message for message in messages if message["role"] in ("user", "tool")]
    has_tags = any(_IMAGE_TAG in text for message in messages for text in texts_of(message))
    for message in asking if has_tags else asking[:1]:
        (text,) = texts_of(message)
        first, *rest = text.split(_IMAGE_TAG) if has_tags else [*[""] * count, text]
        if rest:
            parts: list[Part] = [{"type": "text", "text": first}]
            for following in rest:
                parts += [{"type": "image", "source": None}, {"type": "text", "text": following}]
            message["content"] = parts


def _read_image(source: object, folder: Path) -> Image:
    if isinstance(source, dict):  # OpenAI's image_url, or the Image feature of `datasets`
        source = next((source[key] for key in ("bytes", "path", "url") if not is_blank(source.get(key))), source)
    if isinstance(source, bytes):
        return source
    if not isinstance(source, str):
        raise ValueError(f"an image is {shown(source)}. Give the path of its file.")
    if source.startswith("data:"):
        try:
            return base64.b64decode(source.partition(",")[2])
        except binascii.Error as error:
            raise ValueError(f"an image is not valid base64 ({error}). Encode it again.") from None
    if source.startswith(("http://", "https://")):
        raise ValueError(f"the image {shown(source)} is a URL. Download it, and give the path of its file.")
    path = folder / source.removeprefix("file://")
    if not os.path.isfile(path):  # unlike Path.is_file, it takes a name that is too long
        raise ValueError(f"the image {shown(source)} is not a file. Give its path from {folder.resolve()}.")
    return path
