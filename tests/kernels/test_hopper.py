"""The TileLang back end: the shared cases that CI can afford in emulation, and the cuts of long sequences."""

import math

import pytest
import torch

from qwen_gdn.kernels import chunk_local_cumsum, group_reduce_vector
from tests.kernels.cases import BF16, DEVICE, FP16, RELEASED, Shape, dense, normal, pack
from tests.kernels.harness import (
    MIXER,
    RULE,
    assert_close,
    assert_matches_oracle,
    assert_same,
    expect,
    random_cotangents,
    run,
)

trainable = pytest.mark.parametrize("op", [RULE, MIXER], ids=str)
ONE_HEAD = Shape(torch.bfloat16, 1, 1)


@pytest.fixture
def kept(tilelang_backend, monkeypatch):
    """What each forward pass keeps."""
    from qwen_gdn.kernels.tilelang import passes
    from qwen_gdn.kernels.triton import plans

    found, forward = [], passes.forward

    def watched(*args):
        state, own = forward(*args)
        found.append(own)
        return state, own

    monkeypatch.setattr(passes, "forward", watched)
    monkeypatch.setattr(plans, "_may_plan", lambda first: False)
    return found


def with_gates(inputs, rates):
    return inputs | {"g": torch.tensor(rates, device=DEVICE).expand_as(inputs["g"]).contiguous()}


@trainable
def test_pack(tilelang_backend, op):
    assert_matches_oracle(op, tilelang_backend, op.inputs(BF16, pack(0, 65, 1, 0, 64, 0)))


@pytest.mark.full
@trainable
def test_pack_in_fp16(tilelang_backend, op):
    assert_matches_oracle(op, tilelang_backend, op.inputs(FP16, pack(0, 65, 1, 0, 64, 0)))


@pytest.mark.parametrize("regime", ["repeated keys", "strong decay"])
def test_hard_inputs(tilelang_backend, regime):
    inputs = RULE.inputs(ONE_HEAD, dense(1, 130), regime)
    assert_matches_oracle(RULE, tilelang_backend, inputs, regime, negligible=["d_initial_state"])


def test_l2norm(tilelang_backend):
    inputs = RULE.inputs(BF16, dense(1, 70)) | {"use_qk_l2norm_in_kernel": True}
    assert_matches_oracle(RULE, tilelang_backend, inputs | {"q": 3 * inputs["q"], "k": 0.2 * inputs["k"]})


def test_a_state_crosses_cuts_whether_or_not_it_fades(kept):
    """Keys of low rank and a small beta: a chain that lost M, or B, would be far off."""
    inputs = with_gates(RULE.inputs(BF16, dense(1, 1010), "no decay"), [0, -0.15])
    _, want = assert_matches_oracle(RULE, "tilelang", inputs)
    assert kept[-1].linked.tolist() == [[0, 0], [1, 0], [1, 0]]
    assert torch.cosine_similarity(want["state"][0, 0].flatten(), inputs["initial_state"][0, 0].flatten(), 0) > 0.5


def test_the_exact_switch_links_every_cut(kept, monkeypatch):
    """What is left of this state after exp(-25) still outweighs all that was written."""
    inputs = with_gates(RULE.inputs(ONE_HEAD, dense(1, 768), "no decay"), [-0.1])
    inputs["initial_state"] *= math.exp(60)
    inputs["g"][:, :256] = inputs["g"][:, 512:] = 0
    want, tolerance = expect(RULE, inputs), RULE.tolerance(torch.bfloat16)
    with pytest.raises(AssertionError, match="'state'"):
        assert_close(run(RULE, "tilelang", inputs), want, tolerance)
    monkeypatch.setenv("QWEN_GDN_EXACT", "1")
    assert_close(run(RULE, "tilelang", inputs), want, tolerance)
    assert [own.linked.flatten().tolist() for own in kept] == [[0, 0], [0, 1]]
    monkeypatch.setenv("QWEN_GDN_EXACT", "yes")
    with pytest.raises(ValueError, match="QWEN_GDN_EXACT is 'yes', but must be unset, 0 or 1"):
        run(RULE, "tilelang", inputs)


@pytest.mark.full
@trainable
@pytest.mark.parametrize("shape", [BF16, FP16], ids=str)
@pytest.mark.parametrize("batch", [pack(900, 0, 30, 700), dense(2, 800), pack(60, 1300)], ids=str)
@pytest.mark.parametrize("states", [False, True], ids=["from zero", "from a state"])
def test_cuts_among_sequences(kept, op, shape, batch, states):
    regime = "ordinary" if op is MIXER and states else "no decay"  # the other is a known miss of bf16
    assert_matches_oracle(op, "tilelang", op.inputs(shape, batch, regime, states))
    assert kept[-1].linked.any()


@pytest.mark.parametrize(
    ("lengths", "chunks", "inside"),
    [
        ([4096] * 8, [64] * 8, 0),
        ([4096] * 7, [64, 64, 64, 0, 64, 64, 64, 64], 0),
        ([32768], [64] * 8, 7),
        ([5000, 37, 2900, 811, 64, 4096, 1, 1475, 2000], [32, 33, 32, 33, 33, 32, 33, 33], 7),
        ([1] * 1000 + [64] * 1000, [250] * 8, 0),
    ],
    ids=["even", "nearly even", "one", "ragged", "short"],
)
def test_ranges_are_balanced(tilelang_backend, monkeypatch, lengths, chunks, inside):
    from qwen_gdn.kernels.tilelang import formats, schedule
    from qwen_gdn.kernels.triton.rule import rule_operands

    launch = schedule.launch
    monkeypatch.setattr(schedule, "launch", lambda kernel, programs, *args, **rest: launch(kernel, 1, *args, **rest))
    heads = torch.empty(1, sum(lengths), 16, 128, dtype=torch.bfloat16, device=DEVICE)
    gates = heads.new_empty(heads.shape[:3])
    ops = rule_operands(heads, heads, heads, gates, gates, pack(*lengths).cu_seqlens, 1.0, False)
    cuts = schedule.schedule(ops._replace(settings=ops.settings._replace(processors=132)))[0].cuts[:9]
    assert cuts[:, formats.CUT_CHUNK].diff().tolist() == chunks
    assert cuts[:, formats.CUT_BEFORE].count_nonzero() == inside


@pytest.mark.parametrize("width", [3, 16])
def test_sums(tilelang_backend, width):
    x, bounds = normal(0)(1, 150, 6, width, dtype=torch.bfloat16), pack(70, 0, 80).cu_seqlens
    got, want = (
        {
            "running": chunk_local_cumsum(values[:, :, 1], 64, bounds, True, backend=backend),
            "groups": group_reduce_vector(values, 2, backend=backend),
        }
        for values, backend in ((x, tilelang_backend), (x.double(), "reference"))
    )
    assert_close(got, want, 2**-8)


@pytest.mark.gpu
@trainable
@pytest.mark.parametrize("heads", [16, 32, 48])
@pytest.mark.parametrize("regime", ["ordinary", "no decay"])
def test_a_full_card(tilelang_backend, op, heads, regime):
    """Every SM is busy, and cuts fall inside sequences. The chunked fp64 reference stands in as oracle."""
    states = op is RULE or regime == "ordinary"
    inputs = op.inputs(RELEASED[heads], pack(3000, 63, 0, 700, 64, 1, 300), regime, states)
    cotangents = random_cotangents(op, inputs)
    got = run(op, tilelang_backend, inputs, cotangents)
    for _ in range(1000 if heads == 32 else 20):
        assert_same(run(op, tilelang_backend, inputs, cotangents), got)
    chunked = op._replace(oracle=op.on("reference"))
    assert_close(got, expect(chunked, inputs, cotangents), op.tolerance(torch.bfloat16))
