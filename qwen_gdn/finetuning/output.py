"""The output folder: one checkpoint while the run lasts, and the model once it is over.

A checkpoint is written under a hidden name, flushed and renamed, and only then is the one before it deleted. It is in
torch.distributed.checkpoint's format, which any number of processes can read, sharded or not.
"""

import contextlib
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from qwen_gdn.checkpoint import files
from qwen_gdn.checkpoint.staging import STAGING_PREFIX, staged
from qwen_gdn.finetuning import curve
from qwen_gdn.finetuning.log import Log

LOG, CURVE, TENSORBOARD = "training.json", "loss.png", "tensorboard"
_UNFINISHED = f"{STAGING_PREFIX}checkpoint"
_LOCK = ".qwen_gdn-finetune.lock"


@contextlib.contextmanager
def locked(out: Path) -> Iterator[None]:
    """Keeps other runs out of `out`. The system releases the lock of a killed process.

    Folders that were made for the lock are removed again if nothing was written.
    """
    if out.exists() and not out.is_dir():
        raise NotADirectoryError(f"{out} is a file. Give a new or empty folder.")
    made, lock = [folder for folder in (out, *out.parents) if not folder.exists()], FileLock(out / _LOCK)
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise FileExistsError(f"{out} is in use by another run. Stop that run, or give another folder.") from None
    except (OSError, NotImplementedError) as error:
        raise OSError(f"{out} cannot be written to or locked ({error}). Give another folder.") from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # Windows deletes no open file, and filelock does it there
            (out / _LOCK).unlink()
        lock.release()
        with contextlib.suppress(OSError):
            for folder in made:
                folder.rmdir()


def find_checkpoint(out: Path) -> Path | None:
    return max(_checkpoints(out), key=lambda path: int(path.name.removeprefix("checkpoint-")), default=None)


def _checkpoints(out: Path) -> list[Path]:
    named = (path for path in out.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name))
    return [path for path in named if (path / LOG).is_file()]


def read_log(out: Path, resume: bool) -> Log | None:
    """The log of the run in `out`, finished or not; None if there is none. Refuses a folder that must not be used."""
    checkpoint = find_checkpoint(out)
    log = (checkpoint or out) / LOG
    if resume and log.is_file():
        return cast(Log, files.read_json(log))
    if checkpoint is not None:
        raise FileExistsError(f"{out} holds an unfinished run. Add --resume to go on with it, or give another folder.")
    # A run that fails before its first checkpoint leaves TensorBoard's folder, and must be able to start again.
    names = {path.name for path in out.iterdir()} - {TENSORBOARD} if out.exists() else set()
    if any(not name.startswith((STAGING_PREFIX, _LOCK)) for name in names):
        raise FileExistsError(f"{out} is not empty. Give a new or empty folder.")
    return None


def save_checkpoint(out: Path, tensors: dict[str, object], log: Log, accelerator: Accelerator) -> None:
    """Every process must call this."""
    scratch = out / _UNFINISHED
    if accelerator.is_main_process:
        clear(out, keep=find_checkpoint(out))
    accelerator.wait_for_everyone()
    with _plain_errors(f"Cannot write a checkpoint in {out}", "Make room there, and add --resume."):
        dcp.save(tensors, checkpoint_id=scratch)
    if accelerator.is_main_process:
        files.write_json(scratch / LOG, dict(log))
        _flush(scratch / LOG)
        clear(out, keep=scratch.rename(out / f"checkpoint-{log['step']}"))
    accelerator.wait_for_everyone()


def save_curve(out: Path, log: Log) -> None:
    """Replace the loss curve. Call it after `save_checkpoint`, as a folder with only a curve does not resume."""
    with _plain_errors(f"Cannot write {out / CURVE}", "Make room there, and add --resume."), staged(out) as scratch:
        curve.draw(log, scratch / CURVE)


def load_checkpoint(out: Path, tensors: dict[str, object], alone: bool = False) -> None:
    """Fill `tensors` from the checkpoint, in their own dtypes. Every process calls this, or one `alone`."""
    checkpoint = find_checkpoint(out)
    with _plain_errors(f"Cannot read {checkpoint}", "Restore it from a copy, or start again in another folder."):
        dcp.load(tensors, checkpoint_id=checkpoint, no_dist=alone)


@contextlib.contextmanager
def finishing(out: Path, log: Log) -> Iterator[Path]:
    """A scratch folder for the model. The checkpoint is deleted once that is safely in `out`."""
    remedy = "Make room there, and add --resume: the training is not lost."
    with _plain_errors(f"Cannot write the model to {out}", remedy), staged(out) as scratch:
        yield scratch
        # If an earlier run made the source, its reports were copied along with the tokenizer.
        shutil.rmtree(scratch / TENSORBOARD, ignore_errors=True)
        files.write_json(scratch / LOG, dict(log))
        curve.draw(log, scratch / CURVE)
        for path in scratch.rglob("*"):
            if path.is_file():
                _flush(path)
        for path in scratch.iterdir():
            if path.is_dir():  # an earlier try may have got as far as moving it
                shutil.rmtree(out / path.name, ignore_errors=True)
    clear(out, keep=None)


def clear(out: Path, keep: Path | None) -> None:
    """Delete the other checkpoints, and whatever a killed run left half written or half deleted."""
    for path in _checkpoints(out):
        if path != keep:
            path.rename(out / f"{STAGING_PREFIX}{path.name}")
    for path in list(out.glob(f"{STAGING_PREFIX}*")):
        if path.is_dir():  # the lock file of a killed save goes with the next save
            shutil.rmtree(path)


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def _plain_errors(what: str, remedy: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise OSError(f"{what}: {cause}. {remedy}") from None
    except (OSError, SafetensorError) as error:
        raise OSError(f"{what}: {error}. {remedy}") from None
