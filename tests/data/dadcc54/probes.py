"""What is computed from each fixture: by make.py on the old code, and by the tests on today's."""

import inspect

import torch
from transformers import Qwen3_5TextModel

CACHE = "cache" if "cache" in inspect.signature(Qwen3_5TextModel.forward).parameters else "past_key_values"
IDS = torch.arange(3, 27).view(2, 12) * 7 % 97 + 3
MASK = (torch.arange(12) >= torch.tensor([[0], [3]])).long()  # the second row is padded on the left
PROMPT, DRAFT = 6, 4  # the tokens of two calls
REJECTED = (2, 5)  # tokens to crop, so that the cache ends inside each of those calls

# The data file and the flags of each unfinished run. Both were interrupted after the second step.
_COMMON = ["--steps", "4", "--batch-tokens", "96", "--max-length", "64", "--learning-rate", "0.01", "--held-out", "0.2"]
RUNS = {"full": ("chats.jsonl", _COMMON), "lora": ("texts.jsonl", [*_COMMON, "--lora", "2"])}


@torch.no_grad()
def model_outputs(model):
    output = model.eval()(IDS[:1], use_cache=False)
    tokens = model.generate(IDS[:1], max_new_tokens=4, do_sample=False, pad_token_id=0)
    return {"output": output[0][:, -2:].clone(), "tokens": tokens}


def training_outputs(model):
    loss = model.train()(IDS[:1], labels=IDS[:1], use_cache=False).loss
    (gradient,) = torch.autograd.grad(loss, model.model.layers[0].linear_attn.A_log)
    return {"loss": loss.detach(), "gradient": gradient}


@torch.no_grad()
def extend(model, cache, start, end):
    return model.eval()(IDS[:, start:end], attention_mask=MASK[:, :end], use_cache=True, **{CACHE: cache})


def next_logits(model, cache, start):
    return {"logits": extend(model, cache, start, start + 2).logits}
