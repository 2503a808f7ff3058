"""`generate_batch` and the other entry points of continuous batching, on our engine."""

import contextlib
import copy
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import cast

import torch
from tqdm.auto import tqdm
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel

from qwen_gdn.compat.hooks import wrapper_autocast
from qwen_gdn.compat.transformers import PERSISTENT_MANAGER, attention_implementation
from qwen_gdn.engine.budget import Lengths
from qwen_gdn.engine.decode import SAMPLED_ROWS
from qwen_gdn.engine.engine import Engine
from qwen_gdn.engine.executor import graphable_ends, storage_stages
from qwen_gdn.engine.manager import Manager, evaluating
from qwen_gdn.engine.options import OWN_OPTIONS, RequestFactory, check_length
from qwen_gdn.engine.request import Request, RequestOutput
from qwen_gdn.engine.speculative import Drafter
from qwen_gdn.generation.cuda_graph import autocast_dtype
from qwen_gdn.generation.fallback import Fallback
from qwen_gdn.generation.paths import choose_decode
from qwen_gdn.generation.speculative.acceptance import Acceptance
from qwen_gdn.generation.speculative.settings import drafting_of
from qwen_gdn.generation.speculative.support import round_model
from qwen_gdn.kernels.dispatch import check_torch
from qwen_gdn.modeling.generate import Generation, loop_fallback, text_model_of
from qwen_gdn.modeling.mtp import load_head, require_head
from qwen_gdn.modeling.registry import follow_stock


class ContinuousBatching(Generation):
    """Overrides of Transformers' `ContinuousMixin`, with its signatures."""

    def init_continuous_batching(
        self,
        generation_config: GenerationConfig | None = None,
        continuous_batching_config: ContinuousBatchingConfig | None = None,
        workload_hints: object = None,
    ) -> Manager:
        """A manager that takes requests at any time. Call its `start()`, and its `stop()` to free the memory.

        A persistent manager is returned again, with the new generation config, if all else is as it was.
        """
        settings = _settings(self, generation_config, {})
        options = _options(continuous_batching_config or settings.continuous_batching_config)
        factory = RequestFactory(text_model_of(self).config, settings, options)
        with evaluating(cast(PreTrainedModel, self)):
            _check_model(self)
            if kept := _take_kept(self):
                if kept.engine.suits(options, _autocast(self), drafting_of(settings)):
                    kept.reconfigure(settings, factory)
                    return kept
                kept.destroy()
            engine = _new_engine(self, settings, options, None)
            return Manager(cast(PreTrainedModel, self), settings, options, factory, engine)

    @contextlib.contextmanager
    def continuous_batching_context_manager(
        self,
        generation_config: GenerationConfig | None = None,
        block: bool = True,
        timeout: float | None = None,
        continuous_batching_config: ContinuousBatchingConfig | None = None,
        persistent_manager: bool = False,
        warmup: bool = True,
        workload_hints: object = None,
    ) -> Iterator[Manager]:
        """A started manager. On leaving, it finishes its requests, unless an exception is leaving too."""
        manager, failed = self.init_continuous_batching(generation_config, continuous_batching_config), True
        try:
            if warmup and not manager.warmed_up:
                manager.warmup()
            manager.start()
            yield manager
            failed = False
        finally:
            manager.stop(block, timeout, persistent_manager, hard_stop=failed)

    def generate_batch(
        self,
        inputs: Iterable[Iterable[int]],
        generation_config: GenerationConfig | None = None,
        continuous_batching_config: ContinuousBatchingConfig | None = None,
        record_timestamps: bool = False,
        progress_bar: bool = False,
        persistent_manager: bool = False,
        warmup: bool = True,
        **kwargs: object,
    ) -> dict[str, RequestOutput]:
        """Answers each list of token ids, and returns the results in the order of `inputs`.

        `kwargs` override the generation config, as in `generate`; `max_new_tokens` may also be a list with an entry for
        each input. The engine takes no more memory than these requests need, and frees it afterwards, unless
        `persistent_manager` keeps a whole one for the next call. Graphs are captured as they are needed, whatever
        `warmup` says.
        """
        inputs, own = list(inputs), {name: kwargs.pop(name) for name in OWN_OPTIONS if name in kwargs}
        counts = (
            kwargs.pop("max_new_tokens") if isinstance(kwargs.get("max_new_tokens"), list) else [None] * len(inputs)
        )
        if len(counts := cast(list[object], counts)) != len(inputs):
            raise ValueError(f"max_new_tokens has {len(counts)} entries, but there are {len(inputs)} inputs.")
        settings = _settings(self, generation_config, kwargs)
        options = _options(continuous_batching_config or settings.continuous_batching_config)
        if (seed := own.pop("seed", None)) is not None:
            options.seed = cast(int, seed)
        factory = RequestFactory(text_model_of(self).config, settings, options)
        requests = list[Request]()
        for index, (ids, count) in enumerate(zip(inputs, counts, strict=True)):
            try:
                requests += factory.make(f"req_{index}", ids, own | {"max_new_tokens": count}, False, record_timestamps)
            except (TypeError, ValueError) as error:
                raise type(error)(f"inputs[{index}]: {error}") from None
        if not requests:
            return {}
        with evaluating(cast(PreTrainedModel, self)):
            if persistent_manager:
                manager = self.init_continuous_batching(settings, continuous_batching_config)
                _run(manager.engine, requests, progress_bar)
                manager.stop(keep_for_next_session=True)
            else:
                _check_model(self)
                if kept := _take_kept(self):
                    kept.destroy()  # it holds most of the memory
                engine = _new_engine(self, settings, options, [Lengths(len(x.prompt), x.max_length) for x in requests])
                _run(engine, requests, progress_bar)
                engine.close()
        if drafting_of(settings) is not None:
            counted = (request.acceptance or Acceptance() for request in requests)
            text_model_of(self).last_acceptance = functools.reduce(Acceptance.plus, counted)
        return {request.id: request.output() for request in requests}


def _run(engine: Engine, requests: list[Request], progress_bar: bool) -> None:
    """After an exception, the engine's memory is free."""
    try:
        for request in requests:
            check_length(len(request.prompt), request.max_length, engine.capacity.max_length, "the KV cache holds")
        for request in requests:
            engine.add(request)
        with tqdm(total=len(requests), disable=not progress_bar, desc="Generating", unit="request") as bar:
            while engine.busy:
                for request in engine.step():
                    if request.error:
                        raise RuntimeError(f"Request {request.id} failed. {request.error}")
                    bar.update()
    except BaseException:
        engine.close()
        raise


def _take_kept(model: ContinuousBatching) -> Manager | None:
    """Takes a persistent manager off the model, so that no other thread gets it too. Its `stop` may put it back."""
    kept = vars(model).get(PERSISTENT_MANAGER)
    if isinstance(kept, Manager) and not kept.is_running():
        return cast(Manager | None, model.__dict__.pop(PERSISTENT_MANAGER, None))
    return None


def _settings(
    model: ContinuousBatching, given: GenerationConfig | None, changes: Mapping[str, object]
) -> GenerationConfig:
    """The config that `generate` would use, except that a `max_length` that nobody set stays None."""
    configs = [config for config in (given, model.generation_config) if config is not None]
    has_max_length = changes.get("max_length") is not None or any(config.max_length is not None for config in configs)
    settings, _ = model._prepare_generation_config(given)
    if unknown := sorted(changes.keys() - vars(GenerationConfig()).keys()):
        raise ValueError(f"generate_batch has no argument {unknown[0]!r}. Check its spelling, or call generate().")
    vars(settings).update(changes)
    if not has_max_length:
        settings.max_length = None
    return settings


def _options(given: ContinuousBatchingConfig | None) -> ContinuousBatchingConfig:
    if given is not None and not isinstance(given, ContinuousBatchingConfig):
        raise TypeError(f"continuous_batching_config is a {type(given).__name__}. Pass a ContinuousBatchingConfig.")
    return ContinuousBatchingConfig(disable_nccl_graph_mixing=False) if given is None else copy.copy(given)


def _new_engine(
    model: ContinuousBatching,
    settings: GenerationConfig,
    options: ContinuousBatchingConfig,
    lengths: list[Lengths] | None,
) -> Engine:
    drafter = None
    if (drafting := drafting_of(settings)) is not None:
        drafter = Drafter(drafting, lambda: load_head(model) if drafting.kind == "mtp" else None)
        if not isinstance(round_model(text_model_of(model), model.lm_head, None), Fallback):
            drafter.head()  # takes its memory before the rest is shared out
        elif drafting.kind == "mtp":
            require_head(model)
    return Engine(text_model_of(model), lambda: model.lm_head, options, _autocast(model), lengths, drafter)


def _autocast(model: Generation) -> torch.dtype | None:
    device = storage_stages(text_model_of(model))[0].device
    return wrapper_autocast(model, device.type) or autocast_dtype(device)


def _check_model(model: ContinuousBatching) -> None:
    follow_stock()
    if refusal := batching_refusal(model):
        raise ValueError(f"Continuous batching cannot run this model, because {refusal}")
    check_torch(storage_stages(text_model_of(model))[0].device)


def describe_batching(model: Generation) -> str:
    """A line for `describe`."""
    if refusal := batching_refusal(model):
        return f"generate_batch() refuses this model: {refusal}"
    if isinstance(ends := graphable_ends(text_model_of(model), model.lm_head, _autocast(model)), Fallback):
        return f"generate_batch() launches its head and sampler from the host: {ends}"
    return f"generate_batch() has its head and sampler in the decode graph, for up to {SAMPLED_ROWS} rows."


def batching_refusal(model: Generation) -> Fallback | None:
    """Why the engine, which calls the layers itself, would not give this model's own tokens, or None."""
    if fallback := loop_fallback(model):
        return fallback._replace(remedy=f"{fallback.remedy}, or call generate()")
    backbone, adapters = text_model_of(model), getattr(model, "peft_config", {}).values()
    if backbone.rotary_emb.rope_type in ("dynamic", "longrope"):
        return Fallback("its rotary frequencies depend on the longest sequence in a batch", "Use 'yarn' scaling")
    if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters):
        return Fallback("an adapter is activated by tokens in the prompt", "Call generate()")
    attention = attention_implementation(backbone.config)
    if attention not in ("sdpa", "eager") and choose_decode(backbone, None, None).fallback:
        return Fallback(f"its attention, {attention!r}, takes no mask", "Load it with attn_implementation='sdpa'")
    return None
