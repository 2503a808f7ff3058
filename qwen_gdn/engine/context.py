"""What the engine's prefill and decode steps share."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from qwen_gdn.engine.budget import Capacity
from qwen_gdn.engine.storage import Storage
from qwen_gdn.generation.cuda_graph import CapturedGraph, GraphMemory
from qwen_gdn.layers.mtp import MTPHead
from qwen_gdn.layers.types import TextBackbone


class StepContext(NamedTuple):
    backbone: TextBackbone
    storage: Storage
    capacity: Capacity
    autocast: torch.dtype | None
    memory: GraphMemory
    head: MTPHead | None  # the MTP head, if it drafts

    @property
    def device(self) -> torch.device:
        """That of the first stage."""
        return self.storage.stages[0].device

    def new_graph(self, device: torch.device) -> CapturedGraph:
        return CapturedGraph(device, self.memory, self.autocast)

    def embed(self, tokens: Tensor) -> Tensor:
        """The embeddings [1, T, H] of `tokens` [T]. Accelerate moves the tokens for an offloaded embedding."""
        embedding = self.backbone.embed_tokens
        return embedding((tokens if embedding.weight.is_meta else tokens.to(embedding.weight.device))[None])


class StepOutput(NamedTuple):
    """For each row that samples a token: its last hidden state, its slot, and the position of that state."""

    hidden: Tensor
    slots: Tensor
    positions: Tensor


# Runs the head and the sampler, and returns each row's token and log-probability.
Sample = Callable[[StepOutput], Tensor]
