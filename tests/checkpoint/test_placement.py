"""`device_map="auto"` chooses one GPU when the model fits. The GPUs' memory is mocked, and only the map is read."""

import dataclasses

import pytest
import torch
from transformers import PreTrainedModel

from qwen_gdn import QwenGDNForCausalLM
from tests.modeling import tiny

GIB = 2**30


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Deep enough for Transformers to split."""
    folder, kinds = tmp_path_factory.mktemp("deep"), ["linear_attention", "full_attention"] * 4
    tiny.make_stock(num_hidden_layers=8, layer_types=kinds).save_pretrained(folder)
    return folder


@pytest.fixture
def load(source, monkeypatch):
    """Loads on the CPU, and returns the devices that the weights were bound for."""
    upstream, devices, dispatched = PreTrainedModel._load_pretrained_model, set(), []

    def on_the_cpu(model, state_dict, files, load_config):
        devices.update(load_config.device_map.values())
        return upstream(model, state_dict, files, dataclasses.replace(load_config, device_map=None))

    finalize = PreTrainedModel._finalize_model_loading
    monkeypatch.setattr(PreTrainedModel, "_load_pretrained_model", staticmethod(on_the_cpu))
    monkeypatch.setattr(
        PreTrainedModel,
        "_finalize_model_loading",
        staticmethod(lambda model, config, info: finalize(model, dataclasses.replace(config, device_map=None), info)),
    )
    monkeypatch.setattr("transformers.modeling_utils.accelerate_dispatch", lambda *args: dispatched.append(True))
    monkeypatch.setattr("qwen_gdn.checkpoint.load._check_devices", lambda places: None)
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda device: 0)
    monkeypatch.delenv("LOCAL_RANK", raising=False)

    def run(free, **options):
        memory = {**dict(enumerate(free)), "cpu": GIB}
        monkeypatch.setattr(
            "transformers.integrations.accelerate.accelerate_max_memory", lambda given=None: dict(given or memory)
        )
        QwenGDNForCausalLM.from_pretrained(source, **{"device_map": "auto", "max_position_embeddings": 64} | options)
        assert bool(dispatched) == (len(devices) > 1)
        return devices

    return run


@pytest.mark.parametrize(
    ("free", "options", "want"),
    [
        ((80, 80), {}, {0}),
        ((0.9, 80), {}, {1}),
        ((0.9, 0.9), {}, {0, 1}),
        ((1.05, 1.05), {}, {0, 1}),
        ((0.9, 0.9), {"dtype": torch.bfloat16}, {0}),
        ((2, 2), {"max_position_embeddings": 32768}, {0, 1}),
        ((80, 80), {"device_map": "balanced"}, {0, 1}),
        ((80, 80), {"max_memory": {0: GIB, 1: GIB}}, {0, 1}),
        ((80, 80), {"device_map": {"model": 1, "lm_head": 0}}, {0, 1}),
    ],
    ids=["fits", "first-busy", "too-big", "no-spare", "fits-in-bf16", "no-room-for-kv", "balanced", "limits", "map"],
)
def test_auto_takes_one_gpu_when_the_model_fits(free, options, want, load, source):
    size = (source / "model.safetensors").stat().st_size  # `free` is in multiples of it
    assert load([int(multiple * size) for multiple in free], **options) - {"cpu"} == want


def test_each_process_of_a_launcher_takes_its_own_gpu(load, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert load([GIB, GIB]) == {1}
