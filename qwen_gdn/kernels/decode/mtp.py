"""The two ends of the MTP head: its normalized inputs side by side, and its logits for a part of the vocabulary."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qwen_gdn.kernels.decode.gemm import times_rows
from qwen_gdn.kernels.decode.pdl import enter, pdl_options
from qwen_gdn.kernels.decode.sampling import MOST_TOKENS
from qwen_gdn.kernels.decode.tiles import tiles_for
from qwen_gdn.kernels.triton.maths import within
from qwen_gdn.kernels.triton.runtime import cdiv, launch, padded


@triton.jit
def _store_normalized(out, x, weight, eps, ds, inside, D: tl.constexpr):
    x = x.to(tl.float32)
    x *= (1.0 + tl.load(weight + ds, mask=inside, other=0.0).to(tl.float32)) * tl.rsqrt(tl.sum(x * x) * (1.0 / D) + eps)
    tl.store(out + ds, x.to(out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["width", "depth"])
def _join(
    embeddings, ids, first, slots, later, embedding_weight, embedding_eps, hidden_weight, hidden_eps, out, width, depth,
    D: tl.constexpr, BD: tl.constexpr, RELEASE: tl.constexpr,
):  # fmt: skip
    enter(RELEASE)
    token, ds = tl.program_id(0), tl.arange(0, BD)
    inside, row = within(ds, D), token // width
    embeddings += (token if ids is None else tl.load(ids + row * MOST_TOKENS + depth)) * D
    if slots is not None:
        row = tl.load(slots + row)
    source = first + row * D
    if token % width > 0:
        source = later + (token - 1) * D
    embedding, hidden = (
        tl.load(embeddings + ds, mask=inside, other=0.0),
        tl.load(source + ds, mask=inside, other=0.0),
    )
    _store_normalized(out + token * (2 * D), embedding, embedding_weight, embedding_eps, ds, inside, D)
    _store_normalized(out + token * (2 * D) + D, hidden, hidden_weight, hidden_eps, ds, inside, D)


@triton.jit(do_not_specialize=["rows", "count"])
def _project_chosen(
    x, weight, chosen, out, rows, count, K: tl.constexpr, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
    BK: tl.constexpr, STAGES: tl.constexpr, RELEASE: tl.constexpr,
):  # fmt: skip
    enter(RELEASE)
    row_tiles = tl.cdiv(rows, BM)
    places, ms = tl.program_id(0) // row_tiles * BN + tl.arange(0, BN), tl.program_id(0) % row_tiles * BM
    ms += tl.arange(0, BM)
    ns = tl.load(chosen + places, mask=places < count, other=-1).to(tl.int64)
    result, _ = times_rows(
        x, weight, None, None, None, ns, ns >= 0, tl.minimum(ms, rows - 1), K, None, None, BK, STAGES, RELEASE
    )
    tl.store(out + ms[None, :] * N + ns[:, None], result.to(out.dtype.element_ty), (ms < rows) & (ns >= 0)[:, None])


class Embeddings(NamedTuple):
    """One for each token. With `ids` [rows, MOST_TOKENS] they are the whole table, and a row takes that at `depth`."""

    values: Tensor
    ids: Tensor | None = None
    depth: int = 0


def join(
    embeddings: Embeddings, first: Tensor, slots: Tensor | None, later: Tensor, width: int,
    embedding_norm: tuple[Tensor, float], hidden_norm: tuple[Tensor, float], out: Tensor,
) -> None:  # fmt: skip
    """Fills `out` [tokens, 2 H] with each token's normalized embedding, and the normalized hidden state before it.

    For the first of a row's `width` tokens that state is in `first`, at the row's slot if there are `slots`. For the
    others it is in `later` [tokens, H]. The launch waits for all earlier work, as the first of a step does.
    """
    size = first.shape[-1]
    launch(
        _join, len(out), *embeddings[:2], first, slots, later, *embedding_norm, *hidden_norm, out, width,
        embeddings.depth, D=size, BD=padded(size), num_warps=4, **pdl_options(out, "start", first=True),
    )  # fmt: skip


def project_chosen(x: Tensor, weight: Tensor, chosen: Tensor, out: Tensor) -> None:
    """Fills the columns `chosen` of `out` with those of x weight^T, reading only those rows. -1 chooses nothing."""
    (rows, width), count = x.shape, len(chosen)
    tiles = tiles_for(x.device, weight.dtype, max(rows, 2), max(count, width + 1), width, False)
    launch(
        _project_chosen, cdiv(rows, tiles["BM"]) * cdiv(count, tiles["BN"]), x, weight, chosen, out, rows, count,
        K=width, N=len(weight), **tiles, **pdl_options(x, "end"),
    )  # fmt: skip
