"""The bodies of requests. A field is declared here and honoured, or has a value that asks for nothing, or is refused.

OpenAI's own request types cannot do this: they accept every parameter of its service.
"""

from typing import Annotated, ClassVar, Literal, TypeVar, cast

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError, model_validator

from qwen_gdn.serving.errors import ApiError

_Item = TypeVar("_Item")
_List = Annotated[list[_Item], Field(fail_fast=True)]
_Filled = Annotated[list[_Item], Field(fail_fast=True, min_length=1)]
# No other thread runs while a body is read, and 400,000 short messages would take seconds.
_Objects = Annotated[list[_Item], Field(fail_fast=True, max_length=16384)]
_Count = Annotated[int, Field(ge=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
# The engine searches for these at every step, so their number and length cost every request time.
_LONGEST_STOP = 256
_Stop = Annotated[str, Field(min_length=1, max_length=_LONGEST_STOP)]
_Stops = Annotated[list[_Stop], Field(fail_fast=True, max_length=32)]
_Neutral = dict[str, tuple[JsonValue, ...]]


class _Object(BaseModel):
    """A field that is null counts as absent."""

    model_config = ConfigDict(extra="allow", strict=True)
    labels: ClassVar[tuple[str, ...]] = ()  # fields that ask for nothing, whatever their value
    neutral: ClassVar[_Neutral] = {}  # fields that ask for nothing with one of these values

    @model_validator(mode="after")
    def _refuse_other_fields(self) -> "_Object":
        for name, value in (self.model_extra or {}).items():
            allowed = self.neutral.get(name, ())
            if value is not None and name not in self.labels and value not in allowed:
                remedy = f"Leave it out, or set it to {allowed[0]!r}." if allowed else "Leave it out."
                raise ApiError(f"This server does not support {name[:80]}={value!r:.80}. {remedy}", param=name[:80])
        return self


class ImageUrl(_Object):
    neutral: ClassVar[_Neutral] = {"detail": ("auto", "high")}
    url: str


class TextPart(_Object):
    type: Literal["text"]
    text: str


class ImagePart(_Object):
    type: Literal["image_url"]
    image_url: ImageUrl


class CalledFunction(_Object):
    labels = ("parsed_arguments",)  # OpenAI's client adds it to an answer
    name: str
    arguments: str | dict[str, JsonValue] | None = None


class ToolCall(_Object):
    labels = ("index",)
    id: str | None = None
    type: Literal["function"] | None = None
    function: CalledFunction


class Message(_Object):
    labels = ("parsed",)  # OpenAI's client adds it to an answer
    neutral: ClassVar[_Neutral] = {"annotations": ([],)}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | _Objects[Annotated[TextPart | ImagePart, Field(discriminator="type")]] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # other servers' name for reasoning_content
    tool_calls: _Objects[ToolCall] | None = None
    tool_call_id: str | None = None


class Function(_Object):
    neutral: ClassVar[_Neutral] = {"strict": (False,)}
    name: str
    description: str | None = None
    parameters: dict[str, JsonValue] | None = None


class Tool(_Object):
    type: Literal["function"]
    function: Function


class StreamOptions(_Object):
    neutral: ClassVar[_Neutral] = {"include_obfuscation": (False,), "continuous_usage_stats": (False,)}
    include_usage: bool | None = None


class Body(_Object):
    """What both kinds of completion take."""

    labels = ("user", "metadata", "safety_identifier", "prompt_cache_key")
    neutral: ClassVar[_Neutral] = {"logit_bias": ({},), "response_format": ({"type": "text"},)}
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[int, Field(ge=1, le=128)] | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    min_tokens: Annotated[int, Field(ge=0)] | None = None
    ignore_eos: bool | None = None
    stop: Annotated[str, Field(max_length=_LONGEST_STOP)] | _Stops | None = None
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None

    @property
    def stops(self) -> list[str]:
        stop = self.stop or []
        return [stop] if isinstance(stop, str) else stop

    @property
    def new_tokens(self) -> int | None:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ. Give only one of them.", param="max_tokens")
        return self.max_tokens or self.max_completion_tokens

    def engine_options(self, limit: int) -> dict[str, object]:
        """The options of `Manager.add_requests`, which checks their ranges. `limit` counts the prompt."""
        same = ("seed", "temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
        if self.new_tokens and (self.min_tokens or 0) > self.new_tokens:
            raise ApiError("min_tokens is above max_tokens. Lower it.", param="min_tokens")
        return {name: getattr(self, name) for name in same} | {
            "do_sample": True if {self.top_p, self.top_k, self.min_p} != {None} else None,
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "num_return_sequences": self.n or 1,
            "max_new_tokens": self.new_tokens,
            "max_length": limit,
            "min_new_tokens": self.min_tokens,
            "eos_token_id": [] if self.ignore_eos else None,
            "stop": self.stops,
        }


class ChatBody(Body):
    neutral: ClassVar[_Neutral] = Body.neutral | {
        "top_logprobs": (0,),
        "store": (False,),
        "modalities": (["text"],),
        "service_tier": ("auto", "default"),
        "verbosity": ("medium",),
        "functions": ([],),
        "function_call": ("none",),
    }
    messages: Annotated[_Objects[Message], Field(min_length=1)]
    tools: _Objects[Tool] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, JsonValue] | None = None

    @property
    def offered_tools(self) -> list[Tool]:
        return [] if self.tool_choice == "none" else self.tools or []


class CompletionBody(Body):
    neutral: ClassVar[_Neutral] = Body.neutral | {"echo": (False,), "best_of": (1,), "suffix": ("",)}
    prompt: str | _Filled[str] | _Filled[int] | _Filled[_List[int]]
    logprobs: bool | int | None = None  # a number is that of the alternatives to list beside each sampled token

    @model_validator(mode="after")
    def _refuse_alternatives(self) -> "CompletionBody":
        if self.logprobs and self.logprobs is not True:
            message = "This server lists no alternative tokens. Set logprobs to 0 for those of the generated tokens."
            raise ApiError(message, param="logprobs")
        return self

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not None and self.logprobs is not False

    @property
    def prompts(self) -> list[str | list[int]]:
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return cast(list[str | list[int]], [self.prompt] if is_one else self.prompt)


_Body = TypeVar("_Body", bound=Body)


def read_body(kind: type[_Body], data: bytes | bytearray) -> _Body:
    try:
        return kind.model_validate_json(data)
    except ValidationError as error:
        # Each member of a union reports an error. That of the member which got furthest says the most.
        problems = error.errors(include_url=False, include_input=False)
        problem = max(problems, key=lambda x: (len(x["loc"]), not x["type"].endswith("_type")))
        path = ".".join(str(part) for part in problem["loc"][:12] if _is_field_or_index(part))
        message = f"{path or 'The request body'} cannot be used. {problem['msg']:.300}."
        raise ApiError(message, param=path or None) from None


def _is_field_or_index(part: str | int) -> bool:
    """Pydantic's paths also name the members of unions."""
    return isinstance(part, int) or (part.isidentifier() and part not in ("str", "int"))
