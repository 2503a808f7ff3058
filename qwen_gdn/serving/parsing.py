"""Splits the text of a chat's answer into reasoning, content and tool calls, as it arrives.

Transformers' parser finds the regions. Its own templates for Qwen are not used: they strip the indentation from an
argument, take a `<think>` anywhere in the answer for reasoning, and raise on a call that is cut off or malformed.
"""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from pydantic import JsonValue
from pydantic_core import from_json
from transformers.utils.chat_parsing import ResponseParser

from qwen_gdn.serving.bodies import Tool

_VERBATIM = {"content": "text", "content_args": {"strip": False}}
# A marker takes the blank lines that the chat template puts around it.
_FIELDS = {
    "reasoning": _VERBATIM | {"open_pattern": r"\A\n{0,2}<think>\n{0,2}", "close_pattern": r"\n{0,2}</think>\n{0,2}"},
    "content": _VERBATIM,
}
_CALL = _VERBATIM | {
    "open_pattern": r"(?P<opening>\n{0,2}<tool_call>)",
    "close": "</tool_call>",
    "repeats": True,
    "transform": ["{opening}", "{content}"],
}
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as Qwen3.5's template writes them


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


class Parsed(NamedTuple):
    content: str
    reasoning: str = ""
    calls: Sequence[Call] = ()


class AnswerParser:
    """Without `tools` it looks for no calls. A call that is malformed or cut off stays in the content."""

    def __init__(self, in_reasoning: bool, tools: Sequence[Tool], parallel_calls: bool) -> None:
        fields = _FIELDS | {"call": _CALL} if tools else _FIELDS
        self._parser = ResponseParser({"start_anchor": "<|im_start|>", "fields": fields}, prefix="")
        self._parameters = {tool.function.name: tool.function.parameters for tool in tools}
        self._parallel_calls, self._has_called = parallel_calls, False
        if in_reasoning:
            self._parser.feed("<think>")

    def add(self, text: str, is_last: bool) -> Parsed:
        events = self._parser.feed(text)
        closed = len(events)  # any later call is closed only by the end of the answer
        if is_last:
            events += self._parser.finalize()[1]
        content, reasoning, calls = "", "", []
        for number, event in enumerate(events):
            if self._has_called and not self._parallel_calls:
                break
            if event["field"] == "call":
                if event["type"] == "region_close":
                    opening, inside = event["value"]
                    if number < closed and (call := self._call(inside)):
                        calls.append(call)
                        self._has_called = True
                    else:
                        content += opening + inside + ("</tool_call>" if number < closed else "")
            elif event["type"] == "region_chunk":
                if event["field"] == "reasoning":
                    reasoning += event["text"]
                elif not (self._has_called and number >= closed and event["text"].isspace()):
                    content += event["text"]
        return Parsed(content, reasoning, calls)

    def _call(self, text: str) -> Call | None:
        """Qwen3.5 and Qwen3-Coder-Next write a call as XML, and Qwen3-Next as JSON."""
        if function := _FUNCTION.fullmatch(text):
            name, arguments = function[1], self._xml_arguments(function[1], function[2].strip())
        else:
            call = _json_or_text(text)
            if not isinstance(call, dict) or not isinstance(called := call.get("name"), str):
                return None
            given = call.get("arguments", {})
            name, arguments = called, _json_or_text(given) if isinstance(given, str) else given
        return Call(name, json.dumps(arguments, ensure_ascii=False)) if isinstance(arguments, dict) else None

    def _xml_arguments(self, name: str, text: str) -> JsonValue:
        """XML has only text, so the tool's schema says which values are strings. None if the text is malformed."""
        schemas, place = (self._parameters.get(name) or {}).get("properties"), 0
        arguments: dict[str, JsonValue] = {}
        while parameter := _PARAMETER.match(text, place):
            (key, value), place = parameter.groups(), parameter.end()
            types = _types(schemas.get(key) if isinstance(schemas, dict) else None)
            is_string = "string" in types and not ("null" in types and value in ("None", "null"))
            arguments[key] = value if is_string else _json_or_text(value)
        return arguments if place == len(text) else None


def _types(schema: JsonValue) -> list[JsonValue]:
    """The types that a JSON schema, or any of a list of them, names."""
    if isinstance(schema, list):
        return [kind for member in schema for kind in _types(member)]
    if not isinstance(schema, dict):
        return []
    named = schema.get("type")
    return [*(named if isinstance(named, list) else [named]), *_types([schema.get("anyOf"), schema.get("oneOf")])]


def _json_or_text(text: str) -> JsonValue:
    try:
        return from_json(_PYTHON_CONSTANTS.get(text.strip(), text), allow_inf_nan=False)
    except ValueError:
        return text
