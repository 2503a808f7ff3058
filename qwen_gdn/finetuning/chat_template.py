"""Renders a chat, and finds what the assistant says in it.

Qwen's templates have no `generation` blocks, and write a turn in another way once a later question follows it, so
neither Transformers' assistant mask nor rendering each prefix works. We learn how a turn opens and closes instead.
"""

import functools
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from qwen_gdn.data.messages import Message, is_trained, texts_of
from qwen_gdn.data.records import Chat

_QUESTION: Message = {"role": "user", "content": "<the question>"}
_ANSWER: Message = {"role": "assistant", "content": "<the answer>"}
_THINK_TAGS = re.compile("</?think>")
_OTHER_TEMPLATE = "Use a model whose template has them, or leave them out with --columns ignore="


class RenderedChat(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # the characters to train on
    images: int  # how many of the chat's images it shows


class _Mode(NamedTuple):
    """How `generate` prompts the model with one setting of the template's switch for thinking."""

    thinking: bool | None
    asked: str  # a rendered question
    generation_prompt: str


class ChatTemplate:
    """Renders chats with a tokenizer's template, and refuses those of which the template drops a part."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        try:
            self._modes = [self._mode(thinking) for thinking in (None, False, True)]
            _, asked, self.default_prompt = self._modes[0]
            earlier = self._render([_QUESTION, _ANSWER, _QUESTION]).removeprefix(asked).partition("<the answer>")[0]
            last, _, closing = self._render([_QUESTION, _ANSWER]).removeprefix(asked).partition("<the answer>")
        except (TemplateError, TypeError) as error:
            raise ValueError(
                f"The chat template of {tokenizer.name_or_path} fails on a plain chat ({error}). Use Qwen's template."
            ) from None
        self._closing = closing.strip()
        self._rewrites_turns = self._mode_of(earlier) is None and self._mode_of(last) is not None
        self.opening = os.path.commonprefix([self.default_prompt, earlier])  # noqa: RUF071
        if "<think>" in self.opening:  # this template writes a block of reasoning in every turn
            self.opening = self.opening.partition("<think>")[0]
        if not self.opening.strip() or not self._closing or "<the question>" in self.opening:
            raise ValueError(
                f"The chat template of {tokenizer.name_or_path} does not mark where an assistant's turn opens and "
                f"closes. Use Qwen's template, or render the chats yourself and give them as text."
            )
        self._turn = re.compile(f"{re.escape(self.opening)}.*?{re.escape(self._closing)}", re.DOTALL)

    def __call__(self, chat: Chat) -> Iterator[RenderedChat]:
        """The whole chat, and its start again for each earlier turn that the whole chat writes in another way."""
        messages = chat.messages
        waiting = [number for number in range(chat.first_trained, len(messages)) if is_trained(messages[number])]
        while waiting:
            text, turns = self.find_turns(chat, messages)
            mode = self._mode_of(turns[waiting[-1]][0])
            if mode is not None and mode.asked != self._modes[0].asked:  # the switch also changes the system message
                text, turns = self.find_turns(chat, messages, mode.thinking)
            self._check_content(chat, messages, text)
            whole = [number for number in waiting if self._is_as_generated(messages, number, turns[number][0])]
            if len(messages) - 1 == waiting[-1] and waiting[-1] not in whole:
                raise ValueError(
                    f"{chat.place}: the model's chat template drops the reasoning in message {len(messages)}. Write "
                    f"it in the content as <think>...</think>, once and at the start, or remove it."
                )
            if whole:
                images = sum(map(_count_images, messages)) if chat.images else 0
                yield RenderedChat(text, [self._span(chat, number, turns[number]) for number in whole], images)
            if waiting := sorted(set(waiting) - set(whole)):
                messages = messages[: waiting[-1] + 1]

    def find_turns(
        self, chat: Chat, messages: list[Message], thinking: bool | None = None
    ) -> tuple[str, dict[int, re.Match[str]]]:
        """The text of these messages of `chat`, and each turn of the assistant in it, by its message's number."""
        try:
            text = self._render(messages, chat.tools, thinking)
        except (TemplateError, TypeError, ValueError) as error:
            remedy = "Correct or remove that record."
            if chat.images and not isinstance(error, TemplateError):
                remedy = "If the template takes no images, use a multimodal model."
            raise ValueError(f"{chat.place}: the model's chat template refuses this chat: {error} {remedy}") from None
        numbers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        turns = list(self._turn.finditer(text))
        said = (text for number in numbers for text in _said(messages[number]))
        if len(turns) != len(numbers) or any(self._closing in text for text in said):
            raise ValueError(
                f"{chat.place}: the assistant's turns cannot be told apart. Remove the template's own marks, such as "
                f"{self._closing}, from the messages."
            )
        return text, dict(zip(numbers, turns, strict=True))

    def _render(
        self,
        messages: Sequence[object],
        tools: Sequence[object] | None = None,
        thinking: bool | None = None,
        add_generation_prompt: bool = False,
    ) -> str:
        options = {"tools": tools, "add_generation_prompt": add_generation_prompt}
        if thinking is not None:
            options["enable_thinking"] = thinking
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))  # type: ignore[arg-type]

    def _mode(self, thinking: bool | None) -> _Mode:
        asked = self._render([_QUESTION], thinking=thinking)
        return _Mode(thinking, asked, self._render([_QUESTION], None, thinking, True).removeprefix(asked))

    def _mode_of(self, turn: str) -> _Mode | None:
        """The mode whose generation prompt supplies the most of this turn, such as a whole empty <think> block."""
        fitting = (mode for mode in self._modes if turn.startswith(mode.generation_prompt))
        return max(fitting, key=lambda mode: len(mode.generation_prompt), default=None)

    def _is_as_generated(self, messages: list[Message], number: int, turn: str) -> bool:
        """Whether the turn has its reasoning and its generation prompt. A later question can remove both."""
        if not _shows_reasoning(messages[number], turn):
            return False
        if not self._rewrites_turns or number == len(messages) - 1 or self._mode_of(turn) is not None:
            return True
        return all(message["role"] != "user" for message in messages[:number])  # a greeting is never generated

    def _span(self, chat: Chat, number: int, turn: re.Match[str]) -> tuple[int, int]:
        """The turn with its end mark, less the generation prompt."""
        mode = self._mode_of(turn[0])
        start = len(self.opening if mode is None else mode.generation_prompt)
        if not turn[0][start:].removesuffix(self._closing).strip():
            raise ValueError(f"{chat.place}: the answer in message {number + 1} is empty. Fill it in, or remove it.")
        return turn.start() + start, turn.end()

    def _check_content(self, chat: Chat, messages: list[Message], text: str) -> None:
        dropped = f"{chat.place}: the model's chat template drops"
        if chat.tools and not self._shows_tools:
            raise ValueError(f"{dropped} the tools. {_OTHER_TEMPLATE}tools.")
        found = 0
        for number, message in enumerate(messages, 1):
            if "tool_calls" in message and not self._shows_tool_calls:
                raise ValueError(f"{dropped} the tool calls in message {number}. {_OTHER_TEMPLATE}tool_calls.")
            for part in texts_of(message):
                part = (part.rpartition("</think>")[2] if message["role"] == "assistant" else part).strip()
                if (found := text.find(part, found)) < 0 and (found := text.find(part)) < 0:
                    raise ValueError(
                        f"{dropped} or changes message {number}, of the role {message['role']}. Move its text to "
                        f"another message, or use another template."
                    )

    @functools.cached_property
    def _shows_tools(self) -> bool:
        function = {"name": "the_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
        return self._shows([_QUESTION, _ANSWER], [{"type": "function", "function": function}])

    @functools.cached_property
    def _shows_tool_calls(self) -> bool:
        call = {"id": "123456789", "type": "function", "function": {"name": "the_tool", "arguments": {}}}
        return self._shows([_QUESTION, {**_ANSWER, "tool_calls": [call]}], None)

    def _shows(self, messages: Sequence[object], tools: Sequence[object] | None) -> bool:
        try:
            return "the_tool" in self._render(messages, tools)
        except (TemplateError, TypeError):  # it reads them, and wants another shape than this example's
            return True


def _said(message: Message) -> list[str]:
    calls = [str(message["tool_calls"])] if "tool_calls" in message else []
    return [*texts_of(message), message.get("reasoning_content", ""), *calls]


def _count_images(message: Message) -> int:
    return 0 if isinstance(message["content"], str) else len(message["content"]) - len(texts_of(message))


def _shows_reasoning(message: Message, turn: str) -> bool:
    inline = "".join(texts_of(message)).rpartition("</think>")[0]
    return all(part.strip() in turn for part in (message.get("reasoning_content", ""), *_THINK_TAGS.split(inline)))
