"""The command for the owner of a V100 or T4, scripts/check_sm70.py."""

import sys

import pytest
import torch

import check_sm70
from harness.cases import Shape, mixer_case
from harness.report import Report
from qwen_gdn.kernels.sm70 import chunked
from tests.kernels import old_gpus
from tests.kernels.harness import relative_error

SMALL = Shape("2/16", "1x35")


def test_a_torch_without_code_for_the_gpu_names_the_build_to_install(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["check_sm70.py", "--out", str(tmp_path)])
    monkeypatch.setattr(check_sm70, "DEVICE", torch.device("cuda"))
    with old_gpus.reported(70, "cu130"), pytest.raises(SystemExit, match=r"no code for this SM70.*CUDA 12\.6"):
        check_sm70.main()


def test_a_shape_that_does_not_fit_leaves_a_gap_in_the_table(monkeypatch, tmp_path):
    def too_large(shape):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(check_sm70, "mixer_case", too_large)
    report = Report("sm70", tmp_path)
    assert check_sm70.time_if_it_fits(report, SMALL) == [*SMALL, *"-----"]
    assert "out of memory" in report.get("failure", stack="sm70")


@pytest.mark.full
def test_right_answers_pass_and_a_wrong_one_ends_the_run(sm70_backend, monkeypatch, tmp_path):
    assert "within their limits" in check_sm70.check(Report("sm70", tmp_path), SMALL)
    forward = chunked.forward
    monkeypatch.setattr(chunked, "forward", lambda ops, *rest: forward(ops._replace(scale=1.1 * ops.scale), *rest))
    with pytest.raises(SystemExit, match="is wrong in float16"):
        check_sm70.check(Report("sm70", tmp_path), SMALL)


@pytest.mark.full
def test_the_gemv_is_timed_beside_the_unquantized_product(sm70_backend, tmp_path):
    report = Report("sm70", tmp_path)
    check_sm70.time_gemv(report, (8, 64))
    assert [row["weights"] for row in report.rows if min(row["gemv_ms"]) > 0][1:] == ["fp8", "int4", "nvfp4"]


@pytest.mark.full
def test_the_stock_side_computes_the_mixer():
    case = mixer_case(Shape("1/2", "2x35")).in_fp32()
    want = case.forward(lambda **inputs: check_sm70.mixer("reference", **inputs))
    assert relative_error(case.forward(check_sm70.stock_mixer)["y"], want["y"]) < 2e-3  # cuDNN may use TF32
