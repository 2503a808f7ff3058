"""`QuantizationConfig`, and the settings by which other libraries read what it has quantized."""

import re
from collections.abc import Iterable
from typing import Literal

from transformers.utils.quantization_config import QuantizationConfigMixin

from qwen_gdn.quantization.formats import Settings
from qwen_gdn.quantization.rounding import FP8_BLOCK, INT4_GROUP

METHOD = "qwen_gdn"  # the name under which Transformers finds our quantizer; it is never saved


class QuantizationConfig(QuantizationConfigMixin):
    """Given to `from_pretrained` as `quantization_config=`, it quantizes a 16-bit checkpoint as that loads.

    "fp8" is saved as block FP8, and "int4" as compressed-tensors. The projections and the routed experts of the
    language model are quantized. The embedding, the head, the routers, `in_proj_a` and `in_proj_b` are not.
    """

    def __init__(self, format: Literal["fp8", "int4"]) -> None:
        if format not in ("fp8", "int4"):
            raise ValueError(f"format is {format!r}, but must be 'fp8' or 'int4'.")
        self.quant_method, self.format = METHOD, format  # type: ignore[assignment]

    def to_dict(self) -> dict[str, str]:
        """The arguments from which `from_dict` makes it again."""
        return {"format": self.format}


class StoredQuantization(QuantizationConfigMixin):
    """Takes the place of a checkpoint's `quantization_config` while it loads, so that our quantizer is chosen."""

    def __init__(self, settings: Settings) -> None:
        self.quant_method, self.settings = METHOD, settings  # type: ignore[assignment]


def saved_settings(format: str, unquantized: Iterable[str]) -> Settings:
    """The `quantization_config` of a save. `unquantized` names the modules whose matrices were left alone."""
    names = sorted(set(unquantized) | {"lm_head"})
    if format == "fp8":
        return {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [FP8_BLOCK, FP8_BLOCK],
            "modules_to_not_convert": names,
        }
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": INT4_GROUP}
    # The text class has no `language_model` in its names, so patterns are needed to match in both classes. Their
    # endings match each matrix of routed experts that are stored as one stack.
    patterns = [re.sub(r"^model\\\.(language_model\\\.)?", ".*", re.escape(name)) for name in names]
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "format": "pack-quantized"}},
        "ignore": [name if name == "lm_head" else rf"re:{x}(\..*)?$" for name, x in zip(names, patterns, strict=True)],
    }
