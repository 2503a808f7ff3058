"""From a request's messages or text to token ids."""

import base64
import functools
import inspect
import re
from typing import NamedTuple

from jinja2 import TemplateError
from pydantic import JsonValue
from pydantic_core import from_json
from transformers import PreTrainedTokenizerBase

from qwen_gdn.serving.bodies import ChatBody, ImagePart, Message, TextPart, ToolCall
from qwen_gdn.serving.errors import ApiError

# These would steer Transformers and not the template. One of them replaces the template with the request's own code.
_RESERVED = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "messages", "conversations"}


class ChatPrompt(NamedTuple):
    ids: list[int]  # with one token for each image
    images: list[bytes]
    in_reasoning: bool  # the template has opened the answer's reasoning


class Prompts:
    """`limit` is the most tokens of a prompt with its answer. Several threads may use it at once."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, limit: int) -> None:
        self._tokenizer, self._limit = tokenizer, limit
        tokenizer("")  # the first call turns off stored truncation and padding, which no other thread may overlap

    def of_chat(self, body: ChatBody) -> ChatPrompt:
        if not self._tokenizer.chat_template:
            raise ApiError("This model has no chat template. Use /v1/completions.", param="messages")
        images: list[bytes] = []
        chat = [_message(message, images) for message in body.messages]
        tools = [tool.model_dump(exclude_none=True) for tool in body.offered_tools] or None
        template = self._tokenizer.get_chat_template(tools=tools)
        if tools and "tools" not in _words(template):
            raise ApiError("This model's chat template has no place for tools. Leave them out.", param="tools")
        options: dict = _template_options(body, template) | {"tools": tools, "add_generation_prompt": True}
        try:
            text = str(self._tokenizer.apply_chat_template(chat, tokenize=False, **options))
        except (TemplateError, TypeError, ValueError) as error:
            raise ApiError(f"The model's chat template refuses this chat: {error}", param="messages") from None
        return ChatPrompt(self.encode(text, add_special_tokens=False), images, text.rstrip().endswith("<think>"))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """A text far beyond the limit is refused from its start alone, as megabytes take seconds to encode."""
        size = 8 * self._limit
        while True:
            ids = self._tokenizer(text[:size], add_special_tokens=add_special_tokens, verbose=False).input_ids
            if size >= len(text):
                return ids
            if len(ids) > 1.5 * self._limit:  # the cut changes only the last few tokens
                raise self._too_long(f"The prompt has more than {self._limit:,} tokens")
            size *= 2

    def check_length(self, length: int, new_tokens: int | None) -> None:
        if length + (new_tokens or 1) > self._limit:
            raise self._too_long(f"The prompt has {length:,} tokens and the answer needs {new_tokens or 1:,} more")

    def _too_long(self, cause: str) -> ApiError:
        return ApiError(
            f"{cause}, but the maximum context length is {self._limit:,} tokens. Shorten the prompt, or lower "
            f"max_tokens.",
            code="context_length_exceeded",
        )


@functools.cache
def _words(template: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", template))


def _template_options(body: ChatBody, template: str) -> dict[str, JsonValue]:
    given = body.chat_template_kwargs or {}
    options: dict[str, JsonValue] = {name: value for name, value in given.items() if value is not None}
    if not isinstance(options.get("enable_thinking", False), bool):  # templates would take "false" or 0 for true
        raise ApiError("enable_thinking must be true or false, without quotes.", param="chat_template_kwargs")
    if body.reasoning_effort is not None:
        is_off = body.reasoning_effort == "none"
        name, value = ("enable_thinking", False) if is_off else ("reasoning_effort", body.reasoning_effort)
        if options.setdefault(name, value) != value:
            raise ApiError("reasoning_effort contradicts chat_template_kwargs. Give only one of them.", param=name)
    words = _words(template)
    if options.get("enable_thinking") is False and not words & {"think", "enable_thinking"}:
        del options["enable_thinking"]  # this model never reasons
    for name in options:
        if name in _RESERVED or name not in words:
            raise ApiError(f"This model's chat template has no option {name!r:.80}. Leave it out.", param=name[:80])
    return options


def _message(message: Message, images: list[bytes]) -> dict:
    """The form that chat templates read. Its images are appended to `images`."""
    if message.content is None and message.role != "assistant":
        raise ApiError(f"A {message.role} message has no content. Give it some.", param="messages")
    content: str | list[dict[str, str]]
    if not isinstance(message.content, list):
        content = message.content or ""
    elif found := [_image(part) for part in message.content if isinstance(part, ImagePart)]:
        images += found
        content = [
            {"type": "text", "text": x.text} if isinstance(x, TextPart) else {"type": "image"} for x in message.content
        ]
    else:  # the templates of text models read only strings
        content = "".join(part.text for part in message.content if isinstance(part, TextPart))
    fields = {
        "role": "system" if message.role == "developer" else message.role,
        "content": content,
        "name": message.name,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": [_call(call) for call in message.tool_calls or ()] or None,
        "tool_call_id": message.tool_call_id,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _call(call: ToolCall) -> dict[str, object]:
    """OpenAI's API holds the arguments as a string of JSON, and templates want an object."""
    arguments = call.function.arguments or {}
    try:
        arguments = from_json(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        arguments = ""
    if not isinstance(arguments, dict):
        raise ApiError(
            f"The arguments of the call of {call.function.name!r:.80} are not a JSON object. Send the call as the "
            f"server gave it.",
            param="messages",
        )
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def _image(part: ImagePart) -> bytes:
    header, _, data = part.image_url.url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise ApiError(
            "This server opens no URL or path. Send the image inline, as data:image/png;base64,...", param="messages"
        )
    try:
        return base64.b64decode(data)
    except ValueError as error:
        raise ApiError(f"An image is not valid base64 ({error}). Encode it again.", param="messages") from None
