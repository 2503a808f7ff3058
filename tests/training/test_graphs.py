"""A training step under CUDA graphs equals the same step layer by layer. On a CPU the graphs' work runs uncaptured."""

import contextlib
import copy
import gc
import os
import pickle
import random
import weakref
from unittest import mock

import peft
import pytest
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.checkpoint import checkpoint

import qwen_gdn
from qwen_gdn.generation import support
from qwen_gdn.generation.fallback import SlowPathWarning
from qwen_gdn.training import graphs as policy
from qwen_gdn.training import segments
from qwen_gdn.training.padding import LayerInputs, round_shape
from tests.modeling.tiny import DEVICE, TOLERANCE, enable_checkpointing, error, make_ours, tokens

ON_GPU = DEVICE == "cuda"
# Two segments, the second of which is not whole.
LAYERS = {"num_hidden_layers": 5, "layer_types": ["linear_attention"] * 3 + ["full_attention", "linear_attention"]}
FP16_TOLERANCE = 1e-2


@pytest.fixture(autouse=True)
def graphs_on_the_cpu_too(monkeypatch):
    monkeypatch.setattr(support, "DEVICES", ("cuda", "cpu"))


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


def hook(model):
    return model.model.layers[3].mlp.register_full_backward_hook(lambda *_: None)


def checkpoint_one_layer(model):
    enable_checkpointing(model)
    model.model.layers[1].gradient_checkpointing = False
    return contextlib.nullcontext()


class Wrapped(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, *args, **kwargs):
        return self.layer(*args, **kwargs)


def wrap_a_layer(model):
    model.model.layers[1] = Wrapped(model.model.layers[1])
    return contextlib.nullcontext()


def compile_a_module(model):
    model.model.layers[1].mlp.act_fn.compile(backend="eager")
    return contextlib.nullcontext()


def loosen_a_weight(model):
    """As FSDP1 does."""
    projection = model.model.layers[1].mlp.up_proj
    model.flat = torch.nn.Parameter(projection.weight.detach().flatten())
    del projection.weight
    projection.weight = model.flat.view(projection.out_features, -1)
    return contextlib.nullcontext()


@pytest.mark.parametrize(
    ("cause", "options", "reason"),
    [
        (wrap_a_layer, {}, "has been replaced"),
        (compile_a_module, {}, "compiled by torch.compile"),
        (loosen_a_weight, {}, "not an nn.Parameter"),
        (hook, {}, "backward hook"),
        (checkpoint_one_layer, {}, "skips some layers"),
        (lambda _: torch.autograd.graph.save_on_cpu(), {}, "offloaded"),
        (lambda _: mock.patch.dict(os.environ, QWEN_GDN_GRAPHS="0"), {}, "QWEN_GDN_GRAPHS is 0"),
        (lambda _: mock.patch("qwen_gdn.training.support._MOST_TOKENS", 19), {}, "20 tokens keep the GPU busy"),
        (lambda _: contextlib.nullcontext(), {"output_hidden_states": True}, "hidden states"),
        (lambda _: contextlib.nullcontext(), {"use_cache": True}, "use_cache=False"),
    ],
)
def test_a_step_that_cannot_be_graphed_frees_the_graphs_and_describe_says_why(cause, options, reason):
    model, batch = warm(trainable()), dense(1, 20)
    outcome(model, step(batch))
    assert "The last training step did so" in qwen_gdn.describe(model)
    with cause(model):
        assert_same(model, step(batch | options), graphed=False)
        assert reason in qwen_gdn.describe(model)
    assert not graphs_of(model).shapes


def test_a_model_without_its_final_norm_and_a_functional_call_run_layer_by_layer():
    model, batch = trainable(), dense(1, 20)
    weights = {name: weight.detach().requires_grad_() for name, weight in model.named_parameters()}
    for _ in range(2):
        torch.func.functional_call(model, weights, kwargs=batch).loss.backward()
    assert "not an nn.Parameter" in graphs_of(model).fallback.cause
    model.model.norm = torch.nn.Identity()
    assert_same(model, step(batch), graphed=False)


def test_a_capture_that_fails_warns_and_is_not_tried_again():
    model, work = warm(trainable()), step(dense(1, 20))
    with mock.patch.object(segments.Segment, "_backward", side_effect=RuntimeError("not permitted")) as captures:
        with pytest.warns(SlowPathWarning, match="capture of its graphs failed .not permitted"):
            assert_same(model, work, graphed=False)
        for _ in range(4):
            outcome(model, work)
    assert captures.call_count == 1


def test_replaced_weights_are_not_kept_past_the_next_forward():
    model, batch = warm(trainable()), dense(1, 20)
    outcome(model, step(batch))
    old = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    with torch.no_grad():
        model(**batch)
    gc.collect()
    assert old() is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_of_the_whole_model_runs_layer_by_layer(reentrant):
    model, batch = warm(trainable()), dense(1, 20)

    def work(model):
        scale = torch.ones((), device=DEVICE, requires_grad=True)
        loss = checkpoint(lambda scale: scale * model(**batch).loss, scale, use_reentrant=reentrant)
        loss.backward()
        return loss

    assert_same(model, work, graphed=False)


@pytest.mark.parametrize("fault", ["no room", "out of memory"])
def test_graphs_give_way_to_a_step_that_needs_their_memory(fault):
    model = warm(trainable())
    lack = {
        "no room": mock.patch.object(policy, "spare_bytes", return_value=0),
        "out of memory": mock.patch.object(segments.Segment, "_backward", side_effect=torch.OutOfMemoryError),
    }
    with lack[fault]:
        assert_same(model, step(dense(1, 140)), graphed=False)
    assert "too little free memory" in qwen_gdn.describe(model)
    assert all(type(weight.grad) is torch.Tensor for weight in model.parameters())
    for _ in range(2):
        outcome(model, step(dense(1, 20)))
    assert_same(model, step(dense(1, 20)))
    assert_same(model, step(dense(1, 140)), graphed=False)


@pytest.mark.parametrize(("spare", "widths"), [(2**40, [128]), (2**20, [])])
def test_the_step_before_a_capture_is_not_padded_where_memory_is_short(spare, widths):
    with (
        mock.patch.object(policy, "spare_bytes", return_value=spare),
        mock.patch.object(policy, "call_layers", side_effect=segments.call_layers) as padded_calls,
    ):
        assert_same(trainable(), step(dense(1, 20)), graphed=False)
    assert [call.args[1].hidden.shape[1] for call in padded_calls.call_args_list] == widths


@pytest.mark.parametrize("is_teacher", [False, True])
def test_large_graphs_make_way_for_evaluation_and_a_kept_loss_does_not_hold_them(is_teacher):
    model, batch = warm(trainable()), dense(1, 20)
    evaluated = make_ours() if is_teacher else model
    loss = step(batch)(model)
    graphs = graphs_of(model)
    segment = weakref.ref(next(iter(graphs.shapes.values()))[0])
    graphs.nbytes = 100
    gc.disable()
    try:
        for spare, freed in ((2000, False), (500, True)):
            with mock.patch.object(policy, "spare_bytes", return_value=spare), torch.no_grad():
                evaluated(**batch)
            assert (segment() is None) == freed
    finally:
        gc.enable()
    assert loss.grad_fn is not None


def test_graphs_that_are_freed_before_they_pay_are_captured_ever_more_rarely():
    model, batch = trainable(lora=True), dense(1, 4)
    with mock.patch.object(policy, "capture_segments", side_effect=segments.capture_segments) as captures:
        for wanted in [False, False, True] * 3:
            model(**batch, output_hidden_states=wanted)
    assert captures.call_count == 1


def test_a_copy_and_release_memory_leave_the_graphs_behind():
    model = warm(trainable())
    outcome(model, step(dense(1, 20)))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert policy.existing_graphs(twin.model) is None
        assert_same(warm(twin), step(dense(1, 20)))
    qwen_gdn.release_memory(model)
    assert policy.existing_graphs(model.model) is None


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


@pytest.fixture
def one_process(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path / 'group'}", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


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


@pytest.mark.parametrize("version", [1, 2])
def test_fsdp_around_the_whole_model_runs_layer_by_layer(one_process, version):
    model, device = trainable(), torch.empty(0, device=DEVICE).device
    if version == 1:
        model = FullyShardedDataParallel(model, device_id=device)
    else:
        fully_shard(model, mesh=init_device_mesh(DEVICE, (1,)), reshard_after_forward=True)
    for _ in range(2):
        outcome(model, step(dense(1, 20)))
    assert "FSDP" in graphs_of(model).fallback.cause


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


@pytest.mark.gpu
def test_a_caller_can_capture_a_whole_step_after_steps_that_took_our_graphs():
    model, batch, stream = trainable(), dense(1, 128), torch.cuda.Stream()
    graph, weight = torch.cuda.CUDAGraph(), model.model.layers[0].mlp.up_proj.weight
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        want = [outcome(model, step(batch)) for _ in range(3)][-1]
    assert graphs_of(model).shapes
    model.zero_grad()
    with torch.cuda.graph(graph, stream=stream):
        step(batch)(model)
    graph.replay()
    assert error(weight.grad, want["model.layers.0.mlp.up_proj.weight"]) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("checkpointing", [False, True])
def test_shapes_share_their_memory_and_release_memory_returns_it(checkpointing):
    model = warm(trainable(checkpointing=checkpointing), torch.float16)
    sizes = []
    for width in (8192, 7000, 6000, 5000):
        outcome(model, step(dense(1, width), torch.float16))
        sizes.append(graphs_of(model).nbytes)
    assert 0 < sizes[-1] < 2 * sizes[0]
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    qwen_gdn.release_memory(model)
    torch.cuda.empty_cache()
    assert before - torch.cuda.memory_reserved() >= sizes[-1]
