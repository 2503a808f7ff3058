"""The backbone's walks through its modules do what torch's own do."""

import pytest
from torch import nn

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
