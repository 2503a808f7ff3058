import pytest
import torch

from qwen_gdn.kernels import gdn_decode_pool
from tests.kernels import oracle
from tests.kernels.cases import BASIC, BF16, DEVICE, DTYPES, FP32, GEOMETRIES, pool_inputs
from tests.kernels.harness import TOLERANCE, assert_close, in_fp64


def assert_decodes(backend, inputs, **extra):
    state, before = inputs["state"], inputs["state"].clone()
    want, want_state = oracle.pool(**in_fp64(inputs))
    got = gdn_decode_pool(**inputs, **extra, backend=backend)
    assert got.dtype == inputs["mixed_qkv"].dtype
    assert_close({"output": got}, {"output": want}, TOLERANCE["ordinary"][got.dtype])
    indices = inputs["state_indices"].tolist()
    for slot in range(len(state)):
        if slot in indices:
            assert_close({slot: state[slot]}, {slot: want_state[slot]}, TOLERANCE["ordinary"][state.dtype])
        else:
            assert torch.equal(state[slot], before[slot])
    assert not any(got[row].any() for row, slot in enumerate(indices) if not 0 <= slot < len(state))
    return got


@pytest.mark.parametrize("shape", BASIC + GEOMETRIES, ids=str)
def test_step(backend, shape):
    assert_decodes(backend, pool_inputs(shape, [3, 0, 4]))


@pytest.mark.parametrize("pool_dtype", DTYPES[:2], ids=str)
def test_pool_in_16_bits(backend, pool_dtype):
    assert_decodes(backend, pool_inputs(BF16, [1, 2], pool_dtype=pool_dtype))


@pytest.mark.parametrize("indices", [[-1, 0, 5, 4, 2**31 - 1, -(2**31)], [-1, -1, 7], []], ids=str)
@pytest.mark.parametrize("gap", [0, 64, 3])
def test_slots_outside_the_pool_and_gaps_between_slots(backend, indices, gap):
    inputs = pool_inputs(BF16, indices)
    size = inputs["state"][0].numel()
    memory = torch.full((7, size + gap), 7.0, device=DEVICE)
    inputs["state"] = memory[1:6, :size].view(inputs["state"].shape).copy_(inputs["state"])
    assert_decodes(backend, inputs)
    assert (memory[[0, 6]] == 7).all()
    assert (memory[:, size:] == 7).all()


def test_empty_pool(backend):
    assert_decodes(backend, pool_inputs(BF16, [0, -1], slots=0))


def test_output_is_filled_and_returned(backend):
    output = torch.full((2, 2, 128), torch.nan, dtype=torch.bfloat16, device=DEVICE)
    assert assert_decodes(backend, pool_inputs(BF16, [-1, 2]), output=output) is output


def test_strided_rows_and_int64_indices(backend):
    inputs = pool_inputs(BF16, [4, 1, 2])
    wide = torch.cat([inputs[name] for name in ("mixed_qkv", "a", "b")], 1)
    inputs |= zip(("mixed_qkv", "a", "b"), wide.split([BF16.channels, 2, 2], 1), strict=True)
    assert_decodes(backend, inputs | {"state_indices": inputs["state_indices"].long().repeat_interleave(2)[::2]})


def test_scale_without_l2norm(backend):
    inputs = pool_inputs(FP32, [4, 1])
    inputs["mixed_qkv"] *= 0.08
    assert_decodes(backend, inputs | {"scale": 0.5, "use_qk_l2norm_in_kernel": False})


def test_refuses_a_backward(backend):
    inputs = pool_inputs(BF16, [1])
    inputs["A_log"].requires_grad_()
    output = gdn_decode_pool(**inputs, backend=backend)
    assert not inputs["state"].requires_grad
    with pytest.raises(RuntimeError, match="no backward"):
        output.sum().backward()
