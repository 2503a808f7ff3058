"""Compiles CUDA C with the NVRTC library that comes with torch. It needs no toolkit and no GPU."""

import ctypes
import functools
import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

_LAST_WITH_VOLTA = 12


class Compiled(NamedTuple):
    """A cubin or PTX text, and what the compiler printed."""

    image: bytes
    log: str


def _candidates(major: int) -> list[Path]:
    """NVIDIA's wheels, torch's own folder (Windows), then the system's search path."""
    wheels = importlib.util.find_spec("nvidia")
    folders = [Path(folder) for folder in (wheels and wheels.submodule_search_locations) or ()]
    found = [path for folder in folders for path in sorted(folder.glob(f"*/lib/libnvrtc.so.{major}"))]
    found += Path(torch.__file__).with_name("lib").glob(f"nvrtc64_{major}?_0.dll")
    return [*found, Path(f"libnvrtc.so.{major}")]


@functools.cache
def _library(major: int) -> ctypes.CDLL:
    for path in _candidates(major):
        try:
            if path.is_absolute():  # NVRTC opens this one by name, and a wheel's folder is on no search path
                for builtins in path.parent.glob(f"libnvrtc-builtins.so.{major}.*"):
                    ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(path))
        except OSError:
            continue
    package = f"nvidia-cuda-nvrtc-cu{major}" if major <= _LAST_WITH_VOLTA else f"'nvidia-cuda-nvrtc=={major}.*'"
    raise RuntimeError(
        f"qwen_gdn compiles its kernels with NVRTC {major}, which was not found. Run pip install {package}"
    )


def _strings(texts: Sequence[str]) -> ctypes.Array:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def _read(library: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    status = getattr(library, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    if status or getattr(library, f"nvrtcGet{what}")(program, buffer):
        raise RuntimeError(f"NVRTC gave no {what}.")
    return buffer.raw


def compile_source(name: str, files: Mapping[str, str], target: str, options: Sequence[str]) -> Compiled:
    """Builds `files[name]`, which may include the other files: a cubin for sm_NN, or PTX for compute_NN."""
    major = int((torch.version.cuda or str(_LAST_WITH_VOLTA)).split(".")[0])
    library = _library(min(major, _LAST_WITH_VOLTA) if int(target.split("_")[1].rstrip("a")) < 75 else major)
    program, headers = ctypes.c_void_p(), _strings(list(files.values()))
    if library.nvrtcCreateProgram(
        ctypes.byref(program), files[name].encode(), name.encode(), len(files), headers, _strings(list(files))
    ):
        raise RuntimeError(f"NVRTC could not take {name}.")
    try:
        status = library.nvrtcCompileProgram(program, len(options) + 1, _strings([f"-arch={target}", *options]))
        log = _read(library, program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise RuntimeError(f"NVRTC could not compile {name} for {target}:\n{log}")
        return Compiled(_read(library, program, "CUBIN" if target.startswith("sm_") else "PTX"), log)
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))
