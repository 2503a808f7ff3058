"""The persistent decode kernel against the separate kernels and stock Transformers, and when it is chosen."""

import copy
import re
from unittest import mock

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model

import qwen_gdn
from qwen_gdn.cache.pool import Pool
from qwen_gdn.generation import decode_persistent, fallback, support
from qwen_gdn.generation.decode import FusedStep
from qwen_gdn.generation.decode_persistent import PersistentStep, fused_step, why_not_persistent
from qwen_gdn.generation.runner import runner_of
from qwen_gdn.kernels import persistent
from qwen_gdn.kernels.launch import GpuInfo
from qwen_gdn.kernels.native import nvrtc
from qwen_gdn.kernels.persistent import build, program
from tests.kernels.emulation.persistent import where_needed
from tests.modeling.tiny import DEVICE, cache_of, error, greedy, make_pair, tokens

pytest.importorskip("triton")
G, A = "linear_attention", "full_attention"
HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256, "initializer_range": 0.03}
# Some blocks have eight groups of the input projections and some none of the others, and a line of `down` is cut short.
SMALL = HEADS | {
    "hidden_size": 256, "intermediate_size": 1280, "linear_num_key_heads": 2, "linear_num_value_heads": 8,
    "num_attention_heads": 4, "num_key_value_heads": 1,
}  # fmt: skip
RELEASED = HEADS | {
    "hidden_size": 1024, "intermediate_size": 3584, "linear_num_key_heads": 16, "linear_num_value_heads": 16,
    "num_attention_heads": 8, "num_key_value_heads": 2,
}  # fmt: skip
SIZES, HOPPER = persistent.Sizes(1024, 3584, 16, 16, 2048, 512), GpuInfo(90, 227 * 1024, 132)


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    monkeypatch.setattr(support, "DEVICES", ("cuda", "cpu"))
    if DEVICE == "cpu":
        monkeypatch.setattr(support, "_WITH_TRITON", {"reference"})  # so that only the decode step is interpreted
    with (
        where_needed(42),
        torch.no_grad(),
        mock.patch.object(program.Program, "launch", autospec=True, side_effect=program.Program.launch) as launch,
    ):
        yield launch


def pair_of(shape, *layers):
    rope = {"rope_type": "default", "rope_theta": 1e3, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
    ours, stock = make_pair(**shape, num_hidden_layers=len(layers), layer_types=list(layers), rope_parameters=rope)
    return ours.bfloat16(), stock


def run_step(kind, model, active, slots, layers=None):
    """The hidden states and the cache after one step from a random cache."""
    backbone, rows, weights = model.model, len(active), runner_of(model.model).support.weights
    like, layers = backbone.norm.weight, layers or range(len(weights.layers))
    pool = Pool(backbone.config, layers, rows, 256, like)
    torch.manual_seed(0)
    for store in pool.stores:
        store.normal_()
    pool.start_rows(rows, 5, torch.full((3, rows), 5, device=DEVICE), None)
    pool.metadata.active.copy_(torch.tensor(active))
    pool.metadata.slots.copy_(torch.tensor(slots))
    residual = torch.randn(rows, len(like), device=DEVICE)
    before, output = copy.deepcopy(pool.stores), like.new_zeros(residual.shape)
    arguments = pool.stores, pool.metadata, residual, output
    step = kind(backbone, weights.layers[layers.start : layers.stop], weights.norm, *arguments)
    step.run()
    return step, output[pool.metadata.active], before, pool.stores


def assert_same_step(model, active, slots, layers=None):
    step, got, before, after = run_step(fused_step, model, active, slots, layers)
    _, want, _, wanted = run_step(FusedStep, model, active, slots, layers)
    assert type(step) is PersistentStep
    assert error(got, want) < 1e-2
    used = [slot for slot, is_active in zip(slots, active, strict=True) if is_active]
    unused = sorted(set(range(len(slots))) - set(used))
    for old, new, right in zip(before[:2], after[:2], wanted[:2], strict=True):
        assert torch.equal(new[:, unused], old[:, unused])
        assert error(new[:, used].float() - old[:, used], right[:, used].float() - old[:, used]) < 1e-2
    assert error(after.kv[:, :, :, 5], wanted.kv[:, :, :, 5]) < 1e-2


def test_active_rows_advance_their_own_slots(launches):
    ours, _ = pair_of(SMALL, G, A)
    ours.model.layers[0].linear_attn.norm.float()
    ours.model.layers[0].linear_attn.A_log.data = ours.model.layers[0].linear_attn.A_log.float()
    assert_same_step(ours, [True, False, True], [2, 1, 0])
    assert launches.call_count == 2


@pytest.mark.full
@pytest.mark.parametrize("layers", [range(3), range(1, 3), range(1)], ids=str)
def test_a_stage_may_start_and_end_with_either_kind_of_layer(layers):
    assert_same_step(pair_of(SMALL, G, A, G)[0], [True], [0], layers)


@pytest.mark.full
def test_many_layers_without_attention_take_several_launches(launches):
    assert_same_step(pair_of(SMALL, *[G] * 7, A)[0], [True, True], [1, 0])
    assert launches.call_count == 3


@pytest.mark.gpu
@pytest.mark.parametrize("rows", range(1, 9))
def test_the_released_shape_gives_the_same_bits_on_every_run(rows):
    ours, active, slots = pair_of(RELEASED, G, G, G, A, G)[0], [row != 2 for row in range(rows)], range(rows)[::-1]
    assert_same_step(ours, active, slots)
    first, *others = (run_step(fused_step, ours, active, slots) for _ in range(20))
    for _, output, _, stores in others:
        assert torch.equal(output, first[1])
        assert all(map(torch.equal, stores, first[3]))


@pytest.mark.parametrize(
    ("shape", "rows"),
    [
        pytest.param(SMALL, 1, marks=pytest.mark.full),
        *(pytest.param(RELEASED, n, marks=pytest.mark.gpu) for n in (1, 3, 8)),
    ],
)
def test_decoding_is_as_accurate_as_stock(launches, shape, rows):
    (ours, stock), ids = pair_of(shape, G, G, A), tokens(rows, 12)
    cache = cache_of(ours(ids[:, :8]))
    got = torch.cat([ours(token, cache=cache).logits for token in ids[:, 8:].split(1, 1)], 1)
    assert launches.called
    want = stock(ids).logits[:, 8:]
    assert error(got, want) < 1.2 * error(stock.bfloat16()(ids).logits[:, 8:], want)


@pytest.mark.parametrize(
    ("shape", "rows"),
    [pytest.param(SMALL, 1, marks=pytest.mark.full), pytest.param(RELEASED, 5, marks=pytest.mark.gpu)],
)
def test_generate_multiplies_by_the_head_itself_unless_it_has_a_hook(shape, rows):
    ours, ids, calls = pair_of(shape, G, A)[0], tokens(rows, 3), []
    options = {"output_logits": True, "return_dict_in_generate": True}
    greedy(ours, ids, 2, **options)  # a new step also traces `logits`, to compile it
    with mock.patch.object(PersistentStep, "logits", autospec=True, side_effect=PersistentStep.logits) as logits:
        got = greedy(ours, ids, 2, **options)
        assert logits.call_count == 1
        if DEVICE != "cpu":
            assert torch.equal(greedy(ours, ids, 2), got.sequences)
            assert logits.call_count > 1
            logits.reset_mock()
            with torch.autocast(DEVICE, torch.bfloat16):
                assert error(greedy(ours, ids, 2, **options).logits[1], got.logits[1]) < 2e-2
            assert any(call.args[2].is_contiguous() for call in logits.call_args_list)  # the stand-in is not
        ours.lm_head.register_forward_hook(lambda *_: calls.append(1))
        want = greedy(ours, ids, 2, **options)
    assert len(calls) == 2
    assert error(got.logits[1], want.logits[1]) < 2e-3


@pytest.mark.gpu
def test_a_row_of_nan_neither_hangs_nor_reaches_the_others():
    ours, ids = pair_of(RELEASED, G, A)[0], tokens(2, 4)
    embeddings = ours.model.embed_tokens(tokens(2, 1))
    want = ours(inputs_embeds=embeddings, cache=cache_of(ours(ids))).logits
    embeddings.view(torch.int16)[1] = -1
    got = ours(inputs_embeds=embeddings, cache=cache_of(ours(ids))).logits
    assert got[1].isnan().all()
    assert torch.equal(got[0], want[0])


@pytest.mark.gpu
def test_generate_the_engine_and_drafting_all_take_it(launches):
    """Stock in fp32 scores their tokens, since a near tie may go either way."""
    (ours, stock), ids = pair_of(RELEASED, G, G, G, A), tokens(1, 9)
    assert "persistent kernel for up to 8 rows" in qwen_gdn.describe(ours)
    config = copy.deepcopy(ours.generation_config)
    config.update(max_new_tokens=12, do_sample=False)
    for call in (
        lambda: greedy(ours, ids, 12)[0, 9:].tolist(),
        lambda: next(iter(ours.generate_batch(ids.tolist(), config).values())).generated_tokens,
        lambda: greedy(ours, ids, 12, prompt_lookup_num_tokens=2)[0, 9:].tolist(),
    ):
        launches.reset_mock()
        new = torch.tensor([call()], device=DEVICE)
        assert launches.called
        logits = stock(torch.cat([ids, new], 1)).logits[:, 8:-1]
        assert (logits.amax(2) - logits.gather(2, new[..., None])[..., 0]).max() < 0.1 * logits.std()


def test_if_it_does_not_compile_the_step_warns_and_takes_the_separate_kernels(monkeypatch):
    monkeypatch.setattr(decode_persistent, "_failures", {})
    monkeypatch.setattr(fallback, "_reported", set())
    monkeypatch.setattr(build, "function", mock.Mock(side_effect=RuntimeError("NVRTC was not found.")))
    monkeypatch.setattr(FusedStep, "run", lambda self: None)
    ours, _ = pair_of(SMALL, G, A)
    with pytest.warns(fallback.SlowPathWarning, match="NVRTC was not found"):
        assert type(run_step(fused_step, ours, [True], [0])[0]) is FusedStep
    assert "NVRTC was not found" in qwen_gdn.describe(ours)


def test_what_it_cannot_compute_takes_the_separate_kernels():
    def reason(rows=1, dtype=torch.bfloat16):
        return why_not_persistent(ours.model, runner_of(ours.model).support.weights.layers, rows, dtype)

    ours, _ = pair_of(SMALL, G, A)
    assert reason() is None
    assert "persistent kernel for up to" in qwen_gdn.describe(ours)
    assert "up to 8 rows" in reason(9)
    assert "bf16" in reason(dtype=torch.float16)
    mlp = ours.model.layers[1].mlp
    weight = mlp.up_proj.weight.data
    mlp.up_proj.weight.data = weight.new_zeros(weight.numel() + 1)[1:].view_as(weight)
    assert "16 bytes" in reason()
    mlp.up_proj.weight.data = weight[:512]
    assert "sizes are not those of the config" in reason()
    mlp.up_proj.weight.data = weight
    assert "The head takes" not in qwen_gdn.describe(ours)
    inject_adapter_in_model(LoraConfig(r=4, target_modules=["lm_head"]), ours)
    assert "The head takes torch's GEMM, not the decode GEMM: a weight has an adapter" in qwen_gdn.describe(ours)
    inject_adapter_in_model(LoraConfig(r=4, target_modules=["down_proj"]), ours)
    assert "no adapter" in reason()
    assert "no adapter" in qwen_gdn.describe(ours)


@pytest.mark.parametrize(
    ("sizes", "gpu", "reason"),
    [
        (SIZES, HOPPER._replace(capability=89), "Hopper"),
        (SIZES, HOPPER._replace(processors=114), "do not fit"),  # an H100 PCIe
        (SIZES._replace(hidden=2048, inner=6144), HOPPER, "do not fit"),  # the 2B
        (SIZES._replace(inner=3600), HOPPER, "do not divide"),
        (SIZES._replace(queries=1024), HOPPER, "do not divide"),
        (persistent.Sizes(256, 256, 8, 24, 3072, 256), HOPPER, "more recurrent states"),
    ],
)
def test_sizes_beyond_its_tiles_are_declined(sizes, gpu, reason):
    assert persistent.why_not(SIZES, HOPPER, 8) is None
    assert reason in persistent.why_not(sizes, gpu, 8)


@pytest.mark.parametrize("sizes", [SIZES, persistent.Sizes(1024, 4096, 8, 16, 2048, 256)], ids=["0.8B", "the widest"])
def test_it_compiles_for_hopper_without_spills(sizes):
    options = [*build.options(sizes, HOPPER.processors), "--ptxas-options=-v"]
    log = nvrtc.compile_source("layers.cu", build.sources(), "sm_90a", options).log
    assert re.search(r"\b0 bytes stack frame", log), log
    assert "Performance Loss" not in log
    assert HOPPER.shared_bytes >= build.SHARED_BYTES
