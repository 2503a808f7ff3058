"""The groups of processes that share sequences, and the checks of their size and of their batch."""

import dataclasses
import math
import os
import weakref

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedConfig

from qwen_gdn.batch.metadata import SequenceInfo
from qwen_gdn.batch.shard import TokenShard, all_gather

# Embeddings may differ by a vision tower's rounding or by NEFTune's noise. Those of unrelated tokens differ by 1.4.
_EMBEDDING_DIFFERENCE = 0.7
# By the default group, so that a process that starts another one gets new groups. Then by size.
_groups: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[int, dist.ProcessGroup]]" = weakref.WeakKeyDictionary()


def group_sizes(config: PreTrainedConfig, processes: int = 0) -> list[int]:
    """The sizes that divide the model's heads, and the number of processes if that is given."""
    text = config.get_text_config()
    largest = math.gcd(text.linear_num_key_heads, text.num_attention_heads, processes)
    return [size for size in range(1, largest + 1) if largest % size == 0]


def check_group_size(config: PreTrainedConfig, size: int, processes: int) -> None:
    """Refuse a size that does not divide the heads and the processes. It needs neither weights nor a process group."""
    if type(size) is not int or size < 1:
        raise ValueError(f"The context-parallel size is {size!r}, but must be a positive integer.")
    if size not in group_sizes(config, processes):
        text = config.get_text_config()
        here, anywhere = (", ".join(map(str, group_sizes(config, count))) for count in (processes, 0))
        raise ValueError(
            f"The context-parallel size, {size}, must divide the number of processes ({processes}), the Gated DeltaNet "
            f"key heads ({text.linear_num_key_heads}) and the attention heads ({text.num_attention_heads}). Sizes that "
            f"work in this launch: {here}. With `accelerate launch --num_processes` set to a multiple of the size, the "
            f"model takes: {anywhere}."
        )


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def world_size() -> int:
    """The number of processes, also before their group has started."""
    return dist.get_world_size() if _is_distributed() else int(os.environ.get("WORLD_SIZE", 1))


@dataclasses.dataclass
class ContextParallel:
    """A model's setting, which its backbone and its loss share. It holds no process group, so it can be copied."""

    size: int
    in_evaluation: bool  # whether a group also gets one batch while the model is in evaluation mode
    shared_last_forward: bool = False

    @property
    def group(self) -> "dist.ProcessGroup":
        """This process and its neighbors in rank. All processes must ask for it together the first time."""
        if not _is_distributed() or dist.group.WORLD is None:
            raise ValueError(
                "Context parallelism needs a process group. Create an Accelerator, or call "
                "torch.distributed.init_process_group, before the first forward."
            )
        groups = _groups.setdefault(dist.group.WORLD, {})
        if self.size not in groups:
            groups[self.size] = dist.new_subgroups(self.size)[0]
        return groups[self.size]

    def begin_forward(self, training: bool, has_cache: bool) -> bool:
        """Whether the group shares this forward. One with a cache, as in `generate`, runs whole on each process."""
        if has_cache and training and torch.is_grad_enabled():
            raise ValueError("Context parallelism cannot train with a cache. Pass none, and use_cache=False.")
        self.shared_last_forward = not has_cache and (training or self.in_evaluation)
        return self.shared_last_forward

    @torch.compiler.disable
    def shard(self, input_ids: Tensor | None, hidden: Tensor, sequences: SequenceInfo | None) -> TokenShard | None:
        """This rank's part of the batch, once the group has agreed on the batch. None if it is all padding."""
        group, (rows, width, _) = self.group, hidden.shape
        lengths = (width,) * rows if sequences is None else sequences.lengths
        layout = torch.tensor([rows, width, hash(lengths)], device=hidden.device)
        layouts = all_gather(layout, group)
        if not (layouts == layout).all() or not _have_same_tokens(input_ids, hidden, group):
            first = dist.get_rank() - group.rank()
            raise ValueError(
                f"Processes {first} to {first + self.size - 1} share each sequence, but were given different batches. "
                f"Divide the data by rank // {self.size}. With a Trainer, call enable_context_parallel on the trainer "
                f"and not on its model, and make the collator deterministic."
            )
        if sequences is None:
            return TokenShard(group, rows, width)
        return TokenShard(group, 1, sum(lengths), sequences.real) if sequences.longest else None


def _have_same_tokens(input_ids: Tensor | None, hidden: Tensor, group: "dist.ProcessGroup") -> bool:
    """Every rank gets the same answer."""
    if input_ids is not None:
        ids = all_gather(input_ids.to(hidden.device), group)
        return bool((ids == ids[0]).all())
    features = all_gather(hidden.detach()[..., :8].float(), group).flatten(1)
    return not ((features - features[0]).norm(dim=1) > _EMBEDDING_DIFFERENCE * features[0].norm()).any()
