"""Divides the logits processors and stopping criteria of a `generate` call between the sampler's graph and the host."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from transformers import GenerationConfig, generation
from transformers.generation import LogitsProcessor, LogitsProcessorList, StoppingCriteria, StoppingCriteriaList

from qwen_gdn.compat.transformers import pad_token_of

# Those that the sampler applies itself, in the order in which `generate` applies them.
_ON_DEVICE: tuple[type[LogitsProcessor], ...] = (
    generation.RepetitionPenaltyLogitsProcessor,
    generation.MinLengthLogitsProcessor,
    generation.MinNewTokensLengthLogitsProcessor,
    generation.TemperatureLogitsWarper,
    generation.TopKLogitsWarper,
    generation.TopPLogitsWarper,
    generation.MinPLogitsWarper,
)
_SETTINGS = ("penalty", "temperature", "top_k", "top_p", "min_p")  # named alike there and in SamplingParams


class SamplingParams(NamedTuple):
    """How one row's tokens are chosen."""

    sample: bool = False
    penalty: float = 1.0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    eos_ids: tuple[int, ...] = ()
    pad_id: int | None = None  # what a finished row gets; without one it goes on until all have finished


class GenerationPlan(NamedTuple):
    params: SamplingParams
    min_length: int  # a shorter sequence may not take an EOS token
    max_length: int
    stop_strings: tuple[generation.StopStringCriteria, ...]  # these never wait for the device, so the graph holds them
    host_processors: LogitsProcessorList  # applied first, in Python
    host_criteria: StoppingCriteriaList
    keeps_scores: bool
    keeps_logits: bool


def make_plan(
    processors: Sequence[LogitsProcessor], criteria: Sequence[StoppingCriteria], config: GenerationConfig
) -> GenerationPlan:
    """The host takes every processor up to the last that the sampler cannot apply, and all if the scores are kept."""
    max_length, eos_ids, stop_strings, host_criteria = 2**62, list[int](), [], StoppingCriteriaList()
    for criterion in criteria:
        if type(criterion) is generation.MaxLengthCriteria and isinstance(criterion.max_length, int):
            max_length = min(max_length, criterion.max_length)
        elif type(criterion) is generation.EosTokenCriteria:
            eos_ids += criterion.eos_token_id.flatten().tolist()
        elif type(criterion) is generation.StopStringCriteria:
            stop_strings.append(criterion)
        else:
            host_criteria.append(criterion)
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    params = SamplingParams(
        bool(config.do_sample), eos_ids=tuple(eos_ids), pad_id=pad_token_of(config) if pads else None
    )
    keeps_scores = bool(config.return_dict_in_generate and config.output_scores)
    keeps_logits = bool(config.return_dict_in_generate and config.output_logits)

    host_processors, min_length, allowed = LogitsProcessorList(processors), 0, _ON_DEVICE
    while host_processors and not keeps_scores and _runs_on_device(host_processors[-1], allowed, params):
        processor = host_processors.pop()
        settings, allowed = vars(processor), allowed[: allowed.index(type(processor))]
        params = params._replace(**{name: settings[name] for name in _SETTINGS if name in settings})
        min_length = max(min_length, _min_length(processor))
    return GenerationPlan(
        params, min_length, max_length, tuple(stop_strings), host_processors, host_criteria, keeps_scores, keeps_logits
    )


def _runs_on_device(processor: LogitsProcessor, allowed: tuple[type, ...], params: SamplingParams) -> bool:
    if type(processor) not in allowed:
        return False
    settings = vars(processor)
    if settings.get("filter_value", -math.inf) != -math.inf or settings.get("min_tokens_to_keep", 1) != 1:
        return False
    if "eos_token_id" in settings:
        bans_eos = tuple(settings["eos_token_id"].flatten().tolist()) == params.eos_ids
        return bans_eos and isinstance(_min_length(processor), int)
    return settings.get("prompt_ignore_length") is None


def _min_length(processor: LogitsProcessor) -> int:
    settings = vars(processor)
    return settings.get("min_length", settings.get("prompt_length_to_skip", 0)) + settings.get("min_new_tokens", 0)
