"""Chooses the backend for a call. Only this module imports backends, and it imports the kernel backends lazily."""

import contextlib
import functools
import importlib
import warnings
from types import ModuleType
from typing import NamedTuple

import torch

from qwen_gdn import env
from qwen_gdn.compat.torch import assume_constant_result
from qwen_gdn.kernels import reference
from qwen_gdn.kernels.spec import CONV_WIDTH, Op, OpSignature

BACKENDS = ("tilelang", "triton", "sm70", "reference")  # fastest first
_PRE_AMPERE_BACKENDS = ("sm70", "reference")  # also the only ones that a preference for "sm70" allows

_warned: set[str] = set()


class Choice(NamedTuple):
    """The backend that a call takes, and why each preferred one declined."""

    backend: str
    declined: dict[str, str]


def load(backend: str) -> ModuleType:
    """Returns a backend's package. The reference is already imported, as torch.compile cannot trace an import."""
    return reference if backend == "reference" else _import(backend)


@functools.cache
def _import(backend: str) -> ModuleType:
    return importlib.import_module(f"qwen_gdn.kernels.{backend}")


@functools.cache
def decline(backend: str, signature: OpSignature) -> str | None:
    """Why `backend` cannot run such a call, or None if it can."""
    return load(backend).decline(signature)


def _is_pre_ampere(device: torch.device) -> bool:
    return device.type == "cuda" and load("sm70").is_volta_or_turing(device)


@assume_constant_result
def check_torch(device: torch.device) -> None:
    """Raises if torch has no code for the GPU. Its own error, at the first launch, does not say what to install."""
    if _is_pre_ampere(device) and (reason := load("sm70").wrong_torch(device)):
        raise RuntimeError(f"qwen_gdn cannot run on {device}: {reason}")


def _warn_once(cause: str, message: str) -> None:
    if cause not in _warned:
        _warned.add(cause)
        warnings.warn(message, stacklevel=4)


def _expects_tilelang(signature: OpSignature, preferred: bool) -> bool:
    """Whether to try TileLang. Its two sums are no faster than Triton's, so they run only on request."""
    if preferred:
        return signature.op in load("tilelang").OPS
    return bool(signature.key_dim) and signature.device.type == "cuda" and not _out_of_scope(signature)


@functools.cache
def _out_of_scope(signature: OpSignature) -> str | None:
    return load("tilelang").out_of_scope(signature)


def _has_tilelang(dtype: torch.dtype, wait: bool) -> bool:
    """Whether the TileLang kernels are compiled. If not, this starts the compiler, and remembers any failure."""
    build = load("tilelang").build
    if build.is_ready(dtype):
        return True
    build.start(dtype)
    with contextlib.suppress(build.Unavailable):
        if wait:
            return bool(build.images(dtype))
    if build.unavailable_reason(dtype):
        decline.cache_clear()
    return False


def explain(signature: OpSignature) -> Choice:
    """Returns the choice for a call that names no backend."""
    preferred = env.read(env.BACKEND)
    if preferred and preferred not in BACKENDS:
        raise ValueError(f"{env.BACKEND} is {preferred!r}, but must be unset or one of {', '.join(BACKENDS)}.")
    declined: dict[str, str] = {}
    order = _PRE_AMPERE_BACKENDS if preferred == "sm70" or _is_pre_ampere(signature.device) else BACKENDS
    for backend in (preferred, *order) if preferred else order:
        if backend == "sm70" and signature.op not in load(backend).OPS:
            continue  # these ops are expected to run in PyTorch, so there is nothing to explain
        if backend == "tilelang" and not _expects_tilelang(signature, preferred == backend):
            continue
        reason = decline(backend, signature)
        if reason is None and backend != "reference" and backend != preferred and signature.device.type == "cpu":
            reason = "on the CPU it is only interpreted, which is slower than the reference"
        if reason is None:
            return Choice(backend, declined)
        declined[backend] = reason
    raise AssertionError("the reference runs every call")


@assume_constant_result
def choose(
    backend: str | None, op: Op, device: torch.device, dtype: torch.dtype, key_dim: int = 0, value_dim: int = 0,
    training: bool = False, conv_width: int = CONV_WIDTH,
) -> str:  # fmt: skip
    """Returns the backend to run. A named backend runs or raises. A fallback to a slower one warns once.

    Only a call that is `training`, or that asks for TileLang, waits for it to compile. The others use Triton.
    """
    signature = OpSignature(op, device, dtype, key_dim, value_dim, conv_width)
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}, but must be None or one of {', '.join(BACKENDS)}.")
    is_rowwise = backend is None and not key_dim and device.type == "cuda"
    if is_rowwise and not env.read(env.BACKEND) and decline("triton", signature) is None:
        return "triton"  # what `explain` would find, for most of the calls in a training step
    check_torch(device)
    if backend is not None:
        reason = decline(backend, signature)
        if reason is not None:
            raise ValueError(
                f"backend={backend!r} cannot run {op} on {device}: {reason}. "
                f"Leave backend unset to use {explain(signature).backend!r}."
            )
        return backend
    choice = explain(signature)
    if choice.backend == "tilelang" and not _has_tilelang(dtype, training or env.read(env.BACKEND) == "tilelang"):
        choice = explain(signature)
        if choice.backend == "tilelang":
            return "triton"
    if choice.declined and (device.type == "cuda" or env.read(env.BACKEND)):
        reasons = "; ".join(f"{name!r} declined: {reason}" for name, reason in choice.declined.items())
        _warn_once(reasons, f"qwen_gdn runs {op} on its {choice.backend!r} backend; {reasons}.")
    if choice.backend == "sm70" and dtype == torch.bfloat16 and _is_pre_ampere(device):
        _warn_once(
            "bfloat16",
            f"{device} has no bfloat16 arithmetic, so qwen_gdn computes in float32 there, without tensor cores. "
            "Load the model with dtype=torch.float16 for full speed.",
        )
    return choice.backend
