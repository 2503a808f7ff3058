"""Stock Transformers with the 4-bit linear layers of bitsandbytes, torchao or GemLite, each imported on use.

None of the three replaces routed experts, which stay in bf16.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from harness.measure import DEVICE, relative_error
from harness.models import release
from harness.quantized import Config, empty_model, fill_unquantized, matrices, random_matrix

if TYPE_CHECKING:  # the choice of baseline must be made before Transformers is imported
    from transformers import PreTrainedModel

LIMIT = 0.15  # rounding normal weights to 4 bits costs about 0.1, so this only catches a wrong call


def _bitsandbytes(weight: Tensor) -> nn.Module:
    """NF4 in blocks of 64."""
    layers = importlib.import_module("bitsandbytes.nn")
    layer = layers.Linear4bit(*weight.shape[::-1], False, weight.dtype, quant_type="nf4", device="meta")
    layer.weight = layers.Params4bit(weight, requires_grad=False, quant_type="nf4", module=layer)
    return layer.to(DEVICE)  # the move quantizes it


def _torchao(weight: Tensor) -> nn.Module:
    """int4 in groups of 32, on the kernel that comes with torch."""
    quantization = importlib.import_module("torchao.quantization")
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    quantization.quantize_(layer, quantization.Int4WeightOnlyConfig(32, int4_packing_format="tile_packed_to_4d"))
    return layer


@functools.cache
def _skip_gemlite_tuning() -> None:
    """It would take minutes for each model, whose decoding is bound by the host anyway."""
    importlib.import_module("gemlite").set_autotune(False)


def _gemlite(weight: Tensor) -> nn.Module:
    """Our own int4 codes, in groups of 32."""
    from qwen_gdn.kernels.reference.quantized import unpack_nibbles
    from qwen_gdn.quantization.rounding import quantize

    codes, _, quantization = quantize(weight, "int4")
    assert quantization is not None
    _skip_gemlite_tuning()
    maker = importlib.import_module("gemlite.helper").A16W4_HQQ_INT(weight.device, weight.dtype)
    return maker.from_weights(unpack_nibbles(codes), quantization.scales, torch.full_like(quantization.scales, 8))


LAYERS: dict[str, Callable[[Tensor], nn.Module]] = {
    "bitsandbytes": _bitsandbytes,
    "torchao": _torchao,
    "gemlite": _gemlite,
}


@torch.no_grad()
def random_peer_model(config: Config, peer: str, batches: list[int]) -> tuple[PreTrainedModel, float]:
    """The model, and the worst error over `LIMIT` of its first layer of each shape, with these numbers of rows."""
    model, generator = empty_model(config, False, torch.bfloat16), torch.Generator(DEVICE).manual_seed(0)
    errors = dict[tuple[int, ...], float]()
    for path, name, shape in matrices(model):
        if name == "weight":
            weight = random_matrix(shape, torch.bfloat16, generator)
            model.set_submodule(path, layer := LAYERS[peer](weight.clone()))
            if shape not in errors:
                inputs = [random_matrix((rows, 1, shape[1]), weight.dtype, generator) for rows in batches]
                errors[shape] = max(relative_error(layer(x), x.float() @ weight.float().T) for x in inputs)
    fill_unquantized(model, generator, meta_only=True)
    model.get_submodule("model.rotary_emb").to(DEVICE)
    release()
    return model, max(errors.values()) / LIMIT
