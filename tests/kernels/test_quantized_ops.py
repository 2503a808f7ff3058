"""`dequantize` and `linear` on the Triton backend, against the reference."""

import pytest
import torch

from qwen_gdn import env
from qwen_gdn.kernels import reference
from qwen_gdn.kernels.descriptors import FEW_ROWS, Quantization, Weight
from qwen_gdn.kernels.ops import quantized
from qwen_gdn.kernels.triton.runtime import logged
from tests.kernels.cases import DEVICE, full
from tests.kernels.quantized_cases import FORMATS, matrix_of, operand_of, random_weight
from tests.kernels.test_bounds import guarded  # noqa: F401

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
TOLERANCE = {BF16: 2**-8, FP16: 2**-11, FP32: 1e-5}  # the result is rounded once
IN_VECTORS = [name for name in FORMATS if name != "fp8-odd-blocks"]


@pytest.fixture(autouse=True)
def on_triton(no_preference, guarded, monkeypatch):  # noqa: F811
    monkeypatch.setenv(env.BACKEND, "triton")
    torch.manual_seed(0)


def assert_same_bits(weight, dtype):
    got, want = (ops.dequantize(weight.data, weight.quantization, dtype) for ops in (quantized, reference))
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert torch.equal(got.isnan(), want.isnan())
    assert torch.equal(*(x.masked_fill(x.isnan(), 0).view(torch.uint8) for x in (got, want)))


def linear(x, weight):
    """The product, checked, and the names of the kernels that computed it."""
    with logged() as launches:
        got = quantized.linear(x, weight.data, weight.quantization)
    want = x.double() @ operand_of(weight, x.dtype if x.numel() > x.shape[-1] else FP32).T  # a GEMV rounds no weight
    assert (got.dtype, got.shape) == (x.dtype, want.shape)
    assert (got - want).norm() <= TOLERANCE[x.dtype] * want.norm()
    return [launch.kernel.fn.__name__ for launch in launches]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("dtype", [FP32, full(BF16), full(FP16)], ids=str)
def test_a_stack_of_experts_has_the_references_bits(name, dtype):
    assert_same_bits(random_weight(name, 2, 18, 384 if name == "int4-128" else 624 if "48" in name else 544), dtype)


@pytest.mark.parametrize("shape", [(1, 1), (7, 50), full((130, 1030))], ids=str)
def test_fp8_takes_any_shape(shape):
    assert_same_bits(random_weight("fp8", *shape), BF16)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_every_code_and_every_e4m3_scale(dtype):
    every = torch.arange(256, device=DEVICE).to(torch.uint8)
    factor = torch.full((1, 1), 0.3, device=DEVICE)
    assert_same_bits(Weight(every.view(8, 32), None, Quantization("fp8", (8, 32), factor)), dtype)
    codes = (every[:8] * 0x22 + 0x10).repeat(256, 1).view(torch.int32)
    assert_same_bits(Weight(codes, None, Quantization("nvfp4", (1, 16), every[:, None], None, factor[0])), dtype)


def test_codes_at_an_odd_address():
    weight = random_weight("fp8", 4, 32)
    shifted = torch.cat([weight.data.new_zeros(1), weight.data.flatten()])[1:].view(4, 32)
    assert_same_bits(weight._replace(data=shifted), BF16)


@pytest.mark.large
@pytest.mark.parametrize("name", ["fp8", "int4"])
def test_a_stack_of_more_than_2_to_the_31_weights(name):
    weight = random_weight(name, 513, 2048, 2048)
    got = quantized.dequantize(weight.data, weight.quantization, BF16)
    assert torch.equal(got[-1], matrix_of(weight, BF16, -1).to(BF16))


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("nvfp4", (1, 1, 1168), BF16),
        ("fp8-tensor", (96,), FP16),
        ("int4-zeros", (2, 2, 144), BF16),
        ("fp8", (FEW_ROWS, 48), FP32),
        *(
            pytest.param(name, (rows, 1152), dtype, marks=pytest.mark.full)
            for name in IN_VECTORS
            for rows, dtype in [(1, FP32), (17, FP16)]
        ),
    ],
    ids=str,
)
def test_a_few_rows_take_one_kernel(name, shape, dtype):
    x = torch.randn(*shape, 2, device=DEVICE).to(dtype)[..., 0]
    assert linear(x, random_weight(name, 38, shape[-1])) == ["_quantized_linear"]


@pytest.mark.parametrize(
    ("name", "counts", "outputs", "inputs", "dtype"),
    [
        ("int4-zeros", [3, 0, 35, 1], 20, 80, BF16),
        *(full(name, [0, 70, 2], 70, 384, dtype) for name, dtype in [("fp8", FP16), ("nvfp4-halves", FP32)]),
        *(pytest.param(x, [300, 0, 64, 129] * 16, 1024, 2048, BF16, marks=pytest.mark.gpu) for x in ("fp8", "int4")),
    ],
    ids=str,
)
def test_a_grouped_gemm_gives_each_row_its_experts_product(name, counts, outputs, inputs, dtype):
    weight, x = random_weight(name, len(counts), outputs, inputs), torch.randn(sum(counts), inputs).to(DEVICE, dtype)
    assert quantized.decodes_experts(weight, len(x), dtype)
    ends = torch.tensor(counts, device=DEVICE).cumsum(0).int()
    got = quantized.grouped_linear(x, ends, weight.data, weight.quantization)
    parts = zip(x.double().split(counts), operand_of(weight, dtype), strict=True)
    want = torch.cat([rows @ matrix.T for rows, matrix in parts])
    assert (got - want).norm() <= TOLERANCE[dtype] * want.norm()


def test_a_long_prefill_and_odd_blocks_dequantize_the_experts_first():
    assert not quantized.decodes_experts(random_weight("int4-zeros", 2, 8, 48), 2048, BF16)
    assert not quantized.decodes_experts(random_weight("fp8-odd-blocks", 2, 8, 48), 4, BF16)


@pytest.mark.parametrize("rows", [0, FEW_ROWS + 1])
def test_other_batches_dequantize_first(rows):
    assert linear(torch.randn(rows, 32, device=DEVICE), random_weight("int4", 5, 32)) == ["_dequantize"]


@pytest.mark.parametrize(("name", "width"), [("fp8-odd-blocks", 48), ("fp8-row", 40)])
def test_a_shape_that_the_kernel_cannot_take_warns(name, width):
    with pytest.warns(UserWarning, match="not a multiple of 16"):
        assert linear(torch.randn(1, width, device=DEVICE), random_weight(name, 5, width)) == ["_dequantize"]


@pytest.mark.parametrize("name", ["fp8", "int4-zeros", "nvfp4"])
@pytest.mark.parametrize("size", [1e-12, 1e8])
def test_one_row_keeps_its_precision_over_a_wide_range(name, size):
    linear(size * torch.randn(1, 64, device=DEVICE), random_weight(name, 8, 64))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8-row", "nvfp4"])
@pytest.mark.parametrize("rows", [1, 32])
def test_an_output_head_replays_in_a_cuda_graph(name, rows):
    weight, x = random_weight(name, 248_320, 1024), torch.randn(rows, 1024, device=DEVICE).to(BF16)
    linear(x, weight)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = quantized.linear(x, weight.data, weight.quantization)
    x.normal_()
    graph.replay()
    assert torch.equal(got, quantized.linear(x, weight.data, weight.quantization))


def test_torch_compile_needs_no_break_and_one_graph_for_a_few_rows():
    codes, _, quantization = random_weight("int4-zeros", 8, 32)
    graphs = []

    def both(x):
        return quantized.linear(x, codes, quantization), quantized.dequantize(codes, quantization, x.dtype)

    compiled = torch.compile(both, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for rows in (3, 20):
        x = torch.randn(rows, 32, device=DEVICE)
        torch._dynamo.mark_dynamic(x, 0, min=2, max=FEW_ROWS)
        assert all(map(torch.equal, compiled(x), both(x)))
    assert len(graphs) == 1
