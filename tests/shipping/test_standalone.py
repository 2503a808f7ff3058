"""Standalone folders where the package is not installed. The model tests cover where it is."""

import importlib.util
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

import qwen_gdn
from qwen_gdn.checkpoint import bootstrap, standalone
from qwen_gdn.checkpoint.files import STUB_FILE
from qwen_gdn.cli import main
from tests.modeling.hub import put_in_hub_cache
from tests.modeling.tiny import assert_same_tensors, stored_tensors
from tests.shipping.environment import ROOT, Environment, files_of_package


@pytest.mark.parametrize(
    "order", [("tests/tiny", "local"), pytest.param(("local", "tests/tiny"), marks=pytest.mark.full)], ids=" then ".join
)
def test_it_loads_generates_and_saves_without_the_package(order, checkpoints, tmp_path):
    source, local = checkpoints(tied=False), tmp_path / "local"
    assert main(["convert", str(source), str(local), "--standalone"]) == 0
    put_in_hub_cache(local, tmp_path / "huggingface" / "hub", "tests/tiny")
    other = shutil.copytree(local, tmp_path / "other")
    (other / STUB_FILE).write_text(standalone.make_stub({"__init__.py": "raise SystemExit('the wrong copy ran')"}))
    (tmp_path / "qwen_gdn").mkdir()  # a folder of that name is not the package

    environment = Environment(tmp_path, without=("peft", "accelerate", "pyarrow", "tilelang", "trl", "datasets"))
    script = shutil.copy(Path(__file__).with_name("standalone_user.py"), tmp_path)
    printed = environment.run("python", script, *order, "other", "saved")

    unpacked = Path(re.search("Imported (.*)", printed)[1])
    assert unpacked.is_relative_to(tmp_path / "huggingface" / "modules")
    assert files_of_package(unpacked) == files_of_package(Path(qwen_gdn.__file__).parent)
    assert "Ran" in printed or not importlib.util.find_spec("triton")
    assert (tmp_path / "saved" / STUB_FILE).read_bytes() == (local / STUB_FILE).read_bytes()
    assert_same_tensors(stored_tensors(tmp_path / "saved"), stored_tensors(source))
    assert not [path for path in local.iterdir() if path.is_dir()]


@pytest.fixture
def not_installed(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        "importlib.util.find_spec", lambda name, *rest: None if name == "qwen_gdn" else find(name, *rest)
    )
    monkeypatch.setattr("sys.path", list(sys.path))


def test_any_text_survives_and_a_damaged_copy_is_repaired(not_installed, tmp_path):
    files = {"__init__.py": "", "a/b.py": "from .c import d\n'''\"\"\"\\n \x0c é 🙂\nno newline"}
    stub = standalone.make_stub(files)
    assert not re.search(r"^\s*from \.", stub, re.MULTILINE)  # Transformers would look for that file
    for _ in range(2):
        exec(stub, {"__file__": str(tmp_path / STUB_FILE)})
        copy = Path(sys.path[-1], "qwen_gdn")
        assert files_of_package(copy) == {name: text.encode() for name, text in files.items()}
        (copy / "__init__.py").unlink()
        (copy / "a" / "b.py").write_text("from")


def test_a_cache_that_cannot_be_written_is_named(not_installed, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"Cannot unpack .* set HF_MODULES_CACHE"):
        bootstrap.provide({"__init__.py": ""}, tmp_path / "file")


def test_libraries_older_than_an_install_allows_are_named(not_installed, tmp_path, monkeypatch):
    for name, (major, minor) in bootstrap.OLDEST.items():
        assert f'"{name}>={major}.{minor},' in (ROOT / "pyproject.toml").read_text()
    monkeypatch.setattr(torch, "__version__", "2.9.1+cu128")
    with pytest.raises(ImportError, match=r"needs torch 2\.11 or later, and found 2\.9\.1"):
        bootstrap.provide({"__init__.py": ""}, tmp_path)
    assert not list(tmp_path.iterdir())
