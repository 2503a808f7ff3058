"""Which training steps run layer by layer, and when the graphs free their memory."""

import contextlib
import copy
import gc
import os
import pickle
import weakref
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.checkpoint import checkpoint

import qwen_gdn
from qwen_gdn.generation.fallback import SlowPathWarning
from qwen_gdn.training import graphs as policy
from qwen_gdn.training import segments
from tests.modeling.tiny import DEVICE, TOLERANCE, enable_checkpointing, error, make_ours
from tests.training.helpers import (
    adapted,
    assert_same,
    dense,
    graphs_of,
    outcome,
    step,
    trainable,
    warm,
)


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


def test_describe_tells_a_loop_that_trains_in_evaluation_mode_to_call_train():
    model = adapted(make_ours())
    assert model.training  # only PEFT's wrapper is
    assert "call model.train()" in qwen_gdn.describe(model)
    assert "call model.train()" not in qwen_gdn.describe(model.train())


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
