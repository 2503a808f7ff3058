"""What we rely on inside bitsandbytes, which is never imported here."""

from torch import Tensor, nn

from qwen_gdn.compat.hooks import defining_module


def is_4_bit_linear(module: nn.Module) -> bool:
    """Whether it is a `Linear4bit` on a GPU. Unlike an 8-bit layer, that never waits for the device.

    On a CPU such a layer may repack its weight during a call.
    """
    kind = type(module)
    is_stock = kind.__name__ == "Linear4bit" and defining_module(kind.forward) == "bitsandbytes.nn.modules"
    return is_stock and type(module.weight).__name__ == "Params4bit" and module.weight.is_cuda is True


def scale_addresses(layer: nn.Module) -> list[int]:
    """Where a 4-bit layer's scales and tables are now. They are neither parameters nor buffers."""
    state = getattr(layer.weight, "quant_state", None)
    states = [part for part in (state, getattr(state, "state2", None)) if part is not None]
    return [value.data_ptr() for part in states for value in vars(part).values() if isinstance(value, Tensor)]
