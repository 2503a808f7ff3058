"""The package's environment variables. Each is read at every call, so a program may change it while it runs."""

import os

API_KEY = "QWEN_GDN_API_KEY"  # the key that `qwen-gdn serve` asks of its clients
BACKEND = "QWEN_GDN_BACKEND"  # the backend that ops prefer
CACHE_DIR = "QWEN_GDN_CACHE_DIR"  # where compiled TileLang and CUDA C kernels are kept
EXACT = "QWEN_GDN_EXACT"  # 1 keeps the Hopper kernels from approximating a state that has decayed
GRAPHS = "QWEN_GDN_GRAPHS"  # 0 turns CUDA graphs off
SM70_COLUMN_GROUPS = "QWEN_GDN_SM70_COLUMN_GROUPS"  # a launch setting of the SM70 recurrent kernel
SM70_TARGET = "QWEN_GDN_SM70_TARGET"  # an older architecture to compile the SM70 kernels for


def read(name: str) -> str | None:
    """The variable's value, or None if it is unset or empty."""
    return os.environ.get(name) or None


def flag(name: str, default: bool) -> bool:
    """The value of a variable that is 0 or 1."""
    value = read(name)
    if value not in (None, "0", "1"):
        raise ValueError(f"{name} is {value!r}, but must be unset, 0 or 1.")
    return default if value is None else value == "1"
