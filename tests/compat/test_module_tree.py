"""A model's walks through its modules do what those of torch and Transformers do."""

import itertools
from unittest import mock

import peft
import pytest
from torch import nn
from transformers import PreTrainedModel

import qwen_gdn
from tests.modeling.tiny import make_ours


class Peculiar(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Identity())
        self.modes = []

    def train(self, mode=True):
        self.modes.append(mode)
        return super().train(mode)

    def named_modules(self, memo=None, prefix="", remove_duplicate=True):
        yield from super().named_modules(memo, f"{prefix}!", remove_duplicate)


def irregular():
    backbone = make_ours().model
    mlp = backbone.layers[0].mlp
    mlp.peculiar, mlp.absent, mlp.shared = Peculiar(), nn.Identity(), backbone.layers[1].mlp
    mlp.absent = None
    return backbone


def test_train_reaches_every_module_when_the_model_is_in_that_mode_already():
    backbone = irregular().train()
    backbone.layers[1].eval()
    backbone.layers[2].mlp.up_proj.eval()
    assert all(module.training for module in backbone.train().modules())
    assert not any(module.training for module in backbone.eval().modules())
    assert backbone.layers[0].mlp.peculiar.modes == [True, True, False]


@pytest.mark.parametrize("remove_duplicate", [False, True])
@pytest.mark.parametrize("prefix", ["", "model"])
def test_named_modules_has_torchs_names_and_order(prefix, remove_duplicate):
    backbone = irregular()
    for seen in ([], [backbone.layers[2]], [backbone]):
        ours, torchs = set(seen), set(seen)
        want = list(nn.Module.named_modules(backbone, torchs, prefix, remove_duplicate))
        assert list(backbone.named_modules(ours, prefix, remove_duplicate)) == want
        assert ours == torchs


def test_named_modules_follows_a_child_that_is_replaced_on_the_way():
    backbone, names = make_ours().model, []
    for name, module in backbone.named_modules():
        names.append(name)
        if name == "layers.0.mlp":
            module.up_proj = nn.Sequential(module.up_proj)
    assert "layers.0.mlp.up_proj.0" in names


def assert_counts_as_upstream(model):
    for options in itertools.product([False, True], repeat=2):
        assert model.num_parameters(*options) == PreTrainedModel.num_parameters(model, *options)


@pytest.mark.parametrize("kind", ["text", "moe_multimodal"])
def test_num_parameters_follows_every_change_without_a_walk_by_name(kind):
    model = make_ours(kind, tied=True)
    with mock.patch.object(model, "named_modules", side_effect=AssertionError):
        model.num_parameters(exclude_embeddings=True)
    assert_counts_as_upstream(model)
    model.resize_token_embeddings(140, mean_resizing=False)
    peft.get_peft_model(model, peft.LoraConfig(target_modules=[*qwen_gdn.lora_targets(model), "embed_tokens"]))
    assert_counts_as_upstream(model)
    model.first, model.second, model.absent = nn.Linear(3, 5, bias=False), nn.Embedding(5, 3), nn.Identity()
    model.second.weight, model.shared, model.absent = model.first.weight, model.model, None
    assert_counts_as_upstream(model)


def test_num_parameters_leaves_out_what_a_module_hides():
    class Hiding(nn.Linear):
        def named_modules(self, *args, **kwargs):
            return iter(())

    model = make_ours()
    model.hiding = Hiding(3, 5)
    assert_counts_as_upstream(model)
