"""Tiny models of every family. All share one head layout, since each layout compiles its own GPU kernels."""

import copy
import json
import os
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

import qwen_gdn
from qwen_gdn.compat.transformers import CACHE_KEYWORD

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DATA = Path(__file__).resolve().parents[1] / "data"
KINDS = ("text", "multimodal", "moe_text", "moe_multimodal", "next")
VOCABULARY = 128
IMAGE, VISION_START, VISION_END = 124, 126, 127
TOLERANCE = 2e-4  # relative L2 in fp32: the mixer's limit
# These two backends take no other size, so a run that prefers one would not reach its kernels.
HEAD_SIZE = 128 if os.environ.get("QWEN_GDN_BACKEND") in ("tilelang", "sm70") else 64

_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": HEAD_SIZE,
    "linear_value_head_dim": HEAD_SIZE,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": None,
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
_VISION = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 4,
    "num_position_embeddings": 16,
}


def make_config(kind="text", tied=True, **changes):
    rope = {"rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.25}
    text = copy.deepcopy(_TEXT) | {"tie_word_embeddings": tied, "rope_parameters": rope}
    if kind == "next":
        return transformers.Qwen3NextConfig(**text | _EXPERTS | {"intermediate_size": 96} | changes)
    rope |= {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
    text |= (_EXPERTS if "moe" in kind else {"intermediate_size": 96}) | changes
    family = "Qwen3_5Moe" if "moe" in kind else "Qwen3_5"
    if kind.endswith("text"):
        return getattr(transformers, f"{family}TextConfig")(**text)
    return getattr(transformers, f"{family}Config")(
        text_config=text,
        vision_config=dict(_VISION),
        tie_word_embeddings=tied,
        image_token_id=IMAGE,
        video_token_id=IMAGE + 1,
        vision_start_token_id=VISION_START,
        vision_end_token_id=VISION_END,
    )


def auto_class(kind):
    return transformers.AutoModelForImageTextToText if "multimodal" in kind else transformers.AutoModelForCausalLM


def our_class(kind):
    return qwen_gdn.QwenGDNForConditionalGeneration if "multimodal" in kind else qwen_gdn.QwenGDNForCausalLM


def make_stock(kind="text", tied=False, **changes):
    return build(make_config(kind, tied, **changes), auto_class(kind))


def build(config, auto):
    """Its states fade slowly, so that a lost or leaked one shows, and none of its norms is the identity."""
    torch.manual_seed(1)
    model = auto.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.normal_(-3, 0.3)
            elif name.endswith("conv1d.weight"):
                parameter.normal_(0, 0.5)
            elif "norm" in name or name.endswith("dt_bias"):
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model.to(DEVICE).eval()


def make_pair(kind="text", tied=False, **changes):
    """Our model and the stock one, with the same weights."""
    stock = make_stock(kind, tied, **changes)
    ours = our_class(kind).from_config(make_config(kind, tied, **changes))
    ours.load_state_dict(stock.state_dict())
    return ours.to(DEVICE).eval(), stock


def make_ours(kind="text", **changes):
    return make_pair(kind, **changes)[0]


def write_checkpoint(folder, kind, tied, dtype=torch.float32):
    """A folder like a released one: with `mtp.*`, a tokenizer's file, and fp32 gates and gated norms."""
    make_stock(kind, tied).cpu().save_pretrained(folder)
    tensors = stored_tensors(folder) | {"mtp.fc.weight": torch.randn(64, 128), "mtp.norm.weight": torch.randn(64)}
    precise = ("A_log", "linear_attn.norm.weight")
    write_tensors(folder, {name: t if name.endswith(precise) else t.to(dtype) for name, t in tensors.items()})
    config = json.loads((folder / "config.json").read_text())
    for part in (config, config.get("text_config", {}), config.get("vision_config", {})):
        part["dtype"] = str(dtype).removeprefix("torch.")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    return folder


def write_tensors(folder, tensors):
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def stored_tensors(folder):
    """Everything in the folder's safetensors files. No name may be there twice."""
    shards = [load_file(path) for path in folder.glob("*.safetensors")]
    tensors = {name: tensor.clone() for shard in shards for name, tensor in shard.items()}
    assert len(tensors) == sum(map(len, shards))
    return tensors


def assert_same_tensors(got, want):
    assert got.keys() == want.keys()
    for name in want:
        assert got[name].dtype == want[name].dtype, name
        assert torch.equal(got[name], want[name]), name


def tokens(*shape):
    return torch.randint(1, IMAGE, shape).to(DEVICE)


def image_prompt():
    """Text around one image of 4 x 4 patches, which merge into four tokens."""
    image = torch.tensor([[VISION_START, IMAGE, IMAGE, IMAGE, IMAGE, VISION_END]], device=DEVICE)
    ids = torch.cat([tokens(1, 3), image, tokens(1, 5)], dim=1)
    return {
        "input_ids": ids,
        "mm_token_type_ids": (ids == IMAGE).int(),
        "pixel_values": torch.randn(16, 3 * 2 * 4 * 4).to(DEVICE),
        "image_grid_thw": torch.tensor([[1, 4, 4]], device=DEVICE),
    }


def video_prompt():
    """Two frames of 4 x 4 patches, each behind the text of its time stamp."""
    frame = torch.tensor([[VISION_START, *[IMAGE + 1] * 4, VISION_END]], device=DEVICE)
    ids = torch.cat([tokens(1, 3), frame, tokens(1, 2), frame, tokens(1, 4)], dim=1)
    return {
        "input_ids": ids,
        "mm_token_type_ids": 2 * (ids == IMAGE + 1).int(),
        "pixel_values_videos": torch.randn(32, 3 * 2 * 4 * 4).to(DEVICE),
        "video_grid_thw": torch.tensor([[2, 4, 4]], device=DEVICE),
    }


def error(got, want):
    assert got.shape == want.shape
    return ((got.double() - want.double()).norm() / want.double().norm().clamp_min(1e-30)).item()


def assert_close(got, want, what=""):
    assert (found := error(got, want)) < TOLERANCE, f"{what} has an error of {found:.1e}"


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


def assert_close_gradients(got, want):
    assert want
    assert got.keys() == want.keys()
    for name in want:
        assert_close(got[name], want[name], name)


def cache_of(output):
    return output["cache" if "cache" in output else "past_key_values"]


def with_cache(cache):
    """The keyword that hands a model its cache, as this version of Transformers spells it."""
    return {CACHE_KEYWORD: cache}


def enable_checkpointing(model, *options):
    name = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
    getattr(model, f"{name}_checkpointing_enable")(*options)


def greedy(model, ids=None, count=8, **options):
    return model.generate(ids, max_new_tokens=count, do_sample=False, pad_token_id=0, **options)
