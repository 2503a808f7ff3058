"""The SM70 backend: its tensor-core path on both architectures, and as much of the shared suite as CI can afford.

With `--full`, and on a GPU, the `backend` fixture runs the rest.
"""

import functools

import pytest
import torch

from qwen_gdn import env
from qwen_gdn.kernels import sm70
from qwen_gdn.kernels.ops import checks
from qwen_gdn.kernels.sm70 import build, norms
from tests.kernels import (
    emulation,
    test_bounds,
    test_decode_pool,
    test_decode_tree,
    test_hard_numerics,
    test_mixer,
    test_rule,
    test_sequences,
    test_torch_compile,
)
from tests.kernels.calls import CALLS, ON_SM70
from tests.kernels.cases import BF16, DEVICE, FP16, FP32, Shape, as_slices, dense, full, tree_inputs, varlen
from tests.kernels.harness import (
    MIXER,
    RECURRENT,
    RULE,
    assert_close,
    assert_matches_oracle,
    assert_same,
    cotangents_for,
    expect,
    random_cotangents,
    run,
)

trainable = pytest.mark.parametrize("op", [RULE, MIXER], ids=str)
emulated = pytest.mark.skipif(DEVICE.type == "cuda", reason="tests the emulation")
both_architectures = pytest.mark.parametrize("sm70_backend", [70, 75] if DEVICE.type == "cpu" else [75], indirect=True)


def in_fp16(inputs):
    return {name: x.half() if getattr(x, "dtype", None) == torch.bfloat16 else x for name, x in inputs.items()}


@both_architectures
@trainable
def test_packed_batch_on_tensor_cores(sm70_backend, op):
    assert_matches_oracle(op, sm70_backend, op.inputs(FP16, varlen(0, 66, 1, 0, 32, 3)))


@both_architectures
@pytest.mark.parametrize("regime", ["repeated keys", full("no decay"), full("resets"), full("beta up to 2")])
def test_hard_inputs_on_tensor_cores(sm70_backend, regime):
    assert_matches_oracle(RULE, sm70_backend, RULE.inputs(FP16, dense(1, 70), regime), regime)


@pytest.mark.parametrize("heads", [(2, 2), (1, 5), full((2, 6)), full((3, 12))], ids=str)
def test_groups_of_heads(sm70_backend, heads):
    """A group of five has more heads than `prepare` has warps."""
    assert_matches_oracle(MIXER, sm70_backend, MIXER.inputs(Shape(torch.float16, *heads), dense(1, 35)))


SHARED_CASES = [
    (test_sequences.test_lengths_around_a_chunk, MIXER, BF16, dense(2, 33)),
    (test_sequences.test_only_one_result_has_a_gradient, MIXER, "new_conv_state"),
    (test_sequences.test_no_tokens, MIXER, varlen(0, 0), True),
    (test_sequences.test_no_tokens, RULE, dense(0, 5), False),
    (test_sequences.test_slices_of_a_wider_tensor, RECURRENT, 3, 811),
    (test_sequences.test_transposed_inputs_and_gradients, MIXER),
    (test_sequences.test_forms_of_cu_seqlens, RULE, "int64"),
    (test_hard_numerics.test_gate_gradients_survive_strong_decay, RULE, FP16),
    (test_hard_numerics.test_extreme_gates, FP32, "resets"),
    (test_hard_numerics.test_l2norm_of_very_short_and_very_long_vectors, FP16, 300),
    (test_mixer.test_one_token_step, FP16),
    (test_mixer.test_options, {"gate": "sigmoid", "beta_scale": 2}),
    (test_mixer.test_gate_inputs_far_from_zero,),
    (test_rule.test_state_v_first, RECURRENT, FP32, True),
    (test_rule.test_gates_in_other_dtypes, RULE),
    (test_decode_pool.test_step, FP16),
    (test_decode_pool.test_pool_in_16_bits, torch.bfloat16),
    (test_decode_pool.test_slots_outside_the_pool_and_gaps_between_slots, [-1, 0, 5, 4, 2**31 - 1], 3),
    (test_decode_tree.test_branching_trees, FP32),
    (test_decode_tree.test_columns_are_clamped,),
    (test_decode_tree.test_slots_outside_the_pool_read_as_zeros, 4),
    (test_decode_tree.test_a_chain_equals_pool_steps, torch.float16),
]


@pytest.mark.parametrize("case", SHARED_CASES, ids=lambda case: case[0].__name__.removeprefix("test_"))
def test_shared_case(sm70_backend, case):
    case[0](sm70_backend, *case[1:])


@pytest.mark.parametrize(
    ("values", "gradients"), [(8000, 1e-2), (1e-3, 4000), full(1e-3, 1e-3)], ids=["large", "small", "both small"]
)
def test_fp16_operands_stay_in_range(sm70_backend, values, gradients):
    """Close keys with opposite values give residuals past 65,504; small inputs give products below fp16's least."""
    inputs = RULE.inputs(FP16, dense(1, 40), "repeated keys", states=False)
    signs = torch.tensor([1, -1] * 20, device=DEVICE)[:, None, None]
    inputs |= {"v": (values * signs * (5 + 0.5 * inputs["v"])).half(), "beta": inputs["beta"].float()}
    cotangents = {"o": gradients * cotangents_for(RULE, inputs)["o"]}
    got, want = run(RULE, sm70_backend, inputs, cotangents), expect(RULE, inputs, cotangents)
    names = ["o", "state", "d_g", "d_beta"]  # the other gradients are fp16, which need not hold them
    assert_close(*({name: x[name] for name in names} for x in (got, want)), RULE.tolerance(FP16.dtype, "repeated keys"))


def test_a_state_beyond_fp16(sm70_backend):
    """The gated norm hides its size, so every result and gradient is of ordinary size or in fp32."""
    inputs = MIXER.inputs(FP16, dense(1, 40))
    inputs["initial_state"] *= 1e7
    cotangents = random_cotangents(MIXER, inputs, states=False)
    got, want = run(MIXER, sm70_backend, inputs, cotangents), expect(MIXER, inputs, cotangents)
    names = ["y", "state", "d_x", "d_z", "d_initial_state"]
    assert_close(*({name: x[name] for name in names} for x in (got, want)), MIXER.tolerance(FP16.dtype))


def test_a_gradient_of_o_beyond_fp16(sm70_backend):
    """Tiny values make the gated norm multiply a scaled loss by hundreds; the gradients of x still fit."""
    inputs = MIXER.inputs(FP16, dense(1, 40), states=False)
    inputs["conv_weight"] = inputs["conv_weight"].float()
    inputs["conv_weight"][256:] *= 0.01
    inputs |= {name: inputs[name].float() for name in ("a", "b", "dt_bias")}
    assert_matches_oracle(MIXER, sm70_backend, inputs, cotangents={"y": 256 * cotangents_for(MIXER, inputs)["y"]})


@trainable
@pytest.mark.parametrize(("before", "width"), [full(16, None), (3, 811)], ids=["aligned", "unaligned"])
def test_slices_in_fp16(sm70_backend, op, before, width):
    names = ("x", "z", "a", "b") if op is MIXER else ("q", "k", "v", "beta")
    assert_matches_oracle(op, sm70_backend, as_slices(op.inputs(FP16, dense(2, 9)), names, before, width))


def test_aligned_slices_are_read_in_place(sm70_backend):
    inputs, read = as_slices(CALLS["mixer"].inputs(dense(2, 3)), ("x", "z", "a", "b"), 16), set()
    with sm70.tracing(lambda kernel, args: read.update(x.data_ptr() for x in args if torch.is_tensor(x))):
        CALLS["mixer"].function(**inputs, backend=sm70_backend)
    assert {inputs[name].data_ptr() for name in "xzab"} <= read


@pytest.mark.parametrize("poison", [torch.nan, full(torch.inf)])
def test_a_poisoned_sequence_spoils_no_gain_of_another(sm70_backend, poison):
    batch = varlen(3, 2, 4)
    inputs = MIXER.inputs(FP16, batch)
    cotangents = random_cotangents(MIXER, inputs)
    clean = run(MIXER, sm70_backend, inputs, cotangents)
    for part in batch.select(inputs | cotangents, 1).values():
        part.fill_(poison)
    got = run(MIXER, sm70_backend, inputs, cotangents)
    assert not batch.select(got, 1)["y"].isfinite().any()
    for neighbour in (0, 2):
        assert_same(batch.select(got, neighbour), batch.select(clean, neighbour))


def test_more_tokens_and_nodes_than_are_staged_at_once(sm70_backend):
    assert_matches_oracle(RECURRENT, sm70_backend, RECURRENT.inputs(FP16, varlen(35, 16)))
    inputs = tree_inputs(FP16, [18], [list(range(18))], [[node // 2 for node in range(18)]], [5], 18)
    test_decode_tree.assert_decodes(sm70_backend, inputs)


def test_column_groups_change_no_result(sm70_backend, monkeypatch):
    inputs, results = RECURRENT.inputs(FP16, varlen(18, 1)) | {"use_qk_l2norm_in_kernel": True}, []
    for groups in (1, 2, 4, 8):
        monkeypatch.setenv(env.SM70_COLUMN_GROUPS, str(groups))
        assert sm70.resolve_column_groups_per_block_sm70(19, 1, 2) == groups
        results.append(run(RECURRENT, sm70_backend, inputs))
        assert_same(results[-1], results[0])


@pytest.mark.parametrize("name", ["mixer", "tree", full("rule"), full("recurrent")])
@pytest.mark.parametrize("fault", [x if x in ("negative", "extreme") else full(x) for x in test_bounds.MALFORMED])
def test_malformed_cu_seqlens_stay_inside_the_tensors(sm70_backend, monkeypatch, name, fault):
    """The emulation checks every address. On a GPU, let compute-sanitizer do so."""
    monkeypatch.setattr(checks, "_check_boundaries", lambda *arguments: None)  # as if they were on a GPU
    inputs = in_fp16(CALLS[name].inputs(test_bounds.BATCH))
    given = {name: x.clone() for name, x in inputs.items() if torch.is_tensor(x) and name != "state"}
    bounds = inputs["cu_seqlens"].new_tensor(test_bounds.MALFORMED[fault])
    CALLS[name].run(inputs | {"cu_seqlens": bounds}, backend=sm70_backend)
    assert_same({name: inputs[name] for name in given}, given)


def test_pool_rows_at_an_odd_distance(sm70_backend):
    inputs = in_fp16(CALLS["pool"].inputs(dense(1, 3)))
    rows = torch.nn.functional.pad(inputs["mixed_qkv"], (1, 2))[:, 1:-2]
    test_decode_pool.assert_decodes(sm70_backend, inputs | {"mixed_qkv": rows})


def test_a_64_bit_slot_does_not_wrap_into_the_pool(sm70_backend):
    inputs = CALLS["pool"].inputs(dense(1, 2))
    test_decode_pool.assert_decodes(sm70_backend, inputs | {"state_indices": torch.tensor([2**32, 1], device=DEVICE)})


@pytest.mark.full
@pytest.mark.parametrize("name", ON_SM70)
def test_one_compiled_graph_serves_every_length(sm70_backend, name):
    torch.compiler.reset()
    test_torch_compile.test_one_graph_serves_every_length(sm70_backend, CALLS[name])


@pytest.mark.full
@pytest.mark.parametrize("name", ON_SM70)
def test_schemas_and_shape_functions(sm70_backend, name):
    test_torch_compile.test_custom_ops_match_their_schemas_and_shape_functions(sm70_backend, CALLS[name], True)


@emulated
def test_the_emulation_notices_a_stray_load(sm70_backend):
    with pytest.raises(emulation.Fault, match="stray access in l2norm_backward"):
        norms.l2norm_backward(torch.ones(1, 2, 1, 128).half(), torch.ones(255))


@emulated
@pytest.mark.parametrize(
    ("name", "barrier"),
    [("prepare.cu", "    __syncthreads();\n\n"), full("scan.cuh", "        __syncwarp();\n        return")],
    ids=["block", "warp"],
)
def test_the_emulation_notices_a_missing_barrier(sm70_backend, monkeypatch, name, barrier):
    intact = build.sources

    def without_it(file):
        text = intact(file).get(name)
        affected = text and (file == name or f'#include "{name}"' in intact(file)[file])
        return intact(file) | ({name: text.replace(barrier, barrier.split(";", 1)[1])} if affected else {})

    monkeypatch.setattr(build, "sources", without_it)
    monkeypatch.setattr(emulation, "library", functools.cache(emulation.library.__wrapped__))
    inputs = RULE.inputs(FP16, dense(1, 32))
    with pytest.raises(AssertionError, match="relative errors"):
        assert_close(run(RULE, sm70_backend, inputs), expect(RULE, inputs), RULE.tolerance(FP16.dtype))
