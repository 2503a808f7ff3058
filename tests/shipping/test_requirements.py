"""pyproject.toml declares what the package imports, and nothing that would replace a part of the user's torch."""

import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.shipping.environment import ROOT
from tests.test_imports import PACKAGE, imports_of

tomllib = pytest.importorskip("tomllib", reason="needs Python 3.11")

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
# Imported, but installed by another requirement, which also chooses the version.
INDIRECT = {
    "triton": "torch",
    "cuda": "torch",
    "tvm": "tilelang",
    "tokenizers": "transformers",
    "starlette": "fastapi",
    "pydantic_core": "pydantic",
}


def requirements(lines):
    return {canonicalize_name(requirement.name): requirement for requirement in map(Requirement, lines)}


def test_every_import_is_declared():
    extras = PROJECT["optional-dependencies"]
    declared = requirements([*PROJECT["dependencies"], *extras["datasets"], *extras["serve"]])
    imported = {parts[0] for path in PACKAGE.rglob("*.py") for parts in imports_of(path)}
    imported -= {"qwen_gdn", *sys.stdlib_module_names}
    providers = metadata.packages_distributions() | {name: [provider] for name, provider in INDIRECT.items()}
    assert {"torch", "numpy"} <= imported
    for name in imported:
        assert set(map(canonicalize_name, providers.get(name, [name]))) & declared.keys(), name


def test_the_tests_install_what_the_server_needs():
    assert set(PROJECT["optional-dependencies"]["serve"]) <= set(PROJECT["optional-dependencies"]["test"])


def test_no_requirement_brings_a_triton_of_its_own():
    """ROCm's and Intel's torch have a Triton with another package name, whose files `triton` would write over."""
    declared = requirements(PROJECT["dependencies"])
    assert "triton" not in declared
    for distribution in metadata.distributions():
        if canonicalize_name(distribution.name) in declared.keys() - {"torch"}:
            needed = [line for line in distribution.requires or () if "extra ==" not in line]
            assert "triton" not in requirements(needed), distribution.name


@pytest.mark.parametrize("name", ["torch", "transformers", "accelerate", "peft"])
def test_the_libraries_whose_private_names_we_use_are_capped(name):
    assert "<" in {bound.operator for bound in requirements(PROJECT["dependencies"])[name].specifier}
