"""Every released config builds through each of our classes, with the stock model's parameters."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

from qwen_gdn import QwenGDNForCausalLM, QwenGDNForConditionalGeneration, QwenGDNModel
from qwen_gdn.layers.gdn import GatedDeltaNet
from tests.modeling import tiny

CONFIGS = sorted(tiny.DATA.glob("configs/*.json"))
CLASSES = {
    QwenGDNForCausalLM: AutoModelForCausalLM,
    QwenGDNForConditionalGeneration: AutoModelForImageTextToText,
    QwenGDNModel: AutoModel,
}


@pytest.mark.full
@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_a_released_config_has_stocks_names_and_shapes(path):
    settings = json.loads(path.read_text())
    for ours_class, auto in CLASSES.items():
        if ours_class is QwenGDNForConditionalGeneration and "vision_config" not in settings:
            continue
        with torch.device("meta"):
            ours, stock = (maker.from_config(AutoConfig.for_model(**settings)) for maker in (ours_class, auto))
        got, want = ({name: p.shape for name, p in model.named_parameters()} for model in (ours, stock))
        assert got == want, ours_class
        layers = sum(isinstance(module, GatedDeltaNet) for module in ours.modules())
        assert layers == ours.config.get_text_config().layer_types.count("linear_attention") > 0
