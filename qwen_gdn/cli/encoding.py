"""From a prompt to its tokens, as the flags of `generate` and `chat` ask. No weights are read."""

import argparse
from typing import Any

from jinja2 import TemplateError

from qwen_gdn.checkpoint.config import load_config
from qwen_gdn.checkpoint.hub import load_tokenizer
from qwen_gdn.data.messages import Message, texts_of


def check_utf8(text: str, what: str) -> None:
    """Python hands over the bytes of an argument or of standard input that it cannot decode as surrogates."""
    if text.encode(errors="replace").decode() != text:
        raise ValueError(f"{what} is not valid UTF-8. Convert it first.")


class Encoder:
    def __init__(self, args: argparse.Namespace) -> None:
        self._name, self._system, self._thinking = args.model, args.system, args.thinking
        check_utf8(args.system or "", "--system")
        self.tokenizer = load_tokenizer(args.model)
        config = load_config(args.model, {}).get_text_config()
        self._vocabulary: int = config.vocab_size
        self.context: int = config.max_position_embeddings
        self.uses_template = bool(self.tokenizer.chat_template) and not args.raw
        self._why_no_template = "--raw leaves it out" if args.raw else f"{args.model} has none"
        self._remedy = "Repair it, or add --raw." if args.command == "generate" else "Repair it."
        if not self.uses_template:
            self._refuse_chat_flags(self._why_no_template)
        elif args.thinking is not None and "enable_thinking" not in self.tokenizer.get_chat_template():
            raise ValueError(f"The chat template of {args.model} has no switch for thinking. Drop that flag.")

    def encode(self, prompt: str | list[Message], tools: list[dict[str, object]] | None = None) -> list[int]:
        """A string is continued as it is. So is a user's only message, where there is no chat template."""
        if isinstance(prompt, str):
            self._refuse_chat_flags("a text is continued without one")
            ids = self.tokenizer(prompt).input_ids
        elif self.uses_template:
            ids = self.tokenizer(self._render(prompt, tools), add_special_tokens=False).input_ids
        elif len(prompt) == 1 and not tools:
            ids = self.tokenizer("".join(texts_of(prompt[0]))).input_ids
        else:
            raise ValueError(
                f"Several messages or tools need a chat template, and {self._why_no_template}. Use a template, or "
                f"render the chat yourself and give it as text."
            )
        if not ids:
            raise ValueError(f"The chat template of {self._name} gives no token for this prompt. {self._remedy}")
        if max(ids) >= self._vocabulary:
            raise ValueError(
                f"The tokenizer gives token {max(ids)}, but {self._name} has a vocabulary of only "
                f"{self._vocabulary}. Check that they belong together."
            )
        return ids

    def _refuse_chat_flags(self, cause: str) -> None:
        if self._system is not None or self._thinking is not None:
            raise ValueError(f"--system and --thinking need a chat template, and {cause}. Drop them.")

    def _render(self, chat: list[Message], tools: list[dict[str, object]] | None) -> str:
        if self._system is not None and chat[0]["role"] != "system":
            chat = [{"role": "system", "content": self._system}, *chat]
        options: dict[str, Any] = {"conversation": chat, "add_generation_prompt": True, "tokenize": False}
        if self._thinking is not None:
            options["enable_thinking"] = self._thinking
        try:
            text = str(self.tokenizer.apply_chat_template(**options, tools=tools))  # type: ignore[arg-type]
            drops_tools = tools and text == self.tokenizer.apply_chat_template(**options)
        except (TemplateError, TypeError) as error:
            remedy = self._remedy if len(chat) <= 2 else "Check the order and the fields of the messages."
            raise ValueError(f"The chat template of {self._name} fails ({error}). {remedy}") from None
        if drops_tools:
            raise ValueError(
                f"The chat template of {self._name} drops the tools. Use a model whose template has them, or leave "
                f"them out with --columns ignore=tools."
            )
        return text
