"""Which models the kernel takes, and its compiled image for each."""

import functools
from ctypes import c_void_p
from pathlib import Path
from typing import NamedTuple

import torch

from qwen_gdn.kernels.launch import GpuInfo
from qwen_gdn.kernels.native import cache, driver, nvrtc
from qwen_gdn.kernels.spec import L2_EPS

KERNEL = "persistent_layers"
# These repeat the constants of `cuda/program.cuh` and `cuda/layers.cu`.
GROUP, HEAD, WARPS, THREADS = 8, 128, 8, 384
SLOTS, MOST_PHASES = 12, 32
SHARED_BYTES = SLOTS * (GROUP * 2112 + 16) + 16384 + 256

_FOLDER = Path(__file__).with_name("cuda")
_PTX = _FOLDER.parents[1] / "tilelang" / "programs" / "ptx.cuh"
_STEP = 256  # inputs that the warps take at a time
_MOST_HIDDEN, _MOST_INPUTS = 1024, 4096  # a block's weights of one phase wait in registers


class Sizes(NamedTuple):
    """Those of a dense model whose Gated DeltaNet heads have 128 columns."""

    hidden: int
    inner: int
    key_heads: int
    value_heads: int
    queries: int  # the columns of an attention layer's queries
    keys: int  # and those of its keys

    @property
    def mixed(self) -> int:
        """The columns of the mixer's output."""
        return self.value_heads * HEAD

    @property
    def most_projected(self) -> int:
        """The outputs of a layer's input projections, of the kind that has more."""
        return max(sum(self._projections(attends)) for attends in (False, True))

    def shapes(self, attends: bool) -> list[tuple[int, int]]:
        """Those of a layer's input projections, its output projection, and its gate, up and down matrices."""
        hidden, inner = self.hidden, self.inner
        inputs = [(outputs, hidden) for outputs in self._projections(attends)]
        return [*inputs, (hidden, self.mixed), (inner, hidden), (inner, hidden), (hidden, inner)]

    def _projections(self, attends: bool) -> tuple[int, ...]:
        if attends:
            return 2 * self.queries, self.keys, self.keys
        return 2 * self.key_heads * HEAD + self.mixed, self.mixed, self.value_heads, self.value_heads


def why_not(sizes: Sizes, gpu: GpuInfo, rows: int) -> str | None:
    """Why the kernel cannot take `rows` rows of such a model, or None. Each SM runs one block."""
    hidden, inner, _, value_heads, queries, keys = sizes
    if gpu.capability != 90:
        return "it needs a Hopper GPU (SM90)"
    outputs = max(sizes.most_projected, 2 * inner, WARPS * hidden)
    if hidden > _MOST_HIDDEN or max(inner, sizes.mixed) > _MOST_INPUTS or outputs > GROUP * WARPS * gpu.processors:
        return "a layer's weights do not fit in the GPU's registers"
    if hidden % _STEP or inner % _STEP or value_heads % GROUP or keys % GROUP or queries != sizes.mixed:
        return "its tiles do not divide the model's sizes"
    if rows * value_heads > gpu.processors:
        return "the batch has more recurrent states in a layer than the GPU has SMs"
    return None


@functools.cache
def sources() -> dict[str, str]:
    """The kernel's file and its headers, by name."""
    return {path.name: path.read_text(encoding="utf-8") for path in [*sorted(_FOLDER.glob("*.cu*")), _PTX]}


def options(sizes: Sizes, blocks: int) -> list[str]:
    """The compiler's options."""
    values = {"BLOCKS": blocks, "SLOTS": SLOTS, "MOST_PHASES": MOST_PHASES, "L2_EPS": f"{L2_EPS}f", "ELEMENT": "bf16"}
    values |= {name.upper(): getattr(sizes, name) for name in ("hidden", "inner", "key_heads", "value_heads")}
    return ["-std=c++17", *(f"-D{name}={value}" for name, value in values.items())]


@functools.cache
def function(sizes: Sizes, blocks: int, index: int) -> c_void_p:
    """The kernel on a device, from the disk cache, or else compiled, which takes about a second."""
    flags = options(sizes, blocks)
    path = cache.path_of(f"persistent-cuda{(torch.version.cuda or '').split('.')[0]}", (sources(), flags))
    if (image := cache.read(path)) is None:
        cache.write(path, image := nvrtc.compile_source("layers.cu", sources(), "sm_90a", flags).image)
    return driver.load(index, image, (KERNEL,), SHARED_BYTES)[KERNEL]
