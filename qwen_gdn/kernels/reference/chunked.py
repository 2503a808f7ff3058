"""The gated delta rule as matmuls over chunks, which autograd differentiates.

Within a chunk, rows are tokens and * broadcasts a per-token vector along its row:

    D_ij = exp(g_{j+1} + ... + g_i) for i >= j, else 0        c_i = exp(g_0 + ... + g_i)        e_j = D_{last, j}
    T = inverse(I + strict_lower(beta * D * K K^T)) diag(beta)
    U = T (V - c * (K S))        O = c * (Q S) + (D * Q K^T) U        S' = c_last S + K^T (e * U)

Each exponent of D is summed from its own terms. As a difference of two running sums it would be NaN for g = -inf, and
its gradient would cancel to noise under strong decay.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_gdn.kernels.reference.maths import run_rule
from qwen_gdn.kernels.spec import RuleArgs

CHUNK = 64

# Smaller decays count as zero. They are far below rounding, and would make subnormals, which are slow on a CPU.
_LEAST_EXPONENT = {torch.float32: -60.0, torch.float64: -600.0}


def chunk_rule(args: RuleArgs) -> tuple[Tensor, Tensor | None]:
    """Returns o, and the final state or None."""
    return run_rule(_dense, _padded, args)


def _padded(length: int) -> int:
    """Whole chunks; for less than one, a power of two, so that short sequences do little idle work."""
    return -(-length // CHUNK) * CHUNK if length > CHUNK else 1 << max(length - 1, 0).bit_length()


def _decay(exponent: Tensor) -> Tensor:
    least = _LEAST_EXPONENT[exponent.dtype]
    return exponent.clamp(min=least).exp().masked_fill(exponent < least, 0)


def _dense(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None, final: bool
) -> tuple[Tensor, Tensor | None]:
    B, length, Hk, _ = k.shape
    group = v.shape[2] // Hk
    size = min(max(length, 1), CHUNK)
    chunks = max(-(-length // size), 1)

    def chunked(x: Tensor, members: int) -> Tensor:
        """[B, T, Hk members, width] as [chunks, B, Hk, members, size, width]."""
        x = F.pad(x, (0, 0, 0, 0, 0, chunks * size - length))
        return x.reshape(B, chunks, size, Hk, members, x.shape[3]).permute(1, 0, 3, 4, 2, 5).contiguous()

    q, k, v = chunked(q, 1), chunked(k, 1), chunked(v, group)
    g, beta = chunked(g[..., None], group), chunked(beta[..., None], group)
    identity = torch.eye(size, dtype=v.dtype, device=v.device)
    D = _decay(g.expand(*g.shape[:-1], size).tril(-1).cumsum(-2)).tril()
    c, e = _decay(g.cumsum(-2)), D[..., -1:, :].mT
    # The solver reads only the strict lower triangle.
    T = torch.linalg.solve_triangular(beta * D * (k @ k.mT), identity, upper=False, unitriangular=True) * beta.mT
    P = D * (q @ k.mT)

    S = None if state is None else state.unflatten(1, (Hk, group))
    outputs = []
    for chunk in zip(*(x.unbind() for x in (q, k, v, T, P, c, e)), strict=True):
        q_n, k_n, v_n, T_n, P_n, c_n, e_n = chunk
        U = T_n @ (v_n if S is None else v_n - c_n * (k_n @ S))
        outputs.append(P_n @ U if S is None else P_n @ U + c_n * (q_n @ S))
        if final or len(outputs) < chunks:
            written = k_n.mT @ (e_n * U)
            S = written if S is None else torch.addcmul(written, c_n[..., -1:, :], S)
    o = torch.stack([output.flatten(1, 2).transpose(1, 2) for output in outputs], 1).flatten(1, 2)
    return o[:, :length], S.flatten(1, 2) if final and S is not None else None
