"""The TileLang backend: the shared cases that CI can afford in emulation, and the splits of long sequences."""

import math

import pytest
import torch

from qwen_gdn import env
from qwen_gdn.kernels import chunk_local_cumsum, dispatch, group_reduce_vector
from qwen_gdn.kernels.spec import RuleArgs
from tests.kernels.calls import CALLS, launches_of
from tests.kernels.cases import BF16, DEVICE, FP16, RELEASED, Shape, dense, full, normal, varlen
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
def linked(tilelang_backend, monkeypatch):
    """For each forward pass, which splits of which heads needed M."""
    from qwen_gdn.kernels.tilelang import passes
    from qwen_gdn.kernels.triton import plans

    found, forward = [], passes.forward

    def recording(*args):
        state, own = forward(*args)
        found.append(own.linked[:-2].view(-1, args[0].layout["HV"]))
        return state, own

    monkeypatch.setattr(passes, "forward", recording)
    monkeypatch.setattr(plans, "_may_plan", lambda first: False)
    return found


def with_gates(inputs, rates):
    return inputs | {"g": torch.tensor(rates, device=DEVICE).expand_as(inputs["g"]).contiguous()}


@trainable
def test_packed_batch(tilelang_backend, op):
    assert_matches_oracle(op, tilelang_backend, op.inputs(BF16, varlen(0, 65, 1, 0, 64, 0)))


@pytest.mark.full
@trainable
def test_packed_batch_in_fp16(tilelang_backend, op):
    assert_matches_oracle(op, tilelang_backend, op.inputs(FP16, varlen(0, 65, 1, 0, 64, 0)))


@pytest.mark.parametrize("regime", ["repeated keys", "strong decay"])
def test_hard_inputs(tilelang_backend, regime):
    inputs = RULE.inputs(ONE_HEAD, dense(1, 130), regime)
    assert_matches_oracle(RULE, tilelang_backend, inputs, regime, negligible=["d_initial_state"])


def test_l2norm(tilelang_backend):
    inputs = RULE.inputs(BF16, dense(1, 70)) | {"use_qk_l2norm_in_kernel": True}
    assert_matches_oracle(RULE, tilelang_backend, inputs | {"q": 3 * inputs["q"], "k": 0.2 * inputs["k"]})


def test_a_state_crosses_splits_whether_or_not_it_decays(linked):
    """Keys of low rank and a small beta: a chain that lost M, or B, would be far off."""
    inputs = with_gates(RULE.inputs(BF16, dense(1, 1010), "no decay"), [-0.15, 0])  # so the heads swap turns
    _, want = assert_matches_oracle(RULE, "tilelang", inputs)
    assert linked[-1].tolist() == [[0, 0], [0, 1], [0, 1]]
    assert torch.cosine_similarity(want["state"][0, 1].flatten(), inputs["initial_state"][0, 1].flatten(), 0) > 0.5


@pytest.fixture
def short_segments(tilelang_backend, monkeypatch):
    """Two ranges for two heads, each of three segments from 12 chunks on."""
    from qwen_gdn.kernels.tilelang import schedule

    monkeypatch.setattr(schedule, "_ranges_to_fill", lambda heads, processors: (2, 2))
    monkeypatch.setattr(schedule, "_SHORTEST_SEGMENT", 2)


def test_a_state_crosses_the_segments_of_a_range(linked, short_segments):
    """The second head decays within one segment of each range, so it needs only some of the splits."""
    inputs = with_gates(RULE.inputs(BF16, dense(1, 760), "no decay"), [0.0, 0.0])
    inputs["g"][:, 128:256, 1] = inputs["g"][:, 512:640, 1] = -0.15
    assert_matches_oracle(RULE, "tilelang", inputs, negligible=["d_initial_state"])
    assert linked[-1].tolist() == [[0, 0], [1, 0], [1, 1], [1, 1], [1, 0]]


@pytest.mark.full
@trainable
@pytest.mark.parametrize("bounds", [(0, 1100), (70, 900), (0, 200), (5, 5)], ids=str)
def test_segments_of_a_sequence_with_padding(linked, short_segments, op, bounds):
    inputs = op.inputs(Shape(torch.float16, 1, 2), varlen(1100), "no decay", False)
    inputs["cu_seqlens"] = inputs["cu_seqlens"].new_tensor(bounds)
    cotangents = random_cotangents(op, inputs)
    want = expect(op._replace(oracle=op.on("reference")), inputs, cotangents)
    assert_close(run(op, "tilelang", inputs, cotangents), want, op.tolerance(torch.float16))
    assert len(linked[-1]) == 7


def test_inference_leaves_out_the_links_that_only_the_backward_pass_needs(short_segments, monkeypatch):
    from qwen_gdn.kernels.tilelang import passes
    from qwen_gdn.kernels.triton import plans

    def counting(name, like, blocks, *args, **options):
        summaries.extend([blocks] * (name == "summary"))
        launch(name, like, blocks, *args, **options)

    summaries, launch = [], passes.launch
    monkeypatch.setattr(passes, "launch", counting)
    monkeypatch.setattr(plans, "_may_plan", lambda first: False)
    inputs = RULE.inputs(ONE_HEAD, dense(1, 512), "no decay")
    trained, inferred = run(RULE, "tilelang", inputs, random_cotangents(RULE, inputs)), run(RULE, "tilelang", inputs)
    assert_same(inferred, {name: trained[name] for name in RULE.outputs})
    assert summaries == [6, 4]


def test_a_summary_is_as_accurate_as_the_scan(tilelang_backend, monkeypatch):
    """The keys have low rank and nothing decays, so an error outside their span would stay and grow with the length."""
    from qwen_gdn.kernels.tilelang import schedule
    from qwen_gdn.kernels.triton import plans

    def error(ranges):
        monkeypatch.setattr(schedule, "_ranges_to_fill", lambda heads, processors: (ranges, ranges))
        return (run(RULE, "tilelang", inputs)["state"] - want).norm()

    monkeypatch.setattr(plans, "_may_plan", lambda first: False)
    inputs = RULE.inputs(ONE_HEAD, dense(1, 1536), "no decay", False)
    inputs["beta"][:, 768:] = 0
    want = run(RULE, "reference", {name: x.double() if torch.is_tensor(x) else x for name, x in inputs.items()})[
        "state"
    ]
    assert error(2) < 1.1 * error(1)


@pytest.mark.full
@trainable
def test_segments_among_sequences(linked, short_segments, op):
    assert_matches_oracle(op, "tilelang", op.inputs(FP16, varlen(130, 900, 70), "no decay", False))
    assert len(linked[-1]) == 3
    assert linked[-1].any()


def test_the_exact_switch_links_every_split(linked, monkeypatch):
    """What is left of this state after exp(-25) still outweighs all that was written."""
    inputs = with_gates(RULE.inputs(ONE_HEAD, dense(1, 768), "no decay"), [-0.1])
    inputs["initial_state"] *= math.exp(60)
    inputs["g"][:, :256] = inputs["g"][:, 512:] = 0
    want, tolerance = expect(RULE, inputs), RULE.tolerance(torch.bfloat16)
    with pytest.raises(AssertionError, match="'state'"):
        assert_close(run(RULE, "tilelang", inputs), want, tolerance)
    monkeypatch.setenv("QWEN_GDN_EXACT", "1")
    assert_close(run(RULE, "tilelang", inputs), want, tolerance)
    assert [flags.flatten().tolist() for flags in linked] == [[0, 0], [0, 1]]
    monkeypatch.setenv("QWEN_GDN_EXACT", "yes")
    with pytest.raises(ValueError, match="QWEN_GDN_EXACT is 'yes', but must be unset, 0 or 1"):
        run(RULE, "tilelang", inputs)


@pytest.mark.full
@trainable
@pytest.mark.parametrize("shape", [BF16, FP16], ids=str)
@pytest.mark.parametrize("batch", [varlen(900, 0, 30, 700), dense(2, 800), varlen(60, 1300)], ids=str)
@pytest.mark.parametrize("states", [False, True], ids=["from zero", "from a state"])
def test_splits_among_sequences(linked, op, shape, batch, states):
    regime = "ordinary" if op is MIXER and states else "no decay"  # the other is a known miss of bf16
    assert_matches_oracle(op, "tilelang", op.inputs(shape, batch, regime, states))
    assert linked[-1].any()


@pytest.fixture
def plan(tilelang_backend, monkeypatch):
    """The division and the schedule for some gates on a GPU of 132 SMs, without the chunks' records."""
    from qwen_gdn.kernels.tilelang import schedule
    from qwen_gdn.kernels.triton.rule import rule_operands

    def make(gates, lengths):
        heads = torch.empty(*gates.shape, 128, dtype=torch.bfloat16, device=DEVICE)
        args = RuleArgs(heads, heads, heads, gates, gates, None, varlen(*lengths).cu_seqlens, 1.0, False, False)
        ops = rule_operands(args)
        ops = ops._replace(settings=ops.settings._replace(processors=132))
        return schedule.divide(ops), schedule.schedule(ops)[0]

    launch = schedule.launch
    monkeypatch.setattr(schedule, "launch", lambda kernel, programs, *args, **rest: launch(kernel, 2, *args, **rest))
    return make


@pytest.mark.parametrize(
    ("lengths", "chunks", "inside"),
    [
        ([4096] * 8, [64] * 8, 0),
        ([4096] * 7, [64, 64, 64, 0, 64, 64, 64, 64], 0),
        ([32768], [64] * 8, 15),
        ([8192], [16] * 8, 7),
        ([5000, 37, 2900, 811, 64, 4096, 1, 1475, 2000], [32, 33, 32, 33, 33, 32, 33, 33], 15),
        ([1] * 1000 + [64] * 1000, [250] * 8, 0),
    ],
    ids=["even", "nearly even", "one in segments", "one", "ragged", "short"],
)
def test_ranges_are_balanced(plan, lengths, chunks, inside):
    from qwen_gdn.kernels.tilelang import formats

    (ranges, segments, _), planned = plan(torch.empty(1, sum(lengths), 16, device=DEVICE), lengths)
    splits = planned.splits[: ranges * segments + 1]
    assert splits[::segments, formats.SPLIT_CHUNK].diff().tolist() == chunks
    assert splits[:, formats.SPLIT_BEFORE].count_nonzero() == inside
    lengths = splits[:, formats.SPLIT_CHUNK].diff()
    assert not inside or lengths.max() - lengths.min() <= 1


@pytest.mark.parametrize("tokens", [1, 200])
def test_the_heads_that_hardly_decay_come_first_and_each_comes_once(plan, tokens):
    rates = torch.tensor([-0.5, 0.0, math.nan, -1e-3, -math.inf, 0.0], device=DEVICE)
    _, planned = plan(rates.expand(1, tokens, -1).contiguous(), [tokens])
    assert planned.order.tolist() == [1, 3, 5, 0, 2, 4]


@pytest.mark.parametrize("width", [3, 16])
def test_sums(tilelang_backend, width):
    x, bounds = normal(0)(1, 150, 6, width, dtype=torch.bfloat16), varlen(70, 0, 80).cu_seqlens
    got, want = (
        {
            "running": chunk_local_cumsum(values[:, :, 1], 64, bounds, True, backend=backend),
            "groups": group_reduce_vector(values, 2, backend=backend),
        }
        for values, backend in ((x, tilelang_backend), (x.double(), "reference"))
    )
    assert_close(got, want, 2**-8)


@pytest.mark.parametrize("op", [full(RULE), MIXER], ids=str)
@pytest.mark.parametrize("value_heads", [3, pytest.param(4, marks=pytest.mark.full)])
def test_groups_that_are_not_a_pair(tilelang_backend, op, value_heads):
    assert_matches_oracle(op, tilelang_backend, op.inputs(Shape(torch.bfloat16, 1, value_heads), dense(1, 40)))


def test_inference_keeps_nothing_and_gives_the_same_bits(tilelang_backend):
    inputs = MIXER.inputs(BF16, varlen(3, 70)) | {"gate": "sigmoid", "beta_scale": 2.0, "eps": 0.01}
    got, _ = assert_matches_oracle(MIXER, tilelang_backend, inputs)
    assert_same(run(MIXER, tilelang_backend, inputs), {name: got[name] for name in MIXER.outputs})


@pytest.mark.parametrize("name", ["rule", pytest.param("mixer", marks=pytest.mark.full)])
def test_one_compiled_graph_serves_every_length(tilelang_backend, name):
    call = CALLS[name]
    torch.compiler.reset()
    compiled = torch.compile(call.function, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, batch in [("default", varlen(5, 0, 6, 1, 1)), ("fail_on_recompile", varlen(517, 2, 1))]:
        inputs = call.inputs(batch)
        with torch.compiler.set_stance(stance):
            got = call.run(inputs, compiled, backend=tilelang_backend)
        assert_same(got, call.run(inputs, backend=tilelang_backend))


@pytest.mark.parametrize("name", ["rule", "mixer"])
@pytest.mark.parametrize("training", [False, True])
def test_short_calls_take_triton_and_the_first_compiles_both(tilelang_backend, monkeypatch, name, training):
    from qwen_gdn.kernels.autograd import warm_up

    def backends(batch):
        used.clear()
        launches_of(CALLS[name]._replace(trainable=training), CALLS[name].inputs(batch))
        return list(dict.fromkeys(used))

    used, load = [], dispatch.load
    monkeypatch.setattr(warm_up, "_seen", set())
    monkeypatch.setattr(dispatch, "choose", lambda *request: "tilelang")
    monkeypatch.setattr(dispatch, "explain", lambda signature: dispatch.Choice("tilelang", {}))
    monkeypatch.setattr(dispatch, "load", lambda backend: used.append(backend) or load(backend))
    assert backends(dense(1, 512)) == ["tilelang", "triton"]
    assert backends(dense(1, 1024)) == ["triton"]
    assert backends(dense(1, 2048)) == ["tilelang" if training else "triton"]
    assert backends(dense(1, 4096)) == backends(varlen(*[30] * 20)) == ["tilelang"]
    monkeypatch.setenv(env.BACKEND, "tilelang")
    assert backends(dense(1, 512)) == ["tilelang"]


@pytest.mark.gpu
@trainable
def test_no_later_length_compiles(tilelang_backend, monkeypatch, op):
    """On heads that no other test has, so that the first call is this one."""
    import triton

    def call(batch):
        inputs = op.inputs(Shape(torch.bfloat16, 5, 5), batch, states=False)
        run(op, None, inputs, random_cotangents(op, inputs, states=False))

    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **details: compiled.append(details))
    call(dense(1, 5))
    assert compiled
    compiled.clear()
    for batch in (dense(1, 4000), dense(1, 500), dense(26, 64), dense(1, 1), varlen(1, 0, 3000), varlen(*[63] * 16)):
        call(batch)
    assert not compiled


@pytest.mark.gpu
@trainable
@pytest.mark.parametrize("heads", [16, 32, 48, 64])
@pytest.mark.parametrize("regime", ["ordinary", "no decay"])
def test_a_full_gpu(tilelang_backend, op, heads, regime):
    """Every SM is busy, and splits fall inside sequences. The chunked fp64 reference stands in as oracle."""
    states = op is RULE or regime == "ordinary"
    inputs = op.inputs(RELEASED[heads], varlen(3000, 63, 0, 700, 64, 1, 300), regime, states)
    cotangents = random_cotangents(op, inputs)
    got = run(op, tilelang_backend, inputs, cotangents)
    for _ in range(1000 if heads == 32 and regime == "no decay" else 20):
        assert_same(run(op, tilelang_backend, inputs, cotangents), got)
    chunked = op._replace(oracle=op.on("reference"))
    assert_close(got, expect(chunked, inputs, cotangents), op.tolerance(torch.bfloat16))


@pytest.mark.parametrize(("heads", "counts"), [(16, (8, 8)), (32, (4, 4)), (48, (5, 8)), (64, (2, 2))])
def test_one_sequence_takes_fewer_ranges_only_where_they_nearly_fill_the_gpu(heads, counts):
    """With five ranges, a batch of eight sequences would take four waves instead of three."""
    pytest.importorskip("triton")
    from qwen_gdn.kernels.tilelang.schedule import _ranges_to_fill

    assert _ranges_to_fill(heads, 132) == counts
