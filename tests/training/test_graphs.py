"""A training step under CUDA graphs equals the same step layer by layer. On a CPU the graphs' work runs uncaptured."""

import contextlib
import copy
import random
from unittest import mock

import peft
import pytest
import torch
import transformers

import qwen_gdn
from qwen_gdn.training import graphs as policy
from qwen_gdn.training import segments
from qwen_gdn.training.padding import LayerInputs, round_shape
from tests.modeling.tiny import DEVICE, TOLERANCE, enable_checkpointing, error, make_ours, tokens
from tests.training.helpers import (
    FP16_TOLERANCE,
    LAYERS,
    ON_GPU,
    adapted,
    assert_same,
    dense,
    graphs_of,
    outcome,
    packed,
    padded,
    step,
    trainable,
    warm,
    without_graphs,
)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("lora", [False, True])
def test_every_kind_of_batch_in_any_order(lora, checkpointing):
    autocast, tolerance = (torch.float16, FP16_TOLERANCE) if ON_GPU else (None, TOLERANCE)  # for FlashAttention
    model = warm(trainable(lora=lora, checkpointing=checkpointing), autocast)
    batches = [dense(1, 70), packed(90, 1, 3, 70), dense(3, 21), padded(9, 40, 2), packed(*[3] * 9), packed(100, 28)]
    for batch in [*batches, dense(1, 5)]:
        assert_same(model, step(batch, autocast), tolerance)
    assert set(graphs_of(model).shapes) == {(1, 256, 8), (3, 32, 0), (1, 128, 8), (1, 128, 16), (1, 128, 0)}


@pytest.mark.parametrize("lora", [False, True])
def test_autocast_reads_the_present_fp32_weights_and_gives_fp32_gradients(lora):
    model, work = warm(trainable(lora=lora), torch.float16), step(dense(1, 30), torch.float16)
    losses = []
    for _ in range(2):
        got = assert_same(model, work, FP16_TOLERANCE)
        assert {value.dtype for value in got.values()} == {torch.float32}
        losses.append(got["loss"])
        torch.optim.SGD([x for name, x in model.named_parameters() if "_proj" in name], 3e-3).step()
    assert losses[1] < (1 - 2 * FP16_TOLERANCE) * losses[0]  # so stale weights would have shown


@pytest.mark.parametrize("kind", ["multimodal", "moe_text", "next"])
def test_the_other_families(kind):
    if ON_GPU and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("torch's grouped GEMM waits for the device")
    model = trainable(kind).to(torch.bfloat16 if ON_GPU else torch.float32)
    with contextlib.nullcontext() if ON_GPU else mock.patch("qwen_gdn.layers.moe._has_grouped_kernel"):
        warm(model)
        for width in (128, 128 if ON_GPU else 30):  # in bf16, another width may round otherwise and change a route
            assert_same(model, step(dense(1, width)))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_dropout_draws_anew_and_its_backward_pass_sees_the_same_mask(checkpointing):
    model, batch = warm(trainable(lora=True, dropout=0.3, checkpointing=checkpointing)), dense(1, 128)

    def twice(model):
        first, second = model(**batch).loss, model(**batch).loss
        assert first != second
        (first + 2 * second).backward()
        return torch.stack([first, second, torch.rand((), device=DEVICE)])

    assert_same(model, twice)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_step_before_the_capture_has_the_same_bits_so_that_a_resumed_run_does_too(checkpointing):
    model = adapted(trainable(checkpointing=checkpointing).bfloat16(), dropout=0.3).train()
    work = step(padded(9, 20), torch.bfloat16)
    first, second = outcome(model, work), outcome(model, work)
    assert graphs_of(model).shapes
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_backward_passes_in_any_order_and_accumulated_gradients(checkpointing):
    model = warm(trainable(checkpointing=checkpointing))
    batches = [dense(1, 40), dense(1, 140), dense(1, 50)]  # the second frees the graphs of the first

    def interleaved(model):
        first, second, third = (model(**batch).loss for batch in batches)
        second.backward(retain_graph=True)
        first.backward()
        (third + second).backward()
        return first + second + third

    assert_same(model, interleaved)


def test_a_plain_step_replays_each_forward_graph_once_and_calls_no_layer():
    model, work = warm(trainable()), step(dense(1, 20))
    outcome(model, work)
    replay, run = segments.Segment.replay_forward, segments._run_layers
    with (
        mock.patch.object(segments.Segment, "replay_forward", autospec=True, side_effect=replay) as replays,
        mock.patch.object(segments, "_run_layers", side_effect=run) as runs,
    ):
        outcome(model, work)
    assert (replays.call_count, runs.call_count) == (2, 0 if ON_GPU else 2)


def test_results_outlive_later_steps_and_follow_the_optimizer():
    model = warm(trainable())
    first = assert_same(model, step(dense(1, 20)))
    kept = copy.deepcopy(first)
    torch.optim.SGD(model.parameters(), 1e-4).step()
    assert_same(model, step(dense(1, 24)))
    assert all(torch.equal(first[name], kept[name]) for name in kept)


def test_copies_are_contiguous_and_in_order_whatever_the_sources_strides_and_dtypes():
    wide = torch.randn(4, 6, device=DEVICE)
    tensors = [wide.half(), wide.half().t(), wide[:, :3], wide[0].expand(2, 6), wide.half() + 1, wide]
    dtypes = [torch.float32, torch.float32, torch.float32, torch.float32, torch.float32, torch.float16]
    for got, tensor, dtype in zip(segments._copies(tensors, dtypes), tensors, dtypes, strict=True):
        assert got.is_contiguous() and got.dtype == dtype and got.data_ptr() != tensor.data_ptr()
        assert torch.equal(got, tensor.to(dtype))


def test_a_weight_that_changes_before_the_backward_pass_is_refused():
    model = warm(trainable())
    loss = model(**dense(1, 20)).loss
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_hook_on_a_weight_runs_once_a_step():
    model, seen = warm(trainable()), []
    model.model.layers[1].mlp.up_proj.weight.register_hook(lambda grad: seen.append(1) or 3 * grad)
    assert_same(model, step(dense(1, 20)))
    assert len(seen) == 2


def freeze_first_segment(model):
    for name, weight in model.named_parameters():
        weight.requires_grad_(weight.requires_grad and "layers.4." in name)


def switch_adapter(model):
    model.add_adapter("other", peft.LoraConfig(r=4, target_modules=["up_proj"], init_lora_weights=False))
    model.set_adapter("other")
    for name, weight in model.named_parameters():
        weight.requires_grad_("lora_" in name)  # the inactive adapter must get no gradient


def move_weight(model):
    weight = model.base_model.model.model.layers[2].mlp.up_proj.base_layer.weight
    weight.data = weight.data * 2


@pytest.mark.parametrize("change", [freeze_first_segment, switch_adapter, move_weight, enable_checkpointing])
def test_a_changed_model_gets_new_graphs(change):
    model, work = warm(trainable(lora=True)), step(dense(1, 20))
    for _ in range(policy._REPLAYS_TO_PAY):
        outcome(model, work)
    change(model)
    assert_same(model, work, graphed=False)
    assert_same(model, work)


@pytest.mark.gpu  # only a real graph outlives a change to the model
def test_two_adapters_before_one_backward_pass():
    model, batch = warm(trainable(lora=True)), dense(1, 20)
    switch_adapter(model)

    def both(model):
        losses = []
        for name in ("default", "default", "other"):  # the second takes graphs, which the third frees
            for module in model.modules():
                if isinstance(module, peft.tuners.lora.LoraLayer):
                    module._active_adapter = [name]
            losses.append(model(**batch).loss)
        sum(losses).backward()
        return torch.stack(losses)

    with mock.patch.object(policy, "run_segments", side_effect=segments.run_segments) as replays:
        assert_same(model, both, graphed=False)
    assert replays.call_count == 1


def test_few_shapes_serve_every_batch_with_little_padding():
    draw, shapes = random.Random(0), set()
    for _ in range(2000):
        rows, width, count = draw.choice([1, 1, 2, 3, 8]), draw.randint(1, 2048), draw.choice([0, draw.randint(1, 40)])
        hidden = torch.empty(rows, width, 0)
        shape = round_shape(LayerInputs(hidden, hidden, hidden, torch.empty(count + 1) if count else None))
        assert rows * width <= shape.tokens < max(1.25 * rows * width, rows * width + 128)
        assert shape.sequences > count if count else (shape.rows, shape.sequences) == (rows, 0)
        shapes |= {shape} if rows == 1 and not count else set()
    assert len(shapes) == 12


def test_ddp_reduces_the_graphs_gradients(one_process):
    model = trainable(lora=True)
    switch_adapter(model)
    model = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)

    def halve(_, bucket):
        done = torch.futures.Future()
        done.set_result(bucket.buffer() / 2)
        return done

    model.register_comm_hook(None, halve)
    warm(model)
    for width in (20, 30):
        assert_same(model, step(dense(1, width)))


@pytest.mark.full
def test_trainer_takes_the_graphs_and_logs_the_same_losses(tmp_path):
    samples = [{"input_ids": (ids := tokens(10 + 9 * number).tolist()), "labels": ids} for number in range(16)]

    def losses():
        model = trainable(lora=True)
        settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "logging_steps": 1}
        options = transformers.TrainingArguments(tmp_path, num_train_epochs=1, report_to=[], **settings)
        trainer = transformers.Trainer(model, options, train_dataset=samples)
        trainer.train()
        return model, torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])

    with without_graphs():
        want = losses()[1]
    model, got = losses()
    assert graphs_of(model).fallback is None
    assert error(got, want) < TOLERANCE


@pytest.mark.full
@pytest.mark.parametrize("quantization", ["fp8", "int4", pytest.param("nf4", marks=pytest.mark.gpu)])
def test_qlora(quantization, tmp_path):
    make_ours(**LAYERS, hidden_size=128, intermediate_size=128).save_pretrained(tmp_path)
    if quantization == "nf4":
        pytest.importorskip("bitsandbytes")
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.float16)
    else:
        config = qwen_gdn.QuantizationConfig(quantization)
    options = {"quantization_config": config, "dtype": torch.float16, "device_map": DEVICE}
    model = warm(adapted(qwen_gdn.QwenGDNForCausalLM.from_pretrained(tmp_path, **options)).train(), torch.float16)
    for batch in (dense(1, 100), packed(60, 30)):
        assert_same(model, step(batch, torch.float16), FP16_TOLERANCE)
