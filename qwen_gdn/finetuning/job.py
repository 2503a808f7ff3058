"""One run of `qwen-gdn finetune`, from its records to its output folder."""

import contextlib
import hashlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from tqdm import tqdm
from transformers.utils import logging

from qwen_gdn.checkpoint.config import load_config
from qwen_gdn.checkpoint.hub import fetch, half_precision, load_tokenizer
from qwen_gdn.data.records import Record
from qwen_gdn.finetuning import output, weights
from qwen_gdn.finetuning.batches import count_tokens, count_trained, hold_out, plan_steps
from qwen_gdn.finetuning.config import FinetuneConfig
from qwen_gdn.finetuning.samples import Overlong, Sample, make_samples
from qwen_gdn.finetuning.trainer import Trainer, learning_rate

_TOKENS_PER_PROCESS = 8192
_SECONDS_BETWEEN_LINES = 30  # of progress, where there is no terminal for a bar


def finetune(recipe: FinetuneConfig, records: list[Record], held_out: list[Record] | None = None) -> None:
    """Train, or go on training, and write the model. Under a launcher, every process calls this."""
    log = output.read_log(recipe.out, recipe.resume)
    accelerator = _make_accelerator()
    training, held = _make_samples(recipe, records, held_out, accelerator)
    # A resumed run keeps its steps, also on another number of processes.
    earlier = log["settings"]["--batch-tokens"] if log else None
    tokens = recipe.batch_tokens or earlier or _TOKENS_PER_PROCESS * accelerator.num_processes
    steps = plan_steps(training, tokens, recipe.seed, recipe.epochs, recipe.steps)
    settings = {
        "MODEL": str(Path(recipe.model).resolve()) if Path(recipe.model).is_dir() else recipe.model,
        "--lora": recipe.lora,
        "--learning-rate": recipe.peak_rate,
        "--batch-tokens": tokens,
        "--max-length": recipe.max_length,
        "--seed": recipe.seed,
        "the checksum of DATA and --held-out": _checksum(training, held),
        "the number of steps": len(steps),
    }
    log = log or {"settings": settings, "step": 0, "loss": [], "held_out_loss": []}
    for name, value in settings.items():
        if (was := log["settings"][name]) != value:
            raise ValueError(
                f"Cannot resume {recipe.out}: {name} was {was} and is now {value}. Repeat the first command with "
                f"--resume, or give another folder."
            )
    if log["step"] == len(steps) and output.find_checkpoint(recipe.out) is None:
        if accelerator.is_main_process:
            output.clear(recipe.out, keep=None)
        _say(accelerator, f"The run in {recipe.out} is already finished.")
        return

    accelerator.wait_for_everyone()  # each has seen the folder as it was
    recipe.out.mkdir(parents=True, exist_ok=True)
    if not os.access(recipe.out, os.W_OK):
        raise PermissionError(f"{recipe.out} cannot be written to. Give another folder.")
    with accelerator.local_main_process_first():
        source = fetch(recipe.model)
    with _without_library_bars():
        if log["step"] < len(steps):
            _train(source, recipe, steps, held, log, accelerator)
        is_main = accelerator.is_main_process
        accelerator.free_memory()
        accelerator.end_training()
        if is_main:
            weights.export(source, recipe, log)
            adapter = f", and the adapter alone to {recipe.out / weights.ADAPTER}" if recipe.lora else ""
            print(f"Saved the model to {recipe.out}{adapter}.")


def _make_accelerator() -> Accelerator:
    asked = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()  # the launcher also says "no" when not asked
    if asked not in weights.DTYPES:
        raise ValueError(f"Mixed precision {asked} is not supported. Launch with bf16 or fp16.")
    best = {torch.bfloat16: "bf16", torch.float16: "fp16", None: "no"}[half_precision()]
    if asked == "fp16" and best == "no":  # Accelerate would go on in fp32 without a word
        raise ValueError("Mixed precision fp16 needs a GPU. Launch with bf16, or with none.")
    accelerator = Accelerator(
        mixed_precision=best if asked == "no" else asked, gradient_accumulation_steps=1, cpu=best == "no"
    )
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


def _make_samples(
    recipe: FinetuneConfig, records: list[Record], held_out: list[Record] | None, accelerator: Accelerator
) -> tuple[list[Sample], list[Sample]]:
    tokenizer, overlong = load_tokenizer(recipe.model), Overlong()
    config = load_config(recipe.model, {})
    if getattr(config, "quantization_config", None) is not None:
        raise ValueError(
            f"{recipe.model} is quantized, so it cannot be trained or merged into. Use its 16-bit original."
        )
    training = make_samples(records, tokenizer, recipe.max_length, overlong)
    if held_out is None:
        training, held = hold_out(training, recipe.held_out, recipe.seed)  # type: ignore[arg-type]
    else:
        held = make_samples(held_out, tokenizer, recipe.max_length, overlong)
    largest, vocabulary = max(sample.ids.max() for sample in training + held), config.get_text_config().vocab_size
    if largest >= vocabulary:
        raise ValueError(
            f"The tokenizer gives token {largest}, but {recipe.model} has only {vocabulary}. Check that they belong "
            f"together."
        )
    _say(
        accelerator,
        f"{len(training):,} samples of {count_tokens(training):,} tokens, with the loss on "
        f"{count_trained(training):,}; {len(held):,} more are held out.",
        *overlong.lines(recipe.max_length),
    )
    return training, held


def _checksum(*groups: list[Sample]) -> str:
    digest = hashlib.sha256(repr([len(group) for group in groups]).encode())
    for sample in (sample for group in groups for sample in group):
        digest.update(sample.ids.tobytes() + sample.trained.tobytes())
    return digest.hexdigest()[:16]


def _train(
    source: Path,
    recipe: FinetuneConfig,
    steps: list[list[Sample]],
    held: list[Sample],
    log: dict[str, Any],
    accelerator: Accelerator,
) -> None:
    """Take the steps that `log` has not seen, and leave a checkpoint of the last."""
    try:
        model = weights.load_for_training(source, recipe, accelerator)
        count = sum(parameter.numel() for parameter in weights.trained_parameters(model).values())
        learner = Trainer(model, recipe, accelerator)
        _say(
            accelerator,
            f"Training {count:,} parameters for {len(steps):,} steps on {accelerator.num_processes} x "
            f"{accelerator.device.type}, computing in {accelerator.mixed_precision.replace('no', 'fp32')}.",
        )
        if log["step"]:
            output.load_checkpoint(recipe.out, learner.state())
            if accelerator.scaler is not None and log["scaler"]:
                accelerator.scaler.load_state_dict(log["scaler"])
            _say(accelerator, f"Resuming after step {log['step']:,}.")
        else:
            _evaluate(learner, held, log, accelerator)
        _take_steps(learner, recipe, steps, held, log, accelerator)
    except torch.OutOfMemoryError:
        raise MemoryError(
            "The GPU is out of memory. Add --gradient-checkpointing, lower --max-length, use --lora, or shard the "
            "model with FSDP2."
        ) from None
    except FloatingPointError:
        raise ValueError(
            f"The loss or its gradient is not finite at step {log['step'] + 1}. Start again with a lower "
            f"--learning-rate."
        ) from None


def _take_steps(
    learner: Trainer,
    recipe: FinetuneConfig,
    steps: list[list[Sample]],
    held: list[Sample],
    log: dict[str, Any],
    accelerator: Accelerator,
) -> None:
    on_terminal = sys.stderr.isatty()
    hidden = not (on_terminal and accelerator.is_main_process)
    last_line = -float("inf")
    with tqdm(total=len(steps), initial=log["step"], unit="step", disable=hidden) as bar, _stop_requests() as stop:
        for number in range(log["step"], len(steps)):
            start = time.perf_counter()
            torch.manual_seed(recipe.seed + number * accelerator.num_processes + accelerator.process_index)  # dropout
            loss = learner.step(steps[number], learning_rate(recipe.peak_rate, number, len(steps)))
            status = f"loss {loss:.4f}, {count_tokens(steps[number]) / (time.perf_counter() - start):,.0f} tokens/s"
            log["step"] = done = number + 1
            log["loss"].append(loss)
            bar.set_postfix_str(status, refresh=False)
            bar.update()
            due = done % recipe.save_every == 0 or done == len(steps)
            if not on_terminal and (due or start - last_line > _SECONDS_BETWEEN_LINES):
                _say(accelerator, f"Step {done:,} of {len(steps):,}: {status}")
                last_line = start

            stopping = stop.is_set()
            if accelerator.num_processes > 1:
                stopping = bool(accelerator.reduce(torch.tensor(float(stopping), device=accelerator.device), "sum"))
            if due:
                _evaluate(learner, held, log, accelerator)
            if due or stopping:
                log["scaler"] = None if accelerator.scaler is None else accelerator.scaler.state_dict()
                output.save_checkpoint(recipe.out, learner.state(), log, accelerator)
            if stopping:
                raise KeyboardInterrupt(f"Step {done:,} is saved. Repeat the command with --resume to go on.")


def _evaluate(learner: Trainer, held: list[Sample], log: dict[str, Any], accelerator: Accelerator) -> None:
    if held:
        loss = learner.evaluate(held)
        log["held_out_loss"].append({"step": log["step"], "loss": loss})
        _say(accelerator, f"Held-out loss at step {log['step']:,}: {loss:.4f}")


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

    def note(*unused: Any) -> None:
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


def _say(accelerator: Accelerator, *lines: str) -> None:
    if accelerator.is_main_process:
        tqdm.write("\n".join(lines), file=sys.stderr)
