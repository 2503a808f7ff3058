"""What `test_distributed` runs under `accelerate launch`: each way to train on two processes, and on one.

    two_processes.py FOLDER essentials|others|heads

FOLDER holds the inputs, and each job writes a folder of its own name there. They share one launch, which takes longer
than any of them.
"""

import os
import signal
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType
from accelerate.state import AcceleratorState, GradientState, PartialState
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FSDPModule, fully_shard
from transformers import DataCollatorWithFlattening, Trainer, TrainingArguments
from transformers.distributed import DistributedConfig

from qwen_gdn import QwenGDNForCausalLM
from qwen_gdn.cli import main
from qwen_gdn.finetuning import trainer as finetuning
from tests.finetuning.helpers import STEP, make_tokenizer, pairs, token_samples

FOLDER, RANK, LAUNCHED = Path(sys.argv[1]), int(os.environ["RANK"]), dict(os.environ)
FLAGS = ["--batch-tokens", "100", "--max-length", "48", "--learning-rate", "1e-3", "--steps", "4", "--held-out", "0.3"]


def allow_fsdp_on_the_cpu():
    """Accelerate takes up FSDP only where it finds GPUs. All that it does after that choice works over gloo."""
    stock = AcceleratorState.__init__

    def init(self, *args, fsdp_plugin=None, **kwargs):
        stock(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None and self.distributed_type == DistributedType.MULTI_CPU:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            if self._mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self._mixed_precision)

    AcceleratorState.__init__ = init


def become(mode, precision="no"):
    """Makes this process look as if it had been launched alone, for DDP or, as it was, with our FSDP2 config."""
    dropped = {"fsdp": (), "ddp": ("FSDP", "ACCELERATE_USE_FSDP")}.get(
        mode, ("FSDP", "ACCELERATE_USE_FSDP", "RANK", "LOCAL_", "WORLD_SIZE")
    )
    os.environ.clear()
    os.environ.update({name: value for name, value in LAUNCHED.items() if not name.startswith(dropped)})
    os.environ["ACCELERATE_MIXED_PRECISION"] = precision
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def command(mode, name, *flags, source="fp32", data="data.jsonl", precision="no", status=0):
    become(mode, precision)
    arguments = ["finetune", str(FOLDER / source), str(FOLDER / data), str(FOLDER / name), *FLAGS, *flags]
    assert main(arguments) == status
    assert AcceleratorState().is_fsdp2 == (mode == "fsdp")


def interrupted_and_resumed(name, *flags, **inputs):
    """One process gets the signal. The first step is under FSDP2, the second under DDP, the rest under FSDP2."""
    step = finetuning.Trainer.step

    def signalled(self, *args):
        if RANK == 1:
            signal.raise_signal(signal.SIGTERM)
        return step(self, *args)

    with mock.patch.object(finetuning.Trainer, "step", signalled):
        command("fsdp", name, *flags, **inputs, status=130)
    with mock.patch.object(finetuning.Trainer, "step", signalled):
        command("ddp", name, *flags, "--resume", "--gradient-checkpointing", **inputs, status=130)
    command("fsdp", name, *flags, "--resume", **inputs)


def trainer(mode, name, source="fp32", precision="no", resume=None, **changes):
    become(mode, precision)
    sizes = {"per_device_train_batch_size": 4 if mode == "alone" else 2, "gradient_accumulation_steps": 2}
    settings = STEP | sizes | {"use_cpu": True, "max_steps": 2, "max_grad_norm": 1, "bf16": precision == "bf16"}
    arguments = TrainingArguments(FOLDER / name, **settings | changes)
    model = QwenGDNForCausalLM.from_pretrained(FOLDER / source)
    run = Trainer(model, arguments, DataCollatorWithFlattening(), token_samples())
    run.train(resume)
    assert isinstance(run.model, FSDPModule) == (mode == "fsdp")
    run.save_model()


def by_hand(name, sharded):
    """A plain loop in bf16 with fp32 gates. Saves before and after its step."""
    become("ddp" if sharded else "alone")
    model = QwenGDNForCausalLM.from_pretrained(FOLDER / "bf16").train()
    if sharded:
        for module in (*model.model.layers, model):
            fully_shard(module)
    optimizer, samples = torch.optim.SGD(model.parameters(), 1.0), token_samples()

    def save(folder):
        whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        model.save_pretrained(FOLDER / folder, is_main_process=RANK == 0, state_dict=whole)

    save(f"{name}-untrained")
    batch = DataCollatorWithFlattening()(samples[RANK::2] if sharded else samples)
    model(**batch, num_items_in_batch=32 if sharded else 64).loss.backward()
    optimizer.step()
    save(name)


def sharded_while_loading():
    become("ddp")
    model = QwenGDNForCausalLM.from_pretrained(FOLDER / "bf16", distributed_config=DistributedConfig(fsdp_size=2))
    model.train()(**DataCollatorWithFlattening()(token_samples())).loss.backward()
    model.save_pretrained(FOLDER / "loaded-fsdp")


def sft(mode, name):
    import datasets
    import trl

    become(mode)
    settings = STEP | {"per_device_train_batch_size": 8 if mode == "alone" else 4, "use_cpu": True, "bf16": False}
    arguments = trl.SFTConfig(FOLDER / name, padding_free=True, max_length=None, **settings)
    data, model = datasets.Dataset.from_list(pairs(8)), QwenGDNForCausalLM.from_pretrained(FOLDER / "fp32")
    run = trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=make_tokenizer())
    run.train()
    run.save_model()


def resumed_in_halves(precision):
    name, adam = f"halves-{precision}", {"optim": "adamw_torch", "learning_rate": 0.02}
    trainer("fsdp", name, "bf16", precision, save_strategy="steps", save_steps=1, **adam)
    dist.barrier()
    trainer("fsdp", f"{name}-resumed", "bf16", precision, resume=str(FOLDER / name / "checkpoint-1"), **adam)


def with_images(mode, name, *flags):
    """Only one chat has an image, so in each step a process has none."""
    sizes = ["--max-length", "64", "--held-out", "0", "--steps", "2", "--batch-tokens", "999"]
    command(mode, name, *sizes, *flags, source="vision", data="images.jsonl")


def essentials():
    if RANK == 0:
        by_hand("hand-alone", sharded=False)
        trainer("alone", "trainer-alone")
    else:
        command("alone", "command-alone")
    interrupted_and_resumed("command-two")
    by_hand("hand-fsdp", sharded=True)
    trainer("fsdp", "trainer-fsdp")


def others():
    lora = {"source": "bf16", "precision": "bf16"}
    if RANK == 0:
        command("alone", "lora-alone", "--lora", "4", **lora)
        with_images("alone", "tower-alone", "--train-vision")
        with_images("alone", "images-alone")
    else:
        trainer("alone", "trainer-alone")
        sft("alone", "sft-alone")
    trainer("ddp", "trainer-ddp")
    sft("fsdp", "sft-fsdp")
    command("fsdp", "lora-fsdp", "--lora", "4", "--gradient-checkpointing", **lora)
    with_images("ddp", "tower-ddp", "--train-vision")
    with_images("fsdp", "images-fsdp")
    sharded_while_loading()
    resumed_in_halves("no")
    resumed_in_halves("bf16")


def heads():
    """--train-mtp. The MoE model stays in fp32, as rounding to bf16 changes which experts its tokens take."""
    lora, halves = ("--train-mtp", "--lora", "4"), {"source": "dense", "precision": "bf16"}
    longer = "--steps", "12", "--learning-rate", "3e-3"  # so that the loss falls by far more than bf16 rounds it
    if RANK == 0:
        command("alone", "full-alone", "--train-mtp", source="dense")
        command("alone", "halves-alone", *lora, *longer, **halves)
    else:
        command("alone", "lora-alone", *lora, source="moe")
    interrupted_and_resumed("full-two", "--train-mtp", source="dense")
    command("fsdp", "lora-two", *lora, source="moe")
    command("fsdp", "halves-two", *lora, *longer, **halves)


if __name__ == "__main__":
    allow_fsdp_on_the_cpu()
    Accelerator.end_training = lambda self: None  # the process group has to last for the next job
    {"essentials": essentials, "others": others, "heads": heads}[sys.argv[2]]()
    dist.destroy_process_group()
