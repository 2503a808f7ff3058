"""The manual's Python examples run, on a tiny checkpoint in place of the Hub's, and its links lead somewhere."""

import functools
import re
from pathlib import Path

import pytest
import torch
import transformers

from tests.finetuning.conftest import checkpoints, exact_and_private, fresh_accelerate, models  # noqa: F401
from tests.finetuning.helpers import pairs
from tests.modeling import tiny

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md"), *ROOT.glob("tests/**/*.md")])


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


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
