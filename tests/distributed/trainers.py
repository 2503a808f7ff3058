"""What `test_context_parallel` runs under `accelerate launch`: trainers with groups of two, against one process."""

import datasets
import pytest
import torch
import torch.distributed as dist
import trl
from accelerate import ParallelismConfig
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import DataCollatorWithFlattening, Trainer, TrainingArguments

from qwen_gdn import enable_context_parallel
from tests.distributed.launch import run_jobs
from tests.distributed.shared_sequences import make
from tests.finetuning.helpers import STEP, assert_same_change, make_tokenizer, pairs, token_samples
from tests.finetuning.two_processes import FOLDER, RANK, allow_fsdp_on_the_cpu, become
from tests.modeling.tiny import TOLERANCE, assert_close


def settings(mode, name, **changes):
    """Four samples a step, in two accumulated batches, however many groups there are."""
    become(mode)
    batch = 2 if mode == "alone" else 4 // dist.get_world_size()
    sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 2, "per_device_eval_batch_size": 1}
    folder = FOLDER / (f"{name}-alone-{RANK}" if mode == "alone" else f"{name}-{mode}")
    rest = {"output_dir": folder, "use_cpu": True, "bf16": False, "max_steps": 3, "learning_rate": 0.02}
    rest["logging_steps"] = 1  # only a logged loss is the mean of all processes
    return STEP | sizes | rest | changes


def weights(model):
    named = model.named_parameters()
    return {name: (x.full_tensor() if isinstance(x, DTensor) else x).detach().clone() for name, x in named}


def train(mode, run, resume=None):
    """The weights after training, and the mean loss."""
    if mode != "alone":
        enable_context_parallel(run, 2)
    assert run.get_total_train_batch_size(run.args) == 4
    loss = run.train(resume).training_loss
    assert isinstance(run.model, FSDPModule) == (mode == "fsdp")
    assert mode == "alone" or run.model.context_parallel.shared_last_forward
    return weights(run.model), loss


def plain_trainer(mode, name, data=None, **changes):
    arguments = TrainingArguments(**settings(mode, name, **changes))
    return Trainer(make(), arguments, DataCollatorWithFlattening(), data or token_samples(), token_samples()[:5])


def assert_same_training(got, want):
    assert_same_change(got[0], want[0], weights(make()))
    assert got[1] == pytest.approx(want[1], rel=TOLERANCE)


def trainer():
    alone = plain_trainer("alone", "trainer")
    want = train("alone", alone)
    for mode in ("ddp", "fsdp"):
        run = plain_trainer(mode, "trainer", gradient_checkpointing=mode == "fsdp")
        assert_same_training(train(mode, run), want)
        got = run.predict([{"input_ids": row, "labels": row} for row in torch.arange(35).view(5, 7).tolist()])
        with torch.no_grad():
            logits = alone.model.eval()(torch.arange(35).view(5, 7)).logits
        assert_close(torch.from_numpy(got.predictions), logits, "each sample is evaluated once")


def resuming():
    whole = plain_trainer("ddp", "whole", save_strategy="steps", save_steps=1)
    want = train("ddp", whole)[0]
    dist.barrier()
    got = train("ddp", plain_trainer("ddp", "resumed"), resume=f"{whole.args.output_dir}/checkpoint-1")[0]
    assert_same_change(got, want, weights(make()))


def streaming():
    def stream():
        return datasets.Dataset.from_list(token_samples()).to_iterable_dataset()

    want = train("alone", plain_trainer("alone", "stream", stream()))
    with pytest.raises(ValueError, match="dispatch_batches"):
        enable_context_parallel(plain_trainer("ddp", "stream", stream()), 2)
    run = plain_trainer("ddp", "stream", stream(), accelerator_config={"dispatch_batches": False})
    assert_same_training(train("ddp", run), want)


def sft():
    def run(mode):
        arguments = trl.SFTConfig(padding_free=True, max_length=None, **settings(mode, "sft"))
        data = datasets.Dataset.from_list(pairs(8))
        return train(mode, trl.SFTTrainer(make(), arguments, train_dataset=data, processing_class=make_tokenizer()))

    want = run("alone")
    assert_same_training(run("fsdp"), want)


def misuse():
    run = plain_trainer("ddp", "model-only")
    enable_context_parallel(run.model, 2)
    with pytest.raises(ValueError, match="on the trainer and not on its model"):
        run.train()
    run = plain_trainer("fsdp", "mesh", parallelism_config=ParallelismConfig(dp_shard_size=dist.get_world_size()))
    with pytest.raises(ValueError, match="takes the place of parallelism_config"):
        enable_context_parallel(run, 2)


if __name__ == "__main__":
    allow_fsdp_on_the_cpu()
    run_jobs(globals())
