"""`QuantizationConfig` and `convert(quantize=...)`."""

import json

import pytest
import torch
import transformers

import qwen_gdn
from qwen_gdn import QuantizationConfig, QwenGDNForCausalLM
from qwen_gdn.layers.quantized import expand
from qwen_gdn.quantization import rounding
from tests.modeling.tiny import (
    KINDS,
    assert_close,
    auto_class,
    error,
    make_stock,
    our_class,
    stored_tensors,
    tokens,
    write_checkpoint,
    write_tensors,
)
from tests.quantization.checkpoints import PROJECTION, assert_same_bytes, one_by_one, stacked, write_quantized

# Relative L2 errors of normal weights. e4m3 has three bits of mantissa; the best even 4-bit grid for all gives 0.107.
ERRORS = {"fp8": 0.028, "int4": 0.09}


@pytest.mark.parametrize("format", ERRORS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_rounding_is_close_at_any_size_of_weight_and_in_any_chunks(format, dtype, monkeypatch):
    matrix = (torch.randn(400, 160) * torch.tensor([1e-2, 0, 30, 1]).repeat_interleave(128)[:400, None]).to(dtype)
    values = expand(rounding.quantize(matrix, format), torch.float32)
    for got, want in zip(values.split(128), matrix.split(128), strict=True):
        assert error(got, want) < ERRORS[format]
    monkeypatch.setattr(rounding, "_CHUNK", 1)
    assert expand(rounding.quantize(matrix, format), torch.float32).equal(values)


@pytest.mark.parametrize("format", ERRORS)
@pytest.mark.parametrize("kind", KINDS)
def test_loading_and_converting_quantize_the_projections_alike(format, kind, tmp_path, monkeypatch):
    source = write_checkpoint(tmp_path / "source", kind, kind == "text", torch.bfloat16)
    if kind == "moe_multimodal":
        write_tensors(source, stacked(one_by_one(stored_tensors(source))))
    model = our_class(kind).from_pretrained(source, quantization_config=QuantizationConfig(format), dtype=torch.float32)
    model.to(torch.bfloat16).save_pretrained(tmp_path / "saved")
    monkeypatch.setattr("qwen_gdn.checkpoint.quantized_copy.SHARD_BYTES", 50_000)
    converted = qwen_gdn.convert(source, tmp_path / "converted", quantize=format)
    assert len(list(converted.glob("model-*-of-*"))) > 1
    assert_same_bytes(stored_tensors(tmp_path / "saved"), stored_tensors(converted))
    settings = [
        json.loads((x / "config.json").read_text())["quantization_config"] for x in (tmp_path / "saved", converted)
    ]
    assert settings[0] == settings[1]

    again = transformers.AutoModelForCausalLM.from_pretrained(converted, trust_remote_code=True)
    again.dequantize().save_pretrained(tmp_path / "dequantized")
    got, original = one_by_one(stored_tensors(tmp_path / "dequantized")), one_by_one(stored_tensors(source))
    assert got.keys() == original.keys()
    for name, tensor in original.items():
        assert 0 < error(got[name], tensor) < 0.1 if PROJECTION.search(name) else got[name].equal(tensor), name


@pytest.mark.parametrize("kind", ["text", "multimodal", "moe_multimodal", "next"])
@pytest.mark.parametrize("format", ERRORS)
def test_stock_transformers_reads_what_we_quantize(format, kind, tmp_path):
    """On a CPU it dequantizes, and that needs FP8 blocks that are whole."""
    if format == "int4":
        pytest.importorskip("compressed_tensors")
    sizes = {"hidden_size": 128, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    sizes |= {"intermediate_size": 256} if kind in ("text", "multimodal") else {}
    sizes |= (
        {}
        if kind in ("text", "multimodal")
        else dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 128)
    )
    make_stock(kind, **sizes).save_pretrained(tmp_path / "source")
    model = our_class(kind).from_pretrained(tmp_path / "source", quantization_config=QuantizationConfig(format))
    model.save_pretrained(tmp_path / "saved")
    options = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)} if format == "fp8" else {}
    stock, ids = auto_class(kind).from_pretrained(tmp_path / "saved", dtype=torch.float32, **options), tokens(1, 9)
    with torch.no_grad():
        assert_close(model.to(ids.device)(ids).logits, stock(ids.cpu()).logits.to(ids.device))


def test_what_cannot_be_quantized_is_refused(tmp_path):
    quantized, plain = write_quantized(tmp_path, "fp8")
    with pytest.raises(ValueError, match="must be 'fp8' or 'int4'"):
        QuantizationConfig("int8")
    with pytest.raises(ValueError, match="must be 'fp8' or 'int4'"):
        qwen_gdn.convert(plain, tmp_path / "out", quantize="nf4")
    with pytest.raises(ValueError, match="already quantized"):
        QwenGDNForCausalLM.from_pretrained(quantized, quantization_config=QuantizationConfig("int4"))
    with pytest.raises(ValueError, match="already quantized"):
        qwen_gdn.convert(quantized, tmp_path / "out", quantize="int4")
    with pytest.raises(ValueError, match="needs qwen_gdn's own classes"):
        transformers.AutoModelForCausalLM.from_pretrained(plain, quantization_config=QuantizationConfig("fp8"))

    tensors = stored_tensors(plain)
    tensors["model.layers.2.mlp.up_proj.weight"][3, 5] = torch.inf
    write_tensors(plain, tensors)
    for format in ERRORS:
        with pytest.raises(ValueError, match=r"layers\.2\.mlp\.up_proj of .* holds NaN or infinity"):
            qwen_gdn.convert(plain, tmp_path / "out", quantize=format)
    assert not (tmp_path / "out").exists()
    make_stock(intermediate_size=40).save_pretrained(tmp_path / "narrow")
    with pytest.raises(ValueError, match=r"down_proj of .* has 40 inputs.*Use 'fp8'"):
        QwenGDNForCausalLM.from_pretrained(tmp_path / "narrow", quantization_config=QuantizationConfig("int4"))
