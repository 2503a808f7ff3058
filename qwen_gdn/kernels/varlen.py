"""Index tables for packed sequences, in plain PyTorch. The kernels of this package need none of them.

Examples are for `cu_seqlens = [0, 3, 3, 8]` and a size of 2. A table whose length depends on the boundaries has to read
them on the host; pass their host copy as `cu_seqlens_cpu` to keep that from stalling the GPU.

The last few results of each helper are cached, for the same tensor objects, until one of them is edited in place.
"""

import collections
import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_gdn.compat.torch import version_of

__all__ = [
    "get_max_num_splits",
    "prepare_chunk_indices",
    "prepare_chunk_offsets",
    "prepare_cu_seqlens_from_lens",
    "prepare_cu_seqlens_from_mask",
    "prepare_lens",
    "prepare_lens_from_mask",
    "prepare_position_ids",
    "prepare_sequence_ids",
    "prepare_split_cu_seqlens",
    "prepare_token_indices",
]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_CACHE_SIZE = 4


def _identity(value: object) -> tuple[object, object]:
    return (id(value), version_of(value)) if isinstance(value, Tensor) else (type(value), value)


def _memoized(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    # An entry holds its arguments, so that no other tensor can take their ids.
    entries: collections.deque[tuple[object, _Result, object, object]] = collections.deque(maxlen=_CACHE_SIZE)

    @functools.wraps(function)
    def memoized(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        values = (*args, *kwargs.values())
        if torch.compiler.is_compiling() or _edits_go_unseen(values):
            return function(*args, **kwargs)
        key = (tuple(kwargs), tuple(map(_identity, values)))
        for known, result, pristine, _ in tuple(entries):
            if known == key and _identity(result) == pristine:
                return result
        with torch.inference_mode(False):
            result = function(*args, **kwargs)
        entries.appendleft((key, result, _identity(result), values))
        return result

    return memoized


def _edits_go_unseen(values: tuple[object, ...]) -> bool:
    """An inference tensor has no version, and a captured graph is replayed on whatever its inputs then hold."""
    return any(
        value.is_inference() or (value.is_cuda and torch.cuda.is_current_stream_capturing())
        for value in values
        if isinstance(value, Tensor)
    )


def _check(name: str, tensor: Tensor, rank: int) -> None:
    if not isinstance(tensor, Tensor) or tensor.ndim != rank:
        found = f"has shape {list(tensor.shape)}" if isinstance(tensor, Tensor) else f"is a {type(tensor).__name__}"
        raise ValueError(f"{name} {found}, but must be a {rank}-D tensor.")
    if rank == 1 and tensor.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} has dtype {tensor.dtype}, but must be cast to torch.int32 or torch.int64.")


def _host_lens(cu_seqlens: Tensor, cu_seqlens_cpu: Tensor | None) -> Tensor:
    _check("cu_seqlens", cu_seqlens, 1)
    if cu_seqlens_cpu is not None:
        _check("cu_seqlens_cpu", cu_seqlens_cpu, 1)
        if cu_seqlens_cpu.shape != cu_seqlens.shape:
            raise ValueError(f"cu_seqlens_cpu has {len(cu_seqlens_cpu)} entries, but must copy all {len(cu_seqlens)}.")
    bounds = (cu_seqlens if cu_seqlens_cpu is None else cu_seqlens_cpu).cpu()
    lens = bounds.diff().long()
    if len(bounds) == 0 or bounds[0] != 0 or (lens < 0).any():
        raise ValueError(f"cu_seqlens is {bounds}, but must start at 0 and never decrease.")
    return lens


def _count_chunks(lens: Tensor, name: str, size: int) -> Tensor:
    """How many chunks of `size` tokens each sequence has."""
    if size < 1:
        raise ValueError(f"{name} is {size}, but must be positive.")
    return (lens + (size - 1)) // size


def _enumerate(counts: Tensor) -> tuple[Tensor, Tensor]:
    """For counts [2, 0, 1]: each item's owner, [0, 0, 2], and its place there, [0, 1, 0]."""
    owners = torch.repeat_interleave(counts)
    return owners, torch.arange(len(owners), device=counts.device) - (counts.cumsum(0) - counts)[owners]


def _send(table: Tensor, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return table.to(dtype or like.dtype).to(like.device, non_blocking=True)


@_memoized
def prepare_lens(cu_seqlens: Tensor) -> Tensor:
    """The length of each sequence: [3, 0, 5]."""
    _check("cu_seqlens", cu_seqlens, 1)
    return cu_seqlens.diff()


@_memoized
def prepare_lens_from_mask(mask: Tensor) -> Tensor:
    """The number of true entries in each row of a [B, T] mask, wherever they are, as int32."""
    _check("mask", mask, 2)
    return mask.bool().sum(1, dtype=torch.int32)


@_memoized
def prepare_cu_seqlens_from_lens(lens: Tensor, dtype: torch.dtype = torch.int32) -> Tensor:
    """Zero, then the running sum of `lens`."""
    _check("lens", lens, 1)
    return F.pad(lens.cumsum(0, dtype=dtype), (1, 0))


@_memoized
def prepare_cu_seqlens_from_mask(mask: Tensor, dtype: torch.dtype = torch.int32) -> Tensor:
    """The boundaries of the packed batch that the true entries of a [B, T] mask make."""
    return prepare_cu_seqlens_from_lens(prepare_lens_from_mask(mask), dtype)


@_memoized
def prepare_position_ids(cu_seqlens: Tensor, cu_seqlens_cpu: Tensor | None = None) -> Tensor:
    """Each token's place in its sequence, in the dtype of `cu_seqlens`: [0, 1, 2, 0, 1, 2, 3, 4]."""
    return _send(_enumerate(_host_lens(cu_seqlens, cu_seqlens_cpu))[1], cu_seqlens)


@_memoized
def prepare_sequence_ids(cu_seqlens: Tensor, cu_seqlens_cpu: Tensor | None = None) -> Tensor:
    """Each token's sequence, as int64. Empty sequences get no number: [0, 0, 0, 1, 1, 1, 1, 1]."""
    lens = _host_lens(cu_seqlens, cu_seqlens_cpu)
    return _send(torch.repeat_interleave(lens[lens > 0]), cu_seqlens, torch.int64)


@_memoized
def prepare_token_indices(cu_seqlens: Tensor, cu_seqlens_cpu: Tensor | None = None) -> Tensor:
    """[T, 2] rows of (sequence id, position), in the dtype of `cu_seqlens`. Empty sequences get no number."""
    lens = _host_lens(cu_seqlens, cu_seqlens_cpu)
    return _send(torch.stack(_enumerate(lens[lens > 0]), 1), cu_seqlens)


@_memoized
def prepare_chunk_indices(cu_seqlens: Tensor, chunk_size: int, cu_seqlens_cpu: Tensor | None = None) -> Tensor:
    """Rows of (sequence, chunk within it), in the dtype of `cu_seqlens`.

    Here empty sequences keep their number: (0, 0), (0, 1), (2, 0), (2, 1), (2, 2).
    """
    counts = _count_chunks(_host_lens(cu_seqlens, cu_seqlens_cpu), "chunk_size", chunk_size)
    return _send(torch.stack(_enumerate(counts), 1), cu_seqlens)


@_memoized
def prepare_chunk_offsets(cu_seqlens: Tensor, chunk_size: int) -> Tensor:
    """Zero, then the running count of chunks, as int64: [0, 2, 2, 5]."""
    return F.pad(_count_chunks(prepare_lens(cu_seqlens).long(), "chunk_size", chunk_size).cumsum(0), (1, 0))


@_memoized
def get_max_num_splits(cu_seqlens: Tensor, chunk_size: int, cu_seqlens_cpu: Tensor | None = None) -> int:
    """The most chunks that one sequence has: 3."""
    return max(_count_chunks(_host_lens(cu_seqlens, cu_seqlens_cpu), "chunk_size", chunk_size).tolist(), default=0)


@_memoized
def prepare_split_cu_seqlens(
    batch_size: int | None = None,
    seq_len: int | None = None,
    split_size: int | None = None,
    cu_seqlens: Tensor | None = None,
    dtype: torch.dtype = torch.int32,
    device: torch.device | str = "cpu",
) -> Tensor:
    """Boundaries with a split every `split_size` tokens of each sequence. Empty ones vanish: [0, 2, 3, 5, 7, 8].

    The sequences are those of `cu_seqlens` if it is given, and otherwise `batch_size` rows of `seq_len` tokens.
    """
    if split_size is None:
        raise TypeError("prepare_split_cu_seqlens() needs split_size.")
    if cu_seqlens is not None:
        lens = _host_lens(cu_seqlens, None)
    elif batch_size is not None and seq_len is not None:
        lens = torch.full((batch_size,), seq_len, device="cpu")
    else:
        raise TypeError("prepare_split_cu_seqlens() needs cu_seqlens, or both batch_size and seq_len.")
    owners, places = _enumerate(_count_chunks(lens, "split_size", split_size))
    starts = (lens.cumsum(0) - lens)[owners] + places * split_size
    return torch.cat([starts, lens.sum()[None]]).to(device, dtype)
