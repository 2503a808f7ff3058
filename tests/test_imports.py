"""Imports run one way, from the command line down to `kernels.spec`, and the cheap ones stay cheap."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import qwen_gdn

PACKAGE = Path(qwen_gdn.__file__).parent
BACK_END = {"kernels.varlen", "kernels.launch", "kernels.spec", "kernels.descriptors"}
KERNELS = {"kernels", "kernels.dispatch", "kernels.spec", "kernels.decode", "kernels.descriptors"}
# Each of these imports only from those after it.
MODEL_STACK = (
    "modeling",
    "training",
    "engine",
    "generation",
    "checkpoint",
    "quantization",
    "layers",
    "distributed",
    "batch",
    "cache",
)
MODELING = {*MODEL_STACK, *KERNELS}
EVERYWHERE = {"compat", "env", "terminal"}

# All of ours that each package may import, besides itself. "" is the top of the package, "kernels" its public ops.
ALLOWED = {
    "": {"conversion", "modeling", "patching", "quantization", "report"},
    "__main__": {"cli"},
    "cli": {"", "conversion", "serving", "finetuning", "data", "report", *MODELING},
    "serving": {"finetuning", *MODELING},  # for the image processor
    "finetuning": {"conversion", "data", *MODELING},
    "data": set(),
    "conversion": MODELING,
    "patching": MODELING,
    "report": MODELING,
    **{package: {*MODEL_STACK[place + 1 :], *KERNELS} for place, package in enumerate(MODEL_STACK)},
    "compat": set(),
    "env": set(),
    "terminal": set(),
    "kernels": {"kernels.ops", "kernels.varlen"},
    "kernels.ops": {"kernels.autograd", "kernels.dispatch", "kernels.spec", "kernels.descriptors"},
    "kernels.autograd": {"kernels.dispatch", "kernels.spec", "kernels.descriptors"},
    "kernels.dispatch": {"kernels.reference", "kernels.triton", "kernels.tilelang", "kernels.sm70", "kernels.spec"},
    # An indexing bug shared with the kernels would pass every comparison.
    "kernels.reference": {"kernels.spec", "kernels.descriptors"},
    "kernels.triton": BACK_END,
    "kernels.decode": {"kernels.triton", "kernels.launch", "kernels.descriptors"},
    "kernels.descriptors": set(),
    "kernels.tilelang": BACK_END | {"kernels.triton", "kernels.native"},
    "kernels.persistent": BACK_END | {"kernels.native"},
    "kernels.sm70": BACK_END | {"kernels.native"},
    "kernels.native": set(),
    "kernels.varlen": {"kernels.spec"},
    "kernels.launch": {"kernels.spec"},
    "kernels.spec": {"kernels.descriptors"},
}
ALLOWED["generation"] |= {"kernels.launch", "kernels.persistent"}
for _package in ("layers", "training"):
    ALLOWED[_package].add("kernels.autograd")  # for the type of an autograd function's context


def package_of(parts):
    """The package of a dotted name below the package, which may go on past a module to a name inside it."""
    for depth in (2, 1) if parts[:1] == ["kernels"] else (1,):
        path = PACKAGE.joinpath(*parts[:depth])
        if len(parts) >= depth and (path.is_dir() or path.with_suffix(".py").is_file()):
            return ".".join(parts[:depth])
    return ""


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_run_one_way():
    wrong = []
    for path in sorted(PACKAGE.rglob("*.py")):
        package = package_of([part for part in path.relative_to(PACKAGE).with_suffix("").parts if part != "__init__"])
        assert package in ALLOWED, f"say in ALLOWED what {package} may import"
        outside = {"scripts", "tests"} | ({"transformers", "accelerate"} if package.startswith("kernels") else set())
        for top, *rest in imports_of(path):
            if top in outside or (
                top == "qwen_gdn" and package_of(rest) not in {package, *ALLOWED[package], *EVERYWHERE}
            ):
                wrong.append(f"{path.relative_to(PACKAGE)} imports {'.'.join([top, *rest])}")
    assert not wrong


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [("qwen_gdn", {"torch", "transformers"}), ("qwen_gdn.kernels", {"transformers", "triton", "tilelang"})],
)
def test_importing_loads_nothing_heavy(module, unwanted):
    command = [sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"]
    loaded = set(subprocess.run(command, cwd=PACKAGE.parent, capture_output=True, text=True, check=True).stdout.split())
    assert module in loaded
    assert not loaded & unwanted


def test_every_public_name_loads():
    assert all(callable(getattr(qwen_gdn, name)) for name in qwen_gdn.__all__)
    assert set(qwen_gdn.__all__) <= set(dir(qwen_gdn))
    assert not hasattr(qwen_gdn, "absent")
