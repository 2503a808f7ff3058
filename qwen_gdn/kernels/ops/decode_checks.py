"""The argument checks that the two decode ops share."""

import operator

from torch import Tensor

from qwen_gdn.kernels.ops.checks import check, check_float


def checked_heads(
    mixed_qkv: Tensor, a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor, state: Tensor, output: Tensor | None
) -> tuple[int, int]:
    """K and V, once the rows, their gates, the pool and the output agree."""
    check_float("mixed_qkv", mixed_qkv, "[T, 2 Hk K + Hv V]", 2)
    check_float("state", state, "[slots, Hv, V, K]", 4)
    device, dtype = mixed_qkv.device, mixed_qkv.dtype
    T, width = mixed_qkv.shape
    slots, Hv, V, K = state.shape
    K, V = operator.index(K), operator.index(V)  # constants under torch.compile, as the backend depends on them
    check("state", state, "[slots, Hv, V, K]", (slots, Hv, V, K), device)
    if Hv == 0 or K == 0 or V == 0:
        raise ValueError(f"state has shape {list(state.shape)}, but Hv, V and K must be positive.")
    strides = state.stride()
    dense = (K == 1 or strides[3] == 1) and (V == 1 or strides[2] == K) and (Hv == 1 or strides[1] == V * K)
    if slots > 0 and (not dense or (slots > 1 and strides[0] < Hv * V * K)):
        raise ValueError(
            f"state has strides {list(strides)}, but each slot must be a dense [Hv, V, K] block of its own. "
            "Allocate the pool in that layout: it is updated in place."
        )
    Hk = (width - Hv * V) // (2 * K)
    if Hk < 1 or width != 2 * Hk * K + Hv * V:
        raise ValueError(
            f"mixed_qkv has {width} columns, but must have 2 Hk K + Hv V, which for this [slots, Hv, V, K] state is "
            f"a positive multiple of {2 * K} plus {Hv * V}."
        )
    if Hv % Hk != 0:
        raise ValueError(f"state has {Hv} heads, but must have a multiple of the {Hk} key heads in mixed_qkv.")
    check("a", a, "[T, Hv]", (T, Hv), device)
    check("b", b, "[T, Hv]", (T, Hv), device)
    check("A_log", A_log, "[Hv]", (Hv,), device)
    check("dt_bias", dt_bias, "[Hv]", (Hv,), device)
    if output is not None:
        check("output", output, "[T, Hv, V]", (T, Hv, V), device, (dtype,))
        if not output.is_contiguous():
            raise ValueError(f"output has strides {list(output.stride())}, but must be contiguous, or None.")
    return K, V
