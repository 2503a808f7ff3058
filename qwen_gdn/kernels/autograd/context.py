"""The type of `ctx` in this package's autograd functions. torch's `FunctionCtx` declares only its methods."""

from typing import Any, Protocol

from torch import Tensor


class Context(Protocol):
    """Besides torch's attributes, it holds the backend's name and the arguments that are not tensors."""

    backend: str
    options: tuple[Any, ...]
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...

    def mark_dirty(self, *tensors: Tensor) -> None: ...
