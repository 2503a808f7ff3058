"""The token-by-token ops. They have no gradients, so a backward pass that reaches them raises."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from qwen_gdn.kernels import dispatch
from qwen_gdn.kernels.autograd.context import Context
from qwen_gdn.kernels.autograd.registry import register
from qwen_gdn.kernels.autograd.rule import SCHEMA
from qwen_gdn.kernels.spec import RuleArgs, needs_gradient

_rule = register("recurrent_rule", SCHEMA, record=RuleArgs)
_POOL = (
    "Tensor mixed_qkv, Tensor a, Tensor b, Tensor A_log, Tensor dt_bias, Tensor(a!) state, Tensor state_indices, "
    "Tensor(b!) output"
)
_TREE = f"{_POOL}, Tensor parent_ids, Tensor num_accepted_tokens, Tensor cu_seqlens"
_decoders = {
    "decode_pool": register("decode_pool", f"{_POOL}, float scale, bool l2norm", "()"),
    "decode_tree": register("decode_tree", f"{_TREE}, float scale, bool l2norm", "()"),
}


def _run_rule(backend: str, args: RuleArgs) -> tuple[Tensor, Tensor | None]:
    if backend == "reference":
        return dispatch.load(backend).recurrent_rule(args)
    o, state = _rule(backend, args)
    return o, state if args.output_final_state else None


def _run_decode(name: str, backend: str, *args: Tensor | float) -> None:
    if backend == "reference":
        getattr(dispatch.load(backend), name)(*args)
    else:
        _decoders[name](backend, *args)


class _Rule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, backend: str, *fields: Any) -> tuple[Tensor, Tensor | None]:
        return _run_rule(backend, RuleArgs(*fields))

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> NoReturn:
        raise RuntimeError(
            "fused_recurrent_gated_delta_rule has no backward. "
            "To train, call chunk_gated_delta_rule, which takes the same arguments."
        )


class _Decode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, name: str, backend: str, rest: tuple[Tensor | float, ...], output: Tensor, *inputs: Tensor
    ) -> Tensor:
        _run_decode(name, backend, *inputs, output, *rest)
        ctx.options = (name,)
        ctx.mark_dirty(output)
        return output

    @staticmethod
    def backward(ctx: Context, *grads: Tensor) -> NoReturn:
        (name,) = ctx.options
        raise RuntimeError(f"gdn_{name} has no backward. To train, call chunk_gated_delta_rule.")


def recurrent_rule(backend: str, args: RuleArgs, training: bool) -> tuple[Tensor, Tensor | None]:
    """Returns o, and the final state or None. If `training`, a backward pass through them raises an error."""
    return _Rule.apply(backend, *args) if training else _run_rule(backend, args)


def decode(name: str, backend: str, inputs: tuple[Tensor, ...], output: Tensor, *rest: Tensor | float) -> Tensor:
    """Calls the backend's `decode_pool` or `decode_tree` with (*inputs, output, *rest), and returns `output`."""
    if needs_gradient((*inputs, output)):
        return _Decode.apply(name, backend, rest, output, *inputs)
    _run_decode(name, backend, *inputs, output, *rest)
    return output
