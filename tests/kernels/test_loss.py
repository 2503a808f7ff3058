"""`fused_linear_cross_entropy` against PyTorch's loss on whole logits in fp64."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from qwen_gdn.kernels import fused_linear_cross_entropy
from qwen_gdn.kernels.autograd import loss as blocks
from tests.kernels.cases import DEVICE, DTYPES, as_slices, normal
from tests.kernels.harness import TOLERANCE, assert_close, assert_same, evaluate, in_fp64


def loss_inputs(dtype=torch.float32, shape=(2, 5), vocabulary=300, size=32, **options):
    draw, generator = normal(0), torch.Generator().manual_seed(0)
    labels = torch.randint(vocabulary, shape, generator=generator)
    labels.view(-1)[1::3] = options.get("ignore_index", -100)
    weight = (draw(vocabulary, size) * size**-0.5).to(dtype)
    return {"hidden": draw(*shape, size, dtype=dtype), "weight": weight, "labels": labels.to(DEVICE), **options}


def oracle(hidden, weight, labels, reduction="mean", **options):
    logits = hidden.reshape(-1, hidden.shape[-1]) @ weight.T
    loss = F.cross_entropy(logits, labels.flatten().long(), reduction=reduction, **options)
    return loss.view(labels.shape) if reduction == "none" else loss


def assert_loss(backend, inputs, scale=1.0):
    shape = inputs["labels"].shape if inputs.get("reduction") == "none" else (1,)
    cotangents = {"loss": (scale * (1 + normal(1)(*shape) / 4)).squeeze(0)}
    function = functools.partial(fused_linear_cross_entropy, backend=backend)
    got = evaluate(function, ["loss"], inputs, cotangents)
    assert [x.dtype for x in got.values()] == [torch.float32, inputs["hidden"].dtype, inputs["weight"].dtype]
    want = evaluate(oracle, ["loss"], in_fp64(inputs), in_fp64(cotangents))
    assert_close(got, want, TOLERANCE["ordinary"][inputs["hidden"].dtype])
    assert_same(evaluate(function, ["loss"], inputs, cotangents), got)
    assert_same(evaluate(function, ["loss"], inputs), {"loss": got["loss"]})


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_several_blocks(backend, dtype, reduction, monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK_BYTES", 4 * 300 * dtype.itemsize)
    assert_loss(backend, loss_inputs(dtype, reduction=reduction))


@pytest.mark.parametrize("vocabulary", [2, 257, 8192, 20000])  # the last spans three tiles
def test_vocabularies(backend, vocabulary):
    assert_loss(backend, loss_inputs(shape=(4,), vocabulary=vocabulary))


def test_slices_int32_labels_and_another_ignore_index(backend):
    inputs = as_slices(loss_inputs(ignore_index=7), ("hidden",), 3)
    assert_loss(backend, inputs | {"labels": inputs["labels"].int(), "weight": inputs["weight"].T.contiguous().T})


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_host_copy_of_the_labels_changes_nothing(backend, reduction):
    inputs = loss_inputs(reduction=reduction)
    cotangents = {"loss": torch.ones((2, 5) if reduction == "none" else (), device=DEVICE)}
    function = functools.partial(fused_linear_cross_entropy, backend=backend)
    given = functools.partial(function, labels_cpu=inputs["labels"].cpu())
    assert_same(evaluate(given, ["loss"], inputs, cotangents), evaluate(function, ["loss"], inputs, cotangents))


def test_logits_whose_exponentials_overflow(backend):
    inputs = loss_inputs(shape=(4,), vocabulary=9000)
    assert_loss(backend, inputs | {"hidden": inputs["hidden"] * 40})


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_fp16_keeps_the_gradients_of_rare_classes_under_loss_scaling(backend, reduction):
    """Probabilities near 1e-7 have no digits left in fp16, and a scale of 65,536 is itself beyond it."""
    inputs = loss_inputs(torch.float16, (8,), reduction=reduction)
    inputs["hidden"] /= 16
    inputs["hidden"][:, 0], inputs["weight"][:, 0], inputs["weight"][200:, 0] = 0.125, 0, -80
    inputs["labels"].clamp_(max=199)
    scale = torch.full((8,) if reduction == "none" else (), 65536.0 if reduction == "mean" else 2e4, device=DEVICE)
    got = evaluate(functools.partial(fused_linear_cross_entropy, backend=backend), ["loss"], inputs, {"loss": scale})
    want = evaluate(oracle, ["loss"], in_fp64(inputs), {"loss": scale.double()})
    for results in (got, want):
        results["rare"] = results["d_weight"][200:]
    assert_close(got, want, TOLERANCE["ordinary"][torch.float16])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_narrows_the_operands_but_not_their_gradients(backend, dtype):
    narrow, one = loss_inputs(dtype), {"loss": torch.ones((), device=DEVICE)}
    wide = narrow | {"hidden": narrow["hidden"].float(), "weight": narrow["weight"].float()}
    function = functools.partial(fused_linear_cross_entropy, backend=backend)
    with torch.autocast(DEVICE.type, dtype):
        got = evaluate(function, ["loss"], wide, one)
    want = evaluate(function, ["loss"], narrow, one)
    assert {x.dtype for x in got.values()} == {torch.float32}
    assert_same({name: x.to(want[name].dtype) for name, x in got.items()}, want)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_second_derivatives(backend, reduction):
    def second(function, inputs):
        leaves = [inputs[name].requires_grad_() for name in ("hidden", "weight")]
        firsts = torch.autograd.grad(function(**inputs).square().sum(), leaves, create_graph=True)
        seconds = torch.autograd.grad(sum(first.square().sum() for first in firsts), leaves)
        return dict(zip(("d_hidden", "d_weight"), seconds, strict=True))

    got = second(functools.partial(fused_linear_cross_entropy, backend=backend), loss_inputs(reduction=reduction))
    assert_close(got, second(oracle, in_fp64(loss_inputs(reduction=reduction))), TOLERANCE["ordinary"][torch.float32])


@pytest.mark.parametrize("shape", [(3,), (0,)], ids=str)
def test_no_token_that_counts(backend, shape):
    inputs = loss_inputs(shape=shape)
    inputs["labels"].fill_(-100)
    function = functools.partial(fused_linear_cross_entropy, backend=backend)
    got = evaluate(function, ["loss"], inputs, {"loss": torch.ones((), device=DEVICE)})
    assert got["loss"].isnan() and not got["d_hidden"].any() and not got["d_weight"].any()
    assert function(**inputs, reduction="sum") == 0


@pytest.mark.parametrize("frozen", [False, True])
def test_only_the_gemms_that_are_needed_and_in_blocks(frozen, monkeypatch):
    gemms = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "qwen_gdn":
                with self:
                    return blocks._by_blocks(*args)
            result = function(*args, **kwargs or {})
            if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
                gemms.append(tuple(result.shape))
            return result

    monkeypatch.setattr(blocks, "_BLOCK_BYTES", 4 * 300 * 4)
    inputs = loss_inputs()  # 7 of its 10 tokens count
    inputs["hidden"][0, 1] = torch.nan  # an ignored one
    inputs["hidden"].requires_grad_()
    inputs["weight"].requires_grad_(not frozen)
    with Recorder():
        fused_linear_cross_entropy(**inputs, backend="reference").backward()
    assert gemms == [shape for n in (4, 3) for shape in [(n, 300), (n, 32), (300, 32)][: 3 - frozen]]
    assert inputs["hidden"].grad.isfinite().all()


@pytest.mark.full
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_one_graph_forward_and_backward(backend, reduction):
    torch.compiler.reset()
    function = functools.partial(fused_linear_cross_entropy, backend=backend, reduction=reduction)
    compiled, inputs = torch.compile(function, fullgraph=True, backend="aot_eager"), loss_inputs(torch.bfloat16)
    cotangents = {"loss": torch.ones((2, 5) if reduction == "none" else (), device=DEVICE)}
    assert_same(evaluate(compiled, ["loss"], inputs, cotangents), evaluate(function, ["loss"], inputs, cotangents))


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_labels(backend):
    inputs, one = loss_inputs(torch.bfloat16), {"loss": torch.ones((), device=DEVICE)}
    run = functools.partial(
        evaluate, functools.partial(fused_linear_cross_entropy, backend=backend), ["loss"], inputs, one
    )
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = run()
    inputs["labels"].copy_(inputs["labels"].roll(1, 1))
    graph.replay()
    assert_close(got, evaluate(oracle, ["loss"], in_fp64(inputs), in_fp64(one)), TOLERANCE["ordinary"][torch.bfloat16])


@pytest.mark.large
def test_the_released_vocabulary_in_two_blocks(triton_backend):
    assert_loss(triton_backend, loss_inputs(torch.bfloat16, (6400,), 248320, 64))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"labels": x["labels"] + 300}, "labels holds .* from 0 to 299"),
        (lambda x: {"labels": x["labels"] - 1}, "labels holds -101"),
        (lambda x: {"labels": x["labels"][:, 1:]}, r"labels has shape \[2, 4\]"),
        (lambda x: {"labels": x["labels"].float()}, "labels has dtype"),
        (lambda x: {"labels_cpu": x["labels"].cpu()[:1]}, r"labels_cpu has shape \[1, 5\]"),
        (lambda x: {"labels_cpu": x["labels"].cpu() + 300}, "labels holds .* from 0 to 299"),
        (lambda x: {"weight": x["weight"].T}, r"weight has shape \[32, 300\]"),
        (lambda x: {"weight": x["weight"][:0]}, "neither axis may be empty"),
        (lambda x: {"weight": x["weight"].half()}, "weight has dtype torch.float16"),
        (lambda x: {"reduction": "avg"}, "reduction is 'avg'"),
        (lambda x: {"ignore_index": None}, "ignore_index is None"),
    ],
)
def test_bad_input_is_named(change, message):
    inputs = loss_inputs()
    with pytest.raises(ValueError, match=message):
        fused_linear_cross_entropy(**inputs | change(inputs))
