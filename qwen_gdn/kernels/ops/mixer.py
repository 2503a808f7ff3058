"""The whole Gated DeltaNet layer between its projections."""

import operator

from torch import Tensor

from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.autograd.crossover import faster_backend
from qwen_gdn.kernels.autograd.mixer import mixer
from qwen_gdn.kernels.autograd.warm_up import compile_kernels
from qwen_gdn.kernels.ops.checks import check, check_count, check_eps, check_float, checked_sequences
from qwen_gdn.kernels.spec import GATES, MixerArgs, OpSignature, needs_gradient


def gated_delta_mixer(
    x: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    *,
    eps: float = 1e-6,
    gate: str = "silu",
    beta_scale: float = 1.0,
    key_dim: int | None = None,
    cu_seqlens: Tensor | None = None,
    conv_state: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Convolution, L2 norm, gates, the gated delta rule and the gated norm, with gradients for every floating input.

        q, k, v = silu(causal_conv(x))        g = -exp(A_log) softplus(a + dt_bias)        beta = beta_scale sigmoid(b)
        o = gated_delta_rule(l2norm(q), l2norm(k), v, g, beta)        y = norm_weight o rsqrt(mean(o^2) + eps) gate(z)

    x, z, a and b may be slices of one wider tensor, and are then read in place. z has the dtype of x; every other
    tensor may have any float dtype. The states that are passed in are not changed.

    Args:
        x: [B, T, 2 Hk K + Hv V]: all q heads, all k heads, then all v heads, before the convolution.
        z: [B, T, Hv, V].
        a, b: [B, T, Hv].
        conv_weight: [channels, width]; the last column applies to the current token. Only a width of 4 has
            kernels. Any other runs on the reference backend.
        A_log, dt_bias: [Hv].
        norm_weight: [V], a plain weight that all heads share.
        eps: of the gated norm.
        gate: "silu" or "sigmoid".
        beta_scale: above 0 and at most 2.
        key_dim: K; V if None.
        cu_seqlens: [N + 1], int32 or int64: the boundaries of the sequences packed in one row (B = 1). Tokens before
            the first boundary and from the last one on are padding, with zero outputs and gradients.
            Sequences may be empty. Values on the host are checked; a kernel backend never reads back those on a GPU.
        conv_state: [N, channels, width], each sequence's last rows of x, newest last; zeros if None.
        initial_state: [N, Hv, K, V]; zeros if None.
        output_final_state: whether to return both states after each sequence.
        backend: the backend to use, which raises if it cannot run the call. None chooses the fastest.

    Returns:
        y, like z; the convolution state in the dtype of x, or None; the state in fp32 (fp64 for fp64 x), or None.
    """
    check_float("x", x, "[B, T, 2 Hk K + Hv V]", 3)
    check_float("z", z, "[B, T, Hv, V]", 4)
    device, dtype = x.device, x.dtype
    B, T, channels = x.shape
    Hv, V = z.shape[2:]
    check("z", z, "[B, T, Hv, V]", (B, T, Hv, V), device, (dtype,))
    if Hv == 0 or V == 0:
        raise ValueError(f"z has {Hv} heads of size {V}, but both must be positive.")
    if key_dim is not None:
        check_count("key_dim", key_dim)
    # Constants under torch.compile, as the backend depends on them.
    K, V = operator.index(V if key_dim is None else key_dim), operator.index(V)
    Hk = (channels - Hv * V) // (2 * K)
    if Hk < 1 or channels != 2 * Hk * K + Hv * V:
        raise ValueError(
            f"x has {channels} channels, but must have 2 Hk K + Hv V, here a positive multiple of {2 * K} "
            f"plus {Hv * V}. If K is not {K}, pass key_dim."
        )
    if Hv % Hk != 0:
        raise ValueError(f"z has {Hv} heads, but must have a multiple of the {Hk} key heads of size {K} in x.")
    check("a", a, "[B, T, Hv]", (B, T, Hv), device)
    check("b", b, "[B, T, Hv]", (B, T, Hv), device)
    check_float("conv_weight", conv_weight, "[channels, width]", 2)
    width = operator.index(conv_weight.shape[1])
    check("conv_weight", conv_weight, "[channels, width]", (channels, max(width, 1)), device)
    check("A_log", A_log, "[Hv]", (Hv,), device)
    check("dt_bias", dt_bias, "[Hv]", (Hv,), device)
    check("norm_weight", norm_weight, "[V]", (V,), device)
    check_eps(eps)
    if gate not in GATES:
        raise ValueError(f"gate is {gate!r}, but must be one of {', '.join(GATES)}.")
    if not isinstance(beta_scale, (int, float)) or not 0 < beta_scale <= 2:
        raise ValueError(f"beta_scale is {beta_scale!r}, but must be above 0 and at most 2, or the state diverges.")
    cu_seqlens, N = checked_sequences(cu_seqlens, x)
    if conv_state is not None:
        check("conv_state", conv_state, "[N, channels, width] for N sequences", (N, channels, width), device)
    if initial_state is not None:
        check("initial_state", initial_state, "[N, Hv, K, V] for N sequences", (N, Hv, K, V), device)
    tensors = (x, z, a, b, conv_weight, A_log, dt_bias, norm_weight, conv_state, initial_state, cu_seqlens)
    args = MixerArgs(*tensors, K, float(eps), gate, float(beta_scale), bool(output_final_state))
    training = needs_gradient(tensors)
    if backend is None:
        compile_kernels(OpSignature("gated_delta_mixer", device, dtype, K, V, width), args, training)
    chosen = dispatch.choose(backend, "gated_delta_mixer", device, dtype, K, V, training, width)
    if backend is None and chosen == "tilelang":
        chosen = faster_backend(args, N, training)
    return mixer(chosen, args, training)
