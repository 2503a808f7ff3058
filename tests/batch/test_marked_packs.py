"""A pack that comes with its offsets and its longest length is queued before the host reads them."""

import pytest
import torch
from transformers import DataCollatorWithFlattening

from qwen_gdn.modeling import backbone
from tests.modeling.tiny import DEVICE, assert_close, make_pair, tokens

LENGTHS = [5, 1, 66, 2]


@pytest.fixture
def order(monkeypatch):
    """Notes each pass through the layers and each reading of the offsets."""
    calls = []

    def noting(name, function):
        return lambda *args, **kwargs: calls.append(name) or function(*args, **kwargs)

    monkeypatch.setattr(backbone, "has_flash", lambda *_: True)
    monkeypatch.setattr(backbone, "find_sequences", noting("read", backbone.find_sequences))
    monkeypatch.setattr(backbone.Backbone, "run_layers", noting("layers", backbone.Backbone.run_layers))
    return calls


def collate(samples):
    collator = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = collator([{"input_ids": sample.tolist()} for sample in samples])
    del batch["labels"]
    return {name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in batch.items()}


@pytest.mark.parametrize(
    ("longest", "calls"),
    [(66, ["layers", "read"]), (7, ["layers", "read", "read", "layers"]), (None, ["read", "layers"])],
    ids=["right", "too small", "absent"],
)
def test_the_result_never_depends_on_the_given_length(order, longest, calls):
    ours, stock = make_pair()
    samples = tokens(sum(LENGTHS)).split(LENGTHS)
    got = ours.train()(**collate(samples) | {"max_length_q": longest}).logits[0]
    assert order == calls
    assert_close(got, torch.cat([stock(sample[None]).logits[0] for sample in samples]))


def test_malformed_offsets_are_still_refused(order):
    batch = collate(tokens(sum(LENGTHS)).split(LENGTHS))
    batch["cu_seq_lens_q"][2] = 10**6
    with pytest.raises(ValueError, match=r"cu_seq_lens_q must .* never falls"):
        make_pair()[0].train()(**batch)
    assert order == ["layers", "read"]


@pytest.mark.gpu
def test_a_training_step_never_waits_for_its_own_kernels():
    ours = make_pair()[0].bfloat16().train()
    batch = collate(tokens(sum(LENGTHS)).split(LENGTHS))
    batch["labels"] = batch["input_ids"].where(batch["position_ids"] > 0, -100)
    want = ours(**batch | {"max_length_q": None})
    assert torch.equal(ours(**batch | {"max_length_q": 7}).logits, want.logits)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = ours(**batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(got.logits, want.logits) and torch.equal(got.loss, want.loss)
