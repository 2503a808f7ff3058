"""The shapes and inputs of the kernel benchmarks: bf16, head size 128, sequences packed into one row."""

import argparse
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from harness.measure import DEVICE

HEAD_SIZE = 128
HEADS = ("16/16", "16/32")
EVEN_TOKENS = ("1x2048", "1x8192", "1x32768", "8x4096")
TOKENS = (*EVEN_TOKENS, "ragged")
MEMORY_TOKENS = ("1x32768", "1x327680")
LASTING_HEADS = {"mixed": slice(0, None, 4), "fading": slice(0), "lasting": slice(None)}  # those with no decay
RAGGED = (5000, 37, 2900, 811, 64, 4096, 1, 1475, 2000)

Op = Callable[..., tuple[Any, ...]]  # takes a case's inputs and `cu_seqlens` by keyword; returns its outputs


class Shape(NamedTuple):
    """Key heads and value heads, as in "16/32", and sequences times tokens, as in "8x4096", or "ragged"."""

    heads: str
    tokens: str
    gates: str = "mixed"

    def __str__(self) -> str:
        return " ".join(self)

    @property
    def head_counts(self) -> tuple[int, int]:
        key_heads, value_heads = map(int, self.heads.split("/"))
        return key_heads, value_heads

    @property
    def lengths(self) -> tuple[int, ...]:
        if self.tokens == "ragged":
            return RAGGED
        count, length = map(int, self.tokens.split("x"))
        return (length,) * count


def grid(heads: Sequence[str], tokens: Sequence[str], gates: Sequence[str] = ("mixed",)) -> list[Shape]:
    return [Shape(*parts) for parts in itertools.product(heads, tokens, gates)]


def add_shape_options(parser: argparse.ArgumentParser, tokens: Sequence[str]) -> None:
    def head_layout(text: str) -> str:
        return text if min(Shape(text, "").head_counts) > 0 else parser.error(f"--heads {text} is not positive")

    def token_count(text: str) -> str:
        return text if min(Shape("", text).lengths) > 0 else parser.error(f"--tokens {text} is not positive")

    parser.add_argument("--heads", nargs="+", type=head_layout, default=HEADS, help="default: " + " ".join(HEADS))
    parser.add_argument("--tokens", nargs="+", type=token_count, default=tokens, help="default: " + " ".join(tokens))
    parser.add_argument("--gates", nargs="+", choices=LASTING_HEADS, default=["mixed"], help="default: mixed")


@dataclass
class Case:
    """The inputs of an op, and a gradient for each of its outputs."""

    shape: Shape
    inputs: dict[str, Tensor]
    output_grads: dict[str, Tensor]

    def __post_init__(self) -> None:
        bounds = [0, *itertools.accumulate(self.shape.lengths)]
        self.cu_seqlens = torch.tensor(bounds, dtype=torch.int32, device=DEVICE)
        self.inputs = {name: tensor.detach().requires_grad_() for name, tensor in self.inputs.items()}

    def call(self, op: Op) -> tuple[Tensor, ...]:
        return op(**self.inputs, cu_seqlens=self.cu_seqlens)

    def forward(self, op: Op) -> dict[str, Tensor]:
        """The outputs, as in inference."""
        with torch.no_grad():
            return dict(zip(self.output_grads, self.call(op), strict=True))

    def forward_backward(self, op: Op) -> dict[str, Tensor]:
        """The outputs and every input's gradient."""
        outputs = self.call(op)
        grads = torch.autograd.grad(outputs, list(self.inputs.values()), list(self.output_grads.values()))
        names = [*self.output_grads, *(f"d{name}" for name in self.inputs)]
        return dict(zip(names, [*(output.detach() for output in outputs), *grads], strict=True))

    def least_traffic(self) -> tuple[int, int]:
        """The bytes that any kernel moves, forward and with backward: each argument and result of a pass once."""
        inputs, outputs = (sum(x.nbytes for x in group.values()) for group in (self.inputs, self.output_grads))
        return inputs + outputs, 3 * inputs + 2 * outputs

    def in_fp32(self) -> "Case":
        inputs, grads = ({name: x.float() for name, x in group.items()} for group in (self.inputs, self.output_grads))
        return Case(self.shape, inputs, grads)


def _normal(*size: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(size, device=DEVICE, dtype=dtype)


def rule_case(shape: Shape) -> Case:
    """Unit q and k, and a mild decay. With mixed gates, every fourth head has no decay, so it forgets nothing."""
    torch.manual_seed(0)
    (key_heads, value_heads), tokens = shape.head_counts, sum(shape.lengths)
    q, k = (functional.normalize(_normal(1, tokens, key_heads, HEAD_SIZE).float(), dim=-1).bfloat16() for _ in "qk")
    v = _normal(1, tokens, value_heads, HEAD_SIZE)
    g = functional.logsigmoid(_normal(1, tokens, value_heads, dtype=torch.float32)) / 16
    g[..., LASTING_HEADS[shape.gates]] = 0
    inputs = {"q": q, "k": k, "v": v, "g": g, "beta": _normal(1, tokens, value_heads).sigmoid()}
    dstate = _normal(len(shape.lengths), value_heads, HEAD_SIZE, HEAD_SIZE, dtype=torch.float32) / HEAD_SIZE**0.5
    return Case(shape, inputs, {"o": torch.randn_like(v), "state": dstate})


def mixer_case(shape: Shape) -> Case:
    """Gates that give the decay of `rule_case`."""
    torch.manual_seed(0)
    (key_heads, value_heads), tokens = shape.head_counts, sum(shape.lengths)
    channels = (2 * key_heads + value_heads) * HEAD_SIZE
    rate = torch.full((value_heads,), 1 / 16, device=DEVICE)
    rate[LASTING_HEADS[shape.gates]] = 1e-6
    inputs = {
        "x": _normal(1, tokens, channels),
        "z": _normal(1, tokens, value_heads, HEAD_SIZE),
        "a": _normal(1, tokens, value_heads),
        "b": _normal(1, tokens, value_heads),
        "conv_weight": _normal(channels, 4) / 2,
        "A_log": rate.log(),
        "dt_bias": _normal(value_heads) / 10,
        "norm_weight": 1 + _normal(HEAD_SIZE) / 10,
    }
    return Case(shape, inputs, {"y": torch.randn_like(inputs["z"])})
