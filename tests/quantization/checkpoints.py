"""Tiny checkpoints in each quantized format, packed from the formats' descriptions with none of the package's code."""

import functools
import json
import re
import shutil

import torch

from tests.modeling.tiny import stored_tensors, write_checkpoint, write_tensors

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
PROJECTION = re.compile(r"layers\.\d+\.(self_attn|linear_attn|mlp)\..*(_proj|in_proj_(qkv|z|qkvz))\.weight")


def words(nibbles, order=range(8)):
    """Packs along the last axis. Nibble i of a word holds the entry `order[i]` of its eight."""
    eights = nibbles.long().unflatten(-1, (-1, 8))
    total = sum(eights[..., entry] << 4 * place for place, entry in enumerate(order))
    return torch.where(total >= 2**31, total - 2**32, total).int().contiguous()


def spread(scales, shape, block):
    return scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]


def fp8(weight, name="weight_scale_inv", block=None, dtype=torch.float32, squeeze=False, **others):
    block = [size or whole for size, whole in zip(block or (None, None), weight.shape, strict=True)]
    counts = [-(-whole // size) for size, whole in zip(block, weight.shape, strict=True)]
    scales = (weight.abs().max() / 448 * (1.01 + torch.rand(counts))).to(dtype)
    codes = (weight / spread(scales, weight.shape, block)).clamp(-448, 448).to(torch.float8_e4m3fn)
    parts = {"weight": codes, name: scales.squeeze() if squeeze else scales}
    return parts | {part: torch.tensor(value) for part, value in others.items()}, codes.float() * spread(
        scales, weight.shape, block
    )


def integers(weight, group, symmetric, dtype):
    """Unsigned codes, scales, zero points and the weights that they stand for."""
    counts, block = (len(weight), weight.shape[1] // group), (1, group)
    scales = (weight.abs().max() / 10 * (1 + torch.rand(counts))).to(dtype)
    zeros = torch.full(counts, 8) if symmetric else torch.randint(5, 12, counts)
    each_scale, each_zero = spread(scales, weight.shape, block), spread(zeros, weight.shape, block)
    codes = (weight / each_scale + each_zero).round().clamp(0, 15)
    return codes, scales, zeros, (codes - each_zero) * each_scale


def gptq(weight, symmetric=True, offset=1):
    codes, scales, zeros, values = integers(weight, 32, symmetric, torch.float16)
    groups = (torch.arange(weight.shape[1]) // 32).int()
    return {"qweight": words(codes).T, "scales": scales.T, "qzeros": words(zeros.T - offset), "g_idx": groups}, values


def awq(weight):
    codes, scales, zeros, values = integers(weight, 32, False, torch.float16)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    return {"qweight": words(codes.T, order), "scales": scales.T, "qzeros": words(zeros.T, order)}, values


def packed(weight, symmetric=True, group=32):
    codes, scales, zeros, values = integers(weight, group, symmetric, torch.bfloat16)
    parts = {"weight_packed": words(codes), "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
    return parts | ({} if symmetric else {"weight_zero_point": words(zeros.T).T}), values


def nvfp4(weight, divides=False):
    factor = weight.abs().max() / (6 * 200) * (1 + torch.rand(()))
    scales = (100 + 100 * torch.rand(len(weight), weight.shape[1] // 16)).to(torch.float8_e4m3fn)
    steps = spread(scales.float() * factor, weight.shape, (1, 16))
    codes = ((weight / steps)[..., None] - E2M1).abs().argmin(-1)
    pairs = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
    if divides:
        parts = {"weight_packed": pairs, "weight_scale": scales, "weight_global_scale": 1 / factor[None]}
    else:
        parts = {"weight": pairs, "weight_scale": scales, "weight_scale_2": factor, "input_scale": torch.rand(())}
    return parts, E2M1[codes] * steps


def modelopt(weight, name):
    """As NVIDIA releases them: the MLPs and the head in NVFP4, and the rest in FP8 with one scale."""
    if ".mlp." in name or name.startswith("lm_head"):
        return nvfp4(weight)
    return fp8(weight, "weight_scale", squeeze=True, input_scale=0.5)


P = functools.partial
_TENSORS = {"quant_method": "compressed-tensors"}
# Each format's settings and packer. The blocks of "fp8" are cut short, and straddle the experts' gate and up.
FORMATS = {
    "fp8": (
        {"quant_method": "fp8", "weight_block_size": [48, 64], "modules_to_not_convert": ["mlp.gate"]},
        P(fp8, block=(48, 64), dtype=torch.bfloat16),
    ),
    "fp8-128": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, P(fp8, block=(128, 128))),
    "fp8-24": ({"quant_method": "fp8", "weight_block_size": [24, 32]}, P(fp8, block=(24, 32))),
    "fp8-rows": (_TENSORS, P(fp8, name="weight_scale", block=(1, None), dtype=torch.bfloat16)),
    "gptq": ({"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}, gptq),
    "gptq-asymmetric": ({"quant_method": "gptq", "bits": 4}, P(gptq, symmetric=False)),
    "gptq-v2": ({"quant_method": "gptq", "checkpoint_format": "gptq_v2"}, P(gptq, symmetric=False, offset=0)),
    "awq": ({"quant_method": "awq", "bits": 4, "version": "gemm", "zero_point": True}, awq),
    "int4": (_TENSORS, packed),
    "int4-asymmetric": (
        _TENSORS | {"config_groups": {"group_0": {"weights": {"type": "int", "symmetric": False}}}},
        P(packed, symmetric=False, group=16),
    ),
    "nvfp4": (_TENSORS, P(nvfp4, divides=True)),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}, modelopt),
}


def one_by_one(tensors):
    """With each routed expert's matrices apart, as quantized checkpoints store them."""
    apart = {}
    for name, tensor in tensors.items():
        owner, _, stack = name.rpartition(".")
        if not owner.endswith(".experts"):
            apart[name] = tensor
            continue
        parts = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
        for number, matrices in enumerate(tensor):
            for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                apart[f"{owner}.{number}.{part}.weight"] = matrix.clone()
    return apart


def stacked(tensors):
    """The inverse of `one_by_one`, as the released 16-bit checkpoints of Qwen3.5 are."""
    joined = {name: tensor for name, tensor in tensors.items() if not re.search(r"\.experts\.\d", name)}
    for owner in {name.removesuffix(".0.up_proj.weight") for name in tensors if name.endswith(".0.up_proj.weight")}:
        count = sum(name.startswith(f"{owner}.") for name in tensors) // 3
        for stack, parts in {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}.items():
            experts = [torch.cat([tensors[f"{owner}.{n}.{part}_proj.weight"] for part in parts]) for n in range(count)]
            joined[f"{owner}.{stack}"] = torch.stack(experts)
    return joined


def write_quantized(folder, format, kind="text", dtype=torch.float32, only=""):
    """Writes `folder`/quantized, and `folder`/dequantized with the same weights in `dtype`. Returns both.

    `only` is a pattern that picks the projections to quantize.
    """
    settings, pack = FORMATS[format]
    plain, quantized = write_checkpoint(folder / "dequantized", kind, False, dtype), folder / "quantized"
    shutil.copytree(plain, quantized)
    values, coded = one_by_one(stored_tensors(plain)), {}
    torch.manual_seed(2)
    for name, tensor in list(values.items()):
        is_head = format == "modelopt" and name == "lm_head.weight"
        if not (is_head or (PROJECTION.search(name) and re.search(only, name))):
            coded[name] = tensor
            continue
        parts, weight = pack(tensor.float(), name) if format == "modelopt" else pack(tensor.float())
        coded |= {name.removesuffix("weight") + part: value.contiguous() for part, value in parts.items()}
        values[name] = weight.to(dtype)
    write_tensors(plain, stacked(values))
    write_tensors(quantized, coded)
    edit_config(quantized, quantization_config=settings)
    return quantized, plain


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def assert_same_bytes(got, want):
    assert got.keys() == want.keys()
    for name in want:
        assert (got[name].dtype, got[name].shape) == (want[name].dtype, want[name].shape), name
        assert got[name].flatten().view(torch.uint8).equal(want[name].flatten().view(torch.uint8)), name
