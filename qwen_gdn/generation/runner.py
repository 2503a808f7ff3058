"""A model's pools and graphs."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from qwen_gdn import env
from qwen_gdn.cache.pool import CacheBinding, Layers, Pool
from qwen_gdn.generation.cuda_graph import CapturedGraph, Scratch, in_turn, lasting
from qwen_gdn.generation.decode import FusedStep, fusion_obstacle
from qwen_gdn.generation.decode_modules import ModuleStep
from qwen_gdn.generation.guards import Snapshot, is_plain_inference
from qwen_gdn.generation.prefill import LONGEST, PrefillGraphs
from qwen_gdn.kernels.dispatch import explain
from qwen_gdn.kernels.spec import OpSignature
from qwen_gdn.layers.moe import never_waits

DEVICES = ("cuda",)
MOST_ROUTED_ROWS = 64  # the step reads each row's experts apart; grouped products read an expert once
_SPARE_BYTES = 2**30  # of free pools, kept for the next call of their size
_LEAST_CAPACITY = 256
_ATTRIBUTE = "_graph_engine"


class DecodeBucket:
    """A pool with its graphs."""

    def __init__(self, pool: Pool, step: FusedStep | ModuleStep, replay: CapturedGraph) -> None:
        self.pool, self._step, self._replay = pool, step, replay
        self.pickers: dict[Any, Any] = {}
        self._rehearsed = False

    def aim(self, loan: CacheBinding, positions: Tensor, padding: Tensor | None) -> None:
        """Sets the counters and masks for the token that follows the cache, at `positions` [..., rows]."""
        pool, rows = self.pool, loan.rows
        pool.length.fill_(loan.length)
        pool.positions[:, :rows] = positions
        pool.live[:rows] = True
        if rows < pool.rows:
            pool.live[rows:] = False
        pool.real.fill_(True)
        if padding is not None:
            pool.real[:rows, : padding.shape[1]] = padding

    def step(self, backbone: Any) -> None:
        def work() -> None:
            self._step.run(backbone, self.pool)
            self.pool.counters.add_(self.pool.live[:1])

        if not self._rehearsed:  # with no row live, since an interrupt while it compiles would leave half a step done
            live, inputs = self.pool.live.clone(), self.pool.inputs.clone()
            self.pool.live.zero_()
            self._replay.run(work)
            self.pool.live.copy_(live)
            self.pool.inputs.copy_(inputs)
            self._rehearsed = True
        self._replay.run(work)


class GraphRunner:
    """Valid for as long as `fits` says so. Its methods are called in a turn."""

    def __init__(self, backbone: Any) -> None:
        self.settings = _settings(backbone)
        self.snapshot = Snapshot(backbone.children())
        self.obstacle = self.snapshot.obstacle() or _obstacle(backbone)
        self.unfused = self.obstacle or fusion_obstacle(backbone, self.snapshot)
        if self.unfused and not self.obstacle and backbone.config._attn_implementation not in ("sdpa", "eager"):
            self.obstacle = f"{self.unfused}, and its attention is neither 'sdpa' nor 'eager'"
        self.routes = bool(self.snapshot.routers)  # its modules may wait for the device, which no graph can
        if self.unfused and not self.obstacle and self.routes:
            self.obstacle = f"{self.unfused}, and only the fused step routes tokens to experts"
        self.scratch = Scratch()
        self.slots: list[DecodeBucket] = []  # the latest last
        self.loans: weakref.WeakKeyDictionary[Any, tuple[DecodeBucket, CacheBinding]] = weakref.WeakKeyDictionary()
        self.prompts: PrefillGraphs | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copied or pickled model leaves its engine behind

    def fits(self, backbone: Any) -> bool:
        return self.settings == _settings(backbone) and self.snapshot.holds(backbone.children())

    def borrow(self, backbone: Any, cache: Any, layers: Layers, wanted: int) -> tuple[DecodeBucket, CacheBinding]:
        """The slot that holds `cache`, with room for one more token. A new one has room for `wanted` more."""
        slot, loan = self.loans.pop(cache, (None, None))
        if slot is None or loan is None or not loan.holds(layers) or loan.length == slot.pool.capacity:
            del slot, loan
            rows = len(layers.attention[0].keys)
            slot = self._free_slot(backbone, _round_rows(rows), _round_capacity(layers.length + wanted))
            with lasting():
                loan = CacheBinding(slot.pool, layers)
        self.loans[cache] = slot, loan
        return slot, loan

    def _free_slot(self, backbone: Any, rows: int, capacity: int) -> DecodeBucket:
        free = [slot for slot in self.slots if slot.pool.free]
        found = next((slot for slot in free if (slot.pool.rows, slot.pool.capacity) == (rows, capacity)), None)
        spare = [slot for slot in free if slot is not found]
        while sum(slot.pool.nbytes for slot in spare) > _SPARE_BYTES:
            self.slots.remove(spare.pop(0))
        del free
        if found is not None:
            self.slots.remove(found)
        else:
            like = backbone.norm.weight
            with lasting():
                pool = Pool(backbone.config, rows, capacity, like)
                step = ModuleStep() if self.unfused else FusedStep(backbone, pool)
            found = DecodeBucket(pool, step, CapturedGraph(like.device, self.scratch))
        self.slots.append(found)
        return found


def _settings(backbone: Any) -> tuple[Any, ...]:
    config = backbone.config
    return env.read(env.BACKEND), env.read(env.GRAPHS), config._attn_implementation, config.num_hidden_layers


def _obstacle(backbone: Any) -> str | None:
    config, weight = backbone.config, backbone.norm.weight
    if not env.flag(env.GRAPHS, True):
        return f"{env.GRAPHS} is 0"
    if weight.device.type not in DEVICES:
        return "it is not on an NVIDIA GPU"
    if "full_attention" not in config.layer_types[: config.num_hidden_layers]:
        return "it has no attention layer"
    if backbone.get_input_embeddings().weight.dtype != weight.dtype:
        return "its norms and its embedding differ in dtype"
    request = OpSignature(
        "gated_delta_mixer", weight.device, weight.dtype, config.linear_key_head_dim, config.linear_value_head_dim
    )
    if weight.is_cuda and explain(request).backend == "reference":
        return "its mixer runs on the reference backend"
    return None


def _round_rows(rows: int) -> int:
    return 1 << (rows - 1).bit_length() if rows <= 32 else -(-rows // 16) * 16


def _round_capacity(tokens: int) -> int:
    """Powers of two, and for long caches the three steps between them."""
    step = 1 << max((tokens - 1).bit_length() - (0 if tokens <= 2048 else 3), 0)
    return max(-(-tokens // step) * step, _LEAST_CAPACITY)


def runner_of(backbone: Any) -> GraphRunner:
    """The engine for the model as it is now."""
    engine = vars(backbone).get(_ATTRIBUTE)
    if engine is None or not engine.fits(backbone):
        engine = vars(backbone)[_ATTRIBUTE] = GraphRunner(backbone)
    return engine


def release_memory(model: nn.Module) -> None:
    """Free the graphs and buffers that `model` keeps between calls. The next call builds what it needs again.

    A cache that the caller holds stays valid. `torch.cuda.empty_cache()` then hands the memory back to the driver.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"release_memory takes a loaded model, not a {type(model).__name__}.")
    for module in model.modules():
        vars(module).pop(_ATTRIBUTE, None)


def may_graph(device: Any) -> bool:
    """Whether the call that is being made on `device` could take a graph, if its model has no obstacle."""
    return device.type in DEVICES and is_plain_inference(device)


def ready_engine(backbone: Any, device: Any, rows: int) -> GraphRunner | None:
    """The engine, if a graph may serve the call that is being made on `device`."""
    if not may_graph(device):
        return None
    engine = runner_of(backbone)
    return None if engine.obstacle or (engine.routes and rows > MOST_ROUTED_ROWS) else engine


def run_graphed(backbone: Any, hidden: Tensor, positions: Tensor, padding: Tensor | None, cache: Any) -> Tensor | None:
    """The last hidden states of real tokens `hidden` [B, T, H], or None if no graph serves them.

    `positions` is [B, T] or [3, B, T], and `padding` the 2-D mask of the cached and the new tokens, if it has zeros.
    """
    rows, width, _ = hidden.shape
    if (
        torch.compiler.is_compiling()
        or hidden.device.type not in DEVICES
        or (width > 1 and (rows > 1 or width > LONGEST))
    ):
        return None
    layers = Layers.of(cache)
    if layers is None or (width > 1) != (layers.length == 0) or positions.is_floating_point():
        return None
    like = backbone.norm.weight
    if (hidden.device, hidden.dtype) != (like.device, like.dtype) or positions.shape[-2] not in (1, rows):
        return None
    if width == 1 and len(layers.attention[0].keys) != rows:
        return None
    if not (engine := ready_engine(backbone, like.device, rows)):
        return None
    with in_turn(like.device):
        if width > 1:
            if not all(map(never_waits, engine.snapshot.mixtures)) or backbone.config._attn_implementation != "sdpa":
                return None
            if engine.prompts is None:
                with lasting():
                    engine.prompts = PrefillGraphs(backbone.config, like, engine.scratch)
            return engine.prompts.run(backbone, hidden, positions, layers)
        slot, loan = engine.borrow(backbone, cache, layers, wanted=_LEAST_CAPACITY // 2)
        slot.aim(loan, positions[..., 0], padding)
        slot.pool.inputs[:rows] = hidden[:, 0]
        slot.step(backbone)
        loan.publish(layers, loan.length + 1)
        return slot.pool.outputs[:rows, None].clone()
