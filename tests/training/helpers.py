"""Tiny models and batches, and the comparison of a step with the same step layer by layer."""

import contextlib
from unittest import mock

import peft
import torch
import transformers

import qwen_gdn
from qwen_gdn.training import graphs as policy
from tests.modeling.tiny import DEVICE, TOLERANCE, enable_checkpointing, error, make_ours, tokens

ON_GPU = DEVICE == "cuda"
# Two segments, the second of which is not whole.
LAYERS = {"num_hidden_layers": 5, "layer_types": ["linear_attention"] * 3 + ["full_attention", "linear_attention"]}
FP16_TOLERANCE = 1e-2


def graphs_of(model):
    return next(filter(None, map(policy.existing_graphs, model.modules())))


def trainable(kind="text", lora=False, dropout=0.0, checkpointing=False):
    model = make_ours(kind, **LAYERS)
    if checkpointing:
        enable_checkpointing(model)
    return (adapted(model, dropout) if lora else model).train()


def adapted(model, dropout=0.0):
    targets = qwen_gdn.lora_targets(model)
    config = peft.LoraConfig(r=8, target_modules=targets, lora_dropout=dropout, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def dense(rows, width):
    return dict.fromkeys(("input_ids", "labels"), tokens(rows, width))


def padded(*lengths):
    ids, width = tokens(len(lengths), max(lengths)), max(lengths)
    mask = (torch.arange(width) < torch.tensor(lengths)[:, None]).to(DEVICE)
    mask[0] = mask[0].flip(0)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def packed(*lengths):
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collator([{"input_ids": tokens(length).tolist()} for length in lengths])
    return {name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in batch.items()}


def outcome(model, work):
    """What `work` returns, and the gradients that it leaves."""
    model.zero_grad()
    torch.manual_seed(5)
    loss = work(model).detach()
    return {"loss": loss} | {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def step(batch, autocast=None):
    def work(model):
        with torch.autocast(DEVICE, autocast, enabled=autocast is not None):
            loss = model(**batch).loss
        (loss * 16).backward()  # out of fp16's subnormal range
        return loss

    return work


@contextlib.contextmanager
def without_graphs():
    with mock.patch("qwen_gdn.modeling.backbone.run_graphed", return_value=None):
        yield


def warm(model, autocast=None):
    outcome(model, step(dense(1, 8), autocast))
    assert graphs_of(model).fallback == policy.WARMING_UP
    return model


def assert_same(model, work, tolerance=TOLERANCE, graphed=True):
    with without_graphs():
        want = outcome(model, work)
    got = outcome(model, work)
    assert (graphs_of(model).fallback is None) == graphed, graphs_of(model).fallback
    assert len(want) > 1
    assert got.keys() == want.keys()
    for name in want:
        assert error(got[name], want[name]) < tolerance, name
    return got
