"""Chooses the back end for a call. The only module that imports back ends, those with kernels on demand."""

import functools
import importlib
import os
import warnings
from types import ModuleType
from typing import NamedTuple

import torch

from qwen_gdn.kernels import reference
from qwen_gdn.kernels.spec import Op, Request

ENVIRONMENT = "QWEN_GDN_BACKEND"
BACKENDS = ("tilelang", "triton", "sm70", "reference")
_SHIPPED = ("triton", "reference")  # fastest first

_warned: set[str] = set()


class Choice(NamedTuple):
    """The back end that a request takes, and why each one ahead of it declined."""

    backend: str
    declined: dict[str, str]


def load(backend: str) -> ModuleType:
    """The package of a back end. torch.compile traces the way to the reference, and cannot trace an import."""
    return reference if backend == "reference" else _import(backend)


@functools.cache
def _import(backend: str) -> ModuleType:
    return importlib.import_module(f"qwen_gdn.kernels.{backend}")


@functools.cache
def decline(backend: str, request: Request) -> str | None:
    """Why `backend` cannot serve `request`, or None if it can."""
    if backend not in _SHIPPED:
        return "it is not part of this release"
    return load(backend).decline(request)


def explain(request: Request) -> Choice:
    """What a call that names no back end takes."""
    preferred = os.environ.get(ENVIRONMENT)
    if preferred and preferred not in BACKENDS:
        raise ValueError(f"{ENVIRONMENT} is {preferred!r}, but must be unset or one of {', '.join(BACKENDS)}.")
    declined: dict[str, str] = {}
    for backend in (preferred, *_SHIPPED) if preferred else _SHIPPED:
        reason = decline(backend, request)
        if reason is None and backend != "reference" and backend != preferred and request.device.type == "cpu":
            reason = "on the CPU it is only interpreted, which is slower than the reference"
        if reason is None:
            return Choice(backend, declined)
        declined[backend] = reason
    raise AssertionError("the reference serves every request")


def choose(
    backend: str | None, op: Op, device: torch.device, dtype: torch.dtype, key_dim: int = 0, value_dim: int = 0
) -> str:
    """The name of the back end to run. A named one runs or raises; a slower one than expected warns once."""
    request = Request(op, device, dtype, key_dim, value_dim)
    if backend is not None:
        if backend not in BACKENDS:
            raise ValueError(f"backend is {backend!r}, but must be None or one of {', '.join(BACKENDS)}.")
        reason = decline(backend, request)
        if reason is not None:
            raise ValueError(
                f"backend={backend!r} cannot run {op} on {device}: {reason}. "
                f"Leave backend unset to use {explain(request).backend!r}."
            )
        return backend
    choice = explain(request)
    if choice.declined and (device.type == "cuda" or os.environ.get(ENVIRONMENT)):
        reasons = "; ".join(f"{name!r} declined: {reason}" for name, reason in choice.declined.items())
        if reasons not in _warned:
            _warned.add(reasons)
            warnings.warn(f"qwen_gdn runs {op} on its {choice.backend!r} back end; {reasons}.", stacklevel=3)
    return choice.backend


# What torch.compiler.assume_constant_result sets. Calling it would import Dynamo, and with it Triton.
choose._dynamo_marked_constant = True  # type: ignore[attr-defined]
