"""Modules that hold their weights as codes and scales, and expand one weight at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, NoReturn, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from qwen_gdn import kernels
from qwen_gdn.kernels.autograd.context import Context
from qwen_gdn.kernels.descriptors import Format, Quantization, Weight

PARTS = ("codes", "scales", "zero_points", "global_scales")  # a weight `w` has the parameters `w_codes` and so on
_INTEGERS = {1: torch.uint8, 2: torch.uint8, 4: torch.int32}  # by size in bytes; DDP cannot broadcast int16


class Encoding(NamedTuple):
    """What the parameters of a quantized weight do not say."""

    format: Format
    block: tuple[int, int]
    scale_dtype: torch.dtype

    def weight(self, codes: Tensor, scales: Tensor, zero_points: Tensor | None, global_scales: Tensor | None) -> Weight:
        """The descriptor of these parameters."""
        factors = None if global_scales is None else global_scales.view(torch.float32)
        return Weight(codes, None, Quantization(*self[:2], scales.view(self.scale_dtype), zero_points, factors))


class Quantized(nn.Module):
    """Every part of a quantized weight is a frozen parameter of integers, so that no cast of the model rounds it."""

    encodings: dict[str, Encoding]
    weight_dtype: torch.dtype  # the dtype that the weights would have if they were not quantized
    unquantized_class: type[nn.Module]

    @classmethod
    def adopt(cls, module: nn.Module, name: str, weight: Weight) -> None:
        """Puts `weight` in the place of the parameter `name`, and gives `module` this class."""
        if not isinstance(module, Quantized):
            dtype = module.get_parameter(name).dtype
            vars(module).update(encodings={}, weight_dtype=dtype, unquantized_class=type(module))
            vars(module)["_is_hf_initialized"] = True  # or Transformers would fill the weight with random values
            module.__class__ = cls
        adopted = cast(Quantized, module)
        assert weight.quantization is not None
        format, block, *tensors = weight.quantization
        adopted._vacate(name, weight.data.device)
        adopted.encodings[name] = Encoding(format, block, weight.quantization.scales.dtype)
        for part, tensor in zip(PARTS, cast(list[Tensor | None], [weight.data, *tensors]), strict=True):
            bits = None if tensor is None else nn.Parameter(tensor.view(_INTEGERS[tensor.itemsize]), False)
            module.register_parameter(f"{name}_{part}", bits)

    def _vacate(self, name: str, device: torch.device) -> None:
        self._parameters.pop(name, None)

    def descriptor(self, name: str) -> Weight:
        if name not in self.encodings:
            return Weight(self.get_parameter(name))
        return self.encodings[name].weight(*(getattr(self, f"{name}_{part}") for part in PARTS))

    def dequantize(self, dtype: torch.dtype) -> None:
        """Makes this the module that it was, with the dequantized weights."""
        weights = {name: expand(self.descriptor(name), dtype) for name in self.encodings}
        self.__class__ = self.unquantized_class  # type: ignore[assignment]
        for name, weight in weights.items():
            for part in PARTS:
                delattr(self, f"{name}_{part}")
            self.register_parameter(name, nn.Parameter(weight))
        del self.encodings, self.weight_dtype, self.unquantized_class

    def requires_grad_(self, requires_grad: bool = True) -> "Quantized":
        if requires_grad:
            refuse_unfreezing(self)
        return super().requires_grad_(requires_grad)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Quantized":
        self.weight_dtype = fn(torch.empty(0, dtype=self.weight_dtype)).dtype
        return super()._apply(fn, recurse)


class QuantizedLinear(Quantized, nn.Linear):
    """It is an `nn.Linear` with a `weight`, so that PEFT adapts it like any other."""

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return _ReadOnlyWeight(self.descriptor("weight"), self.weight_dtype)

    def forward(self, input: Tensor) -> Tensor:
        x = input.to(kernels.decoder.matmul_dtype(input))
        output = _Linear.apply(x, self.descriptor("weight"))
        return output if self.bias is None else output + self.bias.to(output.dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.encodings['weight'].format}"


def expand(weight: Weight, dtype: torch.dtype) -> Tensor:
    """The values of a weight: its own tensor, or its codes dequantized to `dtype`."""
    if weight.quantization is None:
        return weight.data
    return kernels.quantized.dequantize(weight.data, weight.quantization, dtype)


class _Linear(torch.autograd.Function):
    """The backward pass dequantizes again, so that no expanded weight is kept for it."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, weight: Weight) -> Tensor:
        assert weight.quantization is not None
        ctx.options = (weight,)
        return kernels.quantized.linear(x, weight.data, weight.quantization)

    @staticmethod
    def backward(ctx: Context, doutput: Tensor) -> tuple[Tensor, None]:
        return doutput @ expand(ctx.options[0], doutput.dtype), None


class _ReadOnlyWeight(Tensor):
    """A quantized weight as other libraries see it. It holds no memory: each op that reads it dequantizes it."""

    source: Weight
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, source: Weight, dtype: torch.dtype) -> "_ReadOnlyWeight":
        shape = source.outputs, source.inputs
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=source.data.device)
        weight.source = source
        return weight

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: torch._ops.OpOverload,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if isinstance(first := args[0] if args else None, cls):
            if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
                return cls(first.source, first.dtype)
            if func._schema.is_mutable:
                _refuse_write()
        if isinstance((kwargs or {}).get("out"), cls):
            _refuse_write()
        args, kwargs = tree_map_only(cls, lambda weight: expand(weight.source, weight.dtype), (args, kwargs))
        return func(*args, **(kwargs or {}))

    def __setitem__(self, index: object, value: object) -> None:
        _refuse_write()

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        _refuse_write()


def _refuse_write() -> NoReturn:
    raise ValueError(
        "A quantized weight cannot be changed, so no adapter can be merged into it or initialized out of it. Keep a "
        "plain adapter unmerged, use the 16-bit checkpoint, or call model.dequantize() first. PEFT has already "
        "merged any unquantized layers that come before this one, so an adapter saved now would lack those. "
        "To keep them, call model.dequantize() and merge again."
    )


def refuse_unfreezing(module: nn.Module) -> None:
    """torch would stop halfway through the parameters, and say only that integers have no gradients."""
    if any(isinstance(part, Quantized) for part in module.modules()):
        raise ValueError(
            "Quantized weights cannot be trained, so they cannot require gradients. Give those layers a LoRA "
            "adapter, or call model.dequantize() first."
        )


def refuse_full_finetuning(model: nn.Module) -> None:
    """With nothing frozen, only the norms and the embedding would learn, and nothing would say so."""
    trains_all = all(weight.requires_grad for weight in model.parameters() if weight.is_floating_point())
    if trains_all and any(isinstance(module, Quantized) for module in model.modules()):
        raise ValueError(
            "Quantized weights cannot be trained. Add a LoRA adapter with peft.get_peft_model, freeze all but the "
            "parameters that you mean to train, or call model.dequantize() first."
        )
