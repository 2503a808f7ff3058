"""The extra keywords of flash-linear-attention and FlashQLA. Each one works, has no effect on results, or raises."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_gdn.kernels.ops.checks import check

# These choose how those libraries schedule their work, and never change a result.
_HINTS = (
    "auto_cp",
    "chunk_indices",
    "chunk_size",
    "disable_recompute",
    "enable_fwd_cp_cache",
    "force_intra_cp",
    "max_num_seqs",
    "use_graph",
)
_SUPPORTED = (
    "A_log",
    "allow_neg_eigval",
    "dt_bias",
    "transpose_state_layout",
    "use_beta_sigmoid_in_kernel",
    "use_gate_in_kernel",
)
_REFUSED = {
    "cp_context": "Run each whole sequence on one device, or pass its state on through initial_state.",
    "gk": "The decay is one number for each token and head: pass it as g.",
    "gv": "The decay is one number for each token and head: pass it as g.",
    "head_first": "Pass the tensors as [B, T, H, ...]; a transposed view will do.",
    "return_intermediate_states": "Call once for each segment, with output_final_state=True.",
}


def check_names(op: str, keywords: dict[str, Any]) -> None:
    """Raises on a keyword that neither library has, and on one that is not supported here."""
    for name, value in keywords.items():
        if name in _REFUSED:
            if value is not None and value is not False:
                raise ValueError(f"{op} does not support {name}. {_REFUSED[name]}")
        elif name not in _HINTS and name not in _SUPPORTED:
            raise TypeError(f"{op}() got an unexpected keyword argument {name!r}")


def check_gates(g: Tensor, keywords: dict[str, Any]) -> None:
    """Raises unless the keywords for raw gates fit each other."""
    A_log, dt_bias = keywords.get("A_log"), keywords.get("dt_bias")
    if keywords.get("use_gate_in_kernel"):
        if A_log is None:
            raise ValueError("use_gate_in_kernel=True needs A_log, of shape [Hv].")
        check("A_log", A_log, "[Hv]", g.shape[2:], g.device)
        if dt_bias is not None:
            check("dt_bias", dt_bias, "[Hv]", g.shape[2:], g.device)
    elif A_log is not None or dt_bias is not None:
        raise ValueError("A_log and dt_bias apply only with use_gate_in_kernel=True. Set it, or leave them out.")
    if keywords.get("allow_neg_eigval") and not keywords.get("use_beta_sigmoid_in_kernel"):
        raise ValueError("allow_neg_eigval applies only with use_beta_sigmoid_in_kernel=True. Set it, or double beta.")


def apply_gates(g: Tensor, beta: Tensor, keywords: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The log decay and beta, from raw values if the keywords say that they are raw."""
    if keywords.get("use_gate_in_kernel"):
        g = g.to(torch.promote_types(g.dtype, torch.float32))
        if keywords.get("dt_bias") is not None:
            g = g + keywords["dt_bias"]
        g = -keywords["A_log"].to(g.dtype).exp() * F.softplus(g)
    if keywords.get("use_beta_sigmoid_in_kernel"):
        beta = beta.to(torch.promote_types(beta.dtype, torch.float32)).sigmoid()
        if keywords.get("allow_neg_eigval"):
            beta = 2 * beta
    return g, beta
