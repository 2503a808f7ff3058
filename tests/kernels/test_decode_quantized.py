"""The GEMMs of the decode step on quantized weights, against the dequantized matrices in fp64."""

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")
from qwen_gdn.kernels import decode
from qwen_gdn.kernels.launch import gpu_info
from qwen_gdn.kernels.triton.runtime import logged
from tests.kernels.cases import DEVICE
from tests.kernels.quantized_cases import operand_of, random_weight
from tests.kernels.test_bounds import guarded  # noqa: F401

pytestmark = pytest.mark.usefixtures("guarded")

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
TOLERANCE = {BF16: 6e-3, FP16: 1e-3, FP32: 1e-5}
NAMES = ["fp8", "fp8-small-blocks", "fp8-row", "fp8-tensor", "int4", "int4-128", "int4-zeros", "int4-zeros-48", "nvfp4"]


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def label(value):
    return "+".join(value) if isinstance(value, tuple) else str(value).removeprefix("torch.")


def assert_close(got, want, dtype):
    assert (got.double() - want).norm() < TOLERANCE[dtype] * want.norm()


def product(x, weight, dtype):
    """x weight^T in fp64. Several rows take the tensor cores, so both operands are first rounded to `dtype`."""
    dtype = dtype if len(x) > 1 else FP32
    return x.to(dtype).double() @ operand_of(weight, dtype).T


def inputs(rows, width, dtype):
    """A residual stream, its norm, the normalized rows in fp64, and scratch memory for adapters."""
    torch.manual_seed(0)
    residual = torch.randn(rows, width, device=DEVICE)
    norm = decode.Norm((torch.randn(width, device=DEVICE) / 4).to(dtype), 1e-6, torch.empty_like(residual, dtype=dtype))
    normed = F.rms_norm(residual.double(), (width,), 1 + norm.weight.double(), norm.eps)
    return residual, norm, normed, residual.new_zeros(rows, 1024)


@pytest.mark.parametrize(
    ("names", "rows", "width", "dtype", "rank"),
    [
        (("fp8", "fp8-tensor", "dense", "dense"), 1, 384, FP32, 0),
        (("int4-zeros", "dense", "nvfp4", "int4"), 1, 96, BF16, 4),
        (("int4", "fp8-small-blocks", "dense", "nvfp4"), 3, 160, BF16, 4),
        *(
            full((name, name, "dense", "dense"), rows, 1152, dtype, rank)
            for name in NAMES
            for rows, dtype, rank in [(1, FP32, 0), (1, FP16, 4), (35, FP16, 0)]
        ),
    ],
    ids=label,
)
def test_mixed_formats_with_the_convolution(names, rows, width, dtype, rank):
    residual, norm, normed, low = inputs(rows, width, dtype)
    sizes, ranks = (21, 16, 3, 2), (rank, 0, 2 * rank, rank)
    weights = [random_weight(*x, width, dtype=dtype, rank=r) for *x, r in zip(names, sizes, ranks, strict=True)]
    taps, history = torch.randn(21, 4, device=DEVICE).to(dtype), torch.randn(rows, 21, 4, device=DEVICE).to(dtype)
    slots, out = torch.arange(rows, dtype=torch.int32, device=DEVICE), residual.new_zeros(rows, sum(sizes))
    want = torch.cat([product(normed, weight, dtype) for weight in weights], 1)
    window = torch.cat([history[..., 1:], want[:, :21, None]], 2)
    want[:, :21] = F.silu((window * taps).sum(2))
    decode.project(residual, norm, weights, low, out, decode.Convolution(taps, history, slots, slots >= 0), first=True)
    assert_close(out, want, dtype)
    assert_close(history, window, dtype)


@pytest.mark.parametrize(
    ("names", "rows", "width", "dtype", "rank"),
    [
        (("int4", "int4", "int4-zeros-48"), 1, 1056, FP32, 0),
        (("nvfp4", "dense", "fp8-row"), 1, 64, FP16, 4),
        (("dense", "fp8", "nvfp4"), 2, 80, FP32, 4),
        *(
            full((name,) * 3, rows, width, dtype, rank)
            for name in NAMES
            for rows, width, dtype, rank in [(1, 2304, BF16, 4), (2, 384, BF16, 0), (70, 384, FP32, 4)]
        ),
    ],
    ids=label,
)
def test_an_mlp(names, rows, width, dtype, rank):
    residual, norm, normed, low = inputs(rows, width, dtype)
    gate, up = (random_weight(name, 19, width, dtype=dtype, rank=rank) for name in names[:2])
    gated = norm.output.new_zeros(rows, 19)
    decode.project_gated(residual, norm, gate, up, low, gated)
    assert_close(gated, F.silu(product(normed, gate, dtype)) * product(normed, up, dtype), dtype)

    down, x, total = random_weight(names[2], 19, width, rank=rank), normed.to(dtype), residual.new_ones(rows, 19)
    decode.project_onto(x, down, low, total)
    assert_close(total - 1, product(x, down, dtype), dtype)


@pytest.mark.parametrize(
    ("name", "rows", "outputs", "width", "dtype", "rank", "splits"),
    [
        ("int4-zeros", 3, 70, 256, BF16, 4, 2),
        full("fp8", 40, 70, 2048, FP16, 0, 8),
        full("nvfp4", 2, 19, 1152, BF16, 0, 1),
    ],
    ids=label,
)
def test_split_k_sums_each_range_once_and_can_run_again(name, rows, outputs, width, dtype, rank, splits):
    _, _, normed, low = inputs(rows, width, dtype)
    weight, x, total = random_weight(name, outputs, width, rank=rank), normed.to(dtype), low.new_ones(rows, outputs)
    scratch = decode.split_scratch(total)
    for count in (1, 2):
        scratch.partials.fill_(torch.nan)
        with logged() as launches:
            decode.project_onto(x, weight, low, total, scratch=scratch)
        assert_close(total - 1, count * product(x, weight, dtype), dtype)
    if gpu_info(DEVICE).capability == 90:
        assert launches[-1].constants["SPLITS"] == splits


@pytest.mark.parametrize(
    ("names", "rows", "rank"), [(("int4", "nvfp4"), 3, 4), full(("fp8", "dense"), 40, 0)], ids=label
)
def test_split_k_serves_several_matrices_and_the_gate(names, rows, rank):
    residual, norm, normed, low = inputs(rows, 256, FP16)
    gate, up = (random_weight(name, 19, 256, dtype=FP16, rank=rank) for name in names)
    weights, scratch = [gate, random_weight("dense", 3, 256, dtype=FP16), up], decode.split_scratch(residual)
    projected, gated = residual.new_zeros(rows, 41), norm.output.new_zeros(rows, 19)
    with logged() as launches:
        decode.project(residual, norm, weights, low, projected, scratch=scratch)
        decode.project_gated(residual, norm, gate, up, low, gated, scratch)
    want = torch.cat([product(normed, weight, FP16) for weight in weights], 1)
    assert_close(projected, want, FP16)
    assert_close(gated, F.silu(want[:, :19]) * want[:, 22:], FP16)
    if gpu_info(DEVICE).capability == 90:
        assert [launch.constants["SPLITS"] for launch in launches[1::2]] == [2, 2]
        assert launches[-1].constants["BRANCHES"][0].left.in_fragments


def test_an_adapter_whose_down_projection_comes_in_parts():
    _, _, normed, low = inputs(1, 64, FP32)
    weight, x, total = random_weight("int4", 19, 64, rank=4), normed.float(), low.new_zeros(1, 19)
    low[0, :8] = weight.adapter.scale * (weight.adapter.down * x).view(4, 2, 32).sum(2).T.flatten()
    decode.project_onto(x, weight, low, total, parts=2)
    assert_close(total, product(x, weight, FP32), FP32)


def run_experts(names, experts, hidden, width, dtype, rank, grouped):
    residual, norm, normed, low = inputs(2, hidden, dtype)
    chosen, active = [experts - 1, 1], torch.tensor([False, True], device=DEVICE)
    gate_up = random_weight(names[0], experts, 2 * width, hidden, dtype=dtype, rank=rank)
    down = random_weight(names[1], experts, hidden, width, dtype=dtype, rank=rank)
    shared_down = random_weight(names[2], hidden, 2 * width, dtype=dtype, rank=rank)
    shared, routed = torch.randn(2, 2 * width, device=DEVICE).to(dtype), norm.output.new_zeros(2, 2, width)
    routing = decode.Routing(torch.tensor([[0, 0], chosen], device=DEVICE).int(), torch.rand(2, 3, device=DEVICE))

    weights, operands = routing.weights[1].double(), dtype if grouped else FP32
    gate, up = (operand_of(gate_up, operands, chosen) @ normed[1].to(operands).double()).chunk(2, 1)
    want = weights[:2] @ (operand_of(down, operands, chosen) @ (F.silu(gate) * up)[..., None])[..., 0]
    want += weights[2] * operand_of(shared_down, operands) @ shared[1].double()

    got, shared_low = residual.clone(), low.clone()
    if grouped:
        groups = decode.Groups(routing.chosen.new_zeros(experts, 2), routing.chosen.new_zeros(experts))
        outputs, shared_output = got.new_zeros(2, 2, hidden), got.new_zeros(2, hidden)
        decode.normalize(got, norm)
        decode.group(routing, active, groups)
        decode.project(shared, None, [shared_down], shared_low, shared_output)
        decode.expand_grouped(norm.output, gate_up, routing, groups, low, routed)
        decode.contract_grouped(routed, down, routing, groups, low, outputs)
        decode.combine(outputs, shared_output, routing, active, got)
    else:
        decode.expand(got, norm, gate_up, routing, active, low, routed)
        decode.contract(routed, down, shared, shared_down, routing, active, low, shared_low, got)
    assert torch.equal(got[0], residual[0])
    assert_close(got[1].double() - residual[1], want, dtype)


@pytest.mark.parametrize(
    ("names", "hidden", "width", "dtype", "rank"),
    [
        (("nvfp4-halves", "int4-zeros", "fp8-small-blocks"), 48, 16, FP32, 2),
        full(("int4", "int4", "dense"), 96, 32, BF16, 0),
        full(("dense", "dense", "int4-zeros"), 40, 24, BF16, 2),
        full(("fp8-small-blocks", "dense", "dense"), 48, 21, FP32, 0),
        full(("dense", "nvfp4-halves", "nvfp4-halves"), 42, 48, FP32, 0),
        *(full((name,) * 3, 96, 96, FP16, 0) for name in NAMES if name != "int4-128"),
        *(pytest.param((name,) * 3, 2048, 512, BF16, 0, marks=pytest.mark.gpu) for name in ("fp8", "int4", "nvfp4")),
    ],
    ids=label,
)
@pytest.mark.parametrize("grouped", [False, True])
def test_the_chosen_experts_reach_the_active_rows(names, hidden, width, dtype, rank, grouped):
    run_experts(names, 3, hidden, width, dtype, rank, grouped)


@pytest.mark.large
@pytest.mark.parametrize("name", ["fp8", "int4"])
@pytest.mark.parametrize("grouped", [False, True])
def test_experts_of_more_than_2_to_the_31_weights(name, grouped):
    run_experts((name,) * 3, 513, 4096, 1024, BF16, 0, grouped)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8", "int4", "int4-zeros", "nvfp4"])
@pytest.mark.parametrize("rows", [1, 2, 32, 200])
def test_the_widths_of_the_27b(name, rows):
    residual, norm, normed, low = inputs(rows, 5120, BF16)
    (gate, up), down = (random_weight(name, 17408, 5120) for _ in range(2)), random_weight(name, 5120, 17408)
    scratch, results = decode.split_scratch(residual), []
    for _ in range(20):  # a race would change the bits
        if scratch is not None:
            scratch.partials.fill_(torch.nan)
        gated, total = norm.output.new_zeros(rows, 17408), torch.zeros_like(residual)
        decode.project_gated(residual, norm, gate, up, low, gated, scratch)
        decode.project_onto(gated, down, low, total, scratch=scratch)
        results.append(total)
    assert all(torch.equal(result, total) for result in results)
    assert_close(gated, F.silu(product(normed, gate, BF16)) * product(normed, up, BF16), BF16)
    assert_close(total, product(gated, down, BF16), BF16)
