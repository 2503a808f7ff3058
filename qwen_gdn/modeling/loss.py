"""The loss of the classes with a head: upstream's forward, with the head and the cross-entropy fused."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

from qwen_gdn import kernels
from qwen_gdn.batch.shard import TokenShard, all_gather
from qwen_gdn.batch.transfer import fetch
from qwen_gdn.compat.hooks import Kind, is_bare
from qwen_gdn.compat.mixin import Mixin
from qwen_gdn.compat.modes import is_eager
from qwen_gdn.distributed.context_parallel import ContextParallel
from qwen_gdn.layers.quantized import Quantized, expand
from qwen_gdn.layers.weights import linear_weight
from qwen_gdn.modeling.lazy_logits import lazy_logits

_WEIGHT_HOOKS: tuple[Kind, ...] = ("fsdp", "deepspeed", "placement", "offload")


class FusedLoss(Mixin):
    """Gives each concrete class a forward with upstream's signature, which Trainer and `generate` inspect."""

    _return_logits: bool | None = None
    context_parallel: ContextParallel | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        stock = cls.__bases__[-1]
        if stock.__module__.startswith("transformers.models.") and "forward" not in vars(cls):
            cls.forward = _forward_of(cls, stock.forward)  # type: ignore[attr-defined]

    def set_return_logits(self, return_logits: bool | None) -> None:
        """What a forward with labels returns as `logits` in training mode. A call's `return_logits=` goes first.

        None, the default: logits that are computed if they are read. True: ordinary logits, from which the loss is
        computed as in the stock model. False: no logits.
        """
        self._return_logits = _checked(return_logits)

    @property
    def returns_logits(self) -> bool | None:
        """What `set_return_logits` last set."""
        return self._return_logits


def _checked(return_logits: Any) -> bool | None:
    if return_logits is not None and not isinstance(return_logits, bool):
        raise ValueError(f"return_logits is {return_logits!r}, but must be True, False or None.")
    return return_logits


def _forward_of(cls: Any, upstream: Callable) -> Callable:
    # Each `generate` asks for the signature several times. On the forward itself, wrappers would copy it with `self`.
    signed: Any = functools.update_wrapper(functools.partial(upstream), upstream, updated=())
    signed.__signature__ = inspect.signature(upstream)
    place = list(signed.__signature__.parameters).index("labels") - 1

    def forward(self: Any, *args: Any, return_logits: bool | None = None, **kwargs: Any) -> Any:
        labels = args[place] if len(args) > place else kwargs.get("labels")
        if labels is not None:
            if _checked(return_logits) is None:
                return_logits = self._return_logits if self.training else True
            fuses = is_eager() if return_logits is None else not return_logits
            if fuses and not loss_fallback(self):
                return upstream(_Fusing(self, labels, kwargs, return_logits is None), *args, **kwargs)
        return super(cls, self).forward(*args, **kwargs)

    return functools.update_wrapper(forward, signed, updated=())


def loss_fallback(model: FusedLoss) -> str | None:
    """Why `model` computes its logits and then the stock loss, in place of the fused loss, or None."""
    if model.loss_function is not ForCausalLMLoss:
        return "the model has a loss_function of its own"
    # These hooks only bring the weight, and the loss can run between them. A compiled forward cannot arrange that.
    head = linear_weight(model.lm_head, () if torch.compiler.is_compiling() else _WEIGHT_HOOKS)
    if isinstance(head, str):
        return f"lm_head has to be called, as {head}"
    return None if isinstance(model.lm_head, nn.Linear) else "lm_head has an adapter"


class _Fusing:
    """The model as upstream's forward sees it for one call: its head also computes the loss."""

    def __init__(self, model: Any, labels: Tensor, options: dict[str, Any], lazy: bool) -> None:
        self.whole, self.lazy = model, lazy
        self.ignore_index, self.count = options.get("ignore_index", -100), options.get("num_items_in_batch")
        shifted = options.get("shift_labels")
        self.targets = F.pad(labels[..., 1:], (0, 1), value=self.ignore_index) if shifted is None else shifted
        self.fetched = fetch(self.targets)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole, name)

    def lm_head(self, hidden: Tensor) -> Tensor | None:
        head = self.whole.lm_head
        if is_bare(head):
            self.loss, logits = self._loss_and_logits(hidden)
            return logits
        # The hooks of FSDP, ZeRO-3 and Accelerate bring the weight, so the loss replaces the forward between them.
        slot = "_old_forward" if "forward" in vars(head) else "forward"
        before = vars(head).get(slot)
        vars(head)[slot] = self._loss_and_logits
        try:
            self.loss, logits = head(hidden)
        finally:
            if before is None:
                del vars(head)[slot]
            else:
                vars(head)[slot] = before
        return logits

    def _loss_and_logits(self, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        head, count = self.whole.lm_head, self.count
        if self.targets.numel() != hidden.shape[0] * hidden.shape[1]:
            raise ValueError(
                f"The labels have shape {tuple(self.targets.shape)}, but there are logits for "
                f"{tuple(hidden.shape[:2])} tokens. Pass one label for each."
            )
        dtype = kernels.decoder.matmul_dtype(hidden)
        weight = expand(head.descriptor("weight"), dtype) if isinstance(head, Quantized) else head.weight
        targets, parallel = self.targets.reshape(hidden.shape[:2]).to(hidden.device), self.whole.context_parallel
        if parallel is not None and parallel.shared_last_forward:
            loss = self._shared_loss(hidden, weight, targets, TokenShard(parallel.group, *targets.shape))
        else:
            loss = kernels.fused_linear_cross_entropy(
                hidden,
                weight,
                targets,
                ignore_index=self.ignore_index,
                reduction="mean" if count is None else "sum",
                labels_cpu=self.fetched().reshape(hidden.shape[:2]) if self.fetched else None,
            )
        if count is not None:
            loss = loss / (count.to(loss.device) if isinstance(count, Tensor) else count)
        if not self.lazy:
            return loss, None
        is_freed = getattr(head, "_is_fsdp_managed_module", False) or hasattr(head.weight, "ds_id")  # FSDP, ZeRO-3
        return loss, lazy_logits(hidden, head.weight, dtype, head.weight.requires_grad or is_freed)

    def _shared_loss(self, hidden: Tensor, weight: Tensor, targets: Tensor, shard: TokenShard) -> Tensor:
        """The loss of the whole batch under context parallelism. Each rank runs the head on a part of the tokens."""
        ignored = self.ignore_index
        own = kernels.fused_linear_cross_entropy(
            shard.take(hidden), weight, shard.take(targets, ignored), ignore_index=ignored, reduction="sum"
        )
        total, count = all_gather(own, shard.group).sum(), (targets != ignored).sum()
        return torch.where(count > 0, total / count.clamp_min(1), math.nan) if self.count is None else total

    def loss_function(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.loss
