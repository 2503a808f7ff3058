"""Small numerical checks of the ops that a model runs, on each backend that takes them."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from qwen_gdn import kernels
from qwen_gdn.cli.decode_check import decode_checks
from qwen_gdn.kernels.dispatch import BACKENDS, decline
from qwen_gdn.kernels.spec import CONV_WIDTH, Op, OpSignature

FUSED_DECODE = "fused step"  # stands where the other checks name their backend
# The ops' stated accuracy. The mixer chains several steps, and gets twice this.
_LIMITS = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 6e-3}
# A head's gradient of A_log is one sum, which may be small by chance. Over many heads its relative error is steady.
_HEAD, _KEY_HEADS, _VALUE_HEADS = 128, 4, 16
_CHANNELS = (2 * _KEY_HEADS + _VALUE_HEADS) * _HEAD

Call = Callable[..., Sequence[Tensor | None]]
Case = tuple[Call, Call, list[Tensor], bool]  # the op, its standard, their inputs, and whether it has a backward


def checks_for(device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, str, float, Callable[[], float]]]:
    """The backend, the check's name, its limit, and a call that measures its worst relative error."""
    cases: list[tuple[str, Op, int, int, Callable[[torch.dtype], Case]]] = [
        ("chunked rule", "chunk_gated_delta_rule", _HEAD, 1, _rule),
        ("mixer, packed, backward", "gated_delta_mixer", _HEAD, 2, _packed_mixer),
        ("mixer, one cached token", "gated_delta_mixer", _HEAD, 2, _mixer_step),
        ("norm, backward", "norm", 0, 1, _norm),
        ("fused loss, backward", "fused_linear_cross_entropy", 0, 1, _loss),
    ]
    for backend in BACKENDS:
        for name, op, head, factor, case in cases:
            if decline(backend, OpSignature(op, device, dtype, head, head)) is None:
                yield backend, name, factor * _LIMITS[dtype], functools.partial(_measure, case, backend, device, dtype)
    for name, measure in decode_checks(device, dtype):
        yield FUSED_DECODE, name, 4 * _LIMITS[dtype], measure  # two layers, each with the mixer's limit


def _measure(case: Callable[[torch.dtype], Case], backend: str, device: torch.device, dtype: torch.dtype) -> float:
    torch.manual_seed(0)
    call, standard, inputs, backward = case(dtype)
    got = _results(call, backend, [tensor.to(device) for tensor in inputs], backward)
    want = _results(standard, "reference", [tensor.double() for tensor in inputs], backward)
    errors = [((a.cpu().double() - b).norm() / b.norm()).item() for a, b in zip(got, want, strict=True)]
    return max(errors) if all(map(math.isfinite, errors)) else math.nan


def _results(call: Call, backend: str, inputs: list[Tensor], backward: bool) -> list[Tensor]:
    inputs = [tensor.detach().requires_grad_(backward) for tensor in inputs]
    with torch.set_grad_enabled(backward):
        outputs = [output for output in call(*inputs, backend=backend) if output is not None]
    if not backward:
        return outputs
    upstream = torch.randint(1, 9, outputs[0].shape, generator=torch.Generator().manual_seed(1)) - 4.5  # exact
    return [*(output.detach() for output in outputs), *torch.autograd.grad(outputs[0], inputs, upstream.to(outputs[0]))]


def _rule(dtype: torch.dtype) -> Case:
    """The chunked form, against the token recurrence."""
    tokens = 150
    q, k, v = (torch.randn(1, tokens, heads, _HEAD).to(dtype) for heads in (_KEY_HEADS, _KEY_HEADS, _VALUE_HEADS))
    g, beta = -0.05 * torch.rand(1, tokens, _VALUE_HEADS), torch.rand(1, tokens, _VALUE_HEADS).to(dtype)
    options: dict[str, Any] = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    rules = (kernels.chunk_gated_delta_rule, kernels.fused_recurrent_gated_delta_rule)
    chunked, recurrent = (functools.partial(rule, **options) for rule in rules)
    return chunked, recurrent, [q, k, v, g, beta], False


def _mixer_inputs(tokens: int, dtype: torch.dtype) -> list[Tensor]:
    """The state fades slowly, so that a lost or leaked one shows."""
    x, z = torch.randn(1, tokens, _CHANNELS), torch.randn(1, tokens, _VALUE_HEADS, _HEAD)
    a, b = torch.randn(2, 1, tokens, _VALUE_HEADS)
    halves = [tensor.to(dtype) for tensor in (x, z, a, b, 0.5 * torch.randn(_CHANNELS, CONV_WIDTH))]
    return [*halves, torch.linspace(-4, -2, _VALUE_HEADS), torch.zeros(_VALUE_HEADS), 1 + 0.1 * torch.randn(_HEAD)]


def _packed_mixer(dtype: torch.dtype) -> Case:
    def call(*inputs: Tensor, backend: str) -> Sequence[Tensor | None]:
        offsets = torch.tensor([0, 7, 150], dtype=torch.int32, device=inputs[0].device)
        return kernels.gated_delta_mixer(*inputs, cu_seqlens=offsets, backend=backend)  # type: ignore[misc, arg-type]

    return call, call, _mixer_inputs(150, dtype), True


def _mixer_step(dtype: torch.dtype) -> Case:
    def call(conv: Tensor, state: Tensor, *inputs: Tensor, backend: str) -> Sequence[Tensor | None]:
        mixer = functools.partial(kernels.gated_delta_mixer, conv_state=conv, initial_state=state, backend=backend)
        return mixer(*inputs, output_final_state=True)

    states = [torch.randn(1, _CHANNELS, CONV_WIDTH).to(dtype), 0.1 * torch.randn(1, _VALUE_HEADS, _HEAD, _HEAD)]
    return call, call, [*states, *_mixer_inputs(1, dtype)], False


def _norm(dtype: torch.dtype) -> Case:
    def call(x: Tensor, weight: Tensor, backend: str) -> Sequence[Tensor | None]:
        return [kernels.norm(x, weight, zero_centered=True, backend=backend)]

    return call, call, [torch.randn(1, 9, 1024).to(dtype), (0.1 * torch.randn(1024)).to(dtype)], True


def _loss(dtype: torch.dtype) -> Case:
    labels = torch.randint(1000, (40,)).index_fill(0, torch.arange(5), -100)

    def call(hidden: Tensor, weight: Tensor, backend: str) -> Sequence[Tensor | None]:
        return [kernels.fused_linear_cross_entropy(hidden, weight, labels.to(hidden.device), backend=backend)]

    return call, call, [torch.randn(40, 64).to(dtype), (0.1 * torch.randn(1000, 64)).to(dtype)], True
