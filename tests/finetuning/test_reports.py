"""The loss curve and the trackers of `qwen-gdn finetune`."""

import importlib.metadata
import json
import shutil
import signal
import time
from types import SimpleNamespace

import pytest
from accelerate import PartialState
from matplotlib.figure import Figure
from matplotlib.image import imread

from qwen_gdn.finetuning.trackers import tracking
from tests.finetuning.helpers import pairs, read_log, write_jsonl
from tests.finetuning.test_finetune import SMALL, before_step


@pytest.fixture
def command(models, tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", pairs(12))
    return ["finetune", models("text"), data, tmp_path / "out", *SMALL]


def held_out_points(log):
    return [(entry["step"], entry["loss"]) for entry in log["held_out_loss"]]


def crash(_):
    raise OSError("The power failed.")


def scalars(out, tag):
    """The points that TensorBoard shows."""
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    return [
        (event.step, event.value) for event in reader.EventAccumulator(str(out / "tensorboard")).Reload().Scalars(tag)
    ]


def test_the_curve_is_drawn_at_each_checkpoint_and_is_whole_after_a_resume(cli, command, tmp_path, monkeypatch):
    out, drawn, save = tmp_path / "out", [], Figure.savefig

    def noted(figure, path):
        drawn.append({line.get_label(): list(map(tuple, line.get_xydata())) for line in figure.axes[0].lines})
        save(figure, path)

    monkeypatch.setattr(Figure, "savefig", noted)
    before_step(monkeypatch, 2, lambda _: signal.raise_signal(signal.SIGINT))
    cli(*command, "--steps", 3, status=130)
    stopped = imread(out / "loss.png")
    cli(*command, "--steps", 3, "--resume")
    log = read_log(out)
    training, held_out = list(enumerate(log["loss"], 1)), held_out_points(log)
    assert drawn == [{"Training": training[:2], "Held-out": held_out[:1]}, {"Training": training, "Held-out": held_out}]
    assert (imread(out / "loss.png") != stopped).any()


def test_tensorboard_shows_each_step_once_after_crashes(cli, command, tmp_path, monkeypatch):
    pytest.importorskip("tensorboard")
    out, command = tmp_path / "out", [*command, "--steps", 4, "--save-every", 2, "--report-to", "tensorboard"]
    for number in (2, 4):  # before the first checkpoint, and one step after it
        with monkeypatch.context() as patch:
            before_step(patch, number, crash)
            assert "The power failed" in cli(*command, status=1).err
    assert [step for step, _ in scalars(out, "train/loss")] == [1, 2, 3]
    cli(*command, "--resume")
    log = read_log(out)
    for tag, want in (("train/loss", enumerate(log["loss"], 1)), ("eval/loss", held_out_points(log))):
        assert scalars(out, tag) == [(step, pytest.approx(loss)) for step, loss in want]
    assert [rate for _, rate in scalars(out, "train/learning_rate")][::3] == pytest.approx([3e-3, 3e-4])
    assert all(speed > 0 for _, speed in scalars(out, "train/tokens_per_second"))


def test_tensorboard_keeps_the_order_of_runs_that_start_within_a_second(tmp_path, monkeypatch):
    """A file's name has the second, the host and the process, and TensorBoard reads the files by name."""
    pytest.importorskip("tensorboard")
    PartialState()  # Accelerate's trackers log through it
    config = SimpleNamespace(out=tmp_path, report_to=["tensorboard"])
    time.sleep(1 - time.time() % 1)
    for done, host in enumerate(["b", "a"]):
        monkeypatch.setattr("socket.gethostname", lambda host=host: host)
        with tracking(config, {"step": done, "settings": {}}) as track:
            track({"train/loss": 1.0}, done + 1)
    assert scalars(tmp_path, "train/loss") == [(1, 1.0), (2, 1.0)]


@pytest.mark.full
def test_the_reports_of_the_source_do_not_replace_those_of_the_run(cli, command, tmp_path):
    pytest.importorskip("tensorboard")
    out, command[1] = tmp_path / "out", shutil.copytree(command[1], tmp_path / "source")
    (command[1] / "tensorboard").mkdir()
    for name in ("loss.png", "tensorboard/earlier"):
        (command[1] / name).write_text("Of the run that made the source.")
    cli(*command, "--steps", 1, "--held-out", 0, "--report-to", "tensorboard")
    assert scalars(out, "train/loss") == [(1, pytest.approx(read_log(out)["loss"][0]))]
    assert not (out / "tensorboard" / "earlier").exists() and imread(out / "loss.png").ndim == 3


@pytest.mark.parametrize("tracker", ["tensorboard", "wandb"])
def test_a_missing_tracker_is_refused_before_anything_is_read(tracker, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: [])
    printed = cli("finetune", "absent", "absent.jsonl", tmp_path / "out", "--report-to", tracker, status=1)
    assert f"Run: pip install {tracker}" in printed.err
    assert not (tmp_path / "out").exists()


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    """It is offline, and keeps all of its files in the test's folder."""
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    module = pytest.importorskip("wandb")
    yield module
    module.teardown()


def offline_records(folder):
    """The records of each offline run. In a short file, each has a header of 7 bytes that holds its length."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        stored, records = path.read_bytes()[7:], []
        while stored:
            end = 7 + int.from_bytes(stored[4:6], "little")
            records.append(Record.FromString(stored[7:end]))
            stored = stored[end:]
        yield records


@pytest.mark.full
def test_wandb_gets_the_losses_and_how_the_run_ended(wandb, cli, command, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "kettles")
    command += ["--steps", 2, "--save-every", 1, "--resume", "--report-to", "wandb", "--report-to", "tensorboard"]
    before_step(monkeypatch, 2, crash)
    cli(*command, status=1)
    cli(*command)
    points, exit_codes = {"train/loss": [], "eval/loss": []}, []
    for records in offline_records(tmp_path):
        run = next(record.run for record in records if record.HasField("run"))
        assert (run.project, run.display_name) == ("kettles", "out")
        exit_codes += [record.exit.exit_code for record in records if record.HasField("exit")]
        for history in (record.history for record in records if record.HasField("history")):
            values = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in history.item}
            for tag in points.keys() & values.keys():
                points[tag].append((values["_step"], values[tag]))
    log = read_log(tmp_path / "out")
    assert points == {"train/loss": list(enumerate(log["loss"], 1)), "eval/loss": held_out_points(log)}
    assert exit_codes == [1, 0]
    assert len(scalars(tmp_path / "out", "train/loss")) == 2


@pytest.mark.full
def test_a_tracker_that_does_not_start_is_an_error_before_the_weights_load(wandb, cli, command, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "no/slashes")
    monkeypatch.setattr("qwen_gdn.finetuning.weights.load_for_training", lambda *_: pytest.fail("loaded the weights"))
    error = cli(*command, "--report-to", "wandb", status=1).err.splitlines()[-1]
    assert "wandb did not start" in error and "no/slashes" in error and "drop --report-to wandb" in error
    assert not (tmp_path / "out").exists()
