"""Chooses how a forward runs the decoder layers, and says why a faster way declined. `describe` prints the reasons."""

import enum
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import Cache

from qwen_gdn.batch.metadata import SequenceInfo
from qwen_gdn.cache.pool import CacheLayers
from qwen_gdn.compat.hooks import Kind, interception
from qwen_gdn.compat.modes import call_observer
from qwen_gdn.compat.transformers import attention_implementation, collected_outputs
from qwen_gdn.generation import prefill, support
from qwen_gdn.generation.cuda_graph import autocast_dtype
from qwen_gdn.generation.fallback import Fallback
from qwen_gdn.generation.runner import GraphRunner, runner_of
from qwen_gdn.layers.attention import has_flash
from qwen_gdn.layers.moe import host_wait
from qwen_gdn.layers.types import TextBackbone

PREFILL_CHUNK_TOKENS = 32768  # the most that pass through the layers at once, without gradients
_SHORTEST_CHUNK = 1024
# These move weights or note outputs, and take tensors of any shape.
_SHAPE_BLIND_HOOKS: tuple[Kind, ...] = ("placement", "offload", "fsdp", "idle")

INNER_OUTPUTS = Fallback("the call asks for hidden states, attentions or router logits", "Leave those outputs off")
UNUSUAL_INPUTS = Fallback("the call has a 4-D mask or fractional positions", "Pass a 2-D mask and integer position_ids")
OTHER_CACHE = Fallback("the cache is not a plain DynamicCache", "Leave the cache and cache_implementation unset")


class Path(enum.Enum):
    DECODE_GRAPH = enum.auto()
    PREFILL_GRAPH = enum.auto()
    CHUNKED_PREFILL = enum.auto()
    LAYERS = enum.auto()


class ForwardBatch(NamedTuple):
    """One forward's inputs, once its cache, sequence boundaries and positions are settled."""

    hidden: Tensor  # [B, T, H]
    positions: Tensor  # [B, T] or [3, B, T], where B may be 1
    cache: Cache | None = None
    past: int | Tensor = 0  # the tokens in the cache
    sequences: SequenceInfo | None = None  # None if each row of the new tokens is one whole sequence
    padding: Tensor | None = None  # the 2-D mask of the cached and the new tokens, if it has zeros
    ready_mask: Tensor | None = None  # the attention layers' mask, if the caller made it


class Choice(NamedTuple):
    path: Path
    fallback: Fallback | None  # why it is not a graph, or not that of the fused kernels
    runner: GraphRunner | None = None  # for the two graphs


def choose_path(backbone: TextBackbone, batch: ForwardBatch) -> Choice:
    """The fastest path that is exact for this forward. The cheap tests come first, as a training step pays for them."""
    if batch.cache is None:
        return Choice(Path.LAYERS, Fallback("the call has no cache"))
    fallback = mode_fallback(batch.hidden.device) or _input_fallback(backbone, batch)
    if fallback is None and batch.past:
        fallback = _decode_input_fallback(batch)
        if fallback is None:
            return choose_decode(backbone, batch.cache, autocast_dtype(batch.hidden.device))
    elif fallback is None:
        fallback = _prefill_input_fallback(backbone, batch)
        if fallback is None and (choice := choose_prefill(backbone)).runner is not None:
            return choice
        fallback = fallback or choice.fallback
    return Choice(Path.CHUNKED_PREFILL if _may_chunk(backbone, batch) else Path.LAYERS, fallback)


def choose_decode(backbone: TextBackbone, cache: Cache | None, autocast: torch.dtype | None) -> Choice:
    """The part of the choice that depends on the model and on the cache, if there is one yet."""
    runner, layers = runner_of(backbone), CacheLayers.of(cache)
    if runner.support.decode:
        return Choice(Path.LAYERS, runner.support.decode)
    if layers is not None and layers.first_keys.dtype != (autocast or backbone.norm.weight.dtype):
        fallback = Fallback("the cache was filled in another dtype", "Use the same autocast for prefill and decode")
        return Choice(Path.LAYERS, fallback)
    return Choice(Path.DECODE_GRAPH, runner.support.fused, runner)


def choose_prefill(backbone: TextBackbone) -> Choice:
    """The part of the choice that depends on the model."""
    runner = runner_of(backbone)
    fallback = runner.support.prefill
    reasons = (host_wait(block, prefill.MAX_TOKENS) for block in runner.support.moe_blocks)
    if reason := next(filter(None, reasons), None):
        fallback = fallback or Fallback(reason)
    return Choice(Path.LAYERS, fallback) if fallback else Choice(Path.PREFILL_GRAPH, None, runner)


def mode_fallback(device: torch.device) -> Fallback | None:
    """What rules a graph out for any call that is now being made on `device`."""
    if observer := call_observer(modes=True, device=device):
        return Fallback(f"the call runs under {observer}")
    if device.type not in support.DEVICES:
        return support.NO_GPU
    return Fallback("gradients are on", "Decode under torch.no_grad()") if torch.is_grad_enabled() else None


def cache_fallback(cache: Cache | None) -> Fallback | None:
    if CacheLayers.of(cache) is not None:
        return None
    if any(getattr(layer, "record_past", False) for layer in getattr(cache, "layers", ())):
        return Fallback("the cache records tokens so that drafts can be rolled back")
    return OTHER_CACHE


def sees_shapes(backbone: TextBackbone) -> bool:
    """Whether a hook or wrapper in the layers may count on getting the whole batch, as [B, T, ...]."""
    return any(interception(layer, _SHAPE_BLIND_HOOKS, depth=2) for layer in backbone.layers)


def chunk_tokens(rows: int) -> int:
    """The tokens a row in one chunk of a chunked prefill."""
    return max(PREFILL_CHUNK_TOKENS // rows, _SHORTEST_CHUNK)


def _input_fallback(backbone: TextBackbone, batch: ForwardBatch) -> Fallback | None:
    if fallback := cache_fallback(batch.cache):
        return fallback
    if collected_outputs():
        return INNER_OUTPUTS
    if batch.ready_mask is not None or batch.positions.is_floating_point():
        return UNUSUAL_INPUTS
    if batch.hidden.dtype != backbone.norm.weight.dtype:
        return Fallback("the embeddings and the norms differ in dtype", "Convert the whole model to one dtype")
    if batch.positions.shape[-2] not in (1, len(batch.hidden)):
        return Fallback("position_ids and the input differ in rows")  # the layers refuse it
    return None


def _decode_input_fallback(batch: ForwardBatch) -> Fallback | None:
    layers = CacheLayers.of(batch.cache)
    if batch.hidden.shape[1] > 1 or batch.sequences is not None:
        return Fallback("the call adds several tokens a row, or padding, to a filled cache")
    if layers is not None and len(layers.first_keys) != len(batch.hidden):
        return Fallback("the cache and the input differ in rows")  # the layers refuse it
    return None


def _prefill_input_fallback(backbone: TextBackbone, batch: ForwardBatch) -> Fallback | None:
    rows, device = len(batch.hidden), batch.hidden.device
    tokens = prefill.real_token_count(batch.hidden, batch.sequences)
    if not 0 < tokens <= prefill.max_tokens(backbone) or (rows > 1 and rows > prefill.max_rows(backbone.config)):
        return Fallback("the prompts are too long or too many for a graph")
    if device != backbone.norm.weight.device:
        return Fallback("the model is split over several devices")
    dtype = autocast_dtype(device) or batch.hidden.dtype
    if rows > 1 and device.type == "cuda" and not has_flash(device, dtype, backbone.config.head_dim):
        return Fallback("a batch of prompts needs FlashAttention, which takes 16-bit inputs on SM80 or later")
    return None


def _may_chunk(backbone: TextBackbone, batch: ForwardBatch) -> bool:
    rows, width, _ = batch.hidden.shape
    if width <= chunk_tokens(rows) or torch.is_grad_enabled() or attention_implementation(backbone.config) != "sdpa":
        return False
    if batch.sequences is not None or batch.padding is not None or batch.ready_mask is not None:
        return False
    return not (collected_outputs() or cache_fallback(batch.cache) or sees_shapes(backbone))
