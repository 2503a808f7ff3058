"""What the gated delta rule and the mixer share: lengths, packed batches, head geometries, layouts and states."""

import functools
import math

import pytest
import torch

from tests.kernels.calls import CALLS, launches_of
from tests.kernels.cases import (
    BF16,
    FP16,
    FP32,
    NARROW_VALUES,
    ODD_HEADS,
    PER_TOKEN,
    RELEASED,
    SMALL_HEADS,
    WIDE_HEADS,
    as_slices,
    dense,
    full,
    full_for_kernels,
    transposed,
    varlen,
)
from tests.kernels.harness import (
    MIXER,
    RECURRENT,
    RULE,
    assert_close,
    assert_matches_oracle,
    assert_same,
    cotangents_for,
    evaluate,
    expect,
    random_cotangents,
    run,
)

trainable = pytest.mark.parametrize("op", [RULE, MIXER], ids=str)
every_op = pytest.mark.parametrize("op", [RULE, MIXER, RECURRENT], ids=str)


def cotangents_if_trainable(op, inputs):
    return None if op is RECURRENT else random_cotangents(op, inputs)


@trainable
@pytest.mark.parametrize("shape", [BF16, *(pytest.param(x, marks=pytest.mark.full) for x in (FP16, FP32))], ids=str)
@pytest.mark.parametrize(
    "batch", [dense(2, 65), *map(full_for_kernels, [dense(6, 1), dense(1, 63), dense(1, 64), dense(1, 200)])], ids=str
)
def test_lengths_around_a_chunk(backend, op, shape, batch):
    assert_matches_oracle(op, backend, op.inputs(shape, batch))


@pytest.mark.parametrize(
    ("batch", "segments"), [(dense(1, 780), 3), full(dense(1, 1030), 4), full(varlen(1500, 0, 70), 2)], ids=str
)
def test_programs_that_share_a_long_sequence(triton_backend, batch, segments):
    """Nothing decays, so each segment depends on every chunk before it."""
    inputs = RULE.inputs(BF16, batch, "no decay")
    launches = launches_of(
        CALLS["rule"]._replace(trainable=False), inputs | {"output_final_state": True}, backend="triton"
    )
    ((kernel, args, _),) = (launch for launch in launches if "segments" in launch[0].arg_names)
    assert args[kernel.arg_names.index("segments")] == segments
    assert_close(run(RULE, triton_backend, inputs), expect(RULE, inputs), RULE.tolerance(BF16.dtype))


@trainable
@pytest.mark.parametrize("shape", [BF16, full_for_kernels(FP16), full_for_kernels(FP32)], ids=str)
def test_packed_batch(backend, op, shape):
    """Empty sequences come first, between and last; some sequences are shorter than the convolution."""
    assert_matches_oracle(op, backend, op.inputs(shape, varlen(0, 65, 1, 0, 2, 3, 64, 0)))


@trainable
@pytest.mark.parametrize("batch", [full_for_kernels(dense(2, 70)), varlen(3, 0, 70, 1)], ids=str)
def test_no_initial_states(backend, op, batch):
    assert_matches_oracle(op, backend, op.inputs(BF16, batch, states=False))


@trainable
@pytest.mark.parametrize("states", [False, full_for_kernels(True)], ids=["from zero", "from a state"])
def test_no_final_states(backend, op, states):
    inputs = op.inputs(FP16, varlen(70, 5), states=states)
    cotangents = random_cotangents(op, inputs, states=False)
    got = evaluate(functools.partial(op.function, backend=backend), op.outputs, inputs, cotangents)
    want = run(op, backend, inputs, cotangents)
    assert_same(got, {name: result for name, result in want.items() if name not in op.outputs[1:]})


@pytest.mark.parametrize(
    ("op", "result"),
    [full_for_kernels(RULE, "o"), (RULE, "state"), full_for_kernels(MIXER, "state"), (MIXER, "new_conv_state")],
    ids=str,
)
def test_only_one_result_has_a_gradient(backend, op, result):
    inputs = op.inputs(FP32, varlen(35, 0, 2))
    assert_matches_oracle(op, backend, inputs, cotangents={result: cotangents_for(op, inputs)[result]})


@every_op
@pytest.mark.parametrize("batch", [dense(2, 0), dense(0, 5), varlen(0, 0)], ids=str)
@pytest.mark.parametrize("states", [False, True], ids=["from zero", "from a state"])
def test_no_tokens(backend, op, batch, states):
    inputs = op.inputs(BF16, batch, states=states)
    cotangents = cotangents_if_trainable(op, inputs)
    assert_same(run(op, backend, inputs, cotangents), expect(op, inputs, cotangents))


@every_op
def test_packed_batch_of_no_sequences(backend, op):
    inputs = op.inputs(BF16, varlen())
    results = run(op, backend, inputs, cotangents_if_trainable(op, inputs))
    assert results[op.outputs[0]].shape == (1, 0, 2, 128)
    assert results["state"].shape == (0, 2, 128, 128)


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        *[(RULE, SMALL_HEADS), (RULE, NARROW_VALUES), (MIXER, ODD_HEADS), (MIXER, WIDE_HEADS)],
        *[full_for_kernels(MIXER, shape) for shape in (SMALL_HEADS, NARROW_VALUES)],
        *[full_for_kernels(RULE, shape) for shape in (ODD_HEADS, WIDE_HEADS)],
    ],
    ids=str,
)
def test_head_ratios_and_sizes(backend, op, shape):
    inputs = op.inputs(shape, varlen(66, 3) if shape.K <= 128 else varlen(35, 3))
    if op is MIXER and shape in (SMALL_HEADS, ODD_HEADS):
        inputs |= {"gate": "sigmoid", "beta_scale": 2.0}
    if op is RULE and shape in (SMALL_HEADS, NARROW_VALUES):
        inputs |= {"q": 3 * inputs["q"], "k": 5 * inputs["k"], "use_qk_l2norm_in_kernel": True}
    assert_matches_oracle(op, backend, inputs)


@pytest.mark.gpu
@trainable
@pytest.mark.parametrize("shape", RELEASED.values(), ids=str)
def test_head_counts_of_released_models(triton_backend, op, shape):
    assert_matches_oracle(op, triton_backend, op.inputs(shape, varlen(135, 0, 9)))


@pytest.mark.gpu
@trainable
@pytest.mark.parametrize("regime", ["ordinary", "no decay"])
def test_a_full_gpu(triton_backend, op, regime):
    """Enough programs to contend for every SM, over many chunks; the chunked fp64 reference stands in as oracle."""
    states = op is RULE or regime == "ordinary"  # the fourth case is a known miss; see test_hard_numerics.py
    inputs = op.inputs(RELEASED[16], varlen(1500, 63, 0, 700, 64, 1, 300), regime, states)
    cotangents = random_cotangents(op, inputs)
    got = run(op, triton_backend, inputs, cotangents)
    for _ in range(20):
        assert_same(run(op, triton_backend, inputs, cotangents), got)
    chunked = op._replace(oracle=op.on("reference"))
    assert_close(got, expect(chunked, inputs, cotangents), op.tolerance(torch.bfloat16))


@every_op
@pytest.mark.parametrize(("before", "width"), [full_for_kernels(16, None), (3, 811)], ids=["aligned", "unaligned"])
def test_slices_of_a_wider_tensor(backend, op, before, width):
    names = ("x", "z", "a", "b") if op is MIXER else ("q", "k", "v", "beta")
    inputs = op.inputs(BF16, dense(2, 9 if op is RECURRENT else 67))
    assert_matches_oracle(op, backend, as_slices(inputs, names, before, width))


@every_op
def test_transposed_inputs_and_gradients(backend, op):
    inputs = op.inputs(BF16, dense(2, 20))
    cotangents = None if op is RECURRENT else transposed(cotangents_for(op, inputs))
    assert_matches_oracle(op, backend, transposed(inputs), cotangents=cotangents)


@trainable
def test_expanded_gradients(backend, op):
    """What `.sum().backward()` sends: one number behind strides of 0."""
    inputs = op.inputs(FP32, dense(2, 20))
    ones = {name: x.new_ones(()).expand_as(x) for name, x in random_cotangents(op, inputs).items()}
    assert_matches_oracle(op, backend, inputs, cotangents=ones)


@every_op
@pytest.mark.parametrize("form", ["int64", "strided", full_for_kernels("host")])
def test_forms_of_cu_seqlens(backend, op, form):
    inputs = op.inputs(BF16, varlen(5, 0, 9))
    bounds = inputs["cu_seqlens"]
    other = {"int64": bounds.long(), "strided": bounds.repeat_interleave(2)[::2], "host": bounds.cpu()}[form]
    assert_same(run(op, backend, inputs | {"cu_seqlens": other}), run(op, backend, inputs))


@every_op
def test_initial_state_in_16_bits(backend, op):
    inputs = op.inputs(BF16, dense(2, 10))
    assert_matches_oracle(op, backend, inputs | {"initial_state": inputs["initial_state"].bfloat16()})


@trainable
@pytest.mark.parametrize("shape", [BF16, full_for_kernels(FP32)], ids=str)
def test_continuing_from_the_states_equals_one_pass(backend, op, shape):
    inputs = op.inputs(shape, dense(2, 89), states=False)
    states, outputs = {}, []
    for start, end in [(0, 70), (70, 71), (71, 73), (73, 89)]:
        segment = {name: x[:, start:end].contiguous() for name, x in inputs.items() if name in PER_TOKEN}
        results = run(op, backend, inputs | segment | states)
        outputs.append(results[op.outputs[0]])
        states = {"initial_state": results["state"]}
        if op is MIXER:
            states["conv_state"] = results["new_conv_state"]
    assert_close(results | {op.outputs[0]: torch.cat(outputs, 1)}, expect(op, inputs), op.tolerance(shape.dtype))


@pytest.mark.full_for_kernels
@trainable
def test_repeats_give_the_same_bits(backend, op):
    inputs = op.inputs(BF16, varlen(70, 0, 9))
    cotangents = random_cotangents(op, inputs)
    assert_same(run(op, backend, inputs, cotangents), run(op, backend, inputs, cotangents))


@every_op
@pytest.mark.parametrize("batch", [varlen(7, 5, 6), full_for_kernels(dense(3, 5))], ids=str)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from NumPy, in the interpreter
def test_nan_stays_in_its_sequence(backend, op, batch):
    inputs = op.inputs(BF16, batch)
    cotangents = cotangents_if_trainable(op, inputs)
    clean = run(op, backend, inputs, cotangents)
    for part in batch.select(inputs | (cotangents or {}), 1).values():
        part.fill_(math.nan)
    got = run(op, backend, inputs, cotangents)
    assert batch.select(got, 1)[op.outputs[0]].isnan().all()
    for neighbour in (0, 2):
        assert_same(batch.select(got, neighbour), batch.select(clean, neighbour))


@every_op
def test_autocast_changes_nothing(backend, op):
    inputs = op.inputs(FP32, dense(1, 20))
    with torch.autocast(inputs["initial_state"].device.type, torch.bfloat16):
        got = run(op, backend, inputs)
    assert_same(got, run(op, backend, inputs))
