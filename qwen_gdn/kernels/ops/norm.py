"""RMS norm and layer norm, alone or followed by a broadcast add."""

import torch
from torch import Tensor

from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.autograd.norm import normalize
from qwen_gdn.kernels.ops.checks import check, check_eps, check_float

_ADDENDS = "[1], [D], [B, D], [B, S, D] or [B, F, 1, D] with F dividing S; any size but F may also be 1"


def norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    norm_type: str = "rms",
    eps: float = 1e-6,
    zero_centered: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Normalizes the last axis, with gradients for x, the weight and the bias.

        "rms":    x rsqrt(mean(x^2) + eps) weight
        "layer":  (x - mean(x)) rsqrt(var(x) + eps) weight + bias

    Args:
        x: [..., D].
        weight, bias: [D], in any float dtype. "rms" has no bias and ignores one. "layer" takes both or neither.
        norm_type: "rms" or "layer".
        eps: added under the square root.
        zero_centered: multiply by 1 + weight, as the norms of Qwen3.5 do.
        backend: the backend to use, which raises if it cannot run the call. None chooses the fastest.

    Returns:
        The result, computed in fp32 (fp64 for fp64) and rounded once, with the shape and dtype of x.
    """
    check_float("x", x, "[..., D]", None)
    return _run(x, None, weight, bias, norm_type, eps, zero_centered, backend)


def norm_add(
    x: Tensor,
    y: Tensor | float | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    norm_type: str = "rms",
    eps: float = 1e-6,
    zero_centered: bool = False,
    backend: str | None = None,
) -> Tensor:
    """`norm(x) + y`, rounded once to the dtype of x. The add comes after the norm, and y is never expanded in memory.

    Args:
        x: [B, S, D].
        y: None for no add, a number, or a tensor in any float dtype, which also gets a gradient:
            [1] for every element; [D] for every row; [B, D] for each batch entry (two axes never mean positions);
            [B, S, D] for each row; [B, F, 1, D] for each of F frames, where position s takes frame s // (S // F).
            B, S and D may each be 1.

    The other arguments are those of `norm`.
    """
    check_float("x", x, "[B, S, D]", 3)
    if isinstance(y, (int, float)):
        y = x.new_full((1,), y, dtype=torch.promote_types(x.dtype, torch.float32))
    return _run(x, None if y is None else _as_frames(y, x), weight, bias, norm_type, eps, zero_centered, backend)


def _as_frames(y: Tensor, x: Tensor) -> Tensor:
    """Every form of y as one view, [B or 1, F, D or 1]: a row for each frame."""
    check_float("y", y, _ADDENDS, None)
    check("y", y, _ADDENDS, y.shape, x.device)
    B, S, D = x.shape
    frames = None
    if y.ndim == 1:
        frames = y[None, None]
    elif y.ndim == 2:
        frames = y[:, None]
    elif y.ndim == 3 and (y.shape[1] == 1 or y.shape[1] == S):
        frames = y
    elif y.ndim == 4 and y.shape[2] == 1 and y.shape[1] > 0 and S % y.shape[1] == 0:
        frames = y.squeeze(2)
    if frames is None or frames.shape[0] not in (1, B) or frames.shape[2] not in (1, D):
        raise ValueError(f"y has shape {list(y.shape)}, but for x of shape {list(x.shape)} must be {_ADDENDS}.")
    return frames


def _run(
    x: Tensor,
    y: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    norm_type: str,
    eps: float,
    zero_centered: bool,
    backend: str | None,
) -> Tensor:
    device, D = x.device, x.shape[-1]
    if D == 0:
        raise ValueError(f"x has shape {list(x.shape)}, but its last axis must not be empty.")
    if norm_type not in ("rms", "layer"):
        raise ValueError(f"norm_type is {norm_type!r}, but must be 'rms' or 'layer'.")
    layer = norm_type == "layer"
    if weight is not None:
        check("weight", weight, "[D]", (D,), device)
    if bias is not None:
        check("bias", bias, "[D]", (D,), device)
    if layer and (weight is None) != (bias is None):
        given, missing = ("bias", "weight") if weight is None else ("weight", "bias")
        raise ValueError(f"{given} is given without {missing}, but norm_type='layer' takes both or neither.")
    check_eps(eps)
    backend = dispatch.choose(backend, "norm", device, x.dtype)
    return normalize(backend, x, y, weight, bias if layer else None, layer, float(eps), bool(zero_centered))
