"""The SM70 backend's kernels on quantized weights. Without a GPU they are emulated, with every address checked."""

import pytest
import torch

from qwen_gdn import env
from qwen_gdn.kernels import reference, sm70
from qwen_gdn.kernels.descriptors import FEW_ROWS, Quantization
from qwen_gdn.kernels.ops import quantized
from tests.kernels import emulation
from tests.kernels.cases import DEVICE
from tests.kernels.harness import relative_error
from tests.kernels.quantized_cases import FORMATS, matrix_of, random_weight

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
# More than one turn of a warp in each kernel, with a last turn that is cut short; every block's width divides it.
INPUTS = 3 * 384
OUTPUTS = 14  # the last warp of the GEMV has two of its four, and the last block of 12 rows is cut short

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
every_format = pytest.mark.parametrize("name", FORMATS)
emulated = pytest.mark.skipif(torch.cuda.is_available(), reason="only the emulation checks addresses")


@pytest.fixture(autouse=True)
def preferred(no_preference, sm70_backend, monkeypatch):
    monkeypatch.setenv(env.BACKEND, sm70_backend)
    torch.manual_seed(0)


def activations(rows, inputs, dtype):
    return torch.randn(rows, inputs, device=DEVICE).to(dtype)


def assert_same_bits(codes, quantization, dtype):
    got, want = sm70.dequantize(codes, quantization, dtype), reference.dequantize(codes, quantization, dtype)
    assert torch.equal(got.isnan(), want.isnan())
    assert torch.equal(*(x.masked_fill(want.isnan(), 0).view(torch.uint8) for x in (got, want)))


def assert_product(x, weight):
    """Within one rounding to the dtype, and fp32's error in the sum."""
    got = sm70.quantized_linear(x, weight.data, weight.quantization)
    assert got.dtype == x.dtype
    assert relative_error(got, x.double() @ matrix_of(weight).T) < torch.finfo(x.dtype).eps / 2 + 5e-7


@every_dtype
@every_format
@pytest.mark.parametrize("shape", [(OUTPUTS, INPUTS), (3, OUTPUTS, 384)], ids=["matrix", "stack"])
def test_dequantized_weights_have_the_reference_s_bits(name, shape, dtype):
    codes, _, quantization = random_weight(name, *shape)
    assert_same_bits(codes, quantization, dtype)


@every_dtype
@pytest.mark.parametrize("scale", [1.0, -0.3, 1e-7, 1e3], ids=["plain", "negative", "underflow", "overflow"])
def test_every_code_and_zero_point(dtype, scale):
    every_byte = torch.arange(256, device=DEVICE).to(torch.uint8)
    scales, shifts = torch.full((17, 1), scale, device=DEVICE), torch.arange(17, device=DEVICE)[:, None]
    table = (every_byte + shifts).to(torch.uint8)  # each code comes at each place in a word
    for width in (256, 255):
        assert_same_bits(table, Quantization("fp8", (17, width), scales[:2].T.contiguous()[:, : 257 - width]), dtype)
    assert_same_bits(table.view(torch.int32), Quantization("int4", (1, 512), scales, shifts.to(torch.uint8)), dtype)
    nvfp4 = Quantization("nvfp4", (1, 16), every_byte.repeat(3)[: 17 * 32].view(17, 32), None, scales[0])
    assert_same_bits(table.view(torch.int32), nvfp4, dtype)


@every_dtype
@every_format
@pytest.mark.parametrize("rows", [1, 6])
def test_the_product_matches_the_reference(name, rows, dtype):
    assert_product(activations(rows, INPUTS, dtype), random_weight(name, OUTPUTS, INPUTS))


@pytest.mark.parametrize(
    ("name", "outputs", "inputs"),
    [("fp8", 1, 1), ("fp8", 131, 200), ("fp8", 131, 144), ("fp8-row", 3, 24), ("int4-zeros", 3, 16), ("nvfp4", 1, 48)],
)
@pytest.mark.parametrize("rows", [1, 2])
def test_small_and_ragged_shapes(name, outputs, inputs, rows):
    weight = random_weight(name, outputs, inputs)
    assert_same_bits(weight.data, weight.quantization, torch.float16)
    assert_product(activations(rows, inputs, torch.float16), weight)


@pytest.mark.parametrize("name", ["fp8", "int4-zeros", "nvfp4"])
def test_a_row_s_result_does_not_depend_on_the_batch(name):
    (codes, _, quantization), x = random_weight(name, 4, INPUTS), activations(FEW_ROWS, INPUTS, torch.float32)
    x[1] = torch.nan
    together = sm70.quantized_linear(x, codes, quantization)
    for row in (0, 2, FEW_ROWS - 1):
        assert torch.equal(sm70.quantized_linear(x[row : row + 1], codes, quantization)[0], together[row])


def test_sums_beyond_fp16_s_range_do_not_overflow_on_the_way():
    codes = torch.full((1, 32), 0x7E, dtype=torch.uint8, device=DEVICE)  # 448
    x = torch.full((1, 32), 2.0**15, dtype=torch.float16, device=DEVICE)
    quantization = Quantization("fp8", (1, 32), torch.full((1, 1), 2.0**-20, device=DEVICE))
    assert sm70.quantized_linear(x, codes, quantization).item() == 448


def test_tensors_at_any_alignment():
    def shifted(tensor):
        return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view_as(tensor)

    weight = random_weight("int4-zeros", OUTPUTS, 64)
    *_, scales, zero_points, _ = weight.quantization
    quantization = weight.quantization._replace(scales=shifted(scales), zero_points=shifted(zero_points))
    weight = weight._replace(data=shifted(weight.data), quantization=quantization)
    assert_same_bits(weight.data, quantization, torch.float16)
    assert_product(shifted(activations(2, 64, torch.float16)), weight)


@emulated
@pytest.mark.parametrize("part", ["scales", "zero_points"])
def test_the_emulation_notices_a_read_past_the_end(part):
    codes, _, quantization = random_weight("int4-zeros", OUTPUTS, 64)
    short = quantization._replace(**{part: getattr(quantization, part)[:-1].clone()})
    with pytest.raises(emulation.Fault, match="stray access in gemv"):
        sm70.quantized_linear(activations(1, 64, torch.float16), codes, short)
    with pytest.raises(emulation.Fault, match="stray access in dequantize"):
        sm70.dequantize(codes, short, torch.float16)


@pytest.mark.parametrize(("rows", "kernel"), [(1, "gemv"), (FEW_ROWS, "gemv_4_rows"), (FEW_ROWS + 1, "dequantize")])
def test_the_op_takes_one_launch_of_this_backend(rows, kernel):
    (codes, _, quantization), launches = random_weight("int4", 8, 64), []
    with sm70.tracing(lambda name, args: launches.append(name)):
        assert quantized.linear(activations(rows, 64, torch.float16)[None], codes, quantization).shape == (1, rows, 8)
    assert launches == [kernel]


@pytest.mark.full
def test_torch_compile_needs_no_break():
    (codes, _, quantization), x = random_weight("nvfp4", 8, 64), activations(3, 64, torch.float16)

    def call(x):
        return quantized.linear(x, codes, quantization) @ quantized.dequantize(codes, quantization, x.dtype)

    assert torch.equal(torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=True)(x), call(x))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8", "int4-128", "nvfp4"])
@pytest.mark.parametrize("rows", [1, 5, FEW_ROWS + 1])
def test_a_graph_replays_on_new_inputs(name, rows):
    (codes, _, quantization), x = random_weight(name, 4096, 5120), activations(rows, 5120, torch.float16)
    quantized.linear(x, codes, quantization)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = quantized.linear(x, codes, quantization)
    x.normal_()
    graph.replay()
    assert torch.equal(y, quantized.linear(x, codes, quantization))


@pytest.mark.large
def test_a_stack_of_more_than_2_to_the_32_weights():
    codes, _, quantization = random_weight("fp8", 520, 2048, 4096)
    last = quantization._replace(scales=quantization.scales[-1])
    got = sm70.dequantize(codes, quantization, torch.float16)[-1]
    assert torch.equal(got, reference.dequantize(codes[-1], last, torch.float16))
