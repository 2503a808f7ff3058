"""`patch` on the models outside Qwen3.5 and Qwen3-Next, each against its stock self."""

import copy
import functools
import importlib
import importlib.util
import json
import pickle
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from accelerate import cpu_offload

import qwen_gdn
from qwen_gdn.compat.transformers import CACHE_KEYWORD
from qwen_gdn.modeling.hybrids.families import FAMILIES
from tests.modeling import tiny
from tests.modeling.tiny import DEVICE, assert_close, assert_close_gradients, cache_of, gradients, greedy, tokens

LINEAR = "linear_attention"
SPARSE = {
    "head_dim": 16,
    "hc_count": 2,
    "hc_lowrank": 8,
    "indexer_n_heads": 8,  # with few, many scores are zero, and ties choose the keys
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 6,
    "indexer_compress_ratio": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [3, 3, 2]},
}
EMBEDDING = {"ple_layer_ids": [3], "ngram_vocab_size_base": 50, "heads_per_ngram": 2, "eos_token_id": 125}
CONFIGS = {
    "olmo_hybrid": ("OlmoHybridConfig", {"intermediate_size": 48}),
    "lara_mini": (
        "LaraMiniConfig",
        tiny._EXPERTS
        | {"head_dim": 16, "sliding_window": 4, "num_hidden_layers": 4}
        | {"layer_types": [LINEAR, "sliding_attention", LINEAR, "full_attention"]},
    ),
    "qwen4": ("Qwen4TextConfig", SPARSE | {"intermediate_size": 48}),
    "qwen4_moe": ("Qwen4MoeTextConfig", SPARSE | tiny._EXPERTS),
    "qwen4_exp": ("Qwen4ExpTextConfig", SPARSE | tiny._EXPERTS | EMBEDDING | {"output_gate_type": "sigmoid"}),
}


def families(*names, full=()):
    """Those that this Transformers has."""
    cases = [pytest.param(name, marks=[pytest.mark.full] * (name in full)) for name in names]
    return pytest.mark.parametrize("family", [case for case in cases if is_installed(case.values[0])])


def is_installed(family):
    return importlib.util.find_spec(f"transformers.models.{family}") is not None


every_family = families(*CONFIGS)
# By default one family of each build, and with --full the two that differ from qwen4_exp only outside our layers.
each_build = families(*CONFIGS, full=("qwen4", "qwen4_moe"))
packing_families = families("olmo_hybrid", "lara_mini")


def make_config(family, **changes):
    name, own = CONFIGS[family]
    common = {key: value for key, value in tiny._TEXT.items() if key != "head_dim"} | {"pad_token_id": None}
    return getattr(transformers, name)(**copy.deepcopy(common | own | changes))


def build(config, auto=transformers.AutoModelForCausalLM):
    with torch.random.fork_rng():
        model = tiny.build(config, auto)
    model.generation_config.eos_token_id = None
    return model


def make_stock(family, **changes):
    return build(make_config(family, **changes))


def make_pair(family, **changes):
    stock = make_stock(family, **changes)
    return qwen_gdn.patch(copy.deepcopy(stock)), stock


def classes(model):
    return [type(module) for module in model.modules()]


def step(model, ids, cache, **options):
    return model(ids, **{CACHE_KEYWORD: cache}, **options).logits


@pytest.fixture
def mixer():
    """Counts the mixer's calls: every model here has two Gated DeltaNet layers."""
    with mock.patch.object(qwen_gdn.kernels, "gated_delta_mixer", wraps=qwen_gdn.kernels.gated_delta_mixer) as counted:
        yield counted


def assert_trains_alike(ours, stock, ids):
    got, want = (model.train()(input_ids=ids, labels=ids) for model in (ours, stock))
    assert_close(got.logits, want.logits)
    assert_close_gradients(gradients(ours, got.loss), gradients(stock, want.loss))


def test_every_family_on_the_allow_list_is_tested():
    assert {family.model_type for family in FAMILIES} == CONFIGS.keys()


@every_family
def test_logits_and_gradients_match_stock(family, mixer):
    assert_trains_alike(*make_pair(family), tokens(2, 70 if family == "olmo_hybrid" else 12))
    assert mixer.call_count == 2


def test_olmo_without_negative_eigenvalues_or_rotation(mixer):
    rope = {"rope_type": "default", "rope_theta": None}
    assert_trains_alike(*make_pair("olmo_hybrid", linear_allow_neg_eigval=False, rope_parameters=rope), tokens(1, 9))
    assert mixer.call_args.kwargs["beta_scale"] == 1


def test_olmos_heads_run_on_triton(monkeypatch, mixer):
    pytest.importorskip("triton")
    monkeypatch.setattr(mixer, "_mock_wraps", functools.partial(mixer._mock_wraps, backend="triton"))
    heads = {"linear_num_value_heads": 1, "linear_key_head_dim": 96, "linear_value_head_dim": 192}
    ours, stock = make_pair("olmo_hybrid", num_hidden_layers=2, layer_types=[LINEAR, "full_attention"], **heads)
    ids = tokens(1, 40)
    assert_trains_alike(ours, stock, ids)
    with torch.no_grad():
        cache = cache_of(ours.eval()(ids[:, :-1]))
        assert_close(step(ours, ids[:, -1:], cache), stock(ids).logits[:, -1:])
    assert mixer.call_count == 3


@every_family
@torch.no_grad()
def test_cached_decoding_and_greedy_tokens_match_stock(family, mixer):
    ours, stock = make_pair(family)
    ids = tokens(2, 12)
    first = ours(ids[:, :2])
    got = [first.logits, *(step(ours, chunk, cache_of(first)) for chunk in ids[:, 2:].split([1, 8, 1], 1))]
    assert_close(torch.cat(got, 1), stock(ids).logits)
    assert cache_of(first).get_seq_length() == 12
    assert torch.equal(greedy(ours, ids, 4), greedy(stock, ids, 4))
    assert mixer.call_count == 2 * (4 + 4)


@each_build
@torch.no_grad()
def test_a_cache_passes_between_stock_and_patched(family):
    ours, stock = make_pair(family)
    ids = tokens(2, 8)
    for first, second in ((ours, stock), (stock, ours)):
        assert_close(step(second, ids[:, 5:], cache_of(first(ids[:, :5]))), stock(ids).logits[:, 5:])
    with pytest.raises(ValueError, match="cache holds 2 rows, but the input has 1"):
        step(ours, ids[:1], cache_of(ours(ids)))


@each_build
@pytest.mark.parametrize("options", [{"num_beams": 2}, {"cache_implementation": "static"}], ids=["beams", "static"])
def test_other_ways_to_generate_match_stock(family, options):
    ours, stock = make_pair(family)
    ids, mask = tokens(2, 6), torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]], device=DEVICE)
    got, want = (greedy(model, ids, 4, attention_mask=mask, disable_compile=True, **options) for model in (ours, stock))
    assert torch.equal(got, want)


@each_build
def test_rejected_drafts_leave_no_trace(family):
    ours, stock = make_pair(family)
    ids = tokens(1, 40).repeat(1, 2)[:, :45]
    if getattr(stock, "_is_stateful", False):  # Transformers 5.17 refuses drafts for these models
        with pytest.raises(ValueError, match="stateful"):
            greedy(ours, ids, prompt_lookup_num_tokens=3)
        return
    options = {"return_dict_in_generate": True, "output_logits": True}
    got, want = greedy(ours, ids, 5, prompt_lookup_num_tokens=3, **options), greedy(stock, ids, 5, **options)
    assert torch.equal(got.sequences, want.sequences)
    assert_close(torch.stack(got.logits), torch.stack(want.logits))


def assert_equals_runs_alone(ours, stock, ids, sequences, **marks):
    """`sequences` numbers each token's sequence within its row, with 0 for padding."""
    weights = torch.randn(*ids.shape, tiny.VOCABULARY).to(DEVICE)
    real = sequences > 0
    got = ours(input_ids=ids, **marks).logits[real]
    pairs = zip(ids, sequences, strict=True)
    want = torch.cat([stock(row[own == n][None]).logits[0] for row, own in pairs for n in own[own > 0].unique()])
    assert_close(got, want)
    assert_close_gradients(gradients(ours, (got * weights[real]).sum()), gradients(stock, (want * weights[real]).sum()))


@each_build
def test_padding_changes_no_token_and_no_later_step(family):
    ours, stock = make_pair(family)
    ids, mask = tokens(2, 12), torch.tensor([[0] * 3 + [1] * 9, [1] * 10 + [0] * 2], device=DEVICE)
    assert_equals_runs_alone(ours, stock, ids, mask, attention_mask=mask)
    mask[1] = 1
    with torch.no_grad():
        cache = cache_of(ours(ids[:, :-1], attention_mask=mask[:, :-1]))
        assert_close(step(ours, ids[:, -1:], cache, attention_mask=mask)[0], stock(ids[:1, 3:]).logits[0, -1:])


@every_family
@torch.no_grad()
def test_padding_between_tokens_is_exact_or_refused(family):
    ours, stock = make_pair(family)
    ids, mask = tokens(1, 13), torch.tensor([[1, 1, 1, 0, 0, 1, 1, 1, 1, 1, 0, 0, 1]], device=DEVICE)
    if family in ("lara_mini", "qwen4_exp"):
        with pytest.raises(ValueError, match=r"padding between the tokens.*Pad on the left"):
            ours(ids, attention_mask=mask)
        for options in ({}, {"cache_implementation": "static", "disable_compile": True}):
            with pytest.raises(ValueError, match="padding between the tokens"):
                greedy(ours, ids[:, :5], 2, attention_mask=mask[:, :5], **options)
        return
    first = ours(ids[:, :-1], attention_mask=mask[:, :-1])
    got = torch.cat([first.logits, step(ours, ids[:, -1:], cache_of(first), attention_mask=mask)], 1)
    assert_close(got[mask.bool()], stock(ids[mask.bool()][None]).logits[0])


@families("olmo_hybrid", "qwen4")
def test_padding_in_a_prefill_chunk_of_one_token_is_skipped(family):
    ours, stock = make_pair(family)
    ids, mask = tokens(1, 6), torch.tensor([[0, 0, 1, 1, 1, 1]], device=DEVICE)
    options = {"return_dict_in_generate": True, "output_logits": True}
    chunked = {"prefill_chunk_size": 1, "cache_implementation": "static", "disable_compile": True}
    got, want = greedy(ours, ids, 2, attention_mask=mask, **chunked, **options), greedy(stock, ids[:, 2:], 2, **options)
    assert_close(torch.stack(got.logits), torch.stack(want.logits))


def test_padding_that_the_per_layer_embedding_is_not_told_of_is_refused():
    ours = qwen_gdn.patch(make_stock("qwen4_exp"))
    with pytest.raises(ValueError, match=r"per-layer embedding.*more than one token"):
        ours(tokens(2, 1), attention_mask=torch.tensor([[0], [1]], device=DEVICE))


def pack_marks():
    """Each way to mark sequences of 7 and 5 tokens."""
    numbers = torch.tensor([[1] * 7 + [2] * 5], device=DEVICE)
    return numbers, {
        "positions": {"position_ids": torch.arange(12, device=DEVICE)[None] % 7},
        "seq_idx": {"seq_idx": numbers},
        "offsets": {"cu_seq_lens_q": torch.tensor([0, 7, 12, 12], device=DEVICE), "max_length_q": 7},
        "numbered mask": {"attention_mask": numbers},
        "4-D mask": {"attention_mask": (numbers == numbers.T).tril()[None, None]},
    }


@packing_families
@torch.no_grad()
def test_packed_sequences_equal_their_runs_alone(family):
    ours, stock = make_pair(family)
    ids = tokens(1, 12)
    want = torch.cat([stock(part).logits for part in ids.split(7, 1)], 1)
    for name, marks in pack_marks()[1].items():
        assert_close(ours(ids, **marks).logits, want, name)
    with pytest.raises(ValueError, match="a cache holds one sequence a row"):
        step(ours, ids, transformers.DynamicCache(config=ours.config), seq_idx=pack_marks()[0])


@packing_families
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_packed_and_padded_rows_train_exactly(family, attention, mixer):
    ours, stock = make_pair(family)
    ours.set_attn_implementation(attention)
    assert ours.model.config._attn_implementation == attention
    tiny.enable_checkpointing(ours.train())
    mask = torch.tensor([[1, 1, 1, 0, 1, 1, 1, 2, 2, 0], [0, 1, 2, 2, 2, 2, 2, 2, 2, 2]], device=DEVICE)
    assert_equals_runs_alone(ours, stock, tokens(2, 10), mask, attention_mask=mask)
    assert mixer.call_count == 4


@families("qwen4", "qwen4_moe", "qwen4_exp")
def test_sparse_attention_refuses_packed_batches(family):
    ours = qwen_gdn.patch(make_stock(family))
    for marks in pack_marks()[1].values():
        with pytest.raises(ValueError, match=rf"packed.*layers of {family}_text.*Pad instead"):
            ours(tokens(1, 12), **marks)
    assert "Packed batches are refused" in qwen_gdn.describe(ours)


def test_an_attention_that_takes_no_mask_refuses_packed_batches():
    ours = qwen_gdn.patch(make_stock("olmo_hybrid"))
    ours.config._attn_implementation = "flash_attention_2"
    with pytest.raises(ValueError, match=r"flash_attention_2.*set_attn_implementation\('sdpa'\)"):
        ours(tokens(1, 12), seq_idx=pack_marks()[0])


@families("qwen4", "qwen4_moe", "qwen4_exp", full=("qwen4", "qwen4_moe"))
@torch.no_grad()
def test_an_image_prompt_matches_stock(family, mixer):
    text = make_config(family)
    config = getattr(transformers, type(text).__name__.replace("Text", ""))(
        text_config=text.to_dict(),
        vision_config=dict(tiny._VISION),
        image_token_id=tiny.IMAGE,
        vision_start_token_id=tiny.VISION_START,
        vision_end_token_id=tiny.VISION_END,
    )
    stock, prompt = build(config, transformers.AutoModelForImageTextToText), tiny.image_prompt()
    ours = qwen_gdn.patch(copy.deepcopy(stock))
    assert_close(ours(**prompt).logits, stock(**prompt).logits)
    assert torch.equal(greedy(ours, count=3, **prompt), greedy(stock, count=3, **prompt))
    assert mixer.call_count == 2 * (1 + 3)
    with pytest.raises(ValueError, match="packed"):
        ours(tokens(1, 12), **pack_marks()[1]["positions"])


@each_build
def test_lora_goes_on_the_targets_and_trains_as_on_stock(family, mixer):
    peft = pytest.importorskip("peft")
    stock = make_stock(family)
    targets = qwen_gdn.lora_targets(stock)
    owners = ("linear_attn", "self_attn", "mlp", "shared_expert")
    want = {name for name, _ in stock.named_modules() if "_proj" in name and name.split(".")[-2] in owners}
    stock = peft.get_peft_model(stock, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    assert {name for name, module in stock.base_model.model.named_modules() if hasattr(module, "lora_A")} == want
    ours = qwen_gdn.patch(copy.deepcopy(stock))
    assert qwen_gdn.lora_targets(ours) == targets
    assert_trains_alike(ours, stock, tokens(1, 9))
    assert mixer.call_count == 2


def test_an_adapter_on_the_convolution_is_refused():
    peft = pytest.importorskip("peft")
    model = make_stock("olmo_hybrid")
    config = peft.LoraConfig(r=model.model.layers[0].linear_attn.conv_dim, target_modules=["conv1d"])
    with pytest.warns(UserWarning, match="groups"):
        model = qwen_gdn.patch(peft.get_peft_model(model, config))
    with pytest.raises(ValueError, match="adapter on conv1d"):
        model(tokens(1, 3))


@each_build
@torch.no_grad()
def test_patch_reaches_behind_the_hooks_of_accelerate(family, mixer):
    stock, ids = make_stock(family), tokens(1, 9)
    ours = qwen_gdn.patch(cpu_offload(copy.deepcopy(stock).cpu(), execution_device=torch.device(DEVICE)))
    mask = (torch.arange(9, device=DEVICE) > 1)[None]
    assert_close(ours(ids, attention_mask=mask).logits[:, 2:], stock(ids[:, 2:]).logits)
    assert mixer.call_count == 2 and "2 of 2" in qwen_gdn.describe(ours)
    with pytest.raises(ValueError, match="exactly one of input_ids and"):  # our wording, so our text model
        ours()


@every_family
@torch.no_grad()
def test_patch_works_once_is_reported_and_saves_a_stock_checkpoint(family, tmp_path):
    ours, stock = make_pair(family)
    before = classes(ours)
    assert classes(qwen_gdn.patch(ours)) == before
    assert "0 of 2 Gated DeltaNet layers run on qwen_gdn. Call qwen_gdn.patch" in qwen_gdn.describe(stock)
    report = qwen_gdn.describe(ours)
    assert "2 of 2" in report and "gated_delta_mixer" in report and f"In {ours.config.model_type} only" in report
    assert "cross_entropy" not in report and "graph" not in report
    for part, pair in enumerate([(ours, stock), (ours.model, stock.model)]):
        got, want = folders = [tmp_path / f"{name}{part}" for name in ("ours", "stock")]
        for model, folder in zip(pair, folders, strict=True):
            model.save_pretrained(folder)
        assert sorted(path.name for path in got.iterdir()) == sorted(path.name for path in want.iterdir())
        assert json.loads((got / "config.json").read_text()) == json.loads((want / "config.json").read_text())
        tiny.assert_same_tensors(tiny.stored_tensors(got), tiny.stored_tensors(want))
    ids = tokens(1, 5)
    loaded = qwen_gdn.patch(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours0").to(DEVICE))
    got, want = (model(ids, output_hidden_states=True) for model in (pickle.loads(pickle.dumps(loaded)), stock))
    assert_close(got.logits, want.logits)
    assert_close(torch.cat(got.hidden_states, -1), torch.cat(want.hidden_states, -1))


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("olmo_hybrid", "hidden_act", "gelu"),
        ("olmo_hybrid", "linear_num_key_heads", 3),
        ("qwen4_exp", "output_gate_type", "tanh"),
    ],
)
def test_a_config_that_the_mixer_would_not_compute_is_refused_by_name(family, name, value):
    config = make_config(family)
    setattr(config, name, value)
    both = torch.nn.ModuleList([make_stock("olmo_hybrid"), build(config)])
    before = classes(both)
    with pytest.raises(ValueError, match=f"{name}.*{value}"):
        qwen_gdn.patch(both)
    assert classes(both) == before


def test_a_subclassed_layer_is_refused_and_changes_nothing():
    model = make_stock("olmo_hybrid")
    last = model.model.layers[2].linear_attn
    last.__class__ = type("ShardedGatedDeltaNet", (type(last),), {})
    before = classes(model)
    with pytest.raises(ValueError, match="Cannot patch a ShardedGatedDeltaNet"):
        qwen_gdn.patch(model)
    assert classes(model) == before


@pytest.mark.full
def test_a_fresh_process_imports_no_family_until_it_unpickles_one(tmp_path):
    (tmp_path / "model").write_bytes(pickle.dumps(qwen_gdn.patch(make_stock("olmo_hybrid").cpu())))
    code = (
        "import pickle, sys, qwen_gdn; qwen_gdn.patch, qwen_gdn.describe\n"
        f"assert not [name for name in sys.modules if name.endswith({tuple(f'modeling_{f}' for f in CONFIGS)})]\n"
        "assert '2 of 2' in qwen_gdn.describe(pickle.load(open(sys.argv[1], 'rb')))"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "model"], cwd=Path(qwen_gdn.__file__).parents[1], check=True)


def test_a_hook_on_the_gated_norm_acts():
    ours, stock, ids = qwen_gdn.patch(make_stock("olmo_hybrid")), make_stock("olmo_hybrid"), tokens(1, 6)
    for model in (ours, stock):
        model.model.layers[0].linear_attn.o_norm.register_forward_hook(lambda _, __, output: output.flip(-1))
    assert_close(ours(ids).logits, stock(ids).logits)


def test_changes_that_the_fused_layer_would_not_run_are_refused(monkeypatch):
    ours, ids = qwen_gdn.patch(make_stock("olmo_hybrid")), tokens(1, 6)
    layer = ours.model.layers[0].linear_attn
    layer.forward = lambda hidden_states, **kwargs: hidden_states
    ours(ids, use_cache=False)
    with pytest.raises(ValueError, match="forward of OlmoHybridGatedDeltaNet was replaced"):
        ours(ids, position_ids=torch.arange(6, device=DEVICE)[None] % 3)
    monkeypatch.setattr(type(layer).__bases__[-1], "forward", lambda self, hidden_states, **kwargs: hidden_states)
    with pytest.raises(ValueError, match=r"OlmoHybridGatedDeltaNet\.forward was replaced"):
        qwen_gdn.patch(make_stock("olmo_hybrid"))


def test_a_convolution_of_another_width_matches_stock():
    (ours, stock), ids = make_pair("olmo_hybrid", linear_conv_kernel_dim=3), tokens(2, 7)
    assert_close(ours(ids).logits, stock(ids).logits)
    assert torch.equal(greedy(ours, ids, 3), greedy(stock, ids, 3))
