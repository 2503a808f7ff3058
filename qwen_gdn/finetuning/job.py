"""One run of `qwen-gdn finetune`, from its inputs to its output folder."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedType
from tqdm import tqdm
from transformers.utils import logging

from qwen_gdn.checkpoint.hub import fetch, half_precision
from qwen_gdn.finetuning import legacy_tokenizing, output, weights
from qwen_gdn.finetuning.batches import plan_steps
from qwen_gdn.finetuning.config import FinetuneConfig
from qwen_gdn.finetuning.forecast import Forecast, Machine
from qwen_gdn.finetuning.inputs import SECONDS_BETWEEN_LINES, Inputs, is_main_process, process_count, say
from qwen_gdn.finetuning.log import CHECKSUM, HeldOutLoss, Log, check_same_settings, settings_of
from qwen_gdn.finetuning.mtp import check_trainable_head
from qwen_gdn.finetuning.preparing import Prepared, prepare
from qwen_gdn.finetuning.samples import Samples
from qwen_gdn.finetuning.trackers import Track, tracking
from qwen_gdn.finetuning.trainer import Trainer, learning_rate

_TOKENS_PER_PROCESS = 8192


def finetune(config: FinetuneConfig, inputs: Inputs) -> None:
    """Train, or go on training, and write the model. Under a launcher, every process calls this."""
    with output.locked(config.out) if is_main_process() else contextlib.nullcontext():
        log, precision = output.read_log(config.out, config.resume), _mixed_precision()
        prepared, checksum = _prepare(config, inputs, log)
        forecast = forecast_memory(config, prepared, log)
        say(*prepared.report, *forecast.report())
        # The process group starts last: a process that waits in it for a download would time out.
        source = fetch(config.model)
        if config.train_mtp:  # only now are the tensors of a Hub model known
            check_trainable_head(source, config.model)
        accelerator = _make_accelerator(precision)

        tokens = _batch_tokens(config, log, accelerator.num_processes)
        steps = plan_steps(prepared.training, tokens, config.seed, config.epochs, config.steps)
        settings = settings_of(config, tokens, checksum, len(steps))
        if log is None:
            log = Log(settings=settings, step=0, loss=[], held_out_loss=[])
        check_same_settings(config.out, log["settings"], settings)
        if log["step"] == len(steps) and output.find_checkpoint(config.out) is None:
            if accelerator.is_main_process:
                output.clear(config.out, keep=None)
            say(f"The run in {config.out} is already finished.")
            return

        accelerator.wait_for_everyone()  # each has seen the folder as it was
        with _without_library_bars():
            if log["step"] < len(steps):
                with tracking(config, log) as track, _with_advice(forecast):
                    _train(source, config, steps, prepared, log, accelerator, track)
            is_main, device = accelerator.is_main_process, accelerator.device
            accelerator.free_memory()
            accelerator.end_training()
            if is_main:
                weights.export(source, config, prepared, log, device)
                what = "quantized model with its unmerged adapter" if weights.is_quantized(source, config) else "model"
                adapter = f", and the adapter alone to {config.out / weights.ADAPTER}" if config.lora else ""
                print(f"Saved the {what} to {config.out}{adapter}.")


def forecast_memory(config: FinetuneConfig, prepared: Prepared, log: Log | None = None) -> Forecast:
    """The memory that the run would take here. It needs neither the weights nor the process group."""
    machine = Machine.find(half_precision() is not None, weights.DTYPES[_mixed_precision()], process_count(config))
    return Forecast.of(config, prepared, machine, _batch_tokens(config, log, machine.processes))


def _batch_tokens(config: FinetuneConfig, log: Log | None, processes: int) -> int:
    """A resumed run keeps its steps, also on another number of processes."""
    earlier = int(log["settings"]["--batch-tokens"] or 0) if log else None
    return config.batch_tokens or earlier or _TOKENS_PER_PROCESS * processes


def _prepare(config: FinetuneConfig, inputs: Inputs, log: Log | None) -> tuple[Prepared, str]:
    """The samples and their checksum. A run that an earlier version began goes on with that version's tokens."""
    prepared = prepare(config, inputs)
    checksum = prepared.checksum()
    if log is not None and log["settings"][CHECKSUM] != checksum and prepared.images is None:
        legacy = prepare(config, inputs, legacy_tokenizing.tokenize)
        if (legacy_checksum := legacy.checksum()) == log["settings"][CHECKSUM]:
            legacy.report.append("An earlier version began this run, so it goes on with that version's tokens.")
            return legacy, legacy_checksum
    return prepared, checksum


def _mixed_precision() -> str:
    asked = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()  # the launcher also says "no" when not asked
    if asked not in weights.DTYPES:
        raise ValueError(f"Mixed precision {asked} is not supported. Launch with bf16 or fp16.")
    best = {torch.bfloat16: "bf16", torch.float16: "fp16", None: "no"}[half_precision()]
    if asked == "fp16" and best == "no":  # Accelerate would go on in fp32 without a word
        raise ValueError("Mixed precision fp16 needs a GPU. Launch with bf16, or with none.")
    return best if asked == "no" else asked


def _make_accelerator(precision: str) -> Accelerator:
    accelerator = Accelerator(mixed_precision=precision, gradient_accumulation_steps=1, cpu=half_precision() is None)
    plain = (DistributedType.NO, DistributedType.MULTI_GPU, DistributedType.MULTI_CPU)
    if (
        not (accelerator.distributed_type in plain or accelerator.is_fsdp2)
        or accelerator.gradient_accumulation_steps > 1
    ):
        raise ValueError(
            "This command runs on one process, DDP or FSDP2, and accumulates by --batch-tokens. Take DeepSpeed, FSDP1 "
            "and gradient_accumulation_steps out of the accelerate config."
        )
    return accelerator


def _train(
    source: Path,
    config: FinetuneConfig,
    steps: list[Samples],
    prepared: Prepared,
    log: Log,
    accelerator: Accelerator,
    track: Track,
) -> None:
    """Take the steps that `log` has not seen, and leave a checkpoint of the last."""
    try:
        model = weights.load_for_training(source, config, prepared, accelerator)
        count = sum(parameter.numel() for parameter in weights.trained_parameters(model).values())
        trainer = Trainer(model, config, accelerator, prepared.images)
        sharing = f" Groups of {config.context_parallel} share each sequence." if config.context_parallel > 1 else ""
        say(
            f"Training {count:,} parameters for {len(steps):,} steps on {accelerator.num_processes} x "
            f"{accelerator.device.type}, computing in {accelerator.mixed_precision.replace('no', 'fp32')}.{sharing}",
        )
        if log["step"]:
            output.load_checkpoint(config.out, trainer.state())
            if accelerator.scaler is not None and log["scaler"]:
                accelerator.scaler.load_state_dict(log["scaler"])
            say(f"Resuming after step {log['step']:,}.")
        else:
            _evaluate(trainer, prepared.held_out, log, track)
        _take_steps(trainer, config, steps, prepared.held_out, log, accelerator, track)
    except FloatingPointError:
        raise ValueError(
            f"The loss or its gradient is not finite at step {log['step'] + 1}. Start again with a lower "
            f"--learning-rate."
        ) from None


def _take_steps(
    trainer: Trainer,
    config: FinetuneConfig,
    steps: list[Samples],
    held: Samples,
    log: Log,
    accelerator: Accelerator,
    track: Track,
) -> None:
    on_terminal = sys.stderr.isatty()
    hidden = not (on_terminal and accelerator.is_main_process)
    last_line = -float("inf")
    with tqdm(total=len(steps), initial=log["step"], unit="step", disable=hidden) as bar, _stop_requests() as stop:
        for number in range(log["step"], len(steps)):
            start = time.perf_counter()
            torch.manual_seed(config.seed + number * accelerator.num_processes + accelerator.process_index)  # dropout
            rate = learning_rate(config.peak_rate, number, len(steps))
            losses = trainer.step(steps[number], rate)
            speed = steps[number].tokens / (time.perf_counter() - start)
            status = f"loss {losses}, {speed:,.0f} tokens/s"
            log["step"] = done = number + 1
            log["loss"].append(losses.model)
            if losses.head is not None:
                log.setdefault("mtp_loss", []).append(losses.head)
            track(losses.named("train/") | {"train/learning_rate": rate, "train/tokens_per_second": speed}, done)
            bar.set_postfix_str(status, refresh=False)
            bar.update()
            due = done % config.save_every == 0 or done == len(steps)
            if not on_terminal and (due or start - last_line > SECONDS_BETWEEN_LINES):
                say(f"Step {done:,} of {len(steps):,}: {status}")
                last_line = start

            stopping = stop.is_set()
            if accelerator.num_processes > 1:
                stopping = bool(accelerator.reduce(torch.tensor(float(stopping), device=accelerator.device), "sum"))
            if due:
                _evaluate(trainer, held, log, track)
            if due or stopping:
                log["scaler"] = None if accelerator.scaler is None else accelerator.scaler.state_dict()
                output.save_checkpoint(config.out, trainer.state(), log, accelerator)
                if accelerator.is_main_process and done < len(steps):  # the last curve is written with the model
                    output.save_curve(config.out, log)
            if stopping:
                raise KeyboardInterrupt(f"Step {done:,} is saved. Repeat the command with --resume to go on.")


def _evaluate(trainer: Trainer, held: Samples, log: Log, track: Track) -> None:
    if held:
        losses = trainer.evaluate(held)
        entry = HeldOutLoss(step=log["step"], loss=losses.model)
        if losses.head is not None:
            entry["mtp_loss"] = losses.head
        log["held_out_loss"].append(entry)
        track(losses.named("eval/"), log["step"])
        say(f"Held-out loss at step {log['step']:,}: {losses}")


@contextlib.contextmanager
def _with_advice(forecast: Forecast) -> Iterator[None]:
    """Turns a failed allocation into an error that names the flags that save memory."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not forecast.machine.ran_out(error):
            raise
        raise MemoryError(forecast.failure(output.find_checkpoint(forecast.config.out) is not None)) from None


@contextlib.contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM only sets the event, so that the step can end and be saved. The second acts."""
    asked = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield asked
        return

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def note(*unused: object) -> None:
        asked.set()
        restore()
        os.write(2, b"\nStopping once this step is saved. Press Ctrl-C again to stop now.\n")

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield asked
    finally:
        restore()


@contextlib.contextmanager
def _without_library_bars() -> Iterator[None]:
    enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if enabled:
            logging.enable_progress_bar()
