"""A released checkpoint against stock. Set QWEN_GDN_TEST_MODEL to its Hub name or folder."""

import os
import subprocess
import sys

import pytest

from tests.shipping.environment import ROOT

MODEL = os.environ.get("QWEN_GDN_TEST_MODEL")


@pytest.mark.skipif(not MODEL, reason="QWEN_GDN_TEST_MODEL names no checkpoint")
def test_it_converts_generates_and_saves_like_stock(tmp_path):
    settings = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    settings["PYTHONPATH"] = os.pathsep.join(filter(None, [settings.get("PYTHONPATH"), str(ROOT)]))
    command = [sys.executable, ROOT / "scripts" / "check_checkpoint.py", MODEL, "--out", tmp_path]
    assert subprocess.run(command, env=settings, check=False).returncode == 0
