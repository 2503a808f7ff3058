"""Finds what the assistant says in a rendered chat.

Qwen's templates have no `generation` blocks, and write a turn in another way once a later question follows it, so
neither Transformers' assistant mask nor rendering each prefix works. We learn how a turn opens and closes instead.
"""

import os
import re
from typing import Any

from jinja2 import TemplateError

from qwen_gdn.data.records import Chat, is_trained

_QUESTION = {"role": "user", "content": "<the question>"}
_ANSWER = {"role": "assistant", "content": "<the answer>"}


class ChatTemplate:
    """Renders chats with a tokenizer's template."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        asked = self._render([_QUESTION])
        self._cue = self._render([_QUESTION], add_generation_prompt=True).removeprefix(asked)
        earlier = self._render([_QUESTION, _ANSWER, _QUESTION]).removeprefix(asked)
        opening = os.path.commonprefix([self._cue, earlier.partition(_ANSWER["content"])[0]])  # noqa: RUF071
        closing = self._render([_QUESTION, _ANSWER]).partition(_ANSWER["content"])[2].strip()
        if not opening.strip() or not closing or _QUESTION["content"] in opening:
            raise ValueError(
                f"The chat template of {tokenizer.name_or_path} does not mark where an assistant's turn opens and "
                f"closes. Use Qwen's template, or render the chats yourself and give them as text."
            )
        self._opening = opening
        self._turn = re.compile(f"{re.escape(opening)}.*?{re.escape(closing)}", re.DOTALL)
        self._closing = closing

    def _render(self, messages: list[dict[str, Any]], **options: Any) -> str:
        return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def __call__(self, chat: Chat) -> tuple[str, list[tuple[int, int]]]:
        """The text, and the characters to train on: each turn with its end mark, less the generation prompt."""
        try:
            text = self._render(chat.messages, tools=chat.tools)
        except (TemplateError, TypeError, ValueError) as error:
            raise ValueError(f"{chat.place}: the model's chat template refuses this chat: {error}") from None
        numbers = [number for number, message in enumerate(chat.messages) if message["role"] == "assistant"]
        turns = list(self._turn.finditer(text))
        if len(turns) != len(numbers) or any(self._closing in chat.messages[number]["content"] for number in numbers):
            raise ValueError(
                f"{chat.place}: the assistant's turns cannot be told apart. Remove the template's own marks, such as "
                f"{self._closing}, from the messages."
            )
        return text, [
            (turn.start() + len(self._cue if turn[0].startswith(self._cue) else self._opening), turn.end())
            for number, turn in zip(numbers, turns, strict=True)
            if number >= chat.first_trained and is_trained(chat.messages[number])
        ]
