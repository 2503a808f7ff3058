"""The renamings that Transformers applied to a checkpoint's tensors as it loaded them."""

from torch import nn
from transformers.core_model_loading import WeightRenaming


def loaded_name(model: nn.Module, stored_name: str) -> str:
    """What a tensor of the checkpoint was renamed to, by the model's own rules and by the caller's `key_mapping`."""
    name = stored_name
    for conversion in getattr(model, "_weight_conversions", None) or ():
        if isinstance(conversion, WeightRenaming):
            name = conversion.rename_source_key(name)[0]
    return name
