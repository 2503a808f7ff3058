"""Says whether a run should fit in memory, and which flags would make it fit. It never stops a run."""

import copy
import dataclasses
import itertools
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

import psutil
import torch
from transformers import PreTrainedConfig

from qwen_gdn.checkpoint.config import load_config
from qwen_gdn.distributed.context_parallel import group_sizes
from qwen_gdn.finetuning.config import FinetuneConfig
from qwen_gdn.finetuning.memory import Estimate, Shape, Step, estimate
from qwen_gdn.finetuning.mtp import DRAFT_WEIGHTS
from qwen_gdn.finetuning.preparing import Prepared

_USABLE = 0.9  # of the free memory; the rest is for the allocator's fragmentation and the estimate's error
_AFTER_FAILURE = 0.8  # once a run has not fitted, advice must bring its estimate down to this share
_RANK = 16
_LENGTHS = tuple(2**power for power in range(17, 8, -1))
_GPU_COUNTS = (2, 4, 8, 16, 32, 64)


class Machine(NamedTuple):
    """What one process has to train with."""

    free: int  # bytes
    is_gpu: bool
    compute: torch.dtype
    processes: int = 1
    sharded: bool = False

    @classmethod
    def find(cls, is_gpu: bool, compute: torch.dtype, processes: int) -> "Machine":
        """It reads the launcher's variables, as the process group starts only after the download."""
        sharded = processes > 1 and os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
        if is_gpu:
            free = torch.cuda.mem_get_info(max(int(os.environ.get("LOCAL_RANK", 0)), 0) % torch.cuda.device_count())[0]
        else:
            free = psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return cls(free, is_gpu, compute, processes, sharded)

    def ran_out(self, error: BaseException) -> bool:
        """Whether `error` says that this memory is full. The driver, cuBLAS and Triton raise a plain RuntimeError."""
        if self.is_gpu:
            return isinstance(error, torch.OutOfMemoryError) or bool(
                re.search("out of memory|ALLOC_FAILED", str(error))
            )
        return isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)


@dataclasses.dataclass(frozen=True)
class Forecast:
    """The memory of one run on one machine."""

    config: FinetuneConfig
    shape: Shape
    machine: Machine
    step_tokens: int  # the most in a step, over all processes
    longest_sample: int

    @classmethod
    def of(cls, config: FinetuneConfig, prepared: Prepared, machine: Machine, batch_tokens: int) -> "Forecast":
        """Of the model, this reads only the config."""
        model_config, samples = load_config(config.model, {}), prepared.training
        shape = Shape.of(_lengthened(model_config, int(config.train_mtp)), prepared.images is not None)
        if config.train_mtp:  # the head has about the weights of one attention layer, and runs once for each draft
            shape = shape._replace(text=_lengthened(model_config, len(DRAFT_WEIGHTS)).get_text_config())
        return cls(config, shape, machine, min(batch_tokens, samples.tokens), int(samples.lengths.max()))

    @property
    def estimate(self) -> Estimate:
        config, machine, group = self.config, self.machine, self.config.context_parallel
        own = -(-self.step_tokens * group // machine.processes)
        row = min(max(self.longest_sample, own if config.packing else 0), config.max_length)
        step = Step(-(-row // group), own > row, machine.compute.itemsize)
        return estimate(self.shape, config, step._replace(processes=machine.processes, sharded=machine.sharded))

    def report(self) -> list[str]:
        """What to say before the weights load."""
        needed, machine = self.estimate, self.machine
        # The reference backend, which a CPU takes, saves more activations than the kernels do.
        amount, device = ("about", "GPU") if machine.is_gpu else ("at least", "CPU process")
        place = f"each {device}" if machine.processes > 1 else f"the {device.removesuffix(' process')}"
        lines = [
            f"Training needs {amount} {_size(needed.total)} on {place}, and {_size(machine.free)} is free: "
            f"{_size(needed.weights)} for the weights, {_size(needed.optimizer)} for the optimizer, and "
            f"{_size(needed.step)} for the gradients and activations."
        ]
        if needed.total > _USABLE * machine.free:
            lines.append(f"The run may not fit. {self._advice(_USABLE * machine.free)}")
        return lines

    def failure(self, has_checkpoint: bool) -> str:
        """What to say when memory has run out, which it may do although the estimate fitted."""
        needed, free = self.estimate.total, self.machine.free
        message = (
            f"The {'GPU' if self.machine.is_gpu else 'host'} is out of memory. The estimate was {_size(needed)}, and "
            f"{_size(free)} was free at the start. {self._advice(min(_USABLE * free, _AFTER_FAILURE * needed))}"
        )
        if has_checkpoint:
            message += (
                f" With --gradient-checkpointing, --context-parallel or FSDP2, --resume goes on from the checkpoint in "
                f"{self.config.out}; any other of these flags needs a new folder."
            )
        return message

    def _advice(self, room: float) -> str:
        """For each method, its mildest flags that fit, up to the first method that needs no shorter samples."""
        choices = []
        for method in self._methods():
            if fitting := next((run for run in method._savings() if run.estimate.total <= room), None):
                choices.append(f"add {self._flags_of(fitting.config)} ({_size(fitting.estimate.total)})")
                if fitting.config.max_length == self.config.max_length:
                    break
        shardings = (run for method in self._methods() for run in method._shardings())
        sharings = (run for method in self._methods() for run in method._sharings())
        if fitting := next((run for run in itertools.chain(shardings, sharings) if run.estimate.total <= room), None):
            flags = self._flags_of(fitting.config)
            choices.append(
                f"launch with FSDP2 on {fitting.machine.processes} GPUs{f' and {flags}' if flags else ''} "
                f"({_size(fitting.estimate.total)} each)"
            )
        if not choices:
            return "No flag saves enough. Use a smaller model, or make more memory free."
        return f"To make it fit, {'; or '.join(choices)}."

    def _methods(self) -> Iterator["Forecast"]:
        """This run, and then those that train less or round more."""
        yield self
        adapted = dataclasses.replace(self.config, lora=min(self.config.lora or _RANK, _RANK))
        configs = [adapted]
        if not (self.shape.stored_format or self.machine.sharded or adapted.quantize == "int4"):
            configs += [dataclasses.replace(adapted, quantize="fp8"), dataclasses.replace(adapted, quantize="int4")]
        yield from (dataclasses.replace(self, config=config) for config in configs if config != self.config)

    def _savings(self, lengths: tuple[int, ...] = _LENGTHS) -> Iterator["Forecast"]:
        """This run, then with gradient checkpointing, and then with ever shorter samples too."""
        yield self
        longest = self.config.max_length
        for length in (longest, *(length for length in lengths if length < longest)):
            config = dataclasses.replace(self.config, gradient_checkpointing=True, max_length=length)
            yield dataclasses.replace(self, config=config)

    def _shardings(self) -> Iterator["Forecast"]:
        """This run under FSDP2 on ever more GPUs, each with as many tokens as it has now."""
        if not self.machine.is_gpu or self.config.quantize or self.shape.stored_format:
            return
        now, group = self.machine.processes, self.config.context_parallel
        for count in sorted(count for count in {now, *_GPU_COUNTS} if count >= max(now, 2) and count % group == 0):
            machine, tokens = self.machine._replace(processes=count, sharded=True), self.step_tokens * count // now
            if machine != self.machine:
                yield from dataclasses.replace(self, machine=machine, step_tokens=tokens)._savings(lengths=())

    def _sharings(self) -> Iterator["Forecast"]:
        """This run under FSDP2, with its sequences shared among ever more GPUs."""
        for size in group_sizes(self.shape.text):
            if size > self.config.context_parallel:
                shared = dataclasses.replace(self, config=dataclasses.replace(self.config, context_parallel=size))
                if self.machine.is_gpu and self.machine.sharded and self.machine.processes % size == 0:
                    yield from shared._savings(lengths=())
                yield from shared._shardings()

    def _flags_of(self, other: FinetuneConfig) -> str:
        """The flags that turn this run's settings into `other`."""
        flags = []
        for name in ("lora", "quantize", "gradient_checkpointing", "context_parallel", "max_length"):
            if (value := getattr(other, name)) != getattr(self.config, name):
                flags.append(f"--{name.replace('_', '-')}{'' if value is True else f' {value}'}")
        return " ".join(flags)


def _lengthened(config: PreTrainedConfig, layers: int) -> PreTrainedConfig:
    """A copy of `config` with so many more attention layers."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    text.num_hidden_layers += layers
    text.layer_types = [*text.layer_types, *["full_attention"] * layers]
    return config


def _size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.0f} MiB"
