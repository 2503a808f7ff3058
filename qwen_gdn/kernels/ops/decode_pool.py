"""One decode step for a server's pool of states."""

from torch import Tensor

from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.autograd.recurrent import decode
from qwen_gdn.kernels.ops.checks import INTEGERS, check, checked_scale
from qwen_gdn.kernels.ops.decode_checks import checked_heads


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
        backend: the backend to use, which raises if it cannot run the call. None chooses the fastest.

    Returns:
        `output`. No gated norm is applied.
    """
    K, V = checked_heads(mixed_qkv, a, b, A_log, dt_bias, state, output)
    device, dtype, T = mixed_qkv.device, mixed_qkv.dtype, mixed_qkv.shape[0]
    check("state_indices", state_indices, "[T]", (T,), device, INTEGERS)
    if output is None:
        output = mixed_qkv.new_empty((T, state.shape[1], V))
    scale = checked_scale(scale, K)
    backend = dispatch.choose(backend, "gdn_decode_pool", device, dtype, K, V)
    inputs = (mixed_qkv, a, b, A_log, dt_bias, state, state_indices)
    return decode("decode_pool", backend, inputs, output, scale, bool(use_qk_l2norm_in_kernel))
