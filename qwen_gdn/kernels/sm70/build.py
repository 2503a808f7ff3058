"""The files in `cuda/`, and their compiled images."""

import functools
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from qwen_gdn import env
from qwen_gdn.kernels.native import cache, nvrtc

FOLDER = Path(__file__).with_name("cuda")
ELEMENTS = {torch.float16: "half", torch.bfloat16: "bfloat", torch.float32: "float"}


class File(NamedTuple):
    """The kernels in a file, and the shared memory of their blocks, which the file asserts to be enough."""

    kernels: tuple[str, ...]
    half_shared_kib: int = 0
    float_shared_kib: int = 0  # bf16 is multiplied in fp32 too


FILES = {
    "conv.cu": File(("conv", "conv_backward")),
    "norms.cu": File(("gated_norm", "gated_norm_backward", "l2norm", "l2norm_backward")),
    "recurrent.cu": File(("recurrent",), 21, 21),
    "tree.cu": File(("tree",), 21, 21),
    "prepare.cu": File(("prepare",), 26, 42),
    "peaks.cu": File(("find_peaks",)),
    "padding.cu": File(("zero_padding",)),
    "scan.cu": File(("scan",), 29, 53),
    "scan_backward.cu": File(("scan_backward",), 29, 53),
    "chunk_grads.cu": File(("chunk_grads",), 35, 62),
    "quantized.cu": File(("dequantize", "gemv", "gemv_4_rows")),
}
# A call needs most files of its pass, so the first one that is missing has them all compiled side by side.
PASSES = (
    ("scan.cu", "prepare.cu", "conv.cu", "recurrent.cu", "norms.cu", "peaks.cu", "padding.cu"),
    ("scan_backward.cu", "chunk_grads.cu"),
    ("tree.cu",),
    ("quantized.cu",),
)
FILE_OF = {kernel: name for name, file in FILES.items() for kernel in file.kernels}


def shared_bytes(name: str, dtype: torch.dtype) -> int:
    """The shared memory of a block of any kernel in the file."""
    return 1024 * (FILES[name].half_shared_kib if dtype == torch.float16 else FILES[name].float_shared_kib)


def options(name: str, dtype: torch.dtype) -> list[str]:
    """The compiler's options for a file."""
    return ["-std=c++17", f"-DELEMENT={ELEMENTS[dtype]}", f"-DSHARED_BYTES={shared_bytes(name, dtype)}"]


@functools.cache
def sources(name: str) -> dict[str, str]:
    """A file and every header, by name."""
    return {path.name: path.read_text(encoding="utf-8") for path in [FOLDER / name, *sorted(FOLDER.glob("*.cuh"))]}


def target_for(capability: int) -> str:
    """The GPU's own architecture, unless the environment names an older one whose PTX the driver is to translate."""
    target = env.read(env.SM70_TARGET)
    if not target:
        return f"sm_{capability}"
    if not (match := re.fullmatch(r"compute_(\d+)", target)) or not 70 <= int(match[1]) <= capability:
        raise ValueError(
            f"{env.SM70_TARGET} is {target!r}, but must be unset, or from compute_70 to this GPU's "
            f"compute_{capability}."
        )
    return target


def cache_path(name: str, dtype: torch.dtype, target: str) -> Path:
    """Where an image is cached. The key omits the compiler's version, so another machine can fill the cache."""
    return cache.path_of(f"{Path(name).stem}-{ELEMENTS[dtype]}-{target}", (sources(name), options(name, dtype)))


def cached(name: str, dtype: torch.dtype, target: str) -> bytes | None:
    """The image in the cache, or None if it is missing or damaged."""
    return cache.read(cache_path(name, dtype, target))


def build(name: str, dtype: torch.dtype, target: str) -> bytes:
    """Compiles an image and puts it in the cache."""
    image = nvrtc.compile_source(name, sources(name), target, options(name, dtype)).image
    cache.write(cache_path(name, dtype, target), image)
    return image


def build_pass(names: Sequence[str], dtype: torch.dtype, target: str) -> dict[str, bytes]:
    """The files' images, from the cache or else compiled."""
    with ThreadPoolExecutor(min(len(names), os.cpu_count() or 1)) as pool:
        images = pool.map(lambda name: cached(name, dtype, target) or build(name, dtype, target), names)
        return dict(zip(names, images, strict=True))
