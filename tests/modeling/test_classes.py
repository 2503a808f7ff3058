"""The public classes: the Auto classes that reach them, users' subclasses, and adapters that move between them."""

import ast
import copy
import pickle
import re
import shutil

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import qwen_gdn
from qwen_gdn import QwenGDNForCausalLM, QwenGDNForConditionalGeneration, QwenGDNModel
from tests.modeling import tiny
from tests.modeling.tiny import DEVICE, assert_close, tokens


class Extended(QwenGDNForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.extra = nn.LayerNorm(config.vocab_size)

    def forward(self, input_ids, **kwargs):
        output = super().forward(input_ids, **kwargs)
        output.logits = self.extra(output.logits)
        return output


class Pooled(QwenGDNModel):
    def embed(self, ids):
        return self(ids).last_hidden_state.mean(1)


@pytest.mark.parametrize("kind", ["multimodal", "moe_text", "next"])
def test_a_subclass_loads_runs_its_own_code_saves_and_pickles(kind, checkpoints, tmp_path):
    model, ids = Extended.from_pretrained(checkpoints(kind)).to(DEVICE), tokens(1, 6)
    stock = transformers.AutoModelForCausalLM.from_pretrained(checkpoints(kind)).to(DEVICE)
    assert isinstance(model, Extended) and isinstance(model, transformers.PreTrainedModel)
    nn.init.normal_(model.extra.weight)
    want = model.extra(stock(ids).logits)
    assert_close(model(ids).logits, want)

    model.save_pretrained(tmp_path)
    assert tiny.stored_tensors(tmp_path).keys() > tiny.stored_tensors(checkpoints(kind)).keys()
    fresh = Extended.from_config(model.config).eval()
    fresh.load_state_dict(model.state_dict())
    for other in (
        Extended.from_pretrained(tmp_path),
        fresh,
        pickle.loads(pickle.dumps(model)),
        copy.deepcopy(model),
    ):
        assert type(other) is type(model)
        assert_close(other.to(DEVICE)(ids).logits, want)
    assert not isinstance(QwenGDNForCausalLM.from_config(model.config), Extended)


def test_a_subclass_of_the_model_without_a_head(checkpoints):
    model, ids = Pooled.from_pretrained(checkpoints()).to(DEVICE), tokens(1, 6)
    stock = transformers.AutoModel.from_pretrained(checkpoints()).to(DEVICE)
    assert_close(pickle.loads(pickle.dumps(model)).embed(ids), stock(ids).last_hidden_state.mean(1))
    with pytest.raises(TypeError, match="Built has an __init__ of its own"):
        type("Built", (QwenGDNModel,), {"__init__": lambda self, config: None}).from_pretrained(checkpoints())


@pytest.mark.parametrize("kind", ["text", "multimodal"])
def test_a_model_without_a_head_does_not_miss_one(kind, checkpoints, tmp_path):
    source = shutil.copytree(checkpoints(kind, tied=False), tmp_path / "source")
    tensors = tiny.stored_tensors(source)
    del tensors["lm_head.weight"]
    tiny.write_tensors(source, tensors)
    model, report = QwenGDNModel.from_pretrained(source, output_loading_info=True)
    assert not report["missing_keys"]
    model.save_pretrained(tmp_path / "saved")
    tiny.assert_same_tensors(tiny.stored_tensors(tmp_path / "saved"), tensors)
    with pytest.raises(ValueError, match="cannot generate"):
        model.generate(tokens(1, 2))
    with pytest.raises(ValueError, match=r"lacks lm_head\.weight"):
        QwenGDNForCausalLM.from_pretrained(source)


def test_the_multimodal_auto_class_reaches_ours(checkpoints, tmp_path):
    folder = qwen_gdn.convert(checkpoints(), tmp_path / "converted")
    model = transformers.AutoModelForMultimodalLM.from_pretrained(folder, trust_remote_code=True)
    assert isinstance(model, QwenGDNForConditionalGeneration)


def save_adapter(cls, source, folder, **options):
    peft = pytest.importorskip("peft")
    base = cls.from_pretrained(source).to(DEVICE)
    options = {"r": 4, "target_modules": qwen_gdn.lora_targets(base), "init_lora_weights": False} | options
    adapted = peft.get_peft_model(base, peft.LoraConfig(**options)).eval()
    for name, parameter in adapted.named_parameters():
        if "modules_to_save" in name:
            nn.init.normal_(parameter, std=0.1)
    adapted.save_pretrained(folder)
    return adapted


def load_adapter(cls, source, folder, how):
    if how == "from_pretrained":
        return cls.from_pretrained(folder).to(DEVICE)
    model = cls.from_pretrained(source).to(DEVICE)
    if how == "load_adapter":
        model.load_adapter(folder)
        return model
    model = pytest.importorskip("peft").PeftModel.from_pretrained(model, folder)
    if how == "second adapter":
        with pytest.raises(ValueError, match="names its layers differently") as refusal:
            model.load_adapter(folder, "second")
        remedy = ast.literal_eval(re.search(r"key_mapping=(.*) to load_adapter", str(refusal.value))[1])
        model.load_adapter(folder, "second", key_mapping=remedy)
        model.set_adapter("second")
    return model


@pytest.mark.parametrize("how", ["PeftModel", "second adapter", "load_adapter", "from_pretrained"])
@pytest.mark.parametrize("order", [1, -1], ids=["to_multimodal", "to_text"])
def test_an_adapter_moves_between_the_text_class_and_the_multimodal_class(order, how, checkpoints, tmp_path):
    trained_on, loaded_on = (QwenGDNForCausalLM, QwenGDNForConditionalGeneration)[::order]
    source, ids = checkpoints(tied=False), tokens(1, 6)
    saved = ["embed_tokens"] if how == "PeftModel" else None  # load_adapter of Transformers 5.17 restores none
    adapted = save_adapter(trained_on, source, tmp_path, modules_to_save=saved)
    assert_close(load_adapter(loaded_on, source, tmp_path, how)(input_ids=ids).logits, adapted(input_ids=ids).logits)


@pytest.mark.parametrize("how", ["PeftModel", "load_adapter"])
def test_an_adapter_moves_to_the_model_without_a_head(how, checkpoints, tmp_path):
    adapted, ids = save_adapter(QwenGDNForCausalLM, checkpoints(), tmp_path), tokens(1, 6)
    want = adapted.get_base_model().model(ids).last_hidden_state
    assert_close(load_adapter(QwenGDNModel, checkpoints(), tmp_path, how)(input_ids=ids).last_hidden_state, want)


@pytest.mark.parametrize("how", ["PeftModel", "load_adapter"])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "model.layers.0.mlp.up_proj"]},
        {"alpha_pattern": {"model.layers.0.mlp.up_proj": 64}},
    ],
    ids=["target_modules", "alpha_pattern"],
)
def test_an_adapter_whose_config_has_the_other_class_s_paths_is_refused(options, how, checkpoints, tmp_path):
    save_adapter(QwenGDNForCausalLM, checkpoints(), tmp_path, **options)
    load_adapter(QwenGDNForCausalLM, checkpoints(), tmp_path, how)
    with pytest.raises(ValueError, match=r"does not reach .*layers\.0\.mlp\.up_proj"):
        load_adapter(QwenGDNForConditionalGeneration, checkpoints(), tmp_path, how)


@pytest.fixture
def one_process_group():
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
@pytest.mark.parametrize("units", ["layers", "mixers"])
@pytest.mark.parametrize("origin", ["checkpoint", "cast by hand"])
def test_fully_shard_keeps_the_fp32_gates_and_trains_them(origin, units, checkpoints, one_process_group, monkeypatch):
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("QWEN_GDN_GRAPHS", "0")  # they would pad the unsharded model's tokens, and so change its bits
    if origin == "checkpoint":
        model = QwenGDNForCausalLM.from_pretrained(checkpoints("text", dtype=torch.bfloat16)).to(DEVICE)
    else:
        model = tiny.make_ours()
        for name, parameter in model.named_parameters():
            if not name.endswith(("A_log", "dt_bias", "linear_attn.norm.weight")):
                parameter.data = parameter.data.bfloat16()
    ids, layers = tokens(2, 20), model.train().model.layers
    before = model(ids, labels=ids, return_logits=True)
    want = tiny.gradients(model, before.loss)
    model.zero_grad()
    for module in (*([layers[0].linear_attn] if units == "mixers" else layers), model):
        fully_shard(module)
    after = model(ids, labels=ids, return_logits=True)
    assert torch.equal(after.logits, before.logits)
    got = tiny.gradients(model, after.loss)
    assert got.keys() == want.keys()
    assert all(torch.equal(got[name].full_tensor(), want[name].bfloat16()) for name in want)
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert model(ids, labels=ids, return_logits=False).loss < before.loss


@pytest.mark.parametrize(("kind", "width"), [("text", 1), ("text", 2), ("next", 3), ("moe_multimodal", 6)])
def test_a_convolution_of_another_width_matches_stock(kind, width):
    (ours, stock), ids = tiny.make_pair(kind, linear_conv_kernel_dim=width), tokens(1, 10)
    got, want = ours(ids, labels=ids), stock(ids, labels=ids)
    assert_close(got.logits, want.logits)
    tiny.assert_close_gradients(tiny.gradients(ours, got.loss), tiny.gradients(stock, want.loss))
    packed = ours(ids, position_ids=torch.arange(10, device=DEVICE)[None] % 5).logits
    assert_close(packed, torch.cat([stock(half).logits for half in ids.split(5, dim=1)], dim=1))
    with torch.no_grad():
        cache = tiny.cache_of(ours(ids[:, :2], use_cache=True))
        steps = [ours(part, **tiny.with_cache(cache)).logits for part in ids[:, 2:].split([1, 1, 5, 1], dim=1)]
    assert_close(torch.cat(steps, dim=1), want.logits[:, 2:])
    assert torch.equal(tiny.greedy(ours, ids, 4), tiny.greedy(stock, ids, 4, use_cache=False))
