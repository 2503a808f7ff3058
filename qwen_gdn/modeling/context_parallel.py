"""Turns context parallelism on for a model, or for a Trainer and its model."""

from typing import TYPE_CHECKING

from torch import nn

from qwen_gdn.distributed.context_parallel import ContextParallel, check_group_size, world_size
from qwen_gdn.distributed.trainer import check_trainer, share_batches
from qwen_gdn.modeling.backbone import Backbone
from qwen_gdn.modeling.loss import FusedLoss

if TYPE_CHECKING:
    from transformers import Trainer


def enable_context_parallel(target: "nn.Module | Trainer", size: int) -> None:
    """Share each sequence, and so its activations, among groups of `size` consecutive ranks. 1 turns it off.

    The processes of a group pass the same whole batch, and each gets the outputs and the loss of one process. Their
    gradients must be averaged, as DDP, FSDP2 and ZeRO do.

    Args:
        target: a model of ours, a patched one or a wrapper of either; or a Trainer that has such a model. A Trainer
            then gives each group one training batch, and still evaluates a different batch on each process.
        size: it must divide the number of processes, the Gated DeltaNet key heads and the attention heads.
    """
    if isinstance(target, nn.Module):
        _enable(target, size, in_evaluation=True)
        return
    from transformers import Trainer  # slow to import, and a plain loop does without it

    if not isinstance(target, Trainer) or target.model is None:
        raise TypeError(f"enable_context_parallel takes a loaded model or a Trainer, not a {type(target).__name__}.")
    if size != 1:
        check_trainer(target)
    _enable(target.model, size, in_evaluation=False)
    share_batches(target, size)


def _enable(model: nn.Module, size: int, in_evaluation: bool) -> None:
    modules = list(model.modules())
    backbones = [module for module in modules if isinstance(module, Backbone)]
    if not backbones:
        raise ValueError(
            f"{type(model).__name__} has no Qwen3.5 or Qwen3-Next model that runs on qwen_gdn. Load one with "
            f"QwenGDNForCausalLM, or call qwen_gdn.patch(model) first."
        )
    for backbone in backbones:
        check_group_size(backbone.config, size, world_size())
    if size > 1 and any((getattr(module, "tp_size", None) or 1) > 1 for module in modules):
        raise ValueError("Context parallelism cannot be combined with tensor or expert parallelism. Shard with FSDP2.")
    setting = ContextParallel(size, in_evaluation) if size > 1 else None
    for module in modules:
        if isinstance(module, (Backbone, FusedLoss)):
            module.context_parallel = setting
