"""The forward of the zero-centered RMS norm."""

from typing import Any

from torch import Tensor

from qwen_gdn import kernels
from qwen_gdn.compat.hooks import is_bare
from qwen_gdn.compat.mixin import Mixin


class RMSNorm(Mixin):
    """x * rsqrt(mean(x^2) + eps) * (1 + weight)."""

    def forward(self, x: Tensor) -> Tensor:
        return kernels.norm(x, self.weight, eps=self.eps, zero_centered=True)


def is_fusable_norm(norm: Any) -> bool:
    """Whether a fused step may read the weight of `norm` in place of calling it."""
    return type(norm).forward is RMSNorm.forward and is_bare(norm)
