"""The private names that we use or override still exist, and mean what we take them to mean.

An override of a method that Transformers has renamed would stop running without any error.
"""

import inspect
from unittest import mock

import peft
import pytest
import torch
import torch.utils.flop_counter
import transformers
from transformers import modeling_utils

import qwen_gdn.modeling
from qwen_gdn.compat import hooks, modes
from qwen_gdn.compat import peft as compat_peft
from qwen_gdn.compat import transformers as compat
from qwen_gdn.layers.weights import parameter_weight
from qwen_gdn.modeling.generate import Generation
from tests.modeling.tiny import KINDS, assert_close, greedy, make_ours, make_stock, tokens

# The private methods and attributes of a stock model that our classes override, with the parameters that we name.
OVERRIDES = {
    "_adjust_missing_and_unexpected_keys": ["loading_info"],
    "_apply": [],
    "_assisted_decoding": ["input_ids", "logits_processor", "stopping_criteria", "generation_config"],
    "_beam_search": [],
    "_can_set_experts_implementation": [],
    "_finalize_model_loading": ["model"],
    "_from_config": ["config"],
    "_get_stopping_criteria": ["generation_config", "stopping_criteria", "tokenizer"],
    "_load_from_state_dict": ["state_dict", "prefix"],
    "_load_pretrained_model": ["model", "state_dict", "checkpoint_files"],
    "_prefill": ["input_ids", "generation_config", "model_kwargs", "is_first_iteration"],
    "_prepare_generation_config": ["generation_config"],
    "_sample": ["input_ids", "logits_processor", "stopping_criteria", "generation_config", "synced_gpus", "streamer"],
    "_validate_generation_mode": ["generation_mode", "generation_config"],
    "_validate_model_kwargs": ["model_kwargs"],
}


def our_private_names(model):
    ours = [cls for cls in type(model).__mro__ if cls.__module__.startswith("qwen_gdn.")]
    return {name for cls in ours for name in vars(cls) if name.startswith("_") and not name.startswith("__")}


@pytest.mark.parametrize("kind", KINDS)
def test_each_override_has_its_method_upstream(kind):
    ours, stock = make_ours(kind), make_stock(kind)
    names = our_private_names(ours) | our_private_names(getattr(ours.model, "language_model", ours.model))
    names.remove("_is_stateful")  # only older releases have it
    names = {name for name in names if not name.endswith("_cached_value")}  # Transformers notes these on a class
    assert {name for name in names if hasattr(type(stock), name)} == OVERRIDES.keys()
    for name, named in OVERRIDES.items():
        if named:
            upstream = inspect.signature(getattr(type(stock), name)).parameters
            assert [parameter for parameter in upstream if parameter in named] == named, name


@pytest.mark.parametrize(
    ("options", "method"),
    [({}, "_sample"), ({"num_beams": 2}, "_beam_search"), ({"prompt_lookup_num_tokens": 2}, "_assisted_decoding")],
)
def test_generate_calls_our_overrides(monkeypatch, options, method):
    names = [method, "_prepare_generation_config", "_validate_model_kwargs", "_get_stopping_criteria"]
    names, called = [*names, "_validate_generation_mode", "_prefill"], set()
    for name in names:
        own = vars(Generation)[name]
        spy = mock.create_autospec(own, side_effect=lambda *a, own=own, **k: called.add(own.__name__) or own(*a, **k))
        monkeypatch.setattr(Generation, name, spy)
    greedy(make_ours(), tokens(1, 4), 2, **options)
    assert called == set(names)


def test_what_generate_notes_on_its_config_and_cache():
    ours, ids, seen = make_ours(), tokens(1, 4), []
    cache, plain = transformers.DynamicCache(config=ours.config), ours._sample.__func__

    def sample(model, input_ids, generation_config, **options):
        mask = options.get("attention_mask")
        seen.append((compat.pad_token_of(generation_config), compat.mask_length_of(generation_config, mask)))
        return plain(model, input_ids, generation_config=generation_config, **options)

    with mock.patch.object(Generation, "_sample", sample):
        ours.generate(ids, max_new_tokens=1, pad_token_id=7, cache=cache)
    assert seen == [(7, 4)]
    assert compat.is_callers_cache(cache)


def test_inner_outputs_are_collected_where_we_look():
    stock, seen = make_stock("moe_text"), []
    stock.model.norm.register_forward_hook(lambda *_: seen.append(set(compat.collected_outputs())))
    for options in ({}, {"output_hidden_states": True, "output_router_logits": True}):
        stock(tokens(1, 3), **options)
    assert seen == [set(), {"hidden_states", "router_logits"}]
    stock.enable_input_require_grads()
    assert not any(hooks.interception(module, ("idle",)) for module in (*stock.model.layers, stock.model.embed_tokens))
    assert not hooks.is_bare(stock.model.layers[0])


def test_the_settings_of_attention_and_experts():
    stock = make_stock("moe_text")
    stock.set_attn_implementation("eager")
    stock.set_experts_implementation("batched_mm")
    assert compat.attention_implementation(stock.config) == "eager"
    assert compat.experts_implementation(stock.config) == "batched_mm"
    assert compat.has_default_gate(stock.model.layers[0].mlp.experts)
    compat.set_attention_implementation(stock.config, "sdpa")
    assert compat.attention_implementation(stock.config) == "sdpa"


def test_what_checkpoints_rely_on(checkpoints):
    assert isinstance(qwen_gdn.QwenGDNForCausalLM.from_pretrained(checkpoints())._weight_conversions, list)
    assert "barrier_after_gathered_checkpoint_save" in inspect.getsource(modeling_utils)


def test_pefts_layers():
    stock = make_stock("moe_text")
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj"], target_parameters=["mlp.experts.down_proj"], init_lora_weights=False
    )
    wrapped, layer = peft.get_peft_model(stock, config), stock.model.layers[1]
    assert compat_peft.is_lora_linear(layer.self_attn.q_proj)
    adapter = parameter_weight(layer.mlp.experts, "down_proj").adapter
    assert_close(adapter.scale * adapter.up @ adapter.down, layer.mlp.experts.get_delta_weight("default"))
    states = [repr(compat_peft.lora_state(layer.self_attn.q_proj))]
    for change in (
        wrapped.merge_adapter,
        wrapped.disable_adapter_layers,
        lambda: layer.self_attn.q_proj.scale_layer(2),
    ):
        change()
        states.append(repr(compat_peft.lora_state(layer.self_attn.q_proj)))
    assert len(set(states)) == 4


def test_what_follows_a_call():
    seen = []

    def look(x):
        seen.append(modes.call_observer(modes=True))
        return x.sum()

    look(torch.ones(1))
    torch.func.grad(look)(torch.ones(1))
    with torch.autograd.forward_ad.dual_level():
        look(torch.ones(1))
    with torch.utils.flop_counter.FlopCounterMode(display=False):
        look(torch.ones(1))
    assert seen == [None, "a function transform", "a function transform", "a dispatch mode"]
