"""The model tests' fixtures, graphs without a GPU, and a process group."""

import pytest
import torch

from tests.modeling.conftest import checkpoints, exact_and_private  # noqa: F401


@pytest.fixture(autouse=True)
def graphs_on_the_cpu_too(monkeypatch):
    monkeypatch.setattr("qwen_gdn.generation.support.DEVICES", ("cuda", "cpu"))


@pytest.fixture
def one_process(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path / 'group'}", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()
