"""Stock Transformers with the 4-bit linear layers of bitsandbytes, torchao or GemLite, each imported on use.

None of the three replaces routed experts, which stay in bf16.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from harness.autotuning import compiling_ahead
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


def _gemlite(weight: Tensor) -> nn.Module:
    """Our own int4 codes, in groups of 32."""
    from qwen_gdn.kernels.reference.quantized import unpack_nibbles
    from qwen_gdn.quantization.rounding import quantize

    codes, _, quantization = quantize(weight, "int4")
    assert quantization is not None
    maker = importlib.import_module("gemlite.helper").A16W4_HQQ_INT(weight.device, weight.dtype)
    return maker.from_weights(unpack_nibbles(codes), quantization.scales, torch.full_like(quantization.scales, 8))


LAYERS: dict[str, Callable[[Tensor], nn.Module]] = {
    "bitsandbytes": _bitsandbytes,
    "torchao": _torchao,
    "gemlite": _gemlite,
}


def _prepare_gemlite(calls: list[tuple[nn.Module, Tensor]], tunes: bool) -> None:
    """Its kernels have a weight's shape compiled in. Each shape needs four of them, or about forty if it `tunes`."""
    if not tunes:
        importlib.import_module("gemlite").set_autotune(False)
    with compiling_ahead():
        for layer, x in calls:
            layer(x)


@torch.no_grad()
def random_peer_model(
    config: Config, peer: str, batches: list[int], tunes: bool = False
) -> tuple[PreTrainedModel, float]:
    """The model, and the worst error over `LIMIT` of its first layer of each shape, with these numbers of rows.

    GemLite searches for its tiles if it `tunes`, and otherwise takes its default ones.
    """
    model, generator = empty_model(config, False, torch.bfloat16), torch.Generator(DEVICE).manual_seed(0)
    firsts = dict[tuple[int, ...], tuple[nn.Module, Tensor]]()
    for path, name, shape in matrices(model):
        if name == "weight":
            weight = random_matrix(shape, torch.bfloat16, generator)
            model.set_submodule(path, layer := LAYERS[peer](weight.clone()))
            firsts.setdefault(shape, (layer, weight))
    error = _worst_error(list(firsts.values()), peer, batches, tunes, generator)
    del firsts
    release()  # before the routed experts of an MoE model take most of the GPU
    fill_unquantized(model, generator, meta_only=True)
    model.get_submodule("model.rotary_emb").to(DEVICE)
    return model, error / LIMIT


def _worst_error(
    layers: list[tuple[nn.Module, Tensor]], peer: str, batches: list[int], tunes: bool, generator: torch.Generator
) -> float:
    """Each layer comes with the weight that it was made from."""
    cases = [
        (layer, weight, random_matrix((rows, 1, weight.shape[1]), weight.dtype, generator))
        for layer, weight in layers
        for rows in batches
    ]
    if peer == "gemlite":
        _prepare_gemlite([(layer, x) for layer, _, x in cases], tunes)
    return max(relative_error(layer(x), x.float() @ weight.float().T) for layer, weight, x in cases)
