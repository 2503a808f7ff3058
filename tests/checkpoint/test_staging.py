"""A save is whole or absent, wherever it is stopped, and has one writer."""

import contextlib
import itertools
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import filelock
import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from qwen_gdn import QwenGDNForCausalLM
from qwen_gdn.checkpoint import files
from qwen_gdn.checkpoint.staging import STAGING_PREFIX, staged

SHARDED, SINGLE = "500KB", "1GB"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith(STAGING_PREFIX)}


@contextlib.contextmanager
def after_each_step(action):
    """Call `action` after each write of a shard or a JSON file, and after each rename or deletion."""
    busy = []

    def observed(function):
        def step(*args, **kwargs):
            result = function(*args, **kwargs)
            if not busy:
                busy.append(True)
                action()
                busy.pop()
            return result

        return step

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "unlink", "remove"):
            patch.setattr(os, name, observed(getattr(os, name)))
        for name in ("transformers.modeling_utils.safe_save_file", "qwen_gdn.checkpoint.save.save_file"):
            patch.setattr(name, observed(safetensors.torch.save_file))
        patch.setattr(files, "write_json", observed(files.write_json))
        yield


@pytest.fixture
def old_and_new(checkpoints):
    """Two models that differ in every tensor and in their configs. The old one can be saved as a single file."""
    old = AutoModelForCausalLM.from_pretrained(checkpoints("text"))
    new = QwenGDNForCausalLM.from_pretrained(checkpoints("text"), rms_norm_eps=0.5)
    for parameter in new.parameters():
        parameter.data += 1
    return old, new


def what_loads(loader, folder, old, new, **options):
    try:
        model = loader.from_pretrained(folder, **options)
    except (OSError, ValueError):
        return "refused"
    for name, want in (("old", old), ("new", new)):
        if all(map(torch.equal, model.parameters(), want.parameters())):
            return name if options or model.config.rms_norm_eps == want.config.rms_norm_eps else "a mix"
    return "a mix"


@pytest.mark.parametrize(("before", "after"), [("ours", SHARDED), (SINGLE, SHARDED), (SHARDED, SINGLE)])
def test_a_killed_save_leaves_the_old_model_the_new_one_or_a_refusal(before, after, old_and_new, checkpoints, tmp_path):
    (old, new), folder = old_and_new, tmp_path / "model"
    if before == "ours":  # the same file names as the new save
        QwenGDNForCausalLM.from_pretrained(checkpoints("text")).save_pretrained(folder, max_shard_size=after)
    else:
        old.save_pretrained(folder, max_shard_size=before)
    seen, states = [], []

    def kill():
        """A killed process leaves the folder as it is now."""
        if contents(folder) not in seen:
            seen.append(contents(folder))
            states.append(shutil.copytree(folder, tmp_path / str(len(states))))

    with after_each_step(kill):
        new.save_pretrained(folder, max_shard_size=after)
    # Given the configs, as when Trainer resumes, only the weights can refuse.
    given = {"config": old.config, "generation_config": old.generation_config}
    for loader, options in ((QwenGDNForCausalLM, {}), (AutoModelForCausalLM, {}), (type(old), given)):
        outcomes = [what_loads(loader, state, old, new, **options) for state in states]
        assert [outcome for outcome, _ in itertools.groupby(outcomes)] == ["old", "refused", "new"]

    killed = states[len(states) // 2]
    with pytest.raises(FileNotFoundError, match="a save into it is running or was killed"):
        QwenGDNForCausalLM.from_pretrained(killed)
    new.save_pretrained(killed, max_shard_size=after)
    assert contents(killed) == contents(folder) and len(os.listdir(killed)) == len(contents(folder))


def test_ctrl_c_at_any_step_leaves_the_old_model_or_the_new_one(old_and_new, tmp_path):
    (old, new), outcomes = old_and_new, []
    old.save_pretrained(tmp_path / "old", max_shard_size=SHARDED)
    new.save_pretrained(tmp_path / "new", max_shard_size=SHARDED)
    wholes = [contents(tmp_path / "old"), contents(tmp_path / "new")]
    for stop in itertools.count():
        folder, steps = shutil.copytree(tmp_path / "old", tmp_path / str(stop)), itertools.count()

        def interrupt(stop=stop, steps=steps):
            if next(steps) == stop:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt), after_each_step(interrupt):
            new.save_pretrained(folder, max_shard_size=SHARDED)
        outcomes.append(wholes.index(contents(folder)))
        if outcomes[-1]:
            break
        assert len(os.listdir(folder)) == len(wholes[0])
    assert len(outcomes) > len(wholes[0]) + len(wholes[1])


def write(folder, text, inside=lambda: None, **options):
    with staged(folder, **options) as scratch:
        inside()
        for name in ("config.json", "weights"):
            (scratch / name).write_text(text)


def test_a_second_writer_waits_for_the_first(tmp_path):
    order, started = [], threading.Event()

    def second():
        started.set()
        write(tmp_path, "second", lambda: order.append("second"))

    def first():
        waiting.append(pool.submit(second))
        started.wait()
        with pytest.raises(filelock.Timeout):
            filelock.FileLock(next(tmp_path.glob("*.lock"))).acquire(blocking=False)
        order.append("first")

    waiting = []
    with ThreadPoolExecutor(1) as pool:
        write(tmp_path, "first", first)
        waiting[0].result()
    assert order == ["first", "second"]
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "config.json": "second",
        "weights": "second",
    }


@pytest.mark.parametrize("replace", [True, False])
def test_two_writers_of_a_new_folder_do_not_mix(replace, tmp_path):
    folder = tmp_path / "model"
    with contextlib.nullcontext() if replace else pytest.raises(FileExistsError, match="not an empty folder"):
        write(folder, "slow", lambda: write(folder, "quick"), replace=replace)
    assert [path.read_text() for path in folder.iterdir()] == ["slow" if replace else "quick"] * 2
    assert list(tmp_path.iterdir()) == [folder]


def test_the_other_ranks_write_nothing_and_wait_until_the_files_are_in_place(old_and_new, tmp_path, monkeypatch):
    model, at_barrier = old_and_new[1], []

    def barrier(self, distributed_config):
        at_barrier.append(sorted(contents(tmp_path)))

    monkeypatch.setattr(PreTrainedModel, "barrier_after_gathered_checkpoint_save", barrier)
    model.save_pretrained(tmp_path, is_main_process=False)
    barriers = len(at_barrier)
    assert not os.listdir(tmp_path)
    model.save_pretrained(tmp_path)
    assert len(at_barrier) == 2 * barriers and at_barrier[-1] == sorted(os.listdir(tmp_path))
