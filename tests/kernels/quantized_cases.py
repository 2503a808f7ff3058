"""Random quantized weights in every format, and the matrices that they stand for."""

import torch

from qwen_gdn.kernels import reference
from qwen_gdn.kernels.descriptors import Adapter, Quantization, Weight
from tests.kernels.cases import DEVICE

# The format, the block, and the dtype of the scales. None stands for a whole axis.
FORMATS = {
    "fp8": ("fp8", (128, 128), torch.bfloat16),
    "fp8-small-blocks": ("fp8", (12, 32), torch.float16),
    "fp8-row": ("fp8", (1, None), torch.float32),
    "fp8-tensor": ("fp8", (None, None), torch.float32),
    "fp8-odd-blocks": ("fp8", (5, 24), torch.float32),
    "int4": ("int4", (1, 32), torch.bfloat16),
    "int4-128": ("int4", (1, 128), torch.float16),
    "int4-zeros": ("int4", (1, 16), torch.float16),
    "int4-zeros-48": ("int4", (1, 48), torch.float32),
    "nvfp4": ("nvfp4", (1, 16), torch.uint8),
    "nvfp4-halves": ("nvfp4", (1, 16), torch.uint8),
}


def random_weight(name, *shape, dtype=torch.bfloat16, rank=0, device=DEVICE):
    """A weight whose products have a size of about 1. "dense" is an unquantized one in `dtype`."""
    *experts, outputs, inputs = shape

    def integers(low, high, *shape):
        return torch.randint(low, high, (*experts, *shape), dtype=torch.uint8, device=device)

    def normal(*shape):
        return torch.randn(*experts, *shape, device=device) * shape[-1] ** -0.5

    def factors(size, *shape):
        return (0.5 + torch.rand(*experts, *shape, device=device)) / (size * inputs**0.5)

    adapter = Adapter(normal(rank, inputs), normal(outputs, rank), 0.5) if rank else None
    if name == "dense":
        return Weight(normal(outputs, inputs).to(dtype), adapter)
    format, (height, width), scale_dtype = FORMATS[name]
    block = height or outputs, width or inputs
    blocks = -(-outputs // block[0]), -(-inputs // block[1])
    if format == "fp8":
        codes = integers(0, 127, outputs, inputs) | integers(0, 2, outputs, inputs) << 7
        return Weight(codes, adapter, Quantization(format, block, factors(100, *blocks).to(scale_dtype)))
    codes = integers(0, 256, outputs, inputs // 2).view(torch.int32)
    if format == "int4":
        zero_points = integers(0, 17, *blocks) if "zeros" in name else None  # GPTQ's reach 16
        return Weight(codes, adapter, Quantization(format, block, factors(5, *blocks).to(scale_dtype), zero_points))
    global_scales = factors(300, 2 if "halves" in name else 1)
    return Weight(codes, adapter, Quantization(format, block, integers(0, 127, *blocks), None, global_scales))


def matrix_of(weight, dtype=torch.float32, experts=slice(None)):
    """The weights, dequantized to `dtype`, with their adapter, in fp64. Of a stack, only those of `experts`."""
    data, adapter, quantization = weight.data[experts], weight.adapter, weight.quantization
    if quantization is not None:
        tensors = [None if tensor is None else tensor[experts] for tensor in quantization[2:]]
        data = reference.dequantize(data, Quantization(*quantization[:2], *tensors), dtype)
    update = 0 if adapter is None else adapter.scale * adapter.up[experts].double() @ adapter.down[experts].double()
    return data.double() + update


def operand_of(weight, dtype, experts=slice(None)):
    """As `matrix_of`, in a GEMM. That applies NVFP4's global scale last, and so rounds no such weight."""
    is_exact = weight.quantization is not None and weight.quantization.format == "nvfp4"
    return matrix_of(weight, torch.float32 if is_exact else dtype, experts)
