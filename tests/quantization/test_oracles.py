"""Our reading of each format, held to the compressed-tensors library, which packs and unpacks on a CPU."""

import pytest
import torch

from qwen_gdn.layers.quantized import expand
from qwen_gdn.quantization import layouts, packing
from tests.quantization.checkpoints import assert_same_bytes, awq, nvfp4

pytest.importorskip("compressed_tensors")

from compressed_tensors import compressors
from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter, ModelOptNvfp4Converter
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

SHAPE = 44, 256  # the zero points' last word is not full
NAMES = {dtype: name for name, dtype in layouts.DTYPES.items()}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}


def scheme(**arguments):
    return QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**arguments))


def ours(parts, shape, **settings):
    """The weights that we read, once we have written them back unchanged."""
    headers = {name: layouts.Header(NAMES[tensor.dtype], tuple(tensor.shape)) for name, tensor in parts.items()}
    layout = layouts.recognize(headers, shape, settings)
    weight = packing.read(layout, parts)
    written = packing.write(layout, weight)
    assert_same_bytes(written, {name: parts[name] for name in layout.parts if name != packing.KEPT_PART})
    return expand(weight, torch.float32)


@pytest.mark.parametrize(
    ("compressor", "arguments", "scales"),
    [
        ("PackedQuantizationCompressor", {"num_bits": 4, "group_size": 32}, (44, 8)),
        ("PackedQuantizationCompressor", {"num_bits": 4, "group_size": 128, "symmetric": False}, (44, 2)),
        ("PackedQuantizationCompressor", {"num_bits": 4, "strategy": "channel", "symmetric": False}, (44, 1)),
        ("FloatQuantizationCompressor", {"type": "float", "strategy": "tensor"}, (1,)),
        ("FloatQuantizationCompressor", {"type": "float", "strategy": "channel"}, (44, 1)),
        ("FloatQuantizationCompressor", {"type": "float", "strategy": "block", "block_structure": [32, 128]}, (2, 2)),
        ("NVFP4PackedCompressor", NVFP4, (44, 16)),
    ],
)
def test_what_compressed_tensors_packs(compressor, arguments, scales):
    library, how = getattr(compressors, compressor), scheme(**arguments)
    state = {"weight": torch.randn(SHAPE), "weight_scale": 0.2 + 0.2 * torch.rand(scales)}
    if not how.weights.symmetric:
        state["weight_zero_point"] = torch.randint(-8, 8, scales, dtype=torch.int8)
    if arguments is NVFP4:
        state["weight_scale"] = (64 * state["weight_scale"]).to(torch.float8_e4m3fn).float()
        state["weight_global_scale"] = torch.tensor([32.0])
    parts = library.compress(state, how)
    wanted = library.decompress(parts, how)["weight"]
    assert ours(parts, SHAPE, config_groups={"only": how.model_dump()}).to(wanted.dtype).equal(wanted)


def converted(converter, parts):
    tensors = converter.process({f"layer.{name}": tensor.contiguous() for name, tensor in parts.items()})
    return {name.removeprefix("layer."): tensor for name, tensor in tensors.items()}


def test_awq_as_its_converter_reads_it():
    parts, how = awq(torch.randn(48, 256))[0], scheme(num_bits=4, group_size=32, symmetric=False)
    theirs = converted(AutoAWQConverter(group_size=32), parts)
    wanted = compressors.PackedQuantizationCompressor.decompress(theirs, how)["weight"]
    assert ours(parts, (48, 256), quant_method="awq").to(wanted.dtype).equal(wanted)


def test_modelopts_nvfp4_as_its_converter_reads_it():
    parts = nvfp4(torch.randn(SHAPE))[0] | {"weight_scale_2": torch.tensor(2.0**-7)}
    theirs = converted(ModelOptNvfp4Converter(targets=["layer"]), parts)
    wanted = compressors.NVFP4PackedCompressor.decompress(theirs, scheme(**NVFP4))["weight"]
    assert ours(parts, SHAPE).to(wanted.dtype).equal(wanted)
