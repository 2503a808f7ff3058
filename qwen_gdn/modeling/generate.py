"""What the stock `generate` needs from a model with a head in order to be exact, and its way into the graphed loop."""

import contextlib
import copy
from typing import Any, TypeGuard, cast

import torch
from torch import Tensor
from transformers import Cache, GenerationConfig, PreTrainedTokenizerBase
from transformers.generation import BaseStreamer, GenerateDecoderOnlyOutput, LogitsProcessorList, StoppingCriteriaList
from transformers.generation.configuration_utils import GenerationMode
from transformers.masking_utils import create_masks_for_generate

from qwen_gdn.cache.history import check_embeddings_extend, check_extends, note_tokens
from qwen_gdn.cache.state import StateLayer, open_cache
from qwen_gdn.compat.hooks import interception, is_library_code, wrapper_autocast
from qwen_gdn.compat.mixin import Mixin
from qwen_gdn.compat.transformers import (
    CACHE_KEYWORD,
    is_callers_cache,
    mask_length_of,
    prepare_generation_config_quickly,
)
from qwen_gdn.generation.cuda_graph import autocast_dtype, using_rng
from qwen_gdn.generation.fallback import Fallback
from qwen_gdn.generation.guards import INERT_HOOKS
from qwen_gdn.generation.host_loop import Generated
from qwen_gdn.generation.loop import Loop
from qwen_gdn.generation.paths import (
    INNER_OUTPUTS,
    OTHER_CACHE,
    UNUSUAL_INPUTS,
    cache_fallback,
    choose_decode,
    mode_fallback,
)
from qwen_gdn.generation.plan import make_plan
from qwen_gdn.generation.speculative.acceptance import Acceptance
from qwen_gdn.generation.speculative.settings import MOST_DRAFTS, Drafting, drafting_of
from qwen_gdn.generation.speculative.support import round_model
from qwen_gdn.generation.stop_strings import stop_string_criterion
from qwen_gdn.kernels.dispatch import check_torch
from qwen_gdn.modeling.backbone import Backbone, reading_last_token, warn_of_slow_decode
from qwen_gdn.modeling.mtp import load_head, require_head
from qwen_gdn.modeling.speculative import Call, Drafts, generate_with_drafts, next_positions

_STEPWISE_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_PREFILLED = "_prefilled"  # among the model's arguments, the outputs of a prefill that has already run
_NO_CACHE = Fallback("the call has no cache", "Pass use_cache=True")
_MODE_ARGUMENTS = ("synced_gpus", "streamer", "assistant_model", "assistant_tokenizer", "tokenizer")
_OTHER_DRAFTER = Fallback(
    "the assistant has another tokenizer, exits early, or has other inputs or a weight in the choice of tokens",
    "Use use_mtp=True, prompt_lookup_num_tokens or a plain assistant_model",
)

ModelKwargs = dict[str, Any]  # what `generate` passes to the forward
Output = Tensor | GenerateDecoderOnlyOutput


class Generation(Mixin):
    """Overrides of `GenerationMixin`. tests/compat checks that Transformers still has and calls each of them."""

    _is_stateful = False  # our cache can roll back rejected draft tokens

    def _prepare_generation_config(self, generation_config: GenerationConfig | None, *args: Any, **kwargs: Any) -> Any:
        if "cache" in kwargs and CACHE_KEYWORD not in kwargs:  # the newer keyword, on an older Transformers
            kwargs[CACHE_KEYWORD] = kwargs.pop("cache")
        upstream = super()._prepare_generation_config
        if generation_config is not None:
            return upstream(generation_config, *args, **kwargs)
        return prepare_generation_config_quickly(self, upstream, *args, **kwargs)

    def _validate_model_kwargs(self, model_kwargs: ModelKwargs) -> None:
        check_torch(self.device)
        super()._validate_model_kwargs(model_kwargs)

    def _get_stopping_criteria(
        self,
        generation_config: GenerationConfig,
        stopping_criteria: StoppingCriteriaList | None,
        tokenizer: PreTrainedTokenizerBase | None = None,
    ) -> StoppingCriteriaList:
        if generation_config.stop_strings is None or not isinstance(tokenizer, PreTrainedTokenizerBase):
            return super()._get_stopping_criteria(generation_config, stopping_criteria, tokenizer)
        criterion, others = (
            stop_string_criterion(tokenizer, generation_config.stop_strings),
            copy.copy(generation_config),
        )
        others.stop_strings = None
        criteria = super()._get_stopping_criteria(others, stopping_criteria, tokenizer)
        if type(criterion) not in map(type, criteria):  # as upstream has it, the caller's own takes precedence
            criteria.append(criterion)
        return criteria

    def _sample(
        self,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        streamer: BaseStreamer | None = None,
        **model_kwargs: Any,
    ) -> Output:
        config, mask = generation_config, model_kwargs.get("attention_mask")
        cache = cast(Cache, model_kwargs.get(CACHE_KEYWORD))  # or None, in which case the stock loop runs
        backbone = text_model_of(self)
        device = backbone.norm.weight.device
        fallback = self._call_fallback(device, config, synced_gpus, model_kwargs)
        if fallback is None:
            kept = model_kwargs.get("logits_to_keep")
            with reading_last_token(cache if isinstance(kept, int) and kept == 1 else None):
                model_kwargs[_PREFILLED] = self._prefill(input_ids, config, model_kwargs, is_first_iteration=True)
            # The rest is prepared while the device runs the prefill.
            autocast = wrapper_autocast(self, device.type) or autocast_dtype(device)
            choice = choose_decode(backbone, cache, autocast)
        elif device.type == "cuda":
            fallback.warn_once("generate() takes Transformers' slower loop")

        if fallback is not None or choice.runner is None:  # each one-token forward may still be a graph
            with using_rng() if config.do_sample else contextlib.nullcontext():
                output = super()._sample(
                    input_ids, logits_processor, stopping_criteria, config, synced_gpus, streamer, **model_kwargs
                )
        else:
            warn_of_slow_decode(choice, device)
            plan, logits = make_plan(logits_processor, stopping_criteria, config), model_kwargs.pop(_PREFILLED).logits
            positions = next_positions(model_kwargs["position_ids"])
            logits = logits[:, -1].clone() if logits.shape[1] > 1 else logits[:, 0]
            loop = Loop(choice.runner, backbone, self.lm_head, plan, autocast, streamer)
            result = loop.run(input_ids, logits, logits_processor, cache, positions, model_kwargs.get("attention_mask"))
            output = _output(result, cache, config, streamer)
        _note_output(cache, output, mask, config)
        return output

    def _call_fallback(
        self, device: torch.device, config: GenerationConfig, synced_gpus: bool, model_kwargs: ModelKwargs
    ) -> Fallback | None:
        """Why graphs cannot do all that the stock loop and the forwards above the backbone would in this call."""
        fallback = mode_fallback(device) or loop_fallback(self)
        return fallback or self._arguments_fallback(config, synced_gpus, model_kwargs)

    def _arguments_fallback(
        self, config: GenerationConfig, synced_gpus: bool, model_kwargs: ModelKwargs
    ) -> Fallback | None:
        """Why only Transformers' own loops serve a call with these arguments."""
        cache, mask, positions = (model_kwargs.get(name) for name in (CACHE_KEYWORD, "attention_mask", "position_ids"))
        if synced_gpus or config.is_assistant:
            return Fallback("the call keeps in step with other processes, or drafts for another model")
        if not model_kwargs.get("use_cache") or cache is None:
            return _NO_CACHE
        if config.output_attentions or config.output_hidden_states:
            return INNER_OUTPUTS
        if (
            (mask is not None and getattr(mask, "ndim", None) != 2)
            or positions is None
            or positions.is_floating_point()
        ):
            return UNUSUAL_INPUTS
        open_cache(cache, text_model_of(self).config)
        return cache_fallback(cache)

    def _prefill(
        self,
        input_ids: Tensor,
        generation_config: GenerationConfig,
        model_kwargs: ModelKwargs,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if _PREFILLED in model_kwargs:
            return model_kwargs.pop(_PREFILLED)
        cache, mask = model_kwargs.get(CACHE_KEYWORD), model_kwargs.get("attention_mask")
        unpadded = self._check_prompt(model_kwargs)  # first, as afterwards the host would wait for the whole prefill
        if _is_filled(cache) and not generation_config.is_assistant:  # an assistant's cache is cropped to fit
            embeddings, length = model_kwargs.get("inputs_embeds"), mask_length_of(generation_config, mask)
            if embeddings is not None:
                check_embeddings_extend(cache, embeddings, length)
            elif length == input_ids.shape[1]:  # with a longer mask, `input_ids` holds only the new tokens
                check_extends(cache, input_ids, mask)
        outputs = super()._prefill(input_ids, generation_config, model_kwargs, *args, **kwargs)
        # Every step would read a mask of ones on the host, only to find no padding. A static cache's masks are made
        # outside the compiled step, and only from a mask.
        if unpadded and not getattr(cache, "is_compileable", False):
            model_kwargs["attention_mask"] = None
        return outputs

    def _check_prompt(self, model_kwargs: ModelKwargs) -> bool:
        """Refuses a row that ends in padding, and returns whether the call has a 2-D mask of ones."""
        if getattr(self.config.get_text_config(), "output_router_logits", False):
            model_kwargs["output_router_logits"] = False  # their loss is for training, and fails on a padded step
        mask = model_kwargs.get("attention_mask")
        if not isinstance(mask, Tensor) or mask.ndim != 2:
            return False
        real = mask.cpu().bool()
        if real.numel() and not real[:, -1].all():
            raise ValueError(
                f"Row {int(real[:, -1].int().argmin())} of the prompts ends in padding, but generate() continues from "
                f"the last column. Pad on the left: tokenizer(texts, padding=True, padding_side='left')."
            )
        return bool(real.all())

    def _beam_search(self, *args: Any, **kwargs: Any) -> Any:
        with using_rng():
            return super()._beam_search(*args, **kwargs)

    @property
    def last_acceptance(self) -> Acceptance | None:
        """How many drafts the last `generate` or `generate_batch` call with a drafter has accepted."""
        return getattr(text_model_of(self), "last_acceptance", None)

    def _validate_generation_mode(
        self, generation_mode: GenerationMode, generation_config: GenerationConfig, *args: Any, **kwargs: Any
    ) -> None:
        if generation_mode == GenerationMode.ASSISTED_GENERATION and _own_drafting(generation_config, None):
            generation_config = copy.copy(generation_config)
            generation_config.num_return_sequences = 1  # our drafters take any batch
        super()._validate_generation_mode(generation_mode, generation_config, *args, **kwargs)

    def _assisted_decoding(
        self,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        **kwargs: Any,
    ) -> Output:
        config, streamer, synced_gpus = generation_config, kwargs.get("streamer"), bool(kwargs.get("synced_gpus"))
        model_kwargs = {name: value for name, value in kwargs.items() if name not in _MODE_ARGUMENTS}
        arguments, backbone = (input_ids, logits_processor, stopping_criteria, config), text_model_of(self)
        cache, mask = cast(Cache, kwargs.get(CACHE_KEYWORD)), kwargs.get("attention_mask")
        assistant = kwargs.get("assistant_model") if _suits_assistant(input_ids, config, kwargs) else None
        if (drafting := _own_drafting(config, assistant)) is None:
            return self._assist_as_upstream(*arguments, **kwargs)
        is_ours, device = isinstance(backbone, Backbone), backbone.norm.weight.device
        if refusal := self._arguments_fallback(config, synced_gpus, model_kwargs) if is_ours else loop_fallback(self):
            if drafting.kind == "mtp":
                require_head(self)
                raise ValueError(f"generate() cannot draft with use_mtp=True, because {refusal}")
            return self._assist_as_upstream(*arguments, reason=refusal, **kwargs)

        unlooped = mode_fallback(device) or loop_fallback(self)
        fused, head = unlooped or round_model(backbone, self.lm_head, None), None

        def has_graph() -> bool:
            return unlooped is None and choose_decode(backbone, None, None).runner is not None

        if drafting.kind == "mtp" and isinstance(fused, Fallback) and has_graph():
            require_head(self)  # it would not be used
        elif drafting.kind == "mtp":
            head = load_head(self)
            fused = unlooped or round_model(backbone, self.lm_head, head)
        if isinstance(fused, Fallback):
            if drafting.kind == "assistant":
                return self._assist_as_upstream(*arguments, reason=fused, **kwargs)
            if has_graph():  # faster than any forward
                fused.or_remedy("Turn drafting off").warn_once("generate() decodes without drafts")
                backbone.last_acceptance = Acceptance()
                return self._sample(*arguments, synced_gpus, streamer, **model_kwargs)
            if device.type == "cuda":
                fused.warn_once("generate() verifies drafts without a CUDA graph")
        autocast = wrapper_autocast(self, device.type) or autocast_dtype(device)
        assistant = assistant if drafting.kind == "assistant" else None
        drafts = Drafts(drafting, head, assistant, None if isinstance(fused, Fallback) else fused, autocast)
        result = generate_with_drafts(self, backbone, Call(*arguments, streamer, model_kwargs), drafts)
        output = _output(result, cache, config, streamer)
        _note_output(cache, output, mask, config)
        return output

    def _assist_as_upstream(
        self,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        config: GenerationConfig,
        reason: Fallback = _OTHER_DRAFTER,
        **kwargs: Any,
    ) -> Output:
        cache, backbone = kwargs.get(CACHE_KEYWORD), text_model_of(self)
        self._check_prompt(kwargs)
        if _is_filled(cache):
            raise ValueError(
                "Transformers feeds the whole prompt again when it drafts tokens, as it does with an assistant_model, "
                "so it cannot continue from a filled cache. Pass no cache, or do not draft."
            )
        backbone.last_acceptance = None  # Transformers does not tell
        if backbone.norm.weight.is_cuda:
            reason.warn_once("generate() verifies drafts in Transformers' slower loop")
        try:
            with using_rng():
                output = super()._assisted_decoding(input_ids, logits_processor, stopping_criteria, config, **kwargs)
        finally:  # a cache that went on recording would keep a state for every later step
            for layer in getattr(cache, "layers", ()):
                if isinstance(layer, StateLayer):
                    layer.stop_recording()
        _note_output(cache, output, kwargs.get("attention_mask"), config)
        return output

    @staticmethod
    def create_masks_for_generate(**kwargs: Any) -> Any:
        """Upstream takes a single token for a real one, but a chunk of a prompt may have padding there."""
        masks, padding = create_masks_for_generate(**kwargs), kwargs["attention_mask"]
        if padding is not None and kwargs["inputs_embeds"].shape[1] == 1 and not padding[:, -1].all():
            masks["linear_attention"] = padding[:, -1:]
        return masks


def text_model_of(model: Generation) -> Backbone:
    return cast(Backbone, getattr(model.model, "language_model", model.model))


def loop_fallback(model: Generation) -> Fallback | None:
    """Why the graphed loop may not stand in for the forwards around the layers of `model`, or None."""
    backbone = text_model_of(model)
    if not isinstance(backbone, Backbone):
        return Fallback("the text model is not ours", "Call qwen_gdn.patch(model)")
    for name in _STEPWISE_METHODS:
        if name in vars(model) or not is_library_code(getattr(type(model), name)):
            return Fallback(f"the model's {name} is replaced", "Generate with a model that has the stock one")
    for module in (model, model.model, backbone):
        if reason := interception(
            module, (*INERT_HOOKS, "autocast", "trl", "stock") if module is model else INERT_HOOKS
        ):
            return Fallback(reason, "Remove the hook or wrapper while generating")
        if not is_library_code(type(module).forward):
            return Fallback(f"the class {type(module).__name__} has a forward of its own", "Generate with our class")
    return None


def defaults_fallback(config: GenerationConfig) -> Fallback | None:
    """Why a call that keeps the defaults of the model's `generation_config` leaves the graphed loop, or None."""
    if config.use_cache is False:
        return _NO_CACHE
    if config.output_attentions or config.output_hidden_states:
        return INNER_OUTPUTS
    return None if config.cache_implementation in (None, "dynamic", "hybrid") else OTHER_CACHE


def _own_drafting(config: GenerationConfig, assistant: object) -> Drafting | None:
    """The drafter of a call, in Transformers' order of precedence. None for one that only its own loop has."""
    if config.assistant_early_exit is not None:
        return None
    return drafting_of(config) or (None if assistant is None else Drafting("assistant", MOST_DRAFTS))


def _suits_assistant(input_ids: Tensor, config: GenerationConfig, kwargs: ModelKwargs) -> bool:
    """Whether an assistant would draft the model's own tokens for one new prompt, and nothing else is asked of it."""
    others = kwargs.get("assistant_tokenizer"), kwargs.get("inputs_embeds"), config.speculation_type
    is_plain = all(other is None for other in (*others, config.assistant_ensemble_weight))
    return is_plain and len(input_ids) == 1 and not _is_filled(kwargs.get(CACHE_KEYWORD))


def _output(result: Generated, cache: Cache, config: GenerationConfig, streamer: BaseStreamer | None) -> Output:
    """Ends the stream, and returns what `generate` does."""
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return result.sequences
    return GenerateDecoderOnlyOutput(**result._asdict(), **{CACHE_KEYWORD: cache})  # type: ignore[arg-type]


def _is_filled(cache: Cache | None) -> TypeGuard[Cache]:
    return cache is not None and bool(cache.get_seq_length())


def _note_output(cache: Cache | None, output: Output, mask: Tensor | None, config: GenerationConfig) -> None:
    """Notes the tokens of a cache that the caller can see. The last token of the output is not in it yet."""
    if cache is not None and (config.return_dict_in_generate or is_callers_cache(cache)):
        cached = (output if isinstance(output, Tensor) else output.sequences)[:, :-1]
        if (start := int(cache.get_seq_length()) - cached.shape[1]) >= 0:
            note_tokens(cache, cached, start, mask)
