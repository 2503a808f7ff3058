"""The decode step's update of the recurrent states, against the recurrence in fp64."""

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")
from qwen_gdn.kernels import decode
from qwen_gdn.kernels.decode import tiles
from qwen_gdn.kernels.descriptors import RowMetadata, Weight
from qwen_gdn.kernels.launch import gpu_info
from tests.kernels.cases import DEVICE, full
from tests.kernels.test_bounds import guarded  # noqa: F401


@pytest.mark.usefixtures("guarded")
@pytest.mark.parametrize(
    ("rows", "key_dim", "value_dim"),
    [(2, 72, 96), full(2, 128, 256), full(2, 256, 64), pytest.param(300, 128, 128, marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("processors", [1, 1000], ids=["in tiles", "whole"])
def test_an_active_row_advances_its_own_slot(monkeypatch, processors, rows, key_dim, value_dim):
    monkeypatch.setattr(tiles, "gpu_info", lambda device: gpu_info(device)._replace(processors=processors))
    torch.manual_seed(0)
    sizes = key_dim, key_dim, 2 * value_dim, 2 * value_dim, 2, 2  # one key head serves two value heads
    projected, states = torch.randn(rows, sum(sizes)), torch.randn(rows, 2, key_dim, value_dim)
    A_log, dt_bias, weight = torch.randn(2) - 2, torch.randn(2), torch.randn(value_dim)
    active, slots = torch.arange(rows) > 0, torch.randperm(rows).int()

    q, k, v, z, a, b = projected.double().split(sizes, 1)
    q, k = (F.normalize(x)[:, None, :, None] for x in (q, k))
    v, z = (x.view(rows, 2, 1, value_dim) for x in (v, z))
    want = states[slots] * torch.exp(-A_log.exp() * F.softplus(a + dt_bias))[..., None, None]
    want += k * b.sigmoid()[..., None, None] * (v - k.mT @ want)
    outputs = F.rms_norm(q.mT @ want / key_dim**0.5, (value_dim,), weight.double(), 1e-6) * F.silu(z)
    want[0], outputs[0] = states[slots[0]], 0

    tensors = [x.to(DEVICE) for x in (projected, states, A_log, dt_bias, weight)]
    metadata, out = RowMetadata(active.to(DEVICE), slots.to(DEVICE), *[None] * 4), tensors[0].new_zeros(rows, sizes[2])
    decode.advance(*tensors, 1e-6, metadata, Weight(out), out, out)
    assert (tensors[1].cpu()[slots] - want).norm() < 1e-5 * want.norm()
    assert (out.cpu() - outputs.flatten(1)).norm() < 1e-5 * outputs.norm()
