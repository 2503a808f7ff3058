"""The forward of the zero-centered RMS norm, and which norms a fused kernel may stand in for."""

from torch import Tensor, nn

from qwen_gdn import kernels
from qwen_gdn.compat.hooks import Kind, defining_module, interception, is_bare
from qwen_gdn.compat.mixin import Mixin

GATES = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}  # the mixer's name for each of upstream's
# These hooks only bring the weight, which is there while the layer around the norm runs.
_BRINGS_WEIGHT: tuple[Kind, ...] = ("placement", "offload", "fsdp", "deepspeed")


class RMSNorm(Mixin):
    """x * rsqrt(mean(x^2) + eps) * (1 + weight)."""

    def forward(self, x: Tensor) -> Tensor:
        return kernels.norm(x, self.weight, eps=self.eps, zero_centered=True)


def is_fusable_norm(norm: nn.Module) -> bool:
    """Whether a fused step may read the weight of `norm` in place of calling it."""
    return type(norm).forward is RMSNorm.forward and is_bare(norm)


def gated_norm_interception(norm: nn.Module) -> str | None:
    """Why the mixer has to call the gated norm of a Gated DeltaNet layer in place of computing it, or None."""
    kind = type(norm)
    if "Gated" not in kind.__name__ or not defining_module(kind.forward).startswith("transformers.models."):
        return f"a gated norm is a {kind.__module__}.{kind.__name__}, or its forward is replaced"
    if norm.activation not in GATES:
        return f"a gated norm's activation is {norm.activation!r}"
    return interception(norm, _BRINGS_WEIGHT)
