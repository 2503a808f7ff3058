"""Decode steps along trees of speculative drafts, on a server's pool of states."""

from torch import Tensor

from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.autograd.recurrent import decode
from qwen_gdn.kernels.ops.checks import INTEGERS, check, checked_scale
from qwen_gdn.kernels.ops.decode_checks import checked_heads


def gdn_decode_tree(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    state_indices: Tensor,
    parent_ids: Tensor,
    num_accepted_tokens: Tensor,
    cu_seqlens: Tensor,
    output: Tensor | None = None,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = True,
    *,
    backend: str | None = None,
) -> Tensor:
    """Runs the nodes of N draft trees, each one step of `gdn_decode_pool` from its parent's state. For inference only.

    Node j of sequence n is row `cu_seqlens[n] + j`. A sequence's nodes run in order, so parents must come first, and a
    child sees its parent's state as the pool holds it. Nodes from W on do not run.

    Args:
        mixed_qkv, a, b, A_log, dt_bias, state, scale, use_qk_l2norm_in_kernel, backend: as in `gdn_decode_pool`.
        state_indices: [N, W]: the slot to which each node writes its state. A slot outside the pool reads as zeros
            and is not written; the node's output is still computed. Two sequences must not share a slot of the pool.
        parent_ids: [N, W]: the column of each node's parent, clamped to [0, W - 1], so -1 means node 0. Column 0 is
            not read.
        num_accepted_tokens: [N]: node 0 starts from the slot in this column less one, clamped likewise.
        cu_seqlens: [N + 1]: where each sequence's rows start and end. It is never read on the host, and is clamped to
            the T rows. These four tensors are int32 or int64.
        output: a contiguous [T, Hv, V] in the dtype of `mixed_qkv`, of which only the rows of nodes that run are
            written; zeros if None.

    Returns:
        `output`. No gated norm is applied.
    """
    K, V = checked_heads(mixed_qkv, a, b, A_log, dt_bias, state, output)
    device, dtype = mixed_qkv.device, mixed_qkv.dtype
    if not isinstance(state_indices, Tensor):
        raise ValueError(f"state_indices is a {type(state_indices).__name__}, but must be a tensor of shape [N, W].")
    if state_indices.ndim != 2 or state_indices.shape[1] == 0:
        raise ValueError(f"state_indices has shape {list(state_indices.shape)}, but must be [N, W] with W above 0.")
    N, W = state_indices.shape
    check("state_indices", state_indices, "[N, W]", (N, W), device, INTEGERS)
    check("parent_ids", parent_ids, "[N, W]", (N, W), device, INTEGERS)
    check("num_accepted_tokens", num_accepted_tokens, "[N]", (N,), device, INTEGERS)
    check("cu_seqlens", cu_seqlens, "[N + 1]", (N + 1,), device, INTEGERS)
    if output is None:
        output = mixed_qkv.new_zeros((mixed_qkv.shape[0], state.shape[1], V))
    scale = checked_scale(scale, K)
    backend = dispatch.choose(backend, "gdn_decode_tree", device, dtype, K, V)
    inputs = (mixed_qkv, a, b, A_log, dt_bias, state, state_indices)
    tree = (parent_ids, num_accepted_tokens, cu_seqlens)
    return decode("decode_tree", backend, inputs, output, *tree, scale, bool(use_qk_l2norm_in_kernel))
