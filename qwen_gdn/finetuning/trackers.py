"""Reports a run to TensorBoard and Weights & Biases, through Accelerate's trackers."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from accelerate.tracking import GeneralTracker, TensorBoardTracker, WandBTracker

from qwen_gdn.finetuning.config import FinetuneConfig
from qwen_gdn.finetuning.inputs import is_main_process
from qwen_gdn.finetuning.log import Log
from qwen_gdn.finetuning.output import TENSORBOARD

Track = Callable[[dict[str, float], int], None]  # takes the values of a step, and its number

_LONGEST_WAIT = 5  # in seconds, for a clock that is behind that of the earlier run


@contextlib.contextmanager
def tracking(config: FinetuneConfig, log: Log) -> Iterator[Track]:
    """Starts the trackers of --report-to, on the main process alone, and flushes them however the run ends."""
    with contextlib.ExitStack() as stack:
        names = dict.fromkeys(config.report_to or ()) if is_main_process() else ()
        trackers = [stack.enter_context(_started(name, config, log)) for name in names]

        def track(values: dict[str, float], step: int) -> None:
            for tracker in trackers:
                tracker.log(values, step=step)

        yield track


@contextlib.contextmanager
def _started(name: str, config: FinetuneConfig, log: Log) -> Iterator[GeneralTracker]:
    if name == "wandb":
        run_name = os.environ.get("WANDB_NAME") or config.out.resolve().name
        tracker = WandBTracker(os.environ.get("WANDB_PROJECT") or "qwen-gdn", name=run_name)
    else:  # a killed run has reported steps after its last checkpoint, and those are taken again
        _wait_for_a_later_name(config.out / TENSORBOARD)
        tracker = TensorBoardTracker(TENSORBOARD, config.out, purge_step=log["step"] + 1 if log["step"] else 0)
    try:
        tracker.start()
        tracker.store_init_configuration(dict(log["settings"]))
    except Exception as error:  # wandb has error classes of its own
        remedy = "Run `wandb login`, set WANDB_MODE=offline, or drop" if name == "wandb" else "Drop"
        raise OSError(f"{name} did not start ({error}). {remedy} --report-to {name}.") from None
    try:
        yield tracker
    except BaseException:
        if name == "wandb":  # Accelerate would mark the run as a success
            tracker.run.finish(exit_code=1)
        raise
    finally:
        tracker.finish()


def _wait_for_a_later_name(folder: Path) -> None:
    """TensorBoard reads event files by name, which holds the time only to the second.

    If it read the earlier run's file last, that file's purge would remove the points of this run.
    """
    stamps = [path.name.split(".")[3] for path in folder.glob("events.out.tfevents.*")]
    wait = max((int(stamp) for stamp in stamps if stamp.isdecimal()), default=0) + 1 - time.time()
    if 0 < wait <= _LONGEST_WAIT:
        time.sleep(wait)
