"""What the stock `generate` needs from a model with a head in order to be exact, and its way into the graphed loop."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput
from transformers.masking_utils import create_masks_for_generate

from qwen_gdn.cache.pool import Layers
from qwen_gdn.cache.state import StateLayer, open_cache
from qwen_gdn.compat.mixin import Mixin
from qwen_gdn.generation.cuda_graph import drawing
from qwen_gdn.generation.guards import Snapshot, module_obstacle
from qwen_gdn.generation.loop import Loop
from qwen_gdn.generation.runner import may_graph, ready_engine
from qwen_gdn.generation.sampler import GenerationPlan, read_course
from qwen_gdn.kernels.dispatch import check_torch
from qwen_gdn.modeling.backbone import CACHE_KEYWORD, Backbone, reading_last_token

_STEPWISE_OUTPUTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")
_STEPWISE_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_PREFILLED = "_prefilled"  # among the model's arguments, the outputs of a prompt that has already run


class Generation(Mixin):
    """Overrides of `GenerationMixin`."""

    _is_stateful = False  # our cache can give back rejected draft tokens

    def _prepare_generation_config(self, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        """To look for generation settings in the model's config, upstream may build a default one, in a millisecond."""
        upstream, config = super()._prepare_generation_config, self.config
        names = self.generation_config._get_default_generation_params().keys() - {"use_cache"}
        if generation_config is not None or any(getattr(config, name, None) is not None for name in names):
            return upstream(generation_config, *args, **kwargs)
        model = _View(self, config=_View(config, _get_generation_parameters=dict))
        return upstream.__func__(model, None, *args, **kwargs)

    def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
        check_torch(self.device)
        super()._validate_model_kwargs(model_kwargs)

    def _sample(
        self,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        config, cache = generation_config, model_kwargs.get(CACHE_KEYWORD)
        backbone: Any = getattr(self.model, "language_model", self.model)
        course = engine = None
        if not synced_gpus and model_kwargs.get("use_cache") and not _reads_each_step(config, model_kwargs):
            course = self._graphed_course(backbone, input_ids, logits_processor, stopping_criteria, config, cache)
        if course is not None:
            kept = model_kwargs.get("logits_to_keep")
            with reading_last_token(cache if isinstance(kept, int) and kept == 1 else None):
                model_kwargs[_PREFILLED] = self._prefill(input_ids, config, model_kwargs, is_first_iteration=True)
            engine = ready_engine(backbone, input_ids.device, len(input_ids))  # while the device runs the prompt
        if course is None or engine is None:  # each one-token forward may still be a graph
            with drawing() if config.do_sample else contextlib.nullcontext():
                return super()._sample(
                    input_ids, logits_processor, stopping_criteria, config, synced_gpus, streamer, **model_kwargs
                )

        loop, outputs = Loop(engine, backbone, Snapshot([self.lm_head]), course, streamer), model_kwargs.pop(_PREFILLED)
        scores = logits_processor(input_ids, outputs.logits[:, -1].to(torch.float32, copy=True))
        del outputs
        with drawing():
            first = scores.softmax(-1).multinomial(1) if config.do_sample else scores.argmax(-1, keepdim=True)
        positions = model_kwargs["position_ids"][..., -1] + 1
        positions = positions[-3:] if positions.ndim == 2 else positions  # of four axes, the first counts tokens
        sequences: Any = torch.cat([input_ids, first], 1)
        sequences = loop.run(sequences, scores.shape[1], cache, positions, model_kwargs.get("attention_mask"))
        if streamer is not None:
            streamer.end()
        if not config.return_dict_in_generate:
            return sequences
        return GenerateDecoderOnlyOutput(sequences=sequences, **{CACHE_KEYWORD: cache})

    def _graphed_course(
        self, backbone: Any, input_ids: Tensor, processors: Any, criteria: Any, config: Any, cache: Any
    ) -> GenerationPlan | None:
        """None unless graphs can do all that the stock loop and the forwards above the backbone would."""
        if not may_graph(input_ids.device) or loop_obstacle(self) or backbone.norm.weight.device != input_ids.device:
            return None
        if cache is not None:
            open_cache(cache, backbone.config)
        return None if Layers.of(cache) is None else read_course(processors, criteria, config)

    def _prefill(self, input_ids: Tensor, generation_config: Any, model_kwargs: dict, *args: Any, **kwargs: Any) -> Any:
        if _PREFILLED in model_kwargs:
            return model_kwargs.pop(_PREFILLED)
        mask = model_kwargs.get("attention_mask")
        # Every step would read a mask of ones on the host, only to find no padding. A static cache's masks are made
        # outside the compiled step, and only from a mask.
        compiled = getattr(model_kwargs.get(CACHE_KEYWORD), "is_compileable", False)
        # Read first: afterwards the host would wait for the whole prompt.
        needless = isinstance(mask, Tensor) and mask.ndim == 2 and not compiled and bool(mask.all())
        outputs = super()._prefill(input_ids, generation_config, model_kwargs, *args, **kwargs)
        if needless:
            model_kwargs["attention_mask"] = None
        return outputs

    def _beam_search(self, *args: Any, **kwargs: Any) -> Any:
        with drawing():
            return super()._beam_search(*args, **kwargs)

    def _assisted_decoding(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with drawing():
                return super()._assisted_decoding(*args, **kwargs)
        finally:  # a cache that went on recording would keep a state for every later step
            for layer in getattr(kwargs.get(CACHE_KEYWORD), "layers", ()):
                if isinstance(layer, StateLayer):
                    layer.stop_recording()

    @staticmethod
    def create_masks_for_generate(**kwargs: Any) -> Any:
        """Upstream takes a single token for a real one, but a prompt that is fed in pieces may have padding there."""
        masks, padding = create_masks_for_generate(**kwargs), kwargs["attention_mask"]
        if padding is not None and kwargs["inputs_embeds"].shape[1] == 1 and not padding[:, -1].all():
            masks["linear_attention"] = padding[:, -1:]
        return masks


class _View:
    """An object with some attributes replaced, for one reader. Other threads see the object as it is."""

    def __init__(self, whole: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _whole=whole)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole, name)


def loop_obstacle(model: Any) -> str | None:
    """Why graphs may not stand in for what lies around the backbone of `model`, or None."""
    backbone, head = getattr(model.model, "language_model", model.model), Snapshot([model.lm_head])
    if not isinstance(backbone, Backbone):
        return "its text model is not ours"
    if replaced := [name for name in _STEPWISE_METHODS if name in vars(model)]:
        return f"another library has replaced its {replaced[0]}"
    if obstacle := next(filter(None, map(module_obstacle, (model, model.model, backbone))), None) or head.obstacle():
        return obstacle
    return None if head.tensors[0].device == backbone.norm.weight.device else "its head is on another device"


def _reads_each_step(config: Any, model_kwargs: dict[str, Any]) -> bool:
    """Whether a call wants more of each step than its token, or steers it in a way that only the forward knows."""
    mask, positions = model_kwargs.get("attention_mask"), model_kwargs.get("position_ids")
    return bool(
        config.is_assistant
        or any(getattr(config, name) for name in _STEPWISE_OUTPUTS)
        or (mask is not None and getattr(mask, "ndim", None) != 2)
        or positions is None
        or positions.is_floating_point()
    )
