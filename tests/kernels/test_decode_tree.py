import pytest
import torch

from qwen_gdn.kernels import gdn_decode_pool, gdn_decode_tree
from tests.kernels import oracle
from tests.kernels.cases import BASIC, BF16, FP16, FP32, ODD_HEADS, tree_inputs
from tests.kernels.harness import TOLERANCE, assert_close, in_fp64


def assert_decodes(backend, inputs):
    state, before = inputs["state"], inputs["state"].clone()
    want, want_state = oracle.tree(**in_fp64(inputs), pool_dtype=state.dtype)
    got = gdn_decode_tree(**inputs, backend=backend)
    assert got.dtype == inputs["mixed_qkv"].dtype
    assert_close(dict(enumerate(got)), dict(enumerate(want)), TOLERANCE["ordinary"][got.dtype])
    for slot in range(len(state)):
        if torch.equal(want_state[slot], before[slot].double()):
            assert torch.equal(state[slot], before[slot])
        else:
            assert_close({slot: state[slot]}, {slot: want_state[slot]}, TOLERANCE["ordinary"][state.dtype])


@pytest.mark.parametrize("shape", [*BASIC, pytest.param(ODD_HEADS, marks=pytest.mark.full)], ids=str)
def test_branching_trees(backend, shape):
    """Each root starts from a slot that its own tree then overwrites."""
    slots, parents = [[0, 1, 2, 3], [7, 5, 6, 4]], [[-1, 0, 0, 1], [3, -1, 1, 0]]
    assert_decodes(backend, tree_inputs(shape, [4, 3], slots, parents, [3, 1]))


def test_columns_are_clamped(backend):
    slots, parents = [[0, 1, 2], [3, 4, 5], [6, 7, -1]], [[0, -(2**31), 2**31 - 1], [0, -1, 3], [0, 0, 0]]
    assert_decodes(backend, tree_inputs(FP32, [3, 3, 1], slots, parents, [0, 9, -(2**31)]))


@pytest.mark.parametrize("pool_size", [4, 0])
def test_slots_outside_the_pool_read_as_zeros(backend, pool_size):
    slots, parents = [[-1, 0, 4], [1, 2**31 - 1, 2]], [[0, 0, 1], [0, 0, 1]]
    assert_decodes(backend, tree_inputs(FP32, [3, 3], slots, parents, [1, 1], pool_size))


def test_empty_sequences_and_nodes_past_the_width_are_left_alone(backend):
    inputs = tree_inputs(FP16, [0, 4, 0, 1], [[0, 1], [2, 3], [4, 5], [6, 7]], [[0, 0]] * 4, [1, 2, 1, 2])
    output = inputs["a"].new_full((5, 2, 128), 7)
    assert gdn_decode_tree(**inputs | {"state": inputs["state"].clone()}, output=output, backend=backend) is output
    assert (output == 7).flatten(1).all(1).tolist() == [False, False, True, True, False]
    assert_decodes(backend, inputs)


@pytest.mark.parametrize("pool_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_chain_equals_pool_steps(backend, pool_dtype):
    """With fp32 outputs, a child that missed the rounding of a bf16 pool would stand out."""
    inputs = tree_inputs(FP32, [3], [[1, 1, 1]], [[0, 0, 1]], [1], 2, pool_dtype)
    pool, slot = inputs["state"].clone(), inputs["state_indices"][0, :1]
    rows = zip(*(inputs[name].split(1) for name in ("mixed_qkv", "a", "b")), strict=True)
    steps = [gdn_decode_pool(*row, inputs["A_log"], inputs["dt_bias"], pool, slot, backend=backend) for row in rows]
    got = gdn_decode_tree(**inputs, backend=backend)
    assert_close({"output": got}, {"output": torch.cat(steps)}, TOLERANCE["ordinary"][torch.float32])


def test_int64_strided_indices_and_options(backend):
    inputs = tree_inputs(BF16, [2, 2], [[0, 1], [2, 3]], [[0, 0], [0, 0]], [2, 1])
    for name in ("state_indices", "parent_ids", "num_accepted_tokens", "cu_seqlens"):
        inputs[name] = inputs[name].long().repeat_interleave(2, -1)[..., ::2]
    inputs["mixed_qkv"] *= 0.08
    assert_decodes(backend, inputs | {"scale": 0.5, "use_qk_l2norm_in_kernel": False})


def test_refuses_a_backward(backend):
    inputs = tree_inputs(BF16, [1], [[0]], [[0]], [1])
    inputs["a"].requires_grad_()
    with pytest.raises(RuntimeError, match="gdn_decode_tree has no backward"):
        gdn_decode_tree(**inputs, backend=backend).sum().backward()
