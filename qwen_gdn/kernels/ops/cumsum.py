"""Running sums that restart at every chunk."""

from torch import Tensor

from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.autograd.sums import chunk_cumsum
from qwen_gdn.kernels.ops.checks import check_count, check_float, checked_sequences


def chunk_local_cumsum(
    g: Tensor,
    chunk_size: int = 64,
    cu_seqlens: Tensor | None = None,
    reverse: bool = False,
    *,
    backend: str | None = None,
) -> Tensor:
    """Inclusive sums along T that restart every `chunk_size` tokens, counted from each sequence's start.

    Args:
        g: [B, T, H].
        chunk_size: any positive int.
        cu_seqlens: [N + 1], int32 or int64: the boundaries of the sequences packed in one row (B = 1). Tokens before
            the first boundary and from the last one on are padding, with zero outputs and gradients.
        reverse: sum from each token to the end of its chunk instead.
        backend: the backend to use, which raises if it cannot run the call. None chooses the fastest.

    Returns:
        The sums, accumulated in fp32 (fp64 for fp64), with the shape and dtype of g. Differentiable.
    """
    check_float("g", g, "[B, T, H]", 3)
    check_count("chunk_size", chunk_size)
    cu_seqlens, _ = checked_sequences(cu_seqlens, g)
    backend = dispatch.choose(backend, "chunk_local_cumsum", g.device, g.dtype)
    return chunk_cumsum(backend, g, cu_seqlens, chunk_size, bool(reverse))
