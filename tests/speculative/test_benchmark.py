"""`scripts/bench_speculative.py`, on a tiny model."""

import json
import sys
from unittest import mock

import pytest

import bench_speculative
from qwen_gdn.kernels import decode
from tests.test_scripts import rows_of, tiny_config, untied_config  # noqa: F401

# ruff: noqa: F811


@pytest.mark.full
@pytest.mark.filterwarnings("default")  # the script adds filters of its own
def test_it_forces_the_acceptance_and_times_only_right_answers(fused, monkeypatch, untied_config, tmp_path, capsys):
    for package in ("fla", "causal_conv1d"):  # the script hides these, and this brings them back afterwards
        monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.setattr(bench_speculative, "CHECKED_TOKENS", 4)
    monkeypatch.setattr(bench_speculative, "REPEATS", 1)
    arguments = ["--shapes", "0.8B", "--config", untied_config, "--prompt", 5, "--decode", 8, "--out", tmp_path]
    monkeypatch.setattr(sys, "argv", ["bench_speculative.py", "--profile", *map(str, arguments)])
    bench_speculative.main()
    (row,) = rows_of(tmp_path / "speculative.json")
    assert row["forced_acceptance"] == pytest.approx(7 / 3)  # rounds end at tokens 2, 5 and 7
    assert "At that forced acceptance" in capsys.readouterr().out
    assert row["kernels"]
    sys.argv.remove("--profile")

    with mock.patch.object(decode, "commit"), pytest.raises(SystemExit, match="failed"):
        bench_speculative.main()
    assert "forced" not in json.dumps(rows_of(tmp_path / "speculative.json"))
