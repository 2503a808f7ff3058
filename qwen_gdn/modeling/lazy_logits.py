"""Logits that are computed when they are first read. A training step that reads only the loss never pays for them."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qwen_gdn.compat.torch import disabled_torch_function, make_wrapper_subclass, no_dispatch, tree_map_only, version_of

_aten = torch.ops.aten
_BYPASSED = (
    "The gradient of outputs.loss does not pass through outputs.logits, as the head and the loss are fused. To see or "
    "change it there, call model.set_return_logits(True)."
)


class LazyLogits(Tensor):
    """A tensor with no storage of its own, below autograd. Every op on it runs on its values.

    Casts, copies and `detach` stay lazy, since Accelerate, DistributedDataParallel and ZeRO-3 apply them to outputs.
    """

    __torch_function__ = disabled_torch_function  # type: ignore[assignment]
    _compute: Callable[[], Tensor] | None
    _computed: Tensor
    _original: "LazyLogits | None" = None  # the tensor that this one was detached from, whose values it shares

    @staticmethod
    def __new__(cls, compute: Callable[[], Tensor] | None, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
        lazy = make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        lazy._compute = compute
        return lazy

    def _read(self) -> Tensor:
        if self._compute is not None:
            with (
                torch.inference_mode(self.is_inference()),
                torch.no_grad(),
                torch.autocast(self.device.type, enabled=False),
            ):
                self._computed, self._compute = self._compute(), None
        return self._computed

    def _pending(self) -> Callable[[], Tensor] | None:
        """What computes the values anew, unless they have been read, and so may have been changed in place."""
        return self._compute if self._original is None or self._compute is None else self._original._pending()

    def _detached(self) -> Tensor:
        shape, strides = self.shape, self.stride()
        alias = LazyLogits(lambda: self._read().as_strided(shape, strides), shape, self.dtype, self.device)
        alias._original = self
        return alias

    def _leaf(self) -> Tensor:
        return self._read().detach().requires_grad_(self.requires_grad)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, options = args[0], kwargs or {}
        if func is _aten.detach.default and first._pending() is not None:
            return first._detached()
        if func in (_aten._to_copy.default, _aten.clone.default) and (compute := first._pending()) is not None:
            device = options.get("device") or first.device
            if device.type == first.device.type and (device.index is not None or not first.is_cuda):
                return cls(lambda: func(compute(), **options), first.shape, options.get("dtype") or first.dtype, device)
        args, options = tree_map_only(cls, cls._read, (args, options))
        result = func(*args, **options)
        if torch.Tag.inplace_view in func.tags and isinstance(first, cls):  # such as squeeze_
            with no_dispatch():
                first.as_strided_(result.shape, result.stride(), result.storage_offset())
        return first if result is args[0] and func._schema.is_mutable else result

    # torch.compile takes the values as its input.

    @property
    def _input(self) -> Tensor:
        return self._read()

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["_input"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> Tensor:
        values = inner["_input"]
        lazy = LazyLogits(None, values.shape, values.dtype, values.device)
        lazy._computed = values
        return lazy

    # The fused loss is no function of these logits.

    def register_hook(self, hook: Callable) -> Any:
        warnings.warn(_BYPASSED, stacklevel=2)
        return super().register_hook(hook)

    def retain_grad(self) -> None:
        warnings.warn(_BYPASSED, stacklevel=2)
        super().retain_grad()

    # These reach the storage without an op.

    @property
    def data(self) -> Tensor:
        return self._read().data

    @data.setter
    def data(self, values: Tensor) -> None:
        self.data.copy_(values)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._leaf().__dlpack__(*args, **kwargs)

    def data_ptr(self) -> int:
        return self._read().data_ptr()

    def untyped_storage(self) -> Any:
        return self._read().untyped_storage()

    def tolist(self) -> Any:
        return self._read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._leaf().numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._leaf().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self._leaf().__deepcopy__(memo)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._read())


class _Head(torch.autograd.Function):
    """A linear layer, with the usual backward."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, dtype: torch.dtype, changes: bool) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.set_materialize_grads(False)
        rows, kept = hidden.detach(), weight.detach().to(dtype, copy=changes)
        version = None if kept.is_inference() else version_of(kept)

        def compute() -> Tensor:
            if version is not None and version_of(kept) != version:
                raise RuntimeError(
                    "The frozen lm_head was changed after the forward whose logits are being read. Read them earlier, "
                    "or call model.set_return_logits(True)."
                )
            return F.linear(rows.to(dtype), kept)

        return LazyLogits(compute, (*hidden.shape[:-1], len(weight)), dtype, hidden.device)

    @staticmethod
    def backward(ctx: Any, dlogits: Tensor | None) -> tuple[Tensor | None, ...]:
        dhidden = dweight = None
        if dlogits is not None:
            hidden, weight = ctx.saved_tensors
            if ctx.needs_input_grad[0]:
                dhidden = dlogits @ weight.to(dlogits.dtype)
            if ctx.needs_input_grad[1]:
                dweight = dlogits.flatten(0, -2).T @ hidden.flatten(0, -2).to(dlogits.dtype)
        return dhidden, dweight, None, None


@torch.compiler.disable
def lazy_logits(hidden: Tensor, weight: Tensor, dtype: torch.dtype, changes: bool) -> Tensor:
    """hidden weight^T in `dtype`. A weight that `changes` is copied: logits may be read after the optimizer's step."""
    return _Head.apply(hidden, weight, dtype, changes)
