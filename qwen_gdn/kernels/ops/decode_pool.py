"""One decode step for a server's pool of states."""

import operator

from torch import Tensor

from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.autograd.recurrent import decode_pool
from qwen_gdn.kernels.ops.checks import INTEGERS, check, check_lead, checked_scale


def gdn_decode_pool(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    state_indices: Tensor,
    output: Tensor | None = None,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = True,
    *,
    backend: str | None = None,
) -> Tensor:
    """Advances T sequences by one token each, updating their slots of `state` in place. For inference only.

        g = -exp(A_log) softplus(a + dt_bias);   beta = sigmoid(b);   then one step of the gated delta rule

    Args:
        mixed_qkv: [T, 2 Hk K + Hv V]: all q heads, all k heads, then all v heads, already convolved.
        a, b: [T, Hv], in any float dtype.
        A_log, dt_bias: [Hv], in any float dtype.
        state: [slots, Hv, V, K], value axis first, in any float dtype. Slots are dense, and may be any distance apart.
        state_indices: [T], int32 or int64: each row's slot. A row whose slot is outside the pool gives zeros and
            writes nothing. Two rows must not name the same slot of the pool.
        output: a contiguous [T, Hv, V] in the dtype of `mixed_qkv`, to fill; allocated if None.
        scale: K ** -0.5 if None.
        use_qk_l2norm_in_kernel: first multiply q and k by rsqrt(sum(x^2) + 1e-6).
        backend: the name of a back end, which then runs or raises; None chooses one.

    Returns:
        `output`. No gated norm is applied.
    """
    check_lead("mixed_qkv", mixed_qkv, "[T, 2 Hk K + Hv V]", 2)
    check_lead("state", state, "[slots, Hv, V, K]", 4)
    device, dtype = mixed_qkv.device, mixed_qkv.dtype
    T, width = mixed_qkv.shape
    slots, Hv, V, K = state.shape
    K, V = operator.index(K), operator.index(V)  # constants under torch.compile, as the back end depends on them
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
    check("state_indices", state_indices, "[T]", (T,), device, INTEGERS)
    if output is None:
        output = mixed_qkv.new_empty((T, Hv, V))
    else:
        check("output", output, "[T, Hv, V]", (T, Hv, V), device, (dtype,))
        if not output.is_contiguous():
            raise ValueError(f"output has strides {list(output.stride())}, but must be contiguous, or None.")
    scale = checked_scale(scale, K)
    backend = dispatch.choose(backend, "gdn_decode_pool", device, dtype, K, V)
    l2norm = bool(use_qk_l2norm_in_kernel)
    return decode_pool(backend, mixed_qkv, a, b, A_log, dt_bias, state, state_indices, output, scale, l2norm)
