"""The gated delta rule, in its chunked and its token-by-token form."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.autograd.crossover import faster_backend
from qwen_gdn.kernels.autograd.recurrent import recurrent_rule
from qwen_gdn.kernels.autograd.rule import chunk_rule
from qwen_gdn.kernels.autograd.warm_up import compile_kernels
from qwen_gdn.kernels.ops import fla_keywords
from qwen_gdn.kernels.ops.checks import check, check_float, checked_scale, checked_sequences
from qwen_gdn.kernels.spec import Op, OpSignature, RuleArgs, needs_gradient


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    state_v_first: bool = False,
    backend: str | None = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule over whole sequences, with gradients for q, k, v, g, beta and the initial state.

        S <- exp(g) S;   u = beta (v - S^T k);   S <- S + k u^T;   o = scale S^T q

    Args:
        q, k: [B, T, Hk, K]. Keys must not be longer than 1, unless `use_qk_l2norm_in_kernel` is set.
        v: [B, T, Hv, V]. Value head h reads key head h // (Hv // Hk). If the dtypes of q, k and v differ, all three
            are promoted to their common dtype.
        g: [B, T, Hv], the log of the decay, from -inf to 0, in any float dtype.
        beta: [B, T, Hv], from 0 to 2, in any float dtype.
        scale: K ** -0.5 if None.
        initial_state: [N, Hv, K, V] in any float dtype; zeros if None. N is B, or the number of packed sequences.
        output_final_state: whether to return the state after each sequence.
        use_qk_l2norm_in_kernel: first multiply q and k by rsqrt(sum(x^2) + 1e-6).
        cu_seqlens: [N + 1], int32 or int64: the boundaries of the sequences packed in one row (B = 1). Tokens before
            the first boundary and from the last one on are padding, with zero outputs and gradients.
            Sequences may be empty. Values on the host are checked; a kernel backend never reads back those on a GPU.
        cu_seqlens_cpu: a host copy of `cu_seqlens`, to have it checked.
        state_v_first: both states are [N, Hv, V, K].
        backend: the backend to use, which raises if it cannot run the call. None chooses the fastest.
        **keywords: those of flash-linear-attention and FlashQLA. `use_gate_in_kernel` (with `A_log` and `dt_bias`),
            `use_beta_sigmoid_in_kernel`, `allow_neg_eigval` and `transpose_state_layout` work. Hints about scheduling
            are accepted. Any other raises.

    Returns:
        o, with the shape and dtype of v, and the final state in fp32 (fp64 for fp64 inputs) or None.
    """
    return _run(
        "chunk_gated_delta_rule", chunk_rule, q, k, v, g, beta, scale, initial_state, output_final_state,
        use_qk_l2norm_in_kernel, cu_seqlens, cu_seqlens_cpu, state_v_first, backend, keywords,
    )  # fmt: skip


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    state_v_first: bool = False,
    backend: str | None = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule one token at a time, which is the faster form for a few tokens.

    The arguments and results are those of `chunk_gated_delta_rule`; `initial_state` is not changed.
    For inference only: a backward pass through it raises.
    """
    return _run(
        "fused_recurrent_gated_delta_rule", recurrent_rule, q, k, v, g, beta, scale, initial_state, output_final_state,
        use_qk_l2norm_in_kernel, cu_seqlens, cu_seqlens_cpu, state_v_first, backend, keywords,
    )  # fmt: skip


def _run(
    op: Op,
    rule: Callable[[str, RuleArgs, bool], tuple[Tensor, Tensor | None]],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None,
    initial_state: Tensor | None,
    final: bool,
    l2norm: bool,
    cu_seqlens: Tensor | None,
    cu_seqlens_cpu: Tensor | None,
    state_v_first: bool,
    backend: str | None,
    keywords: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    if keywords:
        fla_keywords.check_names(op, keywords)
        state_v_first = state_v_first or keywords.get("transpose_state_layout", False)
    check_float("q", q, "[B, T, Hk, K]", 4)
    check_float("v", v, "[B, T, Hv, V]", 4)
    device, output_dtype = q.device, v.dtype
    B, T, Hk, K = q.shape
    Hv, V = v.shape[2:]
    K, V = operator.index(K), operator.index(V)  # constants under torch.compile, as the backend depends on them
    check("k", k, "[B, T, Hk, K] like q", (B, T, Hk, K), device)
    check("v", v, "[B, T, Hv, V]", (B, T, Hv, V), device)
    if Hk == 0 or Hv == 0 or K == 0 or V == 0:
        raise ValueError(f"q has {Hk} heads of size {K} and v has {Hv} of size {V}, but all four must be positive.")
    if Hv % Hk != 0:
        raise ValueError(f"v has {Hv} heads, but must have a multiple of the {Hk} heads of q and k.")
    check("g", g, "[B, T, Hv]", (B, T, Hv), device)
    check("beta", beta, "[B, T, Hv]", (B, T, Hv), device)
    cu_seqlens, N = checked_sequences(cu_seqlens, q, cu_seqlens_cpu)
    if initial_state is not None and state_v_first:
        check("initial_state", initial_state, "[N, Hv, V, K] for N sequences", (N, Hv, V, K), device)
        initial_state = initial_state.mT
    elif initial_state is not None:
        check("initial_state", initial_state, "[N, Hv, K, V] for N sequences", (N, Hv, K, V), device)
    scale = checked_scale(scale, K)
    if keywords:
        fla_keywords.check_gates(g, keywords)
        g, beta = fla_keywords.apply_gates(g, beta, keywords)
    promoted = q.dtype != output_dtype or k.dtype != output_dtype
    if promoted:
        dtype = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    args = RuleArgs(q, k, v, g, beta, initial_state, cu_seqlens, scale, bool(l2norm), bool(final))
    training = needs_gradient((q, k, v, g, beta, initial_state))
    if backend is None and rule is chunk_rule:
        compile_kernels(OpSignature(op, device, v.dtype, K, V), args, training)
    chosen = dispatch.choose(backend, op, device, v.dtype, K, V, training)
    if backend is None and chosen == "tilelang":
        chosen = faster_backend(args, N, training)
    o, state = rule(chosen, args, training)
    if state is not None and state_v_first:
        state = state.mT.contiguous()
    return o.to(output_dtype) if promoted else o, state
