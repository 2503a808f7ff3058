"""Calls the functions of `ptx.cuh` from TileLang, and declares a kernel's parameters."""

from collections.abc import Callable
from typing import Any

import tilelang.language as T
from tilelang import tvm

Value = Any  # an expression, or a number that is known at compile time
Buffer = Any


class _Calls:
    """`calls.name(*args)` is `ptx::name(*args)`, and `calls.name(*args, template=(1, 0))` is `ptx::name<1, 0>`."""

    def __init__(self, result: str | None) -> None:
        self._result = result

    def __getattr__(self, name: str) -> Callable[..., Value]:
        if name.startswith("_"):
            raise AttributeError(name)

        def call(*args: Value, template: tuple[int, ...] = ()) -> Value:
            suffix = f"<{', '.join(str(int(number)) for number in template)}>" if template else ""
            result = T.call_extern(self._result or "handle", f"ptx::{name}{suffix}", *args)
            return result if self._result else T.evaluate(result)

        return call


# By the type of the result; `do` is for none.
do, f32, i32, u32 = _Calls(None), _Calls("float32"), _Calls("int32"), _Calls("uint32")


def at(buffer: Buffer, index: Value = 0) -> Value:
    """A pointer to an element."""
    return T.address_of(buffer[index])


def wide(value: Value) -> Value:
    """An index in 64 bits. Cast before multiplying."""
    return T.cast(value, "int64")


def _array(dtype: str) -> Any:
    return lambda: T.Tensor((1 << 40,), dtype)


# The annotations of flat tensors of any length. 16-bit elements are taken as their bits.
floats: Any = _array("float32")
ints: Any = _array("int32")
elements: Any = _array("uint16")
raw_bytes: Any = _array("uint8")
# The annotation of a tensor map, which is passed by value.
tensor_map: Any = lambda: tvm.tirx.Var("map", tvm.ir.PointerType(tvm.ir.PrimType("uint8x128"), "grid_constant"))  # noqa: E731
