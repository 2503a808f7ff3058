"""The sum over each group of heads."""

from torch import Tensor

from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.autograd.sums import group_reduce
from qwen_gdn.kernels.ops.checks import check_count, check_float


def group_reduce_vector(buffer: Tensor, Hg: int, *, backend: str | None = None) -> Tensor:
    """Sums each run of H // Hg consecutive heads.

    Args:
        buffer: [B, T, H, D].
        Hg: the number of groups, which must divide H.
        backend: the backend to use, which raises if it cannot run the call. None chooses the fastest.

    Returns:
        [B, T, Hg, D], summed in fp32 (fp64 for fp64) and rounded once to the dtype of `buffer`. Differentiable.
    """
    check_float("buffer", buffer, "[B, T, H, D]", 4)
    check_count("Hg", Hg)
    if buffer.shape[2] == 0 or buffer.shape[2] % Hg != 0:
        raise ValueError(f"buffer has {buffer.shape[2]} heads, but must have a positive multiple of Hg, here {Hg}.")
    return group_reduce(dispatch.choose(backend, "group_reduce_vector", buffer.device, buffer.dtype), buffer, Hg)
