"""Writes a random checkpoint in the released Qwen3.5 format, and compares two checkpoints."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from harness.measure import DEVICE
from harness.models import draw

KEPT_IN_FP32 = ("linear_attn.A_log", "linear_attn.norm.weight")
SHARD = "model.safetensors-00001-of-00001.safetensors"


def tensor_list(config: dict[str, Any]) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
    """Each tensor of a dense checkpoint: the stock model's, and the MTP head, which Transformers ignores."""
    from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration

    with torch.device("meta"):
        model = Qwen3_5ForConditionalGeneration(Qwen3_5Config.from_dict(json.loads(json.dumps(config))))
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}  # a tied head is not listed

    text = config["text_config"]
    hidden = text["hidden_size"]
    attention_layer = f"model.language_model.layers.{text['layer_types'].index('full_attention')}."
    layer = {name.removeprefix(attention_layer): size for name, size in shapes.items() if attention_layer in name}
    for index in range(text["mtp_num_hidden_layers"]):
        shapes |= {f"mtp.layers.{index}.{name}": size for name, size in layer.items()}
    shapes |= {f"mtp.{name}.weight": (hidden,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    shapes["mtp.fc.weight"] = (hidden, 2 * hidden)
    return {
        name: (torch.float32 if name.endswith(KEPT_IN_FP32) else torch.bfloat16, size) for name, size in shapes.items()
    }


def write_random_checkpoint(config: dict[str, Any], folder: Path) -> Path:
    generator = torch.Generator(DEVICE).manual_seed(0)
    tensors = {name: draw(name, size, generator).to(dtype).cpu() for name, (dtype, size) in tensor_list(config).items()}
    folder.mkdir(parents=True)
    save_file(tensors, folder / SHARD, metadata={"format": "pt"})
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": dict.fromkeys(tensors, SHARD),
    }
    for name, content in (("model.safetensors.index.json", index), ("config.json", config)):
        (folder / name).write_text(json.dumps(content, indent=2), encoding="utf-8")
    return folder


def _readers(folder: Path) -> dict[str, safe_open]:
    """The open file of each tensor that a loader would find."""
    single = folder / "model.safetensors"
    if single.exists():
        reader = safe_open(single, "pt")
        return dict.fromkeys(reader.keys(), reader)
    places = json.loads((folder / "model.safetensors.index.json").read_text(encoding="utf-8"))["weight_map"]
    files = {file: safe_open(folder / file, "pt") for file in set(places.values())}
    return {name: files[file] for name, file in places.items()}


def compare_checkpoints(source: Path, copy: Path) -> tuple[int, list[str]]:
    """The number of tensors in `source`, and each way in which `copy` is not the same bit for bit."""
    before, after = _readers(source), _readers(copy)
    faults = [f"{name} was added" for name in after if name not in before]
    for name, reader in before.items():
        if name not in after:
            faults.append(f"{name} is missing")
            continue
        old, new = reader.get_tensor(name), after[name].get_tensor(name)
        if (old.dtype, old.shape) != (new.dtype, new.shape):
            faults.append(f"{name} went from {old.dtype} {list(old.shape)} to {new.dtype} {list(new.shape)}")
        elif not torch.equal(old.flatten().view(torch.uint8), new.flatten().view(torch.uint8)):
            faults.append(f"{name} has other values")
    return len(before), faults
