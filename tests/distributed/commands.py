"""What `test_finetune` runs under `accelerate launch`: `qwen-gdn finetune --context-parallel`."""

import signal
from unittest import mock

import torch.distributed as dist
from accelerate import Accelerator

from qwen_gdn.batch.shard import TokenShard
from qwen_gdn.finetuning.trainer import Trainer
from tests.distributed.launch import run_jobs
from tests.distributed.test_finetune import RUNS, SIZES
from tests.finetuning.two_processes import allow_fsdp_on_the_cpu, command


def shared(mode, name, size, *flags, status=0):
    source, data, *own = RUNS[name]
    with mock.patch.object(TokenShard, "to_tokens", autospec=True, side_effect=TokenShard.to_tokens) as exchange:
        arguments = *SIZES, *own, *flags, "--context-parallel", str(size)
        command(mode, f"{name}-shared", *arguments, source=source, data=data, status=status)
    assert {call.args[0].group.size() for call in exchange.call_args_list} == {size}


def full():
    """It stops after its first step, and goes on with groups of another size."""
    step = Trainer.step

    def signalled(self, *args):
        signal.raise_signal(signal.SIGTERM)
        return step(self, *args)

    with mock.patch.object(Trainer, "step", signalled):
        shared("ddp", "full", dist.get_world_size(), status=130)
    shared("fsdp", "full", 2, "--resume", "--gradient-checkpointing")


def lora():
    shared("fsdp", "lora", dist.get_world_size())


def head():
    shared("fsdp", "head", 2)


def images():
    shared("ddp", "images", 2)


if __name__ == "__main__":
    allow_fsdp_on_the_cpu()
    Accelerator.end_training = lambda self: None  # the process group has to last for the next job
    run_jobs(globals())
