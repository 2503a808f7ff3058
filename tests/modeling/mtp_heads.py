"""Tiny checkpoints with a whole MTP head, written from the released names and the stock layers alone."""

import torch

from tests.modeling import tiny


def head_tensors(kind="text", stacked=False, **changes):
    """Random `mtp.*` tensors, of which no norm is the identity. Experts are stored one by one unless `stacked`."""
    layers = {"num_hidden_layers": 2, "layer_types": ["full_attention", "linear_attention"]}
    donor = tiny.make_stock(kind, **changes | layers).get_decoder().layers[0].cpu()
    width, generator = donor.hidden_size, torch.Generator().manual_seed(2)
    shapes = {f"layers.0.{name}": parameter.shape for name, parameter in donor.named_parameters()}
    shapes |= {f"{name}.weight": (width,) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    shapes["fc.weight"] = (width, 2 * width)
    tensors = {}
    for name, shape in shapes.items():
        values = torch.randn(shape, generator=generator) * (0.3 if "norm" in name else 0.1)
        if values.ndim < 3 or stacked:
            tensors[f"mtp.{name}"] = values
            continue
        owner, _, stack = name.rpartition(".")
        parts = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
        for number, expert in enumerate(values):
            for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                tensors[f"mtp.{owner}.{number}.{part}.weight"] = matrix.clone()
    return tensors


def add_head(folder, tensors):
    """Put `tensors` in place of whatever `mtp.*` the single-file checkpoint in `folder` has."""
    body = {name: tensor for name, tensor in tiny.stored_tensors(folder).items() if not name.startswith("mtp.")}
    tiny.write_tensors(folder, body | tensors)
    return folder


def write_with_head(folder, kind="text", tied=False, **changes):
    """The checkpoint of `tiny.make_stock(kind, tied, **changes)`, with a random head."""
    tiny.make_stock(kind, tied, **changes).cpu().save_pretrained(folder)
    return add_head(folder, head_tensors(kind, **changes))


def load_with_head(folder, kind="text", tied=False, **changes):
    """Our model from such a checkpoint, which is written to `folder`."""
    return tiny.our_class(kind).from_pretrained(write_with_head(folder, kind, tied, **changes)).to(tiny.DEVICE)
