"""The decode GEMMs on the large tiles of a large batch, which a tiny model's widths do not reach."""

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")
from qwen_gdn.kernels import decode
from qwen_gdn.kernels.descriptors import Adapter, Weight

pytestmark = pytest.mark.gpu


def make_weight(outputs, inputs, rank):
    """A weight, and the fp32 matrix that it stands for."""
    data, down, up = (
        torch.randn(shape, device="cuda") / shape[1] ** 0.5
        for shape in [(outputs, inputs), (16, inputs), (outputs, 16)]
    )
    weight = Weight(data.bfloat16(), Adapter(down, up, 0.5) if rank else None)
    return weight, weight.data.float() + (0.5 * up @ down if rank else 0)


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
