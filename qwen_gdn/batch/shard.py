"""One rank's part of a batch under context parallelism, and the all-to-all that trades its tokens for heads.

The batch's N real tokens form one row, which is padded to P n tokens. Of P ranks, rank r holds tokens r n to (r + 1) n.

    to_heads:   [1, n, features] -> [B, T, features / P]    all tokens of this rank's heads
    to_tokens:  [B, T, features / P] -> [1, n, features]    all heads of this rank's tokens

Each backward pass is the exact adjoint. So the ranks' gradients add up to P times that of one process, just as if each
had run the whole batch, and the mean that DDP, FSDP2 and ZeRO take is right.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import FunctionCtx


class _AllToAll(torch.autograd.Function):
    """Sends `parts[r]` to rank r, and returns what each rank sent here. It is its own adjoint."""

    @staticmethod
    def forward(ctx: FunctionCtx, parts: Tensor, group: "dist.ProcessGroup") -> Tensor:
        vars(ctx)["group"], parts = group, parts.contiguous()
        received = torch.empty_like(parts)
        dist.all_to_all_single(received, parts, group=group)
        return received

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(grad, vars(ctx)["group"]), None


@torch.compiler.disable
def _all_to_all(parts: Tensor, group: "dist.ProcessGroup") -> Tensor:
    return _AllToAll.apply(parts, group)


def all_gather(own: Tensor, group: "dist.ProcessGroup") -> Tensor:
    """Every rank's tensor, as [P, ...]. A rank's gradient is the sum of those that all ranks have for its tensor."""
    return _all_to_all(own.expand(group.size(), *own.shape), group)


class TokenShard(NamedTuple):
    """The tokens of a batch that this rank holds."""

    group: "dist.ProcessGroup"
    rows: int  # with `width`, the shape in which attention and the mixer take the real tokens
    width: int
    real: Tensor | None = None  # their places in the flattened batch; None if there is no padding

    @property
    def length(self) -> int:
        """The tokens on each rank."""
        return -(-self.rows * self.width // self.group.size())

    def take(self, batch: Tensor, fill: int = 0) -> Tensor:
        """A copy of this rank's tokens: [B, T, ...] to [1, n, ...]. Those beyond the batch's end are `fill`."""
        flat, start = batch.flatten(0, 1), self.group.rank() * self.length
        part = slice(start, start + self.length)
        return _pad(flat[part] if self.real is None else flat.index_select(0, self.real[part]), self.length, fill)[None]

    def gather(self, own: Tensor) -> Tensor:
        """The real tokens of all ranks: [1, n, ...] to [rows, width, ...]."""
        return self._joined(all_gather(own.squeeze(0), self.group))

    def to_heads(self, own: Tensor, sections: Sequence[int] | None = None) -> Tensor:
        """Each of the `sections` of the features, such as q, k and v, is divided among the ranks by itself."""
        features = own.squeeze(0).flatten(1)
        parts = [features] if sections is None else features.split(list(sections), 1)
        by_rank = torch.cat([part.unflatten(1, (self.group.size(), -1)).transpose(0, 1) for part in parts], 2)
        return self._joined(_all_to_all(by_rank, self.group)).unflatten(2, (-1, *own.shape[3:]))

    def to_tokens(self, heads: Tensor) -> Tensor:
        size, flat = self.group.size(), heads.flatten(0, 1)
        if len(flat) < size * self.length:
            flat = _pad(flat, size * self.length)
        return _all_to_all(flat.unflatten(0, (size, -1)), self.group).transpose(0, 1).flatten(1, 2)[None]

    def own_heads(self, parameter: Tensor, sections: Sequence[int] | None = None) -> Tensor:
        """The part of a parameter's first axis that belongs to the features which `to_heads` returns."""
        parts = [parameter] if sections is None else parameter.split(list(sections))
        return torch.cat([part.chunk(self.group.size())[self.group.rank()] for part in parts])

    def _joined(self, by_rank: Tensor) -> Tensor:
        flat, count = by_rank.flatten(0, 1), self.rows * self.width
        return (flat if len(flat) == count else flat[:count]).unflatten(0, (self.rows, self.width))


def _pad(tokens: Tensor, length: int, fill: int = 0) -> Tensor:
    return F.pad(tokens, (0, 0) * (tokens.ndim - 1) + (0, length - len(tokens)), value=fill)
