"""Writes a quantized copy of a checkpoint's weights, holding no more than one shard of the copy in memory."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from huggingface_hub.utils import tqdm
from safetensors.torch import save_file
from torch import Tensor

from qwen_gdn.checkpoint import files
from qwen_gdn.checkpoint.quantizer import lazy_tensors
from qwen_gdn.quantization import packing, stacks
from qwen_gdn.quantization.plan import Plan

SHARD_BYTES = 2 * 10**9


def write_quantized(plan: Plan, stored: Mapping[str, files.Stored], folder: Path) -> None:
    """It rounds on the GPU if there is one."""
    parts = list[Path]()
    for shard in _shards(_tensors(plan, stored)):
        parts.append(folder / f"model-{len(parts)}.safetensors")
        save_file(shard, parts[-1], metadata={"format": "pt"})
        shard.clear()
    if len(parts) == 1:
        parts[0].rename(folder / files.WEIGHTS)
        return
    paths = [path.rename(folder / f"model-{n:05d}-of-{len(parts):05d}.safetensors") for n, path in enumerate(parts, 1)]
    files.write_json(folder / files.INDEX, files.make_index(paths))


def _tensors(plan: Plan, stored: Mapping[str, files.Stored]) -> Iterator[tuple[str, Tensor]]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with lazy_tensors(stored) as tensors:
        yield from ((name, tensors[name][...]) for name in sorted(stored.keys() - plan.rounded))
        for planned, source in zip(tqdm(plan.weights, desc="Quantizing weights"), plan.sources, strict=True):
            matrices = stacks.read_matrices(planned, source, plan.rounds, tensors.__getitem__, device)
            for name, matrix in zip(planned.matrices(source.module), matrices, strict=True):
                written = packing.write(planned.layout, matrix)
                yield from ((planned.tensor_name(name, part), tensor) for part, tensor in written.items())


def _shards(tensors: Iterator[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """A module's tensors stay in one shard, since some readers look for a weight's scales only there."""
    shard, size, module = dict[str, Tensor](), 0, ""
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES and name.rpartition(".")[0] != module:
            yield shard
            shard, size = {}, 0
        shard[name], size, module = tensor, size + tensor.nbytes, name.rpartition(".")[0]
    yield shard
