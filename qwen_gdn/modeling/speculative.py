"""A `generate` call with drafts, from its prefill on: the choice of its loop, and what that needs from Transformers."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationConfig
from transformers.generation import BaseStreamer, CandidateGenerator, LogitsProcessorList, StoppingCriteriaList
from transformers.utils import ModelOutput

from qwen_gdn.compat.mixin import Mixin
from qwen_gdn.compat.transformers import CACHE_KEYWORD, is_callers_cache
from qwen_gdn.generation.fallback import Fallback
from qwen_gdn.generation.host_loop import Generated
from qwen_gdn.generation.paths import choose_decode
from qwen_gdn.generation.plan import make_plan
from qwen_gdn.generation.runner import runner_of
from qwen_gdn.generation.speculative.acceptance import judge_head
from qwen_gdn.generation.speculative.device_loop import DeviceLoop, chooses_on_device
from qwen_gdn.generation.speculative.forward_verifier import ForwardVerifier
from qwen_gdn.generation.speculative.forwards import watching_forwards
from qwen_gdn.generation.speculative.fused_verifier import FusedVerifier
from qwen_gdn.generation.speculative.head_cache import HeadCache
from qwen_gdn.generation.speculative.lockstep_loop import LockstepLoop
from qwen_gdn.generation.speculative.session import Prompt, Session
from qwen_gdn.generation.speculative.settings import Drafting
from qwen_gdn.generation.speculative.support import RoundModel, round_model
from qwen_gdn.layers.mtp import MTPHead
from qwen_gdn.modeling.backbone import Backbone, reading_last_token


class Call(NamedTuple):
    """The arguments that `generate` gives a decoding method."""

    input_ids: Tensor
    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    config: GenerationConfig
    streamer: BaseStreamer | None
    model_kwargs: dict[str, object]


class Drafts(NamedTuple):
    """Who drafts, and how the drafts are verified."""

    settings: Drafting
    head: MTPHead | None
    assistant: nn.Module | None
    fused: RoundModel | None  # without it, the model's forward verifies
    autocast: torch.dtype | None


def generate_with_drafts(model: Mixin, backbone: Backbone, call: Call, drafts: Drafts) -> Generated:
    """Notes the call's acceptance in `backbone`."""
    kwargs, cache = call.model_kwargs, cast(Cache, call.model_kwargs[CACHE_KEYWORD])
    head_cache = None if drafts.head is None else HeadCache(backbone, drafts.head, drafts.autocast)
    with _prefilling(cache, head_cache, kwargs.get("logits_to_keep")):
        logits = model._prefill(call.input_ids, call.config, kwargs, is_first_iteration=True).logits
    logits = logits[:, -1].clone()
    padding = cast(Tensor | None, kwargs.get("attention_mask"))
    prompt = Prompt(cache, next_positions(cast(Tensor, kwargs["position_ids"])), padding, head_cache)
    plan, most = make_plan(call.processors, call.criteria, call.config), drafts.settings.most
    loop: DeviceLoop | LockstepLoop
    if drafts.fused is None:
        verifier = ForwardVerifier(backbone, model.lm_head, _Stepper(model, kwargs), drafts.settings, prompt)
        loop = LockstepLoop(verifier, plan, call.streamer, most)
    else:
        session = Session(runner_of(backbone), drafts.fused, drafts.settings, drafts.autocast, prompt)
        if drafts.assistant is None and chooses_on_device(plan):
            returns_cache = bool(call.config.return_dict_in_generate) or is_callers_cache(cache)
            loop = DeviceLoop(session, plan, call.streamer, returns_cache)
        else:
            assistant = None if drafts.assistant is None else _candidate_generator(model, call, drafts.assistant)
            loop = LockstepLoop(FusedVerifier(session), plan, call.streamer, most, assistant)
    try:
        result = loop.run(call.input_ids, logits, call.processors)
    finally:
        backbone.last_acceptance = loop.acceptance
    rows = len(call.input_ids)
    if drafts.head is not None and (rows == 1 or isinstance(loop, DeviceLoop)):  # in lockstep, one miss is every row's
        judge_head(drafts.head, loop.acceptance, rows)
    return result


def describe_drafting(backbone: Backbone, lm_head: nn.Module, unlooped: Fallback | None) -> str:
    """A line for `describe`, which loads no head. `unlooped` is why `generate` takes no graphed loop, or None."""
    found = unlooped or round_model(backbone, lm_head, None)
    if not isinstance(found, Fallback):
        return "Speculative decoding drafts, verifies and rolls back in a CUDA graph of the fused step."
    if unlooped is None and choose_decode(backbone, None, None).runner is not None:
        return f"Speculative decoding is off, and such calls decode without drafts: {found}"
    return f"generate() verifies drafts through the model's forward, and generate_batch() drafts nothing: {found}"


def next_positions(position_ids: Tensor) -> Tensor:
    """The rotary positions [..., rows] of the token after a prompt."""
    positions = position_ids[..., -1] + 1
    return positions[-3:] if positions.ndim == 2 else positions  # of four axes, the first counts tokens


@contextlib.contextmanager
def _prefilling(cache: Cache, head_cache: HeadCache | None, kept_logits: object) -> Iterator[None]:
    """The head needs every token's hidden state, so with one the last layer takes no shortcut."""
    if head_cache is None:
        with reading_last_token(cache if isinstance(kept_logits, int) and kept_logits == 1 else None):
            yield
    else:
        with watching_forwards(cache, head_cache.extend):
            yield


def _extended(model: Mixin, kwargs: dict[str, object], count: int) -> dict[str, object]:
    """A copy whose mask and positions cover `count` more tokens."""
    return model._update_model_kwargs_for_generation(ModelOutput(), dict(kwargs), num_new_tokens=count)


def _candidate_generator(model: Mixin, call: Call, assistant: nn.Module) -> CandidateGenerator:
    """Transformers' own. Its first drafts follow the model's first token."""
    kwargs = _extended(model, call.model_kwargs, 1)
    if kwargs.get("attention_mask") is None:  # without one, the assistant could not tell which tokens it has read
        kwargs["attention_mask"] = call.input_ids.new_ones((1, call.input_ids.shape[1] + 1))
    # The assistant's own `generate` adds the warpers of the config, and would otherwise apply the temperature twice.
    processors = LogitsProcessorList(x for x in call.processors if not type(x).__name__.endswith("LogitsWarper"))
    return model._get_candidate_generator(
        generation_config=call.config, input_ids=call.input_ids, inputs_tensor=None,
        logits_processor=processors, model_kwargs=kwargs, assistant_model=assistant,
    )  # fmt: skip


class _Stepper:
    """A `Stepper`. Its arguments cover the tokens in the cache."""

    def __init__(self, model: Mixin, kwargs: dict[str, object]) -> None:
        self._model, self._kwargs = model, kwargs

    def forward(self, sequences: Tensor, count: int) -> Tensor:
        kwargs = _extended(self._model, self._kwargs, count)
        inputs = self._model.prepare_inputs_for_generation(sequences, next_sequence_length=count, **kwargs)
        given = inputs["input_ids"] if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]
        if given.shape[1] != count:
            raise ValueError(
                "The model's prepare_inputs_for_generation keeps only the last token, as PEFT's prompt tuning does, so "
                "it cannot verify drafts. Generate without use_mtp and prompt_lookup_num_tokens."
            )
        if "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = count
        return self._model(**inputs, return_dict=True).logits

    def advance(self, count: int) -> None:
        self._kwargs = _extended(self._model, self._kwargs, count)
