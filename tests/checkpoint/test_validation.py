"""An odd value in config.json gives one line that names the file and the field."""

import json
import math
import re
import shutil

import pytest
from transformers import AutoConfig

import qwen_gdn
from qwen_gdn.checkpoint.validation import check_values, parse_config
from tests.modeling import tiny

ODD_VALUES = [
    ("text_config.hidden_size", "64"),
    ("text_config.hidden_size", 64.5),
    ("text_config.hidden_size", 10**30),
    ("text_config.vocab_size", None),
    ("text_config.head_dim", -64),
    ("text_config.num_hidden_layers", True),
    ("text_config.num_hidden_layers", 4),
    ("text_config.num_hidden_layers", 10**9),
    ("text_config.num_key_value_heads", 0),
    ("text_config.num_attention_heads", 3),
    ("text_config.linear_num_key_heads", 0),
    ("text_config.linear_num_key_heads", 3),
    ("text_config.num_experts_per_tok", 5),
    ("text_config.layer_types", ["linear_attention", "sliding_attention", "full_attention"]),
    ("text_config.layer_types", "linear_attention"),
    ("text_config.hidden_act", "sulu"),
    ("text_config.rms_norm_eps", math.nan),
    ("text_config.rms_norm_eps", "1e-6"),
    ("text_config.attention_dropout", 2),
    ("text_config.pad_token_id", 128),
    ("text_config.eos_token_id", "<|im_end|>"),
    ("text_config.use_cache", "yes"),
    ("text_config.dtype", "int8"),
    ("text_config.rope_parameters", []),
    ("text_config.rope_parameters.rope_type", "spiral"),
    ("text_config.rope_parameters.rope_type", "yarn"),
    ("text_config.rope_parameters.rope_theta", "big"),
    ("text_config.rope_parameters.rope_theta", 0),
    ("text_config.rope_parameters.partial_rotary_factor", 2),
    ("text_config.rope_parameters.mrope_section", [8]),
    ("text_config", "qwen"),
    ("vision_config.num_heads", 0),
    ("vision_config.hidden_act", "sulu"),
    ("dtype", "float8"),
    ("dtype", 16),
    ("id2label", {"first": "a"}),
    ("auto_map", ["mine.Model"]),
    ("quantization_config", "fp8"),
]


@pytest.mark.parametrize(("field", "value"), ODD_VALUES)
def test_an_odd_value_is_named(field, value, checkpoints, tmp_path):
    source = shutil.copytree(checkpoints("moe_multimodal", tied=False), tmp_path / "source")
    config = section = json.loads((source / "config.json").read_text())
    *owners, name = field.split(".")
    for owner in owners:
        section = section[owner]
    section[name] = value
    (source / "config.json").write_text(json.dumps(config))
    for run in (
        lambda: qwen_gdn.convert(source, tmp_path / "out"),
        lambda: qwen_gdn.QwenGDNModel.from_pretrained(source),
    ):
        with pytest.raises(ValueError) as caught:
            run()
        assert re.fullmatch(rf"The config\.json of {re.escape(str(source))} has .*{name}.*", str(caught.value))
    assert list(tmp_path.iterdir()) == [source]


def test_a_config_object_and_overrides_are_checked_too(checkpoints):
    config = AutoConfig.from_pretrained(checkpoints("text"), pad_token_id=128)
    for options in ({"config": config}, {"pad_token_id": 128}):
        with pytest.raises(ValueError, match="pad_token_id = 128"):
            qwen_gdn.QwenGDNForCausalLM.from_pretrained(checkpoints("text"), **options)


def test_the_released_configs_pass():
    paths = sorted(tiny.DATA.glob("configs/*.json"))
    assert paths
    for path in paths:
        check_values(parse_config(json.loads(path.read_text()), path), path)
