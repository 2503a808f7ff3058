"""Checks the values in a config.json. Transformers would fail on them later, deep in a layer, without naming them."""

import contextlib
import copy
import math
from collections.abc import Iterator
from typing import NoReturn

import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.activations import ACT2FN
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from qwen_gdn.checkpoint.files import CONFIG, Json

MODEL_TYPES = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next")

_LAYER_TYPES = ("linear_attention", "full_attention")
_DTYPES = ("bfloat16", "float16", "float32", "float64")
_OBJECTS = ("text_config", "vision_config", "rope_parameters", "rope_scaling", "quantization_config", "auto_map")
_SIZE, _SIZE_OR_ZERO = (1, 2**31 - 1), (0, 2**31 - 1)
_COUNT, _COUNT_OR_ZERO = (1, 2**14), (0, 2**14)  # of modules, each of which takes time to build
_INTEGERS = {
    "vocab_size": _SIZE,
    "hidden_size": _SIZE,
    "max_position_embeddings": _SIZE,
    "num_hidden_layers": _COUNT,
    "num_attention_heads": _SIZE,
    "num_key_value_heads": _SIZE,
    "head_dim": _SIZE,
    "linear_conv_kernel_dim": _SIZE,
    "linear_key_head_dim": _SIZE,
    "linear_value_head_dim": _SIZE,
    "linear_num_key_heads": _SIZE,
    "linear_num_value_heads": _SIZE,
    "intermediate_size": _SIZE_OR_ZERO,
    "moe_intermediate_size": _SIZE_OR_ZERO,
    "shared_expert_intermediate_size": _SIZE_OR_ZERO,
    "num_experts": _COUNT_OR_ZERO,
    "num_experts_per_tok": _COUNT_OR_ZERO,
    "decoder_sparse_step": _SIZE,
    # The vision tower's.
    "depth": _COUNT_OR_ZERO,
    "num_heads": _SIZE,
    "in_channels": _SIZE,
    "spatial_merge_size": _SIZE,
    "out_hidden_size": _SIZE,
    "num_position_embeddings": _SIZE,
}
_NUMBERS = {"rms_norm_eps": math.inf, "initializer_range": math.inf, "attention_dropout": 1}  # from 0 to these
_MULTIPLES = {"num_attention_heads": "num_key_value_heads", "linear_num_value_heads": "linear_num_key_heads"}


def check_model_type(model_type: object, source: object) -> None:
    if model_type not in MODEL_TYPES:
        raise ValueError(
            f"{source} has model_type {model_type!r}, but qwen_gdn runs only {', '.join(MODEL_TYPES)}. "
            f"Give it a Qwen3.5, Qwen3.6 or Qwen3-Next model."
        )


def parse_config(fields: Json, source: object) -> PreTrainedConfig:
    """The config that the fields of a config.json describe. A field that no config can be built from is named."""
    check_model_type(fields.get("model_type"), source)
    _check_fields(fields, source)
    try:
        return _build(fields)
    except Exception as error:  # Transformers raises a dozen kinds
        culprits = " and ".join(_culprits(fields)) or "a value"
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise ValueError(
            f"The {CONFIG} of {source} has {culprits}, which Transformers refuses ({cause}). Correct it."
        ) from None


def check_values(config: PreTrainedConfig, source: object, check_dtype: bool = True) -> None:
    """Refuse a config, with its defaults filled in, that no model can be built or run from."""
    fields = config.to_dict()
    _check_fields(fields, source)
    for part in _parts(fields, source):
        # Upstream also takes a dtype for each submodule, in a dict.
        if check_dtype and part.get("dtype") is not None and not isinstance(part.get("dtype"), dict):
            part.require_one_of("dtype", _DTYPES)
        if "hidden_act" in part.fields:
            part.require_one_of("hidden_act", tuple(ACT2FN))

    text = _Section(fields, source).child("text_config") if "text_config" in fields else _Section(fields, source)
    text.require_one_of("model_type", MODEL_TYPES)
    for name, divisor in _MULTIPLES.items():
        if text.fields[name] % text.fields[divisor]:
            text.refuse(name, f"a multiple of {divisor}, which is {text.fields[divisor]}")
    if text.get("num_experts"):
        text.require_integer("num_experts_per_tok", 1, text.fields["num_experts"])
    text.require_integer("pad_token_id", -text.fields["vocab_size"], text.fields["vocab_size"] - 1)
    if any(kind not in _LAYER_TYPES for kind in text.fields["layer_types"]):
        text.refuse("layer_types", f"a list of {' and '.join(_LAYER_TYPES)}")
    _check_rope(text.child("rope_parameters"))


class _Section:
    """One JSON object of a config. A field that is absent or null passes the numeric checks."""

    def __init__(self, fields: Json, source: object, prefix: str = "") -> None:
        self.fields, self.source, self.prefix = fields, source, prefix

    def get(self, name: str) -> object:
        return self.fields.get(name)

    def child(self, name: str) -> "_Section":
        return _Section(self.fields.get(name) or {}, self.source, f"{self.prefix}{name}.")

    def require_integer(self, name: str, least: int, most: int) -> None:
        if (value := self.get(name)) is not None and not (type(value) is int and least <= value <= most):
            self.refuse(name, f"a whole number from {least} to {most}")

    def require_number(self, name: str, most: float = math.inf, positive: bool = False) -> None:
        if (value := self.get(name)) is None:
            return
        if not isinstance(value, int | float) or not 0 <= value < math.inf or value > most or (positive and not value):
            limit = "" if most == math.inf else f", and at most {most}"
            self.refuse(name, f"a number {'above 0' if positive else 'of 0 or more'}{limit}")

    def require_one_of(self, name: str, allowed: tuple[str, ...]) -> None:
        if self.get(name) not in allowed:
            self.refuse(name, f"one of {', '.join(allowed)}")

    def refuse(self, name: str, wanted: str) -> NoReturn:
        raise ValueError(
            f"The {CONFIG} of {self.source} has {self.prefix}{name} = {self.get(name)!r:.100}. It must be {wanted}."
        )


def _parts(fields: Json, source: object) -> list[_Section]:
    outer = _Section(fields, source)
    return [outer, *(outer.child(name) for name in ("text_config", "vision_config"))]


def _check_fields(fields: Json, source: object) -> None:
    """The checks that need no other field. The outer section comes first, and so vouches for the inner ones."""
    for part in _parts(fields, source):
        for name in _OBJECTS:
            if not isinstance(part.get(name), dict | None):
                part.refuse(name, "a JSON object")
        for name, (least, most) in _INTEGERS.items():
            part.require_integer(name, least, most)
        for name, largest in _NUMBERS.items():
            part.require_number(name, largest)
        for name in ("dtype", "torch_dtype"):
            if isinstance(value := part.get(name), str) and not isinstance(getattr(torch, value, None), torch.dtype):
                part.refuse(name, f"one of {', '.join(_DTYPES)}")


def _check_rope(rope: _Section) -> None:
    rope.require_one_of("rope_type", ("default", *ROPE_INIT_FUNCTIONS))
    if rope.get("rope_theta") is None:
        rope.refuse("rope_theta", "a number above 0")
    for name in ("rope_theta", "factor"):
        rope.require_number(name, positive=True)
    rope.require_number("partial_rotary_factor", 1)
    sections = rope.fields.get("mrope_section", [0, 0, 0])
    if not (isinstance(sections, list | tuple) and len(sections) == 3 and all(type(n) is int for n in sections)):
        rope.refuse("mrope_section", "a list of three whole numbers")


def _build(fields: Json) -> PreTrainedConfig:
    return CONFIG_MAPPING[fields["model_type"]].from_dict(copy.deepcopy(fields))


def _culprits(fields: Json) -> Iterator[str]:
    """The fields without which the config can be built. Few of Transformers' errors name one."""
    for owner in ("text_config", "vision_config", None):
        section = (fields.get(owner) or {}) if owner else fields
        for name in sorted(section.keys() - {"model_type", "text_config", "vision_config"}):
            rest = {key: value for key, value in section.items() if key != name}
            with contextlib.suppress(Exception):
                _build({**fields, owner: rest} if owner else rest)
                yield f"{owner + '.' if owner else ''}{name} = {section[name]!r:.100}"
