"""What `test_context_parallel` runs on each process: steps with shared sequences, against the same steps alone."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import qwen_gdn
from qwen_gdn import enable_context_parallel, kernels
from tests.distributed.launch import run_jobs
from tests.modeling import tiny
from tests.modeling.tiny import assert_close, assert_close_gradients, tokens

# Four ranks share the two KV heads.
HEADS = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "num_attention_heads": 8}
SIZES = {"linear_key_head_dim": 16, "linear_value_head_dim": 8}


def make(kind="text", **changes):
    return tiny.make_ours(kind, **HEADS | SIZES | changes).train()


def packed(*lengths, untrained=0):
    ids = tokens(1, sum(lengths))
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    labels = ids.masked_fill(positions == 0, -100)
    labels[:, :untrained] = -100
    return {"input_ids": ids, "position_ids": positions, "labels": labels}


def padded():
    ids, mask = tokens(3, 13), torch.ones(3, 13, dtype=torch.long)
    mask[0, 9:] = mask[2, :6] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def whole_rows(rows, width):
    ids = tokens(rows, width)
    return {"input_ids": ids, "labels": ids}


def averaged_gradients(model):
    """FSDP2 has taken the mean over the processes already."""
    gradients = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    for name, gradient in gradients.items():
        if isinstance(gradient, DTensor):
            gradients[name] = gradient.full_tensor()
        else:
            dist.all_reduce(gradient)
            gradient /= dist.get_world_size()
    return gradients


def shard(model):
    for module in model.modules():
        if type(module).__name__.endswith("DecoderLayer"):
            fully_shard(module)
    return fully_shard(model)


def shared_copy(model, size=None):
    shared = copy.deepcopy(model)
    enable_context_parallel(shared, size or dist.get_world_size())
    return shared


def assert_same_step(model, batch, wrap=lambda model: model, loss_of=lambda output: output.loss):
    """Returns both outputs. The mixers must have seen only this rank's heads."""
    shared, want = shared_copy(model), model(**batch)
    wrapped = wrap(shared)
    with mock.patch.object(kernels, "gated_delta_mixer", wraps=kernels.gated_delta_mixer) as mixer:
        got = wrapped(**batch)
    assert {call.args[1].shape[2] for call in mixer.call_args_list} == {8 // dist.get_world_size()}
    assert_close(loss_of(got), loss_of(want), "loss")
    loss_of(got).backward()
    assert_close_gradients(averaged_gradients(shared), tiny.gradients(model, loss_of(want)))
    return got, want


def boundaries():
    """Of 48 tokens, two ranks cut at 24, and four also at 12 and 36."""
    model = make()
    batches = [
        whole_rows(1, 48),
        packed(5, 34, 9),  # across every cut
        packed(12, 12, 12, 12),  # on the cuts
        packed(11, 2, 10, 1, 2, 1, 21),  # shorter than the convolution, on and beside the cuts
        packed(30, 18, untrained=26),  # the first half of the ranks has no trained token
        packed(70, 81),  # longer than a chunk, and no multiple of the ranks
        whole_rows(3, 7),
        padded(),
        whole_rows(1, 3),  # of four ranks, the last has no token
    ]
    for batch in batches:
        got, want = assert_same_step(model, batch)
        assert_close(got.logits, want.logits, "logits")
    offsets = {"cu_seq_lens_q": torch.tensor([0, 20, 41]), "num_items_in_batch": torch.tensor(77)}
    assert_same_step(model, whole_rows(1, 41) | offsets)


def fsdp_checkpointing_and_lora():
    model = make(tied=True)
    assert_same_step(model, packed(5, 34, 10), shard)
    tiny.enable_checkpointing(model)
    assert_same_step(model, packed(5, 34, 10), shard)
    config = LoraConfig(r=4, target_modules=qwen_gdn.lora_targets(model), init_lora_weights=False)
    adapted = get_peft_model(model, config)
    assert_same_step(adapted, packed(5, 34, 10, untrained=26), shard)
    assert_same_step(adapted, padded(), DistributedDataParallel)


def each_rank_computes_a_part():
    shared, seen = shared_copy(make()), []
    shared.model.layers[0].mlp.register_forward_pre_hook(lambda module, args: seen.append(args[0].shape[:2]))
    with mock.patch.object(kernels, "fused_linear_cross_entropy", wraps=kernels.fused_linear_cross_entropy) as loss:
        shared(**whole_rows(2, 24))
    assert [*seen, loss.call_args.args[0].shape[:2]] == [(1, 48 // dist.get_world_size())] * 2


def experts_and_their_balancing_loss():
    for kind, batch in (("moe_text", padded()), ("next", packed(5, 34, 10))):
        got, want = assert_same_step(make(kind, router_aux_loss_coef=1.0), batch | {"output_router_logits": True})
        assert_close(got.aux_loss, want.aux_loss)


def other_inputs_and_outputs():
    prompt = tiny.image_prompt()
    assert_same_step(make("multimodal"), prompt | {"labels": prompt["input_ids"]})
    assert_same_step(make(), packed(5, 34, 10) | {"return_logits": True})
    assert_same_step(make(), packed(5, 34, 10), loss_of=lambda output: output.logits.square().mean())
    assert_same_step(qwen_gdn.patch(tiny.make_stock(**HEADS | SIZES)).train(), packed(5, 34, 10))

    got, want = assert_same_step(make(), whole_rows(2, 11) | {"output_hidden_states": True})
    assert_close(torch.stack(got.hidden_states), torch.stack(want.hidden_states))

    torch.manual_seed(0)
    scorer = qwen_gdn.QwenGDNForSequenceClassification.from_config(tiny.make_config(**HEADS | SIZES, num_labels=2))
    assert_same_step(scorer.train(), packed(5, 34, 10) | {"labels": torch.tensor([0, 1, 1])})


def evaluation_and_generation():
    model, batch = make().eval(), padded()
    shared = shared_copy(model)
    with torch.no_grad():
        for options in ({}, {"return_logits": False}):
            assert_close(shared(**batch, **options).loss, model(**batch, **options).loss)
        # With a cache, each process works by itself on its own input.
        own = whole_rows(4, 9)["input_ids"][dist.get_rank()][None]
        cached = {"labels": own, "use_cache": True, "return_logits": False}
        assert_close(shared(own, **cached).loss, model(own, **cached).loss)
    assert torch.equal(tiny.greedy(shared, own, 3), tiny.greedy(model, own, 3))
    assert f"Groups of {dist.get_world_size()} processes share each sequence" in qwen_gdn.describe(shared)


def refusals():
    """Every rank raises, so none is left waiting."""
    shared, last = shared_copy(make()), dist.get_rank() == dist.get_world_size() - 1
    ids, embeddings = tokens(2, 12), torch.randn(2, 1, 12, 64)
    different = [
        {"input_ids": ids[int(last)][None]},
        {"input_ids": ids[:, : 12 - last]},
        {"input_ids": ids[:1], "cu_seq_lens_q": torch.tensor([0, 5 + last, 12])},
        {"inputs_embeds": embeddings[int(last)]},
    ]
    for batch in different:
        with pytest.raises(ValueError, match="were given different batches"):
            shared(**batch)
    with pytest.raises(ValueError, match="cannot train with a cache"):
        shared(ids, use_cache=True)
    for options in ({"attention_mask": torch.ones(2, 1, 12, 12).tril().bool()}, {"output_attentions": True}):
        with pytest.raises(ValueError, match="no T x T attention mask or weights"):
            shared(ids, **options)


def two_groups():
    """Four processes are two groups with a batch each, and FSDP2 shards over all four."""
    model, batches = make(), [packed(5, 34, 10), packed(20, 7)]
    shared = shard(shared_copy(model, 2))
    losses = [model(**batch).loss for batch in batches]
    loss = shared(**batches[dist.get_rank() // 2]).loss
    assert_close(loss, losses[dist.get_rank() // 2])
    loss.backward()
    assert_close_gradients(averaged_gradients(shared), tiny.gradients(model, sum(losses) / 2))


def head_layouts():
    """KV heads that the ranks divide, share, or neither divide nor share evenly."""
    for keys in (1, 3, 4, 12):
        assert_same_step(make(num_attention_heads=12, num_key_value_heads=keys), packed(5, 34, 10))


if __name__ == "__main__":
    run_jobs(globals())
