"""Writes a reply in OpenAI's form. These are plain dicts, as building its typed objects for each token is slow."""

import abc
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator
from typing import ClassVar

from pydantic_core import to_json

from qwen_gdn.serving.detokenizer import Vocabulary
from qwen_gdn.serving.errors import ApiError
from qwen_gdn.serving.reply import Delta, Reply

Json = dict[str, object]


class Writer(abc.ABC):
    """It writes one reply, either whole or as server-sent events."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, reply: Reply, model: str, vocabulary: Vocabulary, logprobs: bool) -> None:
        self._reply, self._vocabulary, self._with_logprobs = reply, vocabulary, logprobs
        self._header = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._written = Counter[int]()  # for each choice, a chat's tool calls or a completion's characters so far

    async def whole(self) -> bytes:
        deltas = [delta async for batch in self._reply.deltas() for delta in batch]
        choices = [self._choice(delta, False) for delta in sorted(deltas, key=lambda delta: delta.choice)]
        return to_json(self._header | {"object": self.whole_object, "choices": choices, "usage": self._reply.usage()})

    async def events(self, include_usage: bool) -> AsyncIterator[bytes]:
        """Nothing is sent before the first token, so a client's time to the first event is that token's."""
        header: Json = self._header | {"object": self.chunk_object} | ({"usage": None} if include_usage else {})
        try:
            async for deltas in self._reply.deltas():
                news = [x for x in deltas if any(x.text) or x.finish_reason or self._with_logprobs]
                if news:
                    yield b"".join([_event(header | {"choices": [self._choice(delta, True)]}) for delta in news])
        except ApiError as error:
            yield _event(error.body())
        else:
            if include_usage:
                yield _event(header | {"choices": [], "usage": self._reply.usage()})
        yield b"data: [DONE]\n\n"

    def _choice(self, delta: Delta, streams: bool) -> Json:
        logprobs = self._logprobs(delta) if self._with_logprobs else None
        text = self._text(delta, streams)
        return {"index": delta.choice, **text, "logprobs": logprobs, "finish_reason": delta.finish_reason}

    @abc.abstractmethod
    def _text(self, delta: Delta, streams: bool) -> Json: ...

    @abc.abstractmethod
    def _logprobs(self, delta: Delta) -> Json: ...


class ChatWriter(Writer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _text(self, delta: Delta, streams: bool) -> Json:
        content, reasoning, calls = delta.text
        message: Json = {}
        if delta.choice not in self._written:
            message, self._written[delta.choice] = {"role": "assistant", "content": None if calls else ""}, 0
        if content:
            message["content"] = content
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = [
                {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": call._asdict()}
                | ({"index": index} if streams else {})
                for index, call in enumerate(calls, self._written[delta.choice])
            ]
            self._written[delta.choice] += len(calls)
        return {"delta" if streams else "message": message}

    def _logprobs(self, delta: Delta) -> Json:
        spellings = [self._vocabulary[token] for token in delta.tokens]
        return {
            "content": [
                {"token": data.decode(errors="replace"), "bytes": list(data), "logprob": logprob, "top_logprobs": []}
                for data, logprob in zip(spellings, delta.logprobs, strict=True)
            ]
        }


class CompletionWriter(Writer):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _text(self, delta: Delta, streams: bool) -> Json:
        return {"text": delta.text.content}

    def _logprobs(self, delta: Delta) -> Json:
        tokens, offsets = [], []
        for token in delta.tokens:
            data = self._vocabulary[token]
            tokens.append(data.decode(errors="replace"))
            offsets.append(self._written[delta.choice])
            self._written[delta.choice] += sum(byte >> 6 != 0b10 for byte in data)  # the bytes that start a character
        top = [{token: logprob} for token, logprob in zip(tokens, delta.logprobs, strict=True)]
        return {"tokens": tokens, "token_logprobs": delta.logprobs, "top_logprobs": top, "text_offset": offsets}


def _event(data: Json) -> bytes:
    """Some clients also end a line at these three characters, so they are escaped."""
    text = to_json(data)
    if not text.isascii():
        for character in "\x85\u2028\u2029":
            text = text.replace(character.encode(), b"\\u%04x" % ord(character))
    return b"data: " + text + b"\n\n"
