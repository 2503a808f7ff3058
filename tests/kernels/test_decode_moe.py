"""The experts of the decode step, on the sizes and values that a tiny model does not give them."""

import pytest
import torch

pytest.importorskip("triton")
from qwen_gdn.kernels import decode
from qwen_gdn.kernels.descriptors import Weight

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def route(logits, top, renormalize=True):
    routing = decode.Routing(
        logits.new_zeros((len(logits), top), dtype=torch.int32), logits.new_zeros((len(logits), top + 1))
    )
    gate, up = torch.randn(2, len(logits), 300, device=DEVICE)
    shared = torch.zeros_like(gate)
    decode.route(torch.cat([gate, up, logits], 1), renormalize, routing, shared)
    torch.testing.assert_close(shared, torch.nn.functional.silu(gate) * up)
    return routing


@pytest.mark.parametrize(
    ("experts", "top", "renormalize"), [(256, 8, True), (512, 10, False), (5, 5, True), (1, 1, True)]
)
def test_it_takes_the_likeliest_experts(experts, top, renormalize):
    logits = 4 * torch.randn(3, experts + 1, generator=torch.Generator().manual_seed(0)).to(DEVICE) + 100
    logits[:, -1] -= 100
    weights, chosen = logits[:, :-1].softmax(1).topk(top)
    weights = weights / weights.sum(1, keepdim=True) if renormalize else weights
    got = route(logits, top, renormalize)
    assert torch.equal(got.chosen.long(), chosen)
    torch.testing.assert_close(got.weights, torch.cat([weights, logits[:, -1:].sigmoid()], 1))


def test_ties_and_vanishing_weights_take_different_experts():
    logits = torch.tensor([[0.0] * 7, [0, 0, 500, 0, 0, 0, 0]], device=DEVICE)
    assert route(logits, 3).chosen.tolist() == [[0, 1, 2], [2, 0, 1]]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, under the interpreter
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_an_overflow_shows_and_points_at_no_missing_expert(value):
    logits = torch.zeros(2, 7, device=DEVICE)
    logits[0], logits[1, 2] = value, value
    chosen, weights = route(logits, 3)
    assert chosen.min() >= 0 and chosen.max() < 6
    assert weights.isnan().any(1).all()


@pytest.mark.parametrize(
    ("experts", "hidden", "width"),
    [
        (3, 200, 72),
        pytest.param(3, 2048, 512, marks=pytest.mark.full),
        pytest.param(3, 3072, 1024, marks=pytest.mark.full),
        pytest.param(513, 4096, 1024, marks=pytest.mark.large),  # offsets pass 2^31 elements
    ],
)
@pytest.mark.parametrize("grouped", [False, True])
def test_the_chosen_experts_reach_the_active_rows(experts, hidden, width, grouped):
    torch.manual_seed(0)

    def draw(*shape):
        return (torch.randn(shape, device=DEVICE) * shape[-1] ** -0.5).bfloat16()

    chosen = [experts - 1, 1]
    gate_up, down = (draw(1).new_empty((experts, *shape)) for shape in [(2 * width, hidden), (hidden, width)])
    gate_up[chosen], down[chosen] = draw(2, 2 * width, hidden), draw(2, hidden, width)
    residual, active = torch.randn(2, hidden, device=DEVICE), torch.tensor([False, True], device=DEVICE)
    norm, shared, shared_down = decode.Norm(draw(hidden), 1e-6, draw(2, hidden)), 4 * draw(2, 40), draw(hidden, 40)
    routing = decode.Routing(torch.tensor([[0, 0], chosen], device=DEVICE).int(), torch.rand(2, 3, device=DEVICE))

    x, weights = residual[1].double(), routing.weights[1].double()
    gate, up = (gate_up[chosen].double() @ (x * x.square().mean().rsqrt() * (1 + norm.weight.double()))).chunk(2, 1)
    want = weights[:2] @ (down[chosen].double() @ (gate * gate.sigmoid() * up)[..., None])[..., 0]
    want += weights[2] * shared_down.double() @ shared[1].double()

    got, routed = residual.clone(), draw(2, 2, width)
    low, gate_up, down, shared_down = got.new_empty(1), Weight(gate_up), Weight(down), Weight(shared_down)
    if grouped:
        groups = decode.Groups(routing.chosen.new_zeros(experts, 2), routing.chosen.new_zeros(experts))
        outputs, shared_output = got.new_zeros(2, 2, hidden), got.new_zeros(2, hidden)
        decode.normalize(got, norm)
        decode.group(routing, active, groups)
        decode.project(shared, None, [shared_down], low, shared_output)
        decode.expand_grouped(norm.output, gate_up, routing, groups, low, routed)
        decode.contract_grouped(routed, down, routing, groups, low, outputs)
        decode.combine(outputs, shared_output, routing, active, got)
    else:
        decode.expand(got, norm, gate_up, routing, active, low, routed)
        decode.contract(routed, down, shared, shared_down, routing, active, low, low, got)
    assert torch.equal(got[0], residual[0])
    assert (got[1] - x - want).norm() < 2**-8 * want.norm()  # one rounding to bf16
