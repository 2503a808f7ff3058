"""Makes requests from prompts, a generation config and each request's own options, or says what is wrong with them."""

import math
import numbers
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import cast

import numpy as np
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from qwen_gdn.compat.transformers import default_generation_settings
from qwen_gdn.engine.request import Request, Sampling
from qwen_gdn.engine.stop_strings import StopStrings

_DEFAULT_NEW_TOKENS = 20  # as in `generate`
_COLDEST = 1e-5  # a lower temperature is greedy search, as the scores could overflow

# The settings of a generation config that the engine applies. Each can also be given for one request.
_SETTINGS = (
    "max_new_tokens", "max_length", "min_new_tokens", "min_length", "do_sample", "temperature", "top_k", "top_p",
    "min_p", "repetition_penalty", "suppress_tokens", "eos_token_id", "stop_strings", "num_return_sequences",
)  # fmt: skip
OWN_OPTIONS = ("presence_penalty", "frequency_penalty", "seed", "stop", "tokenizer")
# These choose how the tokens are computed, or matter only beside a setting that is refused. None changes a token.
_WITHOUT_EFFECT = (
    "use_cache", "cache_implementation", "cache_config", "max_cache_len", "compile_config", "disable_compile",
    "low_memory", "prefill_chunk_size", "continuous_batching_config", "pad_token_id", "bos_token_id",
    "decoder_start_token_id", "return_dict_in_generate", "renormalize_logits", "early_stopping", "length_penalty",
    "num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold", "assistant_lookbehind",
    "target_lookbehind", "max_matching_ngram_size", "use_mtp", "prompt_lookup_num_tokens", "transformers_version",
)  # fmt: skip

Options = Mapping[str, object]


class RequestFactory:
    """`settings` is a generation config with all of its defaults filled in, except for an unset `max_length`."""

    def __init__(self, config: PreTrainedConfig, settings: GenerationConfig, options: ContinuousBatchingConfig) -> None:
        _check_supported(settings)
        self._config, self._keeps_logprobs = config, options.return_logprobs
        self._defaults = {name: getattr(settings, name) for name in _SETTINGS}
        self._seed, self._count = None if options.seed is None else _seed(options.seed), 0

    def make(
        self, request_id: str, input_ids: Iterable[int], options: Options, streaming: bool, timestamps: bool
    ) -> list[Request]:
        """A request for each return sequence, under Transformers' names and in its order. Options of None are unset."""
        if unknown := sorted(options.keys() - {*_SETTINGS, *OWN_OPTIONS}):
            raise ValueError(f"A request has no option {unknown[0]!r}. It takes {', '.join(_SETTINGS + OWN_OPTIONS)}.")
        own = {name: value for name, value in options.items() if value is not None}
        if "temperature" in own:
            own.setdefault("do_sample", True)
        if "max_length" in own:
            own.setdefault("max_new_tokens", None)
        values, prompt = self._defaults | own, self._prompt(input_ids)
        min_length, max_length = _lengths(values, len(prompt))
        check_length(len(prompt), max_length, self._config.max_position_embeddings, "the model's context is")
        eos_ids, sampling = frozenset(_ids(values, "eos_token_id")), _sampling(values)
        stop_strings = tuple(_stops(values, name) for name in ("stop", "stop_strings") if values.get(name))
        entropy = [_seed(own["seed"])] if "seed" in own else self._next_entropy(sampling.temperature > 0)
        seeds = np.random.SeedSequence(entropy).generate_state(
            _integer(values, "num_return_sequences", 1, 1), np.uint64
        )
        names = sequence_names(request_id, len(seeds))
        return [
            Request(
                name, prompt, max_length, min_length, eos_ids, stop_strings, sampling, seed, streaming,
                [] if self._keeps_logprobs else None, [] if timestamps else None,
            )
            for name, seed in zip(names, seeds.view(np.int64).tolist()[::-1], strict=True)
        ]  # fmt: skip

    def _next_entropy(self, samples: bool) -> list[int]:
        """`torch.manual_seed` repeats a run. As in `generate`, greedy search leaves torch's generator as it is."""
        if self._seed is None and samples:
            self._seed = int(torch.randint(2**62, (), device="cpu"))
        self._count += 1
        return [self._seed or 0, self._count]

    def _prompt(self, input_ids: Iterable[int]) -> list[int]:
        try:
            ids = input_ids.tolist() if isinstance(input_ids, (torch.Tensor, np.ndarray)) else input_ids
            prompt = list(map(operator.index, ids))
        except TypeError:
            raise TypeError("A prompt must be one list of token ids, such as tokenizer(text).input_ids.") from None
        if not prompt:
            raise ValueError("A prompt is empty. Give it at least one token.")
        if not 0 <= min(prompt) <= max(prompt) < self._config.vocab_size:
            raise ValueError(
                f"A prompt has the token id {min(prompt) if min(prompt) < 0 else max(prompt)}, but the model's "
                f"vocabulary has {self._config.vocab_size} tokens. Use the model's own tokenizer, without padding."
            )
        return prompt


def sequence_names(request_id: str, count: int) -> list[str]:
    """The ids of a request's return sequences."""
    return [*(f"{request_id}__child#{index}" for index in range(count - 1)), request_id]


def check_length(prompt_length: int, max_length: int, limit: int, what: str) -> None:
    if max_length > limit:
        raise ValueError(
            f"A request has {prompt_length:,} prompt tokens and asks for up to {max_length - prompt_length:,} more, "
            f"but {what} {limit:,} tokens. Shorten the prompt, or ask for fewer new tokens."
        )


def _check_supported(settings: GenerationConfig) -> None:
    defaults = default_generation_settings()
    for name in defaults.keys() - {*_SETTINGS, *_WITHOUT_EFFECT}:
        value = getattr(settings, name, None)
        if value and value != defaults[name] and (name, value) != ("guidance_scale", 1):
            raise ValueError(f"Continuous batching cannot apply {name}={value!r}. Unset it, or call generate().")


def _lengths(values: Options, prompt_length: int) -> tuple[int, int]:
    """The least and the greatest length, with the prompt. As in `generate`, a count of new tokens takes precedence."""
    if values["max_new_tokens"] is None and values["max_length"] is not None:
        max_length = _integer(values, "max_length", prompt_length + 1, 0)
    else:
        max_length = prompt_length + _integer(values, "max_new_tokens", 1, _DEFAULT_NEW_TOKENS)
    if values["min_new_tokens"] is None:
        return min(_integer(values, "min_length", 0, 0), max_length), max_length
    return min(prompt_length + _integer(values, "min_new_tokens", 0, 0), max_length), max_length


def _sampling(values: Options) -> Sampling:
    temperature = _real(values, "temperature", 0, 1e6, 1.0)
    return Sampling(
        temperature if values["do_sample"] and temperature >= _COLDEST else 0.0,
        _integer(values, "top_k", 0, 0),
        _real(values, "top_p", 0, 1, 1.0),
        _real(values, "min_p", 0, 1, 0.0),
        _real(values, "repetition_penalty", 1e-6, 1e6, 1.0),
        _real(values, "presence_penalty", -1e6, 1e6, 0.0),
        _real(values, "frequency_penalty", -1e6, 1e6, 0.0),
        _ids(values, "suppress_tokens"),
    )


def _seed(value: object) -> int:
    return _integer({"seed": value}, "seed", -(2**63), 0) % 2**64


def _stops(values: Options, name: str) -> StopStrings:
    strings, tokenizer = values[name], values.get("tokenizer")
    strings = [strings] if isinstance(strings, str) else strings
    if not isinstance(strings, Sequence) or not all(isinstance(string, str) and string for string in strings):
        raise ValueError(f"{name} is {strings!r}, but must be a string or a list of strings, none of them empty.")
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise ValueError(f"{name} needs the model's tokenizer. Pass it as tokenizer=.")
    return StopStrings(strings, tokenizer, like_generate=name == "stop_strings")


def _integer(values: Options, name: str, least: int, default: int) -> int:
    value = values.get(name)
    if value is None:
        return default
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} is {value!r}, but must be an integer of at least {least}.")
    return int(value)


def _real(values: Options, name: str, least: float, most: float, default: float) -> float:
    value = values.get(name)
    if value is None:
        return default
    if not least <= (float(value) if isinstance(value, numbers.Real) else math.nan) <= most:
        raise ValueError(f"{name} is {value!r}, but must be a number from {least:g} to {most:g}.")
    return float(cast(float, value))


def _ids(values: Options, name: str) -> tuple[int, ...]:
    value = values[name]
    ids = np.array([] if value is None else value.tolist() if isinstance(value, torch.Tensor) else value).ravel()
    if ids.size and ids.dtype.kind not in "iu":
        raise ValueError(f"{name} is {value!r}, but must be a token id or a list of them.")
    return tuple(ids.tolist())
