"""The decode GEMMs of a few rows and of many, at sizes that a tiny model does not reach."""

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")
from qwen_gdn.kernels import decode
from qwen_gdn.kernels.descriptors import Adapter, Weight
from qwen_gdn.kernels.triton.runtime import logged
from tests.kernels.cases import DEVICE, full
from tests.kernels.test_bounds import guarded  # noqa: F401


def make_weight(outputs, inputs, rank):
    """A weight, and the fp32 matrix that it stands for."""
    data, down, up = (
        torch.randn(shape, device="cuda") / shape[1] ** 0.5
        for shape in [(outputs, inputs), (16, inputs), (outputs, 16)]
    )
    weight = Weight(data.bfloat16(), Adapter(down, up, 0.5) if rank else None)
    return weight, weight.data.float() + (0.5 * up @ down if rank else 0)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "hidden", "rank"), [(65, 1024, 0), (200, 1024, 16), (500, 4096, 0)])
def test_many_rows_match_torch(rows, hidden, rank):
    torch.manual_seed(0)
    residual, low = torch.randn(rows, hidden, device="cuda"), torch.zeros(rows, 1024, device="cuda")
    norm = decode.Norm(torch.zeros(hidden, device="cuda").bfloat16(), 1e-6, residual.bfloat16())
    normed, before = F.rms_norm(residual, (hidden,), eps=1e-6), residual.clone()
    weights, matrices = zip(*(make_weight(size, hidden, rank) for size in (6144, 2048, 16, 16)), strict=True)
    projected, gated = residual.new_zeros((rows, 8224)), norm.output.new_zeros((rows, 3584))
    (gate, gate_matrix), (up, up_matrix) = (make_weight(3584, hidden, rank) for _ in range(2))
    down, down_matrix = make_weight(hidden, 3584, rank)
    decode.project(residual, norm, weights, low, projected, first=True)
    decode.project_gated(residual, norm, gate, up, low, gated)
    decode.project_onto(gated, down, low, residual)
    for got, want in [
        (projected, normed @ torch.cat(matrices).T),
        (gated, F.silu(normed @ gate_matrix.T) * (normed @ up_matrix.T)),
        (residual - before, gated.float() @ down_matrix.T),
    ]:
        assert (got - want).norm() < 6e-3 * want.norm()


@pytest.mark.usefixtures("guarded")
@pytest.mark.parametrize(
    ("rows", "hidden", "intermediate", "dtype"),
    [
        (3, 72, 44, torch.float16),
        full(2, 20, 12, torch.bfloat16),
        full(8, 136, 600, torch.bfloat16),
        *(pytest.param(rows, 1024, 3584, torch.bfloat16, marks=pytest.mark.gpu) for rows in (2, 5, 8)),
        pytest.param(8, 2048, 512, torch.float16, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_up_to_eight_rows_take_one_launch_with_their_norm(rows, hidden, intermediate, dtype):
    def randn(*shape):
        return (torch.randn(shape, device=DEVICE) / shape[-1] ** 0.5).to(dtype)

    torch.manual_seed(0)
    residual, sizes = 3e4 * torch.randn(rows, hidden, device=DEVICE), (intermediate, 16, 3, 2)  # beyond fp16's range
    norm = decode.Norm(4 * randn(hidden), 1e-6, torch.empty_like(residual, dtype=dtype))
    normed = F.rms_norm(residual.double(), (hidden,), 1 + norm.weight.double(), norm.eps)
    inputs, (gate, up) = [randn(size, hidden) for size in sizes], randn(2, intermediate, hidden)
    down, taps, history = randn(hidden, intermediate), randn(intermediate, 4), randn(rows, intermediate, 4)
    want = normed @ torch.cat(inputs).double().T
    window = torch.cat([history[..., 1:], want[:, :intermediate, None]], 2)
    want[:, :intermediate] = F.silu((window * taps).sum(2))

    slots = torch.arange(rows, dtype=torch.int32, device=DEVICE)
    convolution, total = decode.Convolution(taps, history, slots, slots >= 0), torch.ones_like(residual)
    projected, gated = residual.new_zeros(rows, sum(sizes)), norm.output.new_zeros(rows, intermediate)
    with logged() as launches:
        decode.project(residual, norm, list(map(Weight, inputs)), residual, projected, convolution, first=True)
        decode.project_gated(residual, norm, Weight(gate), Weight(up), residual, gated)
        decode.project_onto(gated, Weight(down), residual, total)
    assert [launch.constants.get("BM") for launch in launches] == [8, 8, 8]
    for got, expected in [
        (projected, want),
        (history, window),
        (gated, F.silu(normed @ gate.double().T) * (normed @ up.double().T)),
        (total - 1, gated.double() @ down.double().T),
    ]:
        assert (got - expected).norm() < (6e-3 if dtype == torch.bfloat16 else 1e-3) * expected.norm()
