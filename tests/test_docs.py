"""The manual's Python examples run on a tiny checkpoint, its links lead somewhere, and its API page is complete."""

import functools
import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers

import qwen_gdn
from qwen_gdn import env, kernels
from qwen_gdn.kernels import sm70, varlen
from tests.finetuning.conftest import checkpoints, exact_and_private, fresh_accelerate, models  # noqa: F401
from tests.finetuning.helpers import pairs
from tests.modeling import tiny

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md"), *ROOT.glob("tests/**/*.md")])
SOURCES = ROOT / "tests" / "data" / "README.md"  # it names files of other repositories


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.filterwarnings("error:.*(past_key_values|gradient_checkpointing).* is deprecated:FutureWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page, models, tmp_path, monkeypatch):  # noqa: F811
    code = "\n".join(examples(page)).replace("Qwen/Qwen3.5-0.8B", models().as_posix())
    given = {"torch": torch, "DynamicCache": transformers.DynamicCache, "ids": tiny.tokens(1, 9).cpu()}
    if "trl" in code:
        pytest.importorskip("trl")
        given["dataset"] = pytest.importorskip("datasets").Dataset.from_list(pairs(4))
        code = code.replace("SFTConfig(", "functools.partial(SFTConfig, max_steps=1, use_cpu=on_cpu)(")
        given |= {"functools": functools, "on_cpu": tiny.DEVICE == "cpu"}
    monkeypatch.chdir(tmp_path)
    exec(compile(code, page.name, "exec"), given)


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


@pytest.mark.parametrize("page", sorted(set(PAGES) - {SOURCES}), ids=lambda page: page.relative_to(ROOT).as_posix())
def test_the_files_that_a_page_names_exist(page):
    pattern = r"(?<![\w/.])(?:scripts|tests|examples|docs|qwen_gdn)/[\w/.-]+\.(?:py|json|yaml|md|ipynb)\b"
    assert [name for name in re.findall(pattern, page.read_text(encoding="utf-8")) if not (ROOT / name).exists()] == []


def as_documented(name, value):
    """A function's signature without its annotations, or the name of anything else."""
    if inspect.isclass(value) or not callable(value):
        return f"`{name}`"
    parameters = inspect.signature(value).parameters.values()
    plain = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    return f"{name}{plain}".replace("'", '"').replace("1e-06", "1e-6")


def test_the_api_page_has_every_public_name_with_its_signature():
    page = " ".join((ROOT / "docs" / "api.md").read_text(encoding="utf-8").split())
    public = {name: getattr(module, name) for module in (qwen_gdn, kernels, varlen) for name in module.__all__}
    public |= {name: getattr(sm70, name) for name in sm70.__all__ if "_sm70" in name}
    public |= {name: None for name in vars(env).values() if isinstance(name, str) and name.startswith("QWEN_GDN_")}
    entries = [as_documented(name, value) for name, value in {"__version__": None, **public}.items()]
    assert "`QWEN_GDN_BACKEND`" in entries and "patch(model)" in entries
    assert [entry for entry in entries if entry not in page] == []
