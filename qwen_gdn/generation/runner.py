"""A model's graphs and their buffers, and the reasons why some graphs cannot serve it."""

import weakref
from typing import cast

import torch
from torch import Tensor, nn
from transformers import Cache

from qwen_gdn import env
from qwen_gdn.batch.metadata import SequenceInfo
from qwen_gdn.cache.pool import CacheBinding, CacheLayers, Pool, Stores
from qwen_gdn.cache.protocol import LayerCache
from qwen_gdn.compat.transformers import attention_implementation
from qwen_gdn.generation.bucket import DecodeBucket, StageGraph, Step
from qwen_gdn.generation.cuda_graph import CapturedGraph, GraphMemory, autocast_dtype, persistent_buffers, serialized
from qwen_gdn.generation.decode_modules import ModuleStep, PoolCache
from qwen_gdn.generation.decode_persistent import fused_step
from qwen_gdn.generation.guards import Snapshot
from qwen_gdn.generation.prefill import PrefillGraphs, prefill_capacity, prefill_rows
from qwen_gdn.generation.stages import Stage
from qwen_gdn.generation.support import find_support
from qwen_gdn.kernels.descriptors import PAGE_TOKENS, RowMetadata
from qwen_gdn.layers.mtp import KEPT_HEAD
from qwen_gdn.layers.types import TextBackbone

_SPARE_BYTES = 2**30  # of free pools, kept for the next call of their size
_STEP_ROOM = 128  # the further tokens that a new pool holds, for a caller who steps by hand
_ATTRIBUTE = "_graph_runner"
TRAINING_ATTRIBUTE = "_training_graphs"


class GraphRunner:
    """Valid for as long as `fits` says so."""

    def __init__(self, backbone: TextBackbone) -> None:
        self._settings = _settings(backbone)
        self.snapshot = Snapshot(_graphed_modules(backbone))
        with persistent_buffers():
            self.support = find_support(backbone, self.snapshot)
        self.memory = GraphMemory()
        self.buckets: list[DecodeBucket] = []  # the most recently used last
        self.prefills: dict[torch.dtype | None, PrefillGraphs] = {}  # by autocast dtype
        self._bindings: weakref.WeakKeyDictionary[Cache, tuple[DecodeBucket, CacheBinding]] = (
            weakref.WeakKeyDictionary()
        )

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # a copied or pickled model leaves its graphs behind

    def fits(self, backbone: TextBackbone) -> bool:
        return self._settings == _settings(backbone) and self.snapshot.holds(_graphed_modules(backbone))

    def prefill(
        self, backbone: TextBackbone, hidden: Tensor, positions: Tensor, sequences: SequenceInfo | None, cache: Cache,
        last_only: bool = False,
    ) -> Tensor:  # fmt: skip
        """The last hidden states of the prompts `hidden` [B, T, H]. Fills the empty cache.

        With `last_only`, which is for one unpadded prompt, the result is that of its last token.
        """
        rows, autocast = prefill_rows(len(hidden)), autocast_dtype(hidden.device)
        tokens = prefill_capacity(backbone, hidden, sequences)
        with serialized(hidden.device):
            if (graphs := self.prefills.get(autocast)) is None or graphs.max_rows < rows or graphs.capacity < tokens:
                rows, tokens = (max(rows, graphs.max_rows), max(tokens, graphs.capacity)) if graphs else (rows, tokens)
                graphs = None
                self.prefills.pop(autocast, None)  # frees the smaller buffers first
                with persistent_buffers():
                    self.prefills[autocast] = PrefillGraphs(backbone, rows, self.memory, autocast, tokens)
            layers = cast(CacheLayers, CacheLayers.of(cache))
            return self.prefills[autocast].run(backbone, hidden, positions, sequences, layers, last_only)

    def decode(
        self, backbone: TextBackbone, hidden: Tensor, positions: Tensor, padding: Tensor | None, cache: Cache
    ) -> Tensor:
        """The last hidden states of one more token a row, `hidden` [B, 1, H], at `positions` [..., B, 1]."""
        layers = cast(CacheLayers, CacheLayers.of(cache))
        with serialized(self.support.stages[0].device):
            bucket, binding = self.bind(backbone, cache, layers, _STEP_ROOM, autocast_dtype(hidden.device))
            bucket.start(binding, positions[..., 0], padding)
            bucket.inputs[: binding.rows] = hidden[:, 0]
            try:
                bucket.step()
            except BaseException:
                bucket.finish(binding, layers)
                raise
            binding.publish(layers, binding.length + 1)
            return bucket.outputs[: binding.rows, None].clone()

    def bind(
        self, backbone: TextBackbone, cache: Cache, layers: CacheLayers, room: int, autocast: torch.dtype | None
    ) -> tuple[DecodeBucket, CacheBinding]:
        """The bucket that holds `cache`, with room for one more token; a new one has `room` more.

        Call it inside `serialized`.
        """
        bound = self._bindings.pop(cache, None)
        if bound is None or bound[0].key[2] != autocast or not bound[1].holds(layers) or _is_full(*bound):
            bound = None
            key = _round_rows(len(layers.first_keys)), _round_capacity(layers.length + room), autocast
            bucket = self._free_bucket(backbone, key)
            with persistent_buffers():
                bound = bucket, CacheBinding(bucket.pools, layers)
        self._bindings[cache] = bound
        return bound

    def _free_bucket(self, backbone: TextBackbone, key: tuple[int, int, torch.dtype | None]) -> DecodeBucket:
        spare = [bucket for bucket in self.buckets if bucket.free]
        found = next((bucket for bucket in reversed(spare) if bucket.key == key), None)  # it has the last call's graphs
        if found is not None:
            spare.remove(found)
            self.buckets.remove(found)
        while sum(bucket.nbytes for bucket in spare) > _SPARE_BYTES:
            self.buckets.remove(spare.pop(0))
        with persistent_buffers():
            self.buckets.append(found or self._new_bucket(backbone, *key))
        return self.buckets[-1]

    def _new_bucket(
        self, backbone: TextBackbone, rows: int, capacity: int, autocast: torch.dtype | None
    ) -> DecodeBucket:
        config, dtype, stages = backbone.config, backbone.norm.weight.dtype, []
        for stage in self.support.stages:
            like = torch.empty(0, dtype=autocast or dtype, device=stage.device)
            pool = Pool(config, stage.layers, rows, capacity, like)
            residual, output = (like.new_zeros((rows, config.hidden_size), dtype=x) for x in (torch.float32, dtype))
            cache = PoolCache(config.layer_types, stage.layers, pool)
            step = self.new_step(backbone, stage, pool.stores, cache, pool.metadata, residual, output)
            stages.append(StageGraph(pool, residual, step, CapturedGraph(stage.device, self.memory, autocast)))
        return DecodeBucket((rows, capacity, autocast), stages, output)

    def new_step(
        self,
        backbone: TextBackbone,
        stage: Stage,
        stores: Stores,
        cache: LayerCache,
        rows: RowMetadata,
        residual: Tensor,
        output: Tensor,
    ) -> Step:
        """The fused step over `stores` if it can serve, and otherwise the modules' step over `cache`, their view."""
        if (weights := self.support.weights) is None:
            return ModuleStep(backbone, stage, cache, stores.kv.dtype, rows, residual, output)
        layers = [weights.layers[index] for index in stage.layers]
        return fused_step(backbone, layers, weights.norm if stage.is_last else None, stores, rows, residual, output)


def _is_full(bucket: DecodeBucket, binding: CacheBinding) -> bool:
    return binding.length == bucket.capacity


def _graphed_modules(backbone: TextBackbone) -> list[nn.Module]:
    return [backbone.layers, backbone.norm, backbone.rotary_emb]


def _settings(backbone: TextBackbone) -> tuple[object, ...]:
    config = backbone.config
    return env.read(env.BACKEND), env.read(env.GRAPHS), attention_implementation(config), config.num_hidden_layers


def _round_rows(rows: int) -> int:
    """Powers of two up to 32, then multiples of 16."""
    return 1 << (rows - 1).bit_length() if rows <= 32 else -(-rows // 16) * 16


def _round_capacity(tokens: int) -> int:
    """Whole pages: powers of two, and for long caches the three steps between them."""
    step = 1 << max((tokens - 1).bit_length() - (0 if tokens <= 2048 else 3), 0)
    return max(-(-tokens // step) * step, PAGE_TOKENS)


def runner_of(backbone: TextBackbone) -> GraphRunner:
    """The runner for the model as it is now."""
    runner = vars(backbone).get(_ATTRIBUTE)
    if runner is None or not runner.fits(backbone):
        runner = vars(backbone)[_ATTRIBUTE] = GraphRunner(backbone)
    return runner


def release_memory(model: nn.Module) -> None:
    """Free the graphs, buffers and MTP head that `model` keeps between calls. The next call builds what it needs.

    A cache that the caller holds stays valid. `torch.cuda.empty_cache()` then hands the memory back to the driver.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"release_memory takes a loaded model, not a {type(model).__name__}.")
    for module in model.modules():
        vars(module).pop(_ATTRIBUTE, None)
        vars(module).pop(TRAINING_ATTRIBUTE, None)
        vars(module).pop(KEPT_HEAD, None)
