"""Drafters that are right or wrong to order, and plain decoding to compare with."""

import contextlib
import os
from unittest import mock

import pytest
import torch

from qwen_gdn.generation.speculative import drafters, forward_verifier
from qwen_gdn.generation.speculative.policy import DraftPolicy
from qwen_gdn.kernels.descriptors import MOST_TOKENS
from tests.modeling.tiny import DEVICE, VOCABULARY, greedy

LOOKUP, MTP = {"prompt_lookup_num_tokens": 3}, {"use_mtp": True, "num_assistant_tokens": 3}


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def use_fused_kernels(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("qwen_gdn.generation.support.DEVICES", ("cuda", "cpu"))
    if DEVICE == "cpu":  # only the decode kernels run in the interpreter, which is slow
        monkeypatch.setattr("qwen_gdn.generation.support._WITH_TRITON", {"reference", "triton"})


@contextlib.contextmanager
def layer_by_layer():
    with mock.patch.dict(os.environ, {"QWEN_GDN_GRAPHS": "0"}):
        yield


def plain(model, ids=None, count=8, **options):
    """Greedy search without drafts, and without any kernel of the decode step."""
    with layer_by_layer():
        return greedy(model, ids, count, **options)


def left_padded(ids):
    """Row r starts with r pad tokens."""
    mask = (torch.arange(ids.shape[1]) >= torch.arange(len(ids))[:, None]).long().to(ids.device)
    return {"input_ids": ids * mask, "attention_mask": mask}


def fixed_drafts(*counts):
    """The rounds take these numbers of drafts in turn."""
    turns = iter(counts * 10_000)
    return mock.patch.object(DraftPolicy, "choose", lambda self, rows: next(turns))


class Oracle:
    """Overwrites each drafter's drafts with the tokens of `sequences` [slots, T], except where it is told to err.

    `wrong` lists, for each slot, the indices of the tokens that it drafts wrongly. It works under a graph.
    """

    def __init__(self, sequences, wrong):
        self.table = torch.zeros((len(sequences) + 64, max(map(len, sequences)) + MOST_TOKENS), dtype=torch.int64)
        for row, (tokens, indices) in enumerate(zip(sequences, wrong, strict=True)):
            self.table[row, : len(tokens)] = torch.as_tensor(tokens)
            self.table[row, indices] = (self.table[row, indices] + 1) % VOCABULARY
        self.table, self.ahead = self.table.to(DEVICE), torch.arange(1, MOST_TOKENS, device=DEVICE)

    @contextlib.contextmanager
    def drafting(self):
        def overwriting(draft):
            def on_device(drafter, count):
                draft(drafter, count)
                slots, inputs = drafter._rows.slots.long(), drafter._inputs
                inputs.ids[:, 1:] = self.table[slots[:, None], inputs.lengths[0, : len(slots), None] + self.ahead]

            return on_device

        def on_host(verifier, sequences, count, draft=forward_verifier.ForwardVerifier.draft):
            assert draft(verifier, sequences, count).shape == (len(sequences), count)
            return self.table[: len(sequences), sequences.shape[1] : sequences.shape[1] + count]

        with contextlib.ExitStack() as stack:
            for kind in (drafters.HeadDrafter, drafters.LookupDrafter):
                stack.enter_context(mock.patch.object(kind, "draft", overwriting(kind.draft)))
            stack.enter_context(mock.patch.object(forward_verifier.ForwardVerifier, "draft", on_host))
            yield


def wrong_at_each_depth(first):
    """After a token at index `first`, rounds of three drafts accept 0, 1, 2 and then 3 of them, and end at + 10."""
    return [first + 1, first + 3, first + 6]
