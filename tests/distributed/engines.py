"""What `test_engines` runs on two processes: a model that another library shards, against the same model whole."""

import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import qwen_gdn
from qwen_gdn import QwenGDNForCausalLM, enable_context_parallel, kernels
from qwen_gdn.modeling.lazy_logits import LazyLogits
from tests.distributed.launch import run_jobs
from tests.distributed.shared_sequences import make, packed
from tests.modeling import tiny
from tests.modeling.tiny import assert_close, assert_close_gradients


def assert_same_as_whole(kind, sharded_name, **config):
    """Transformers shards the checkpoint as it loads."""
    folder = Path(sys.argv[1], kind)
    whole = QwenGDNForCausalLM.from_pretrained(folder).train()
    split = QwenGDNForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(**config)).train()
    local = split.get_parameter(sharded_name).to_local()
    assert 2 * local.numel() == whole.get_parameter(sharded_name).numel()

    batch = packed(5, 34, 10)
    got, want = split(**batch), whole(**batch)
    assert_close(got.logits, want.logits, "logits")
    assert_close(got.loss, want.loss, "loss")
    gradients = tiny.gradients(split, got.loss)
    gradients = {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in gradients.items()}
    assert_close_gradients(gradients, tiny.gradients(whole, want.loss))
    assert torch.equal(
        tiny.greedy(split.eval(), batch["input_ids"], 4), tiny.greedy(whole.eval(), batch["input_ids"], 4)
    )
    return split


def tensor_parallel():
    assert_same_as_whole("text", "model.layers.1.self_attn.q_proj.weight", tp_size=2)
    split = assert_same_as_whole("moe_text", "model.layers.1.self_attn.q_proj.weight", tp_size=2)
    with pytest.raises(ValueError, match="cannot be combined with tensor or expert parallelism"):
        enable_context_parallel(split, 2)


def expert_parallel():
    switch = {"ep_size": 2} if hasattr(DistributedConfig, "ep_size") else {"enable_expert_parallel": True}
    assert_same_as_whole("moe_text", "model.layers.0.mlp.experts.down_proj", tp_size=2, **switch)


def assert_same_under_zero3(build, loss_of=lambda output: output.loss, shared=False):
    """Three steps, since ZeRO-3 prefetches by the trace of the first. Returns the last output, and its whole logits."""
    import deepspeed
    from deepspeed.utils import safe_get_full_grad

    whole, model = build(), build()
    enable_context_parallel(model, 2 if shared else 1)
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10**5}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, "gradient_clipping": 0}
    config["zero_allow_untested_optimizer"] = True
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(trained.values(), 0.01), config=config)[0]
    optimizer = torch.optim.SGD(whole.parameters(), 0.01)
    assert model.lm_head.weight.numel() == 0
    assert "The loss is fused with the head" in qwen_gdn.describe(model)
    for _ in range(3):
        batches = [packed(5, 34, 10)] * 2 if shared else [packed(5, 34, 10), packed(20, 7)]
        wanted = [whole(**batch, return_logits=True) for batch in batches]
        with mock.patch.object(
            kernels, "fused_linear_cross_entropy", wraps=kernels.fused_linear_cross_entropy
        ) as fused:
            output = engine(**batches[dist.get_rank()])
        assert fused.call_count == 1
        assert_close(loss_of(output), loss_of(wanted[dist.get_rank()]), "loss")
        engine.backward(loss_of(output))
        gradients = {name: safe_get_full_grad(parameter) for name, parameter in trained.items()}
        assert_close_gradients(gradients, tiny.gradients(whole, sum(map(loss_of, wanted)) / 2))
        engine.step()
        optimizer.step()
        assert model.lm_head.weight.numel() == 0
    return output, wanted[dist.get_rank()].logits


def zero3():
    def checkpointed():
        tiny.enable_checkpointing(model := make(tied=True))
        return model

    def frozen_head():
        (model := make()).lm_head.requires_grad_(False)
        return model

    for build in (make, checkpointed, frozen_head, lambda: make("moe_text")):
        output, logits = assert_same_under_zero3(build)
        assert isinstance(output.logits, LazyLogits) and output.logits._pending() is not None
        assert_close(output.logits, logits, "logits that are read after the step")
    assert_same_under_zero3(make, lambda output: output.loss + output.logits.square().mean())
    assert_same_under_zero3(checkpointed, shared=True)


def ulysses():
    from deepspeed import comm
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

    comm.init_distributed("gloo")
    model, batch = make(), packed(24)
    assert model(**batch).loss.isfinite()  # to import it does no harm
    UlyssesSPAttentionHF.register_with_transformers(
        model, core_attn_implementation="sdpa", sequence_parallel_size=2, micro_batch_size=1, seq_length=48
    )
    with pytest.raises(ValueError, match="DeepSpeed's Ulysses sequence parallelism is on"):
        model(**batch)
    del ALL_ATTENTION_FUNCTIONS["sdpa"]


if __name__ == "__main__":
    os.environ["DS_ACCELERATOR"] = "cpu"
    run_jobs(globals())
